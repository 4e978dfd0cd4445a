"""Runs the check of a GPU's fast path, so that neither a fault nor a crash stops the model."""

import gc
from collections.abc import Callable
from operator import call
from typing import TypeVar

import torch

from deployments.executors.crash_guard import CrashedBefore, DeviceLost, crash_guard
from deployments.executors.verify import fault_of
from deployments.files.packages import installed_version
from deployments.protocol.specs import Share
from deployments.sizing import hardware

Fast = TypeVar("Fast")

Check = Callable[[], str | None]
"""Returns a fault, or None."""


def guarded(
    name: str, share: Share, attempt: Callable[[], tuple[Fast | None, str | None]]
) -> tuple[Fast | None, str | None]:
    """What `attempt` gives: the fast path and what that lost, or None and the reason.

    Raises only if CUDA is left unusable. The next process then does not attempt it.
    """
    if share.device == "cuda" and (obstacle := hardware.triton_obstacle()):
        return None, obstacle
    try:
        with crash_guard(_identity(name, share)):
            try:
                import triton  # noqa: F401
            except Exception as error:  # whatever its native libraries raise
                return None, f"Triton cannot be imported: {error}"
            return attempt()
    except CrashedBefore as error:
        return None, str(error)
    except OSError as error:
        return None, f"the check cannot be recorded: {error}. XDG_CACHE_HOME moves the cache"


def fault_on_device(check: Check, share: Share) -> str | None:
    """What the check returns or raises."""
    if (fault := fault_of(call, check)) and fault_of(_probe_device, share):
        raise DeviceLost(f"the check of the Triton kernels left CUDA unusable: {fault}")
    return fault


def free_cached_memory() -> None:
    gc.collect()
    torch.cuda.empty_cache()


def _probe_device(share: Share) -> None:
    """An illegal access breaks all later calls. A failed capture can break either of these."""
    free_cached_memory()
    torch.rand(1, device=share.device).item()


def _identity(name: str, share: Share) -> list[object]:
    device = torch.cuda.get_device_name() if share.device == "cuda" else share.device
    return [name, share.dtype, device, str(torch.__version__), installed_version("triton")]
