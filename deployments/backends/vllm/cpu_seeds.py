"""Keeps a seeded request whose prefill is split from ending vLLM's engine on a CPU.

vLLM samples a token after every prefill chunk, discards it, and winds the request's generator back
with `set_offset`, which only CUDA generators have. Here such a chunk draws from a scratch generator
instead. Importing this module in vLLM's worker, as its `worker_extension_cls`, applies the patch.
A replica's warm-up runs it, so a vLLM whose private names have changed fails the load.
"""

import pkgutil
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import wraps
from typing import Any

import torch

from deployments.backends.vllm.parent_watchdog import ParentWatchdog
from deployments.errors import LoadError

_RUNNER = "vllm.v1.worker.cpu_model_runner:CPUModelRunner"


class CpuWorkerExtension(ParentWatchdog):
    """Mixed into vLLM's worker, to which it adds nothing."""


class _ScratchGenerator(torch.Generator):
    def get_offset(self) -> int:
        return 0

    def set_offset(self, offset: int) -> torch.Generator:
        return self


def patch_runner(runner_class: Any) -> None:
    for name in ("_sample", "_bookkeeping_sync"):
        with _private_names():
            setattr(runner_class, name, _with_scratch_generators(getattr(runner_class, name)))


@contextmanager
def _private_names() -> Iterator[None]:
    try:
        yield
    except (ImportError, AttributeError) as error:
        raise LoadError(
            f"this vLLM's CPU runner is not the one that Fleetserve patches for seeds ({error}). "
            "Install the version that the `vllm` extra names, or choose another backend"
        ) from error


def _with_scratch_generators(method: Callable[..., Any]) -> Callable[..., Any]:
    @wraps(method)
    def patched(runner: Any, *args: Any, **kwargs: Any) -> Any:
        with _private_names():
            generators, discarded = runner.input_batch.generators, runner.discard_request_mask.np
        real = {row: generator for row, generator in generators.items() if discarded[row]}
        generators.update({row: _ScratchGenerator() for row in real})
        try:
            return method(runner, *args, **kwargs)
        finally:
            generators.update(real)

    return patched


if "vllm" in sys.modules:
    with _private_names():
        patch_runner(pkgutil.resolve_name(_RUNNER))
