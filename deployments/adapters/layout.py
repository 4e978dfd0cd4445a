"""Matches an adapter's tensors with its config and its base model's modules. None is dropped."""

import re
from collections.abc import Mapping
from dataclasses import dataclass

from deployments.adapters.modules import HEAD, Module, module_name
from deployments.adapters.peft_config import OWN_MODEL, LoraConfig
from deployments.errors import LoadError
from deployments.files.model_config import TOWER
from deployments.files.names import ADAPTER_CONFIG
from deployments.models.registry import own_name

Shapes = Mapping[str, tuple[int, ...]]

ITS_OWN_BASE = "List it under the model that it was trained on"
_PREFIX = "base_model.model."
_FACTOR = re.compile(r"(.+)\.lora_(?:(A|B)\.weight|embedding_(A|B))")
_WHOLE = re.compile(r"(.+?)(?:\.base_layer)?\.weight")


@dataclass(frozen=True)
class Update:
    """A module's output gains scale × B A x."""

    name: str  # in the model that it was trained on
    module: Module
    a: str  # the tensors' names
    b: str
    rank: int
    scale: float


@dataclass(frozen=True)
class Layout:
    updates: tuple[Update, ...]
    saved_whole: Mapping[str, str]  # an embedding or a head that peft saved too, by its own name
    adapts_tower: bool  # so it is for text alone


def match_layout(
    config: LoraConfig, shapes: Shapes, modules: Mapping[str, Module], unused: tuple[str, ...]
) -> Layout:
    """The base model never runs the modules that start with `unused`. Raises LoadError."""
    factors: dict[str, dict[str, str]] = {}
    saved_whole, adapts_tower = {}, False
    for key in shapes:
        name = key.removeprefix(_PREFIX)
        if TOWER.search(name):
            adapts_tower = True
        elif own_name(name).startswith(unused):
            continue
        elif found := _FACTOR.fullmatch(name):
            factors.setdefault(found[1], {})[found[2] or found[3]] = key
        else:
            saved_whole[_whole_table(name, shapes[key], modules)] = key
    if not factors:
        raise LoadError("its weights have no LoRA for the language model")
    updates = tuple(_update(name, keys, config, shapes, modules) for name, keys in factors.items())
    _check_none_missing(config, updates, modules)
    return Layout(updates, saved_whole, adapts_tower)


def _whole_table(name: str, shape: tuple[int, ...], modules: Mapping[str, Module]) -> str:
    own = own_name(found[1]) if (found := _WHOLE.fullmatch(name)) else ""
    if own not in modules or not (own == HEAD or modules[own].is_table):
        raise LoadError(f"its weights have {name}, which cannot run unmerged. {OWN_MODEL}")
    if sorted(shape) != sorted((modules[own].inputs, modules[own].outputs)):
        raise LoadError(f"its {own} has other tokens than the base model's. {OWN_MODEL}")
    return own


def _update(
    name: str,
    keys: Mapping[str, str],
    config: LoraConfig,
    shapes: Shapes,
    modules: Mapping[str, Module],
) -> Update:
    if missing := {"A", "B"} - keys.keys():
        raise LoadError(f"its weights are damaged: {name} has no lora_{missing.pop()}")
    a, b = shapes[keys["A"]], shapes[keys["B"]]
    # peft wraps the experts once for each of their parameters, and does not record which.
    name = name.removesuffix(".base_layer")
    names = [f"{name}.gate_up_proj", f"{name}.down_proj"] if name.endswith(".experts") else [name]
    known = {each: modules[module_name(each)] for each in names if module_name(each) in modules}
    if not known:
        raise LoadError(f"it adapts {name}, which this model lacks as it is stored. {ITS_OWN_BASE}")
    sides = a[1:] + b[:1] if len(a) == len(b) == 2 else ()
    fitting = [each for each, m in known.items() if sides == (m.inputs, m.outputs)]
    if not fitting:
        module = next(iter(known.values()))
        raise LoadError(
            f"it is for another base model: its {name} has factors of {b} and {a}, and this "
            f"model's has the shape {module.outputs, module.inputs}. {ITS_OWN_BASE}"
        )
    name, module = fitting[0], known[fitting[0]]
    named = f"{name}.weight" if config.targets_parameter(f"{name}.weight") else name
    if config.targets_module(name) is False and not config.targets_parameter(named):
        raise LoadError(f"its weights adapt {name}, which {ADAPTER_CONFIG} does not name")
    if not a[0] == b[1] == (rank := config.rank(named)) * module.experts:
        raise LoadError(
            f"{ADAPTER_CONFIG} gives {name} the rank {rank}, and its weights have "
            f"{a[0] // module.experts}. Use the config that they were saved with"
        )
    return Update(name, module, keys["A"], keys["B"], rank, config.scale(named))


def _check_none_missing(
    config: LoraConfig, updates: tuple[Update, ...], modules: Mapping[str, Module]
) -> None:
    """peft would run a module that the config names and the weights lack as it was initialised."""
    adapted = {module_name(each.name): each.name for each in updates}
    layer = next((own for own in adapted if re.match(r"\w+\.\d+\.", own)), None)
    prefix = adapted[layer].removesuffix(layer) if layer else ""
    for own in modules if layer and adapted[layer].endswith(layer) else ():
        is_in_layer = re.match(r"\w+\.\d+\.", own) and ".experts." not in own
        if is_in_layer and own not in adapted and config.targets_module(prefix + own):
            raise LoadError(f"its weights lack {prefix}{own}, which {ADAPTER_CONFIG} names")
