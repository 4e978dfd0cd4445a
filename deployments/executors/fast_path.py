"""Chooses the runner that serves: on a GPU, the fastest that matches the plain one at load.

In order: Triton attention with CUDA graphs, Triton attention alone, plain torch. Each fused kernel,
the adapters' and the sampler's are checked apart, and a failure there loses only that part.
"""

import logging
from dataclasses import replace
from functools import partial
from typing import Literal

import torch
from torch import nn

from deployments.engine.distribution import sort_nucleus
from deployments.engine.interfaces import Chunk
from deployments.engine.sequence_input import SequenceInput
from deployments.executors.cuda_setup import disable_cudnn_attention
from deployments.executors.device_check import Check, fault_on_device, free_cached_memory, guarded
from deployments.executors.eager import TorchExecutor
from deployments.executors.quantization import use_triton_kernels
from deployments.executors.runner import Forward, PagedRunner
from deployments.executors.verify import LONG_TOKENS, Reference, probe_texts
from deployments.protocol.budgets import graph_rows
from deployments.protocol.specs import Share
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
    # What the plan expected of the graphs is now found out.
    reasons = (each for each in execution.reasons if not each.startswith(NO_GRAPHS))
    execution = replace(execution, reasons=tuple(reasons))
    attempt = partial(_fastest, forward, vocab_size, share, model, execution.has_adapters)
    fast, reason = guarded(name, share, attempt)
    if fast:
        if reason:
            logger.warning("%s runs with %s", name, reason)
        return fast, execution.because(reason)
    logger.warning("%s runs on torch's slower kernels: %s", name, reason)
    use_triton_kernels(model, False)
    free_cached_memory()
    plain = PagedRunner(forward, vocab_size, share.kv_tokens, share.device, "plain")
    return plain, execution.on_torch(str(reason))


def _fastest(
    forward: Forward, vocab_size: int, share: Share, model: nn.Module | None, has_adapters: bool
) -> tuple[PagedRunner | None, str | None]:
    # Late: these import Triton.
    from deployments.executors.adapter_check import low_rank_fault
    from deployments.executors.fusion import fuse_layers
    from deployments.executors.triton_runner import TritonRunner

    reference = _plain_reference(forward, vocab_size, share)
    limits = share.max_concurrency, share.max_context
    fast = TritonRunner(forward, vocab_size, share.kv_tokens, share.device, *limits)
    use_triton_kernels(model, True)
    check = partial(reference.fault, fast)
    if fault := fault_on_device(check, share):
        return None, f"the Triton kernels failed their check: {fault}"
    lost = fuse_layers(model, check, share)
    graph_checks: list[Check] = [partial(fast.capture, graph_rows(share.max_concurrency)), check]
    if has_adapters and isinstance(model, TorchExecutor):
        if fault := fault_on_device(partial(low_rank_fault, model), share):
            lost.append(f"no kernel for adapters: {fault}")
        else:  # their steps have graphs of their own, tried with an adapter that changes nothing
            fast.gathers_adapters = True
            graph_checks.append(partial(check, SequenceInput(adapter=model.adapter_of([]))))
    if fault := next(filter(None, (fault_on_device(each, share) for each in graph_checks)), None):
        fast.drop_graphs()
        free_cached_memory()
        lost.append(f"{NO_GRAPHS}: {fault}")
    if fault := fault_on_device(partial(_try_nucleus_kernel, fast, share), share):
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
