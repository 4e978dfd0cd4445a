"""Chooses the runner that serves: on a GPU, the fastest that matches the plain one at load.

In order: Triton kernels with CUDA graphs, Triton kernels alone, plain torch. The fused norms and
the sampler's kernel are checked apart, and a failure there loses only that part.
"""

import gc
import logging
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from operator import call
from typing import Literal

import torch
from torch import nn

from deployments.engine.distribution import sort_nucleus
from deployments.engine.interfaces import Chunk
from deployments.executors.crash_guard import CrashedBefore, DeviceLost, crash_guard
from deployments.executors.cuda_setup import disable_cudnn_attention
from deployments.executors.fused_norms import fuse_norms
from deployments.executors.quantization import use_triton_kernels
from deployments.executors.runner import Forward, PagedRunner
from deployments.executors.verify import LONG_TOKENS, Reference, fault_of, probe_texts
from deployments.protocol.budgets import graph_rows
from deployments.protocol.specs import Share
from deployments.sizing import hardware
from deployments.sizing.execution import NO_GRAPHS, Execution

logger = logging.getLogger(__name__)

_NUCLEUS_VOCAB = 20_480  # more than two of the sampler's blocks


def serving_runner(
    forward: Forward,
    vocab_size: int,
    share: Share,
    name: str,
    execution: Execution,
    model: nn.Module | None = None,
) -> tuple[PagedRunner, Execution]:
    """`name` tells this model's check from others. `model` has the layers that `forward` calls."""
    if share.device != "cpu":
        disable_cudnn_attention()
    if execution.attention == "triton":
        return try_fast_path(forward, vocab_size, share, name, execution, model)
    kernels: Literal["auto", "plain"] = "auto" if execution.attention == "c" else "plain"
    return PagedRunner(forward, vocab_size, share.kv_tokens, share.device, kernels), execution


def try_fast_path(
    forward: Forward,
    vocab_size: int,
    share: Share,
    name: str,
    execution: Execution,
    model: nn.Module | None = None,
) -> tuple[PagedRunner, Execution]:
    """Raises only if CUDA is left unusable. The next process then takes the plain path."""
    reason = hardware.triton_obstacle() if share.device == "cuda" else None
    # What the plan expected of the graphs is now found out.
    reasons = (each for each in execution.reasons if not each.startswith(NO_GRAPHS))
    execution = replace(execution, reasons=tuple(reasons))
    if reason is None:
        try:
            with crash_guard(_identity(name, share)):
                fast, reason = _fastest(forward, vocab_size, share, model)
            if fast:
                if reason:
                    logger.warning("%s runs with %s", name, reason)
                return fast, execution.because(reason)
        except CrashedBefore as error:
            reason = str(error)
        except OSError as error:
            reason = f"the check cannot be recorded: {error}. XDG_CACHE_HOME moves the cache"
    logger.warning("%s runs on torch's slower kernels: %s", name, reason)
    use_triton_kernels(model, False)
    _free_cached_memory()
    plain = PagedRunner(forward, vocab_size, share.kv_tokens, share.device, "plain")
    return plain, execution.on_torch(str(reason))


def _fastest(
    forward: Forward, vocab_size: int, share: Share, model: nn.Module | None
) -> tuple[PagedRunner | None, str | None]:
    reference = _plain_reference(forward, vocab_size, share)
    try:
        from deployments.executors.triton_runner import TritonRunner  # late: it imports Triton
    except Exception as error:  # whatever its native libraries raise
        return None, f"Triton cannot be imported: {error}"
    limits = share.max_concurrency, share.max_context
    fast = TritonRunner(forward, vocab_size, share.kv_tokens, share.device, *limits)
    use_triton_kernels(model, True)
    check = partial(_fault_on_device, partial(reference.fault, fast), share)
    if fault := check():
        return None, f"the Triton kernels failed their check: {fault}"
    lost, undo = [], ExitStack()
    if fault := _fault_on_device(partial(fuse_norms, model, undo), share) or check():
        undo.close()
        lost.append(f"no fused norms: {fault}")
    capture = partial(fast.capture, graph_rows(share.max_concurrency))
    if fault := _fault_on_device(capture, share) or check():
        fast.drop_graphs()
        _free_cached_memory()
        lost.append(f"{NO_GRAPHS}: {fault}")
    if fault := _fault_on_device(partial(_try_nucleus_kernel, fast, share), share):
        lost.append(f"no kernel for top-p: {fault}")
    return fast, "; ".join(lost) or None


def _plain_reference(forward: Forward, vocab_size: int, share: Share) -> Reference:
    slots = min(2, share.max_concurrency, share.kv_tokens)
    longest = min(LONG_TOKENS, share.max_context, share.kv_tokens // slots)
    texts = probe_texts(vocab_size, [max(1, longest // (1 + 2 * slot)) for slot in range(slots)])
    plain = PagedRunner(forward, vocab_size, longest, share.device, "plain")
    logits = (plain.forward([Chunk(0, 0, text, len(text))]) for text in texts)
    return Reference(texts, logits, exact=False)


def _try_nucleus_kernel(runner: PagedRunner, share: Share) -> str | None:
    from deployments.kernels.cuda.nucleus import search_nucleus  # late: it imports Triton

    # Sums of these weights are exact in any order, so the cutoffs must be equal.
    steps = torch.randint(257, (3, _NUCLEUS_VOCAB), generator=torch.Generator().manual_seed(0))
    weights = steps / 256
    needed = torch.tensor([[0], [0.1], [0.9]]) * weights.sum(dim=1, keepdim=True)
    found = search_nucleus(weights.to(share.device), needed.to(share.device))
    if not found.cpu().equal(sort_nucleus(weights, needed)):
        return "its cutoffs were wrong in the check at load"
    runner.search_nucleus = search_nucleus
    return None


def _fault_on_device(attempt: Callable[[], str | None], share: Share) -> str | None:
    if (fault := fault_of(call, attempt)) and fault_of(_probe_device, share):
        raise DeviceLost(f"the check of the Triton kernels left CUDA unusable: {fault}")
    return fault


def _probe_device(share: Share) -> None:
    """An illegal access breaks all later calls. A failed capture can break either of these."""
    _free_cached_memory()
    torch.rand(1, device=share.device).item()


def _free_cached_memory() -> None:
    gc.collect()
    torch.cuda.empty_cache()


def _identity(name: str, share: Share) -> list[object]:
    device = torch.cuda.get_device_name() if share.device == "cuda" else share.device
    return [name, share.dtype, device, str(torch.__version__), hardware.installed_version("triton")]
