"""Reads what a model's files say of its vision tower, without any weights."""

import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from typing import Any

from deployments.errors import LoadError
from deployments.files.model_config import TOWER, Config, text_config
from deployments.files.sources import Source
from deployments.files.tensor_headers import TensorInfo, has_shape
from deployments.models.description import Inexact, require, stored_shapes
from deployments.models.registry import own_name
from deployments.models.tower import Tower
from deployments.models.tower_families import describe_tower

TOWER_TENSOR = re.compile(rf"(model\.)?{TOWER.pattern}\.")
FLOATS = ("F64", "F32", "F16", "BF16")

_PROCESSOR, _IMAGE_PROCESSOR = "processor_config.json", "preprocessor_config.json"


@dataclass(frozen=True)
class TowerShape:
    parameters: int = 0  # with those of an audio tower, if it has one
    description: Tower | None = field(default=None, compare=False, repr=False)
    undescribed: str | None = None  # why there is none


def read_tower_shape(
    source: Source, files: Collection[str], config: Config, tensors: Mapping[str, TensorInfo]
) -> TowerShape | None:
    """None for a model without one. `tensors` is empty if the headers could not be read."""
    if not config.get("vision_config"):
        return None
    own = {own_name(name): info for name, info in tensors.items() if TOWER_TENSOR.match(name)}
    parameters = sum(info.elements for info in own.values())
    try:
        tower = describe_tower(config, text_config(config), _processor_settings(source, files))
        for name, shape in stored_shapes(tower).items() if tensors else ():
            is_float = name in own and own[name].dtype in FLOATS
            require(is_float, f"its files have no {name} in floats")
            require(has_shape(own[name].shape, shape), f"its {name} has another shape than {shape}")
    except Inexact as reason:
        return TowerShape(parameters, undescribed=str(reason))
    return TowerShape(parameters or tower.parameters, tower)


def _processor_settings(source: Source, files: Collection[str]) -> Mapping[str, Any]:
    try:
        nested = _PROCESSOR in files and source.read_json(_PROCESSOR).get("image_processor")
        require(nested or _IMAGE_PROCESSOR in files, f"it has no {_IMAGE_PROCESSOR}")
        return nested or source.read_json(_IMAGE_PROCESSOR)
    except LoadError as error:
        if error.transient:
            raise
        raise Inexact("its image processor's settings are damaged") from error
