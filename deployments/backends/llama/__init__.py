"""llama.cpp."""

import importlib
from typing import Any

__all__ = ["LlamaRunner", "load"]


def __getattr__(name: str) -> Any:
    """On demand, so that importing this package does not import llama.cpp."""
    if name not in __all__:
        raise AttributeError(f"module '{__name__}' has no attribute '{name}'")
    return getattr(importlib.import_module(f"{__name__}.generate"), name)
