"""What a file in `families/` exports."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from deployments.models.config import ConfigReader
from deployments.models.description import Description

Config = dict[str, Any]
Metadata = dict[str, Any]
"""A GGUF file's keys, without their architecture. A reader pops those that it applies."""


@dataclass(frozen=True)
class GgufForm:
    """How a family's GGUF files differ from Llama's, which `gguf.py` reads."""

    architecture: str
    names: Mapping[str, str] = field(default_factory=dict)  # GGUF's for a tensor, and ours
    config: Callable[[Metadata, Config], None] | None = None  # adds to the usual config
    layers: str = "layers"  # what the names of a layer's tensors start with


@dataclass(frozen=True)
class Family:
    model_types: tuple[str, ...]
    describe: Callable[[ConfigReader], Description]
    wrappers: tuple[str, ...] | None = ()
    """The multimodal types that add nothing to its text. None stands for all."""
    gguf: GgufForm | None = None  # of the first model type
