"""The names that a fleet answers to: which model or route a request means, and who may know it."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from deployments.errors import AdapterRefused, FleetError, InvalidRequest, Unavailable, UnknownModel
from deployments.protocol.kinds import KINDS
from deployments.protocol.specs import Kind, ModelSpec
from serve_app.planning.routes import leaves
from serve_app.routing.adapters import Adapters
from serve_app.routing.clients import Client, Forbidden, current_caller
from serve_app.routing.health import hide_paths
from serve_app.routing.router import Model, public_source
from serve_app.routing.routes import Routes


class _Named(NamedTuple):
    kind: Kind
    aliases: tuple[str, ...] = ()


class Names:
    def __init__(self) -> None:
        self.specs: dict[str, ModelSpec] = {}  # also of the models that could not be planned
        self.models: dict[str, Model] = {}
        self.adapters = Adapters()
        self.routes = Routes(self.deployed)
        self._aliases: dict[str, str] = {}
        self._warming: set[str] = set()  # added by a deploy, and not yet able to serve

    def visible(self) -> dict[str, ModelSpec]:
        """The models that the current request's client may know of."""
        caller = current_caller()
        return {n: spec for n, spec in self.specs.items() if caller.may_see(n, spec.aliases)}

    def visible_adapters(self) -> dict[str, Model]:
        caller = current_caller()
        return {n: each for n, each in self.adapters.served.items() if caller.may_see(n)}

    def visible_routes(self) -> list[str]:
        return list(filter(current_caller().may_see, self.routes.specs))

    def visible_members(self, route: str) -> dict[str, Any]:
        """A route's settings, without the members that the client may not know of."""
        spec = self.routes.specs[route]
        return {
            "models": {name: weight for name, weight in spec.models.items() if self._may_see(name)},
            "fallback": list(filter(self._may_see, spec.fallback)),
        }

    def shown(self) -> dict[str, str]:
        """The client's models, with its adapters of other models. Each gives whose state it has."""
        own = self.visible()
        others = {n: each.deployment for n, each in self.visible_adapters().items()}
        return {name: name for name in own} | {n: d for n, d in others.items() if d not in own}

    def deployed(self, name: str) -> Model | None:
        """The model or adapter with that name or alias, whoever asks."""
        return self.models.get(self._aliases.get(name, name)) or self.adapters.served.get(name)

    def kind_of(self, name: str) -> Kind:
        """Of a model, an adapter or a route."""
        for member in leaves(self.routes.specs, name):
            if spec := self.specs.get(self._aliases.get(member, member)):
                return spec.kind
            if adapter := self.adapters.served.get(member):
                return adapter.spec.kind
        # A route whose members are all adapters, and missing just now.
        return next((spec.kind for spec in self.specs.values() if spec.adapters), "chat")

    def permitted(self, name: str | None, kinds: Sequence[Kind]) -> str:
        """What `resolve` names, if the client may use it."""
        name, client = self.resolve(name, kinds), current_caller().client
        if not client.may_use(name, self._named(name).aliases):
            raise _forbidden(client)
        return name

    def find(self, name: str) -> Model:
        """The model or adapter that `permitted` has named."""
        if model := self.deployed(name):
            return model
        raise Unavailable(f"model '{name}' could not be loaded")

    def deployments_of(self, name: str | None, kinds: Sequence[Kind]) -> list[str]:
        """Those that share a name's requests. There are none if it is unknown or forbidden."""
        try:
            name = self.permitted(name, kinds)
        except FleetError:
            return []
        return list(dict.fromkeys(model.deployment for model in self.routes.split(name)))

    def resolve(self, name: str | None, kinds: Sequence[Kind]) -> str:
        """What has that name, alias or source; without one, the first kind's default.

        A client's own come first, and no error names another.
        """
        caller = current_caller()
        meant = self._meant_by(name) if name else self._defaults(kinds)
        if not meant:
            raise self._unknown(name, kinds)
        own = {n: each for n, each in meant.items() if caller.client.may_use(n, each.aliases)}
        if not (own or caller.is_admin):
            raise _forbidden(caller.client)
        name = self._first_of(kinds, own) or next(iter(own or meant))
        if (kind := meant[name].kind) not in kinds:
            raise InvalidRequest(
                f"model '{name}' is of kind {kind}: use {KINDS[kind].routes}", "model"
            )
        return name

    def _may_see(self, name: str) -> bool:
        name = self._aliases.get(name, name)
        return current_caller().may_see(name, self._named(name).aliases)

    def _named(self, name: str) -> _Named:
        spec = self.specs.get(name)
        return _Named(spec.kind, spec.aliases) if spec else _Named(self.kind_of(name))

    def _meant_by(self, name: str) -> dict[str, _Named]:
        owner = self._aliases.get(name, name)
        if owner in self.specs or name in self.routes.specs or name in self.adapters.served:
            return {owner: self._named(owner)}
        return {n: self._named(n) for n, spec in self.specs.items() if public_source(spec) == name}

    def _defaults(self, kinds: Sequence[Kind]) -> dict[str, _Named]:
        """The models of these kinds. For a client that has none, its routes and adapters too."""
        meant = {n: self._named(n) for n, spec in self.specs.items() if spec.kind in kinds}
        if not any(current_caller().client.may_use(n, each.aliases) for n, each in meant.items()):
            others = {n: self._named(n) for n in (*self.visible_routes(), *self.visible_adapters())}
            meant |= {name: each for name, each in others.items() if each.kind in kinds}
        return meant

    def _unknown(self, name: str | None, kinds: Sequence[Kind]) -> InvalidRequest:
        caller = current_caller()
        for fault in self.adapters.faults:
            if fault.name == name and caller.may_see(name):
                return AdapterRefused.because(name, hide_paths(fault.cause))
        message = "unknown model" if name else f"this fleet has no {kinds[0]} model"
        if name and caller.is_known:
            names = ", ".join([*self.visible(), *self.visible_routes()])
            message += f" '{name[:100]}'; the models are: {names}"
            if count := len(self.visible_adapters()):
                message += f", and {count} adapters that /v1/models lists"
        return UnknownModel(message, "model", "model_not_found")

    def _first_of(self, kinds: Sequence[Kind], named: Mapping[str, _Named]) -> str | None:
        """A model that was added becomes its kind's default only once it is warm."""
        names = (name for kind in kinds for name, each in named.items() if each.kind == kind)
        return min(names, key=lambda name: name in self._warming, default=None)

    def _assign_aliases(self, specs: Mapping[str, ModelSpec]) -> None:
        """An alias that moves to a new model stays with the old one until that is warm."""
        self._aliases = {
            alias: before if name in self._warming and before in self.models else name
            for name, spec in specs.items()
            for alias in spec.aliases
            for before in [self._aliases.get(alias, name)]
        }


def _forbidden(client: Client) -> Forbidden:
    allowed = ", ".join(client.limits.models or ()) or "none"
    return Forbidden(f"this key may not use that model; its models are: {allowed}")
