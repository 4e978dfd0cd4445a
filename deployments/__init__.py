"""The side of Fleetserve that knows models. `LLM` runs one of them in this process."""

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from deployments.llm import LLM, Generation

__all__ = ["LLM", "Generation"]


def __getattr__(name: str) -> Any:
    if name not in __all__:
        raise AttributeError(f"module 'deployments' has no attribute '{name}'")
    from deployments import llm  # only on demand: every process imports this package

    return getattr(llm, name)
