"""Routes as they run: which of a route's models a request tries, and in what order.

The split keeps no state. It is weighted rendezvous hashing, so every ingress puts a conversation on
the same side, and a change of one weight moves conversations only to that member, or only from it.
"""

import hashlib
import math
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence

from deployments.errors import AdapterRefused, FleetError, InvalidRequest, Overloaded, Unavailable
from serve_app.planning.routes import RouteSpec, leaves
from serve_app.routing.clients import Caller, RateLimited
from serve_app.routing.losses import KillsReplicas
from serve_app.routing.router import Model
from serve_app.telemetry.request_metrics import ROUTE_COUNTERS
from serve_app.telemetry.stats_actor import RouteCounts, RouteKey


class Routes:
    def __init__(self, find: Callable[[str], Model | None]) -> None:
        """`find` gives the model or adapter with a name or alias, if it is deployed."""
        self.specs: Mapping[str, RouteSpec] = {}
        self._find = find
        self._counts: RouteCounts = Counter()

    def models(self, name: str, key: bytes | None = None) -> list[Model]:
        """Those that a request may try, in order. A member of weight 0 is not among them."""
        return _distinct(self._in_order(name, key))

    def split(self, name: str) -> list[Model]:
        """Those that share its requests while all is well."""
        members = leaves(self.specs, name, lambda name, route: _ranked(name, route.models, None))
        return _distinct(map(self._find, members))

    def begin(self, name: str, key: bytes | None, caller: Caller) -> "Routing":
        return Routing(name, self._in_order(name, key), caller, self._counts)

    def take_counts(self) -> RouteCounts:
        """All since the last call."""
        counts = self._counts.copy()
        self._counts.clear()
        return counts

    def _in_order(self, name: str, key: bytes | None) -> list[Model | None]:
        """The key's side of the split, or without a key the heaviest; the fallbacks; the rest."""

        def order(name: str, route: RouteSpec) -> list[str]:
            first, *others = _ranked(name, route.models, key)
            return [first, *route.fallback, *others]

        return list(map(self._find, leaves(self.specs, name, order)))


def _distinct(found: Iterable[Model | None]) -> list[Model]:
    return list(dict.fromkeys(filter(None, found)))  # an alias may repeat a model


def _ranked(route: str, weights: Mapping[str, float], key: bytes | None) -> list[str]:
    """Each member draws an exponential wait, at its weight's rate. The shortest wins."""

    def log_wait(member: str) -> float:
        if key is None:
            return -weights[member]
        digest = hashlib.blake2b(f"{route} {member} ".encode() + key, digest_size=6).digest()
        uniform = (int.from_bytes(digest) + 0.5) / 2**48
        return math.log(-math.log(uniform)) - math.log(weights[member])

    return sorted((member for member in weights if weights[member]), key=log_wait)


class Routing:
    """One request's way through a route's models."""

    def __init__(
        self, route: str, models: Sequence[Model | None], caller: Caller, counts: RouteCounts
    ) -> None:
        self.route = route
        self.model: Model | None = None  # that is being tried
        self.deadline: float | None = None  # as its first model set it
        self.model_error: FleetError | None = None  # the latest; no other error makes it fall back
        self._first_choice, self._untried = models[0], _distinct(models)
        self._refusals: list[tuple[Model, FleetError]] = []
        self._caller, self._counts = caller, counts

    def choose(self, starts_idle: bool) -> Model:
        """The model to try now: the first with a replica, or else the first that may get one."""
        if self.model is None:
            usable = [model for model in self._untried if not model.link.has_failed]
            if not usable:
                raise self._last_word()
            self.model = next((model for model in usable if model.link.replicas), usable[0])
            self._untried.remove(self.model)
            if starts_idle and usable[0] is not self.model:
                usable[0].link.start_replica(self._caller.is_background)
        return self.model

    def has_ready_model(self) -> bool:
        """Whether another could take the request now."""
        return not self._caller.has_output and any(each.link.replicas for each in self._untried)

    def fall_back(self, error: FleetError) -> bool:
        """Whether the request should be answered anew, by the model that `choose` gives next."""
        if self.model is None or error is not self.model_error:
            return False
        if self._caller.has_output or not _is_the_models_fault(error):
            return False
        if _is_too_long(error):  # no model is started only to say the same
            tokens = self.model.plan.share.max_context
            self._untried = [
                each
                for each in self._untried
                if each.link.replicas or each.plan.share.max_context > tokens
            ]
        self._refusals.append((self.model, error))
        self.model = None
        return True

    def count(self) -> None:
        """Once the request has ended."""
        caller = self._caller
        answered = self.model if caller.has_output else None
        has_fallen_back = answered is not None and answered is not self._first_choice
        counts = {
            **caller.counts,
            "requests": 1,
            "errors": int(caller.failed),
            "fallbacks": int(has_fallen_back),
        }
        model = answered.name if answered else ""
        for counter in ROUTE_COUNTERS:
            if amount := counts.get(counter):
                self._counts[RouteKey(self.route, model, caller.client.name, counter)] += amount
        self.model_error, self._refusals = None, []  # their tracebacks hold the request's body

    def _last_word(self) -> FleetError:
        """Whatever may pass comes before a lack of context, so that the client tries again."""
        passing = [(model, error) for model, error in self._refusals if not _is_too_long(error)]
        if self._refusals and not passing:
            return max(self._refusals, key=lambda each: each[0].plan.share.max_context)[1]
        message = f"no model of route '{self.route}' can take the request"
        causes = [str(e) for model, e in passing if self._caller.may_see(model.name, model.aliases)]
        is_full = any(isinstance(error, Overloaded) for _, error in passing)
        return (Overloaded if is_full else Unavailable)("; ".join([message, *causes]))


def _is_the_models_fault(error: FleetError) -> bool:
    if isinstance(error, RateLimited | KillsReplicas):
        return False
    return isinstance(error, Unavailable | Overloaded | AdapterRefused) or _is_too_long(error)


def _is_too_long(error: FleetError) -> bool:
    return isinstance(error, InvalidRequest) and error.code == "context_length_exceeded"
