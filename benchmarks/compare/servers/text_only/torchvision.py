"""A stand-in for torchvision, whose wheels on PyPI do not import beside a CPU build of torch.

vLLM's Qwen3.5 imports an image processor, which a model without a vision tower never calls.
"""

import sys
from types import ModuleType
from typing import Any
from unittest.mock import MagicMock

__version__ = "0.28.0"
__path__: list[str] = []


def __getattr__(name: str) -> Any:
    if name.startswith("__"):
        raise AttributeError(name)
    return MagicMock(name=name)


for _name in (
    "io",
    "transforms",
    "transforms.functional",
    "transforms.v2",
    "transforms.v2.functional",
):
    _module = sys.modules[f"{__name__}.{_name}"] = ModuleType(f"{__name__}.{_name}")
    vars(_module).update(__getattr__=__getattr__, __path__=[])
