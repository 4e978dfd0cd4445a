"""`args.routes`: their settings, and the checks that a plan makes of them."""

import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from graphlib import CycleError, TopologicalSorter
from pathlib import Path
from typing import Annotated, Any

from pydantic import BeforeValidator, NonNegativeFloat, field_validator

from deployments.protocol.settings import Settings
from deployments.protocol.specs import ALIAS, ALIAS_RULE, EmbeddingSpec, ModelSpec

_Weights = dict[str, NonNegativeFloat]
_POOLING_ARGS = ("pooler_config", "hf_overrides")  # of vLLM


def _equal_weights(models: Any) -> Any:
    is_list = isinstance(models, list) and all(isinstance(name, str) for name in models)
    return dict.fromkeys(models, 1) if is_list else models


class RouteSpec(Settings):
    """A name that stands for several models of one kind."""

    models: Annotated[
        _Weights, BeforeValidator(_equal_weights, json_schema_input_type=_Weights | list[str])
    ]
    """Weights, by the name of a model, alias, adapter or route. A list gives equal weights."""
    fallback: tuple[str, ...] = ()
    """Where a request goes, in order, when its model is down, full or too short of context."""

    @field_validator("models")
    @classmethod
    def _check_weights(cls, weights: dict[str, float]) -> dict[str, float]:
        if not any(weights.values()):
            raise ValueError("needs a model with a weight above 0")
        return weights

    @property
    def members(self) -> list[str]:
        return [*self.models, *self.fallback]


def leaves(
    routes: Mapping[str, RouteSpec],
    name: str,
    order: Callable[[str, RouteSpec], Iterable[str]] = lambda _, route: route.members,
) -> Iterator[str]:
    """A route's members, each once and in `order`, with those of a nested route in its place."""
    todo, seen = [name], set()
    while todo:
        if (each := todo.pop()) not in seen:
            seen.add(each)
            if each in routes:
                todo += reversed(list(order(each, routes[each])))
            else:
                yield each


def check_routes(
    routes: Mapping[str, RouteSpec], models: Mapping[str, ModelSpec], reads_folders: bool = False
) -> None:
    """Raises ValueError. Any name may be that of an adapter in a folder that is not read."""
    if not routes:
        return
    owners, has_unread_folder = _owners(models, reads_folders)
    for name, route in routes.items():
        if not re.fullmatch(ALIAS, name, re.ASCII):
            raise ValueError(f"the name '{name}' {ALIAS_RULE}")
        if name in owners:
            raise ValueError(f"the name '{name}' is taken by the model '{owners[name]}'")
        for member in route.members:
            if not (member in owners or member in routes or has_unread_folder):
                raise ValueError(
                    f"'{name}' names '{member}', which is no model, alias, adapter or route. "
                    f"The models are: {', '.join(models)}"
                )
    try:
        TopologicalSorter({name: route.members for name, route in routes.items()}).prepare()
    except CycleError as error:
        raise ValueError(f"they form a cycle: {' -> '.join(reversed(error.args[1]))}") from None
    for name in routes:
        _check_alike(name, {n: models[owners[n]] for n in leaves(routes, name) if n in owners})


def _owners(models: Mapping[str, ModelSpec], reads_folders: bool) -> tuple[dict[str, str], bool]:
    """The model behind each name, and whether a folder of adapters may hold more names."""
    owners: dict[str, str] = {}
    has_unread_folder = False
    for name, spec in models.items():
        adapters: Iterable[str] | None = spec.adapters or ()
        if isinstance(adapters, str):
            adapters = _names_in(adapters) if reads_folders else None
        has_unread_folder |= adapters is None
        owners = dict.fromkeys(adapters or (), name) | owners  # the config's own names win
        owners |= dict.fromkeys((name, *spec.aliases), name)
    return owners, has_unread_folder


def _names_in(folder: str) -> list[str] | None:
    with suppress(OSError):  # it may be on the cluster's nodes only
        return [each.name for each in Path(folder).expanduser().iterdir() if each.is_dir()]
    return None


def _check_alike(route: str, members: Mapping[str, ModelSpec]) -> None:
    names = list(members)
    for name in names[1:]:
        first, other = members[names[0]], members[name]
        if first.kind != other.kind:
            raise ValueError(
                f"'{route}' mixes kinds: '{names[0]}' is of kind {first.kind}, and '{name}' of "
                f"kind {other.kind}"
            )
        if isinstance(first, EmbeddingSpec) and isinstance(other, EmbeddingSpec):
            ours, theirs = _vector_space(first), _vector_space(other)
            if key := next((key for key in ours if ours[key] != theirs[key]), None):
                raise ValueError(
                    f"'{route}' mixes embedders whose vectors cannot be compared: '{names[0]}' "
                    f"and '{name}' differ in `{key}`"
                )


def _vector_space(spec: EmbeddingSpec) -> dict[str, object]:
    """Backends, dtypes and quantizations only round the same vectors differently."""
    return {
        "source": Path(spec.source).expanduser(),
        "revision": spec.revision or "main",
        "prompts": spec.prompts or {},
        "engine_args": [spec.engine_args.get(key) for key in _POOLING_ARGS],
    }
