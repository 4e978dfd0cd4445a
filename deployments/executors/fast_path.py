"""Chooses the runner that serves: on a GPU, the fastest that passes a trial against the plain one.

In order: Triton kernels with CUDA graphs, Triton kernels alone, plain torch. The fused norms and
the sampler's kernel are tried apart, and a failure there loses only that part.
"""

import gc
import logging
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial

import torch
from torch import nn

from deployments.engine.distribution import sort_nucleus
from deployments.engine.interfaces import Chunk, Runner
from deployments.executors.crash_guard import CrashedBefore, DeviceLost, crash_guard
from deployments.executors.cuda_setup import disable_cudnn_attention
from deployments.executors.fused_norms import fuse_norms
from deployments.executors.quantization import use_triton_kernels
from deployments.executors.runner import Forward, PagedRunner
from deployments.executors.trial import KernelReport, mismatch
from deployments.protocol.budgets import graph_rows
from deployments.protocol.specs import Share
from deployments.sizing import hardware

logger = logging.getLogger(__name__)

_TRIAL_TOKENS = 80  # in each sequence: more than one block of keys
_TRIAL_DECODES = (3, 1, 1, 1, 1)  # the chunks that follow the prompt: a draft, then single tokens
_TRIAL_VOCAB = 20_480  # more than two of the sampler's blocks


def serving_runner(
    forward: Forward,
    vocab_size: int,
    share: Share,
    name: str,
    cpu_report: KernelReport | None = None,
    model: nn.Module | None = None,
) -> tuple[PagedRunner, KernelReport]:
    """The runner, and which kernels it runs. On a CPU that is the caller's `cpu_report`.

    `name` tells this model's trial from others. `model` has the layers that `forward` calls.
    """
    plain = PagedRunner(forward, vocab_size, share.kv_tokens, share.device, share.kernels)
    if share.device == "cpu":
        return plain, cpu_report or KernelReport("plain", None)
    disable_cudnn_attention()
    if share.kernels == "plain":
        return plain, KernelReport("plain", "the config says `kernels: plain`")
    if share.num_gpus > 1:
        return plain, KernelReport("plain", "the model is spread over several GPUs")
    return try_fast_path(forward, vocab_size, share, name, model)


def try_fast_path(
    forward: Forward, vocab_size: int, share: Share, name: str, model: nn.Module | None = None
) -> tuple[PagedRunner, KernelReport]:
    """Raises only if CUDA is left unusable. The next process then takes the plain path."""
    reason = hardware.triton_obstacle() if share.device == "cuda" else None
    if reason is None:
        try:
            with crash_guard(_identity(name, share)):
                fast, reason = _run_trials(forward, vocab_size, share, model)
            if fast:
                if reason:
                    logger.warning("%s runs with %s", name, reason)
                return fast, KernelReport("triton", reason)
        except CrashedBefore as error:
            reason = str(error)
        except OSError as error:
            reason = f"the trial cannot be recorded: {error}. XDG_CACHE_HOME moves the cache"
    logger.warning("%s runs on torch's slower kernels: %s", name, reason)
    use_triton_kernels(model, False)
    _free_cached_memory()
    plain = PagedRunner(forward, vocab_size, share.kv_tokens, share.device, "plain")
    return plain, KernelReport("plain", reason)


def _run_trials(
    forward: Forward, vocab_size: int, share: Share, model: nn.Module | None
) -> tuple[PagedRunner | None, str | None]:
    steps = _trial_steps(vocab_size, share)
    expected = _run(
        PagedRunner(forward, vocab_size, 2 * _TRIAL_TOKENS, share.device, "plain"), steps
    )

    def check(runner: Runner) -> str | None:
        pairs = zip(_run(runner, steps), expected, strict=True)
        return next(filter(None, (mismatch(*pair, exact=False) for pair in pairs)), None)

    try:
        from deployments.executors.triton_runner import TritonRunner  # late: it imports Triton
    except Exception as error:
        return None, f"Triton cannot be imported: {_describe(error)}"
    limits = share.max_concurrency, share.max_context
    fast = TritonRunner(forward, vocab_size, share.kv_tokens, share.device, *limits)
    use_triton_kernels(model, True)
    if fault := _fault_of(partial(check, fast), share):
        return None, f"the Triton kernels failed their trial: {fault}"
    lost, undo = [], ExitStack()
    fuse = partial(fuse_norms, model, undo)
    if fault := _fault_of(fuse, share) or _fault_of(partial(check, fast), share):
        undo.close()
        lost.append(f"no fused norms: {fault}")
    capture = partial(fast.capture, graph_rows(share.max_concurrency))
    if fault := _fault_of(capture, share) or _fault_of(partial(check, fast), share):
        fast.drop_graphs()
        _free_cached_memory()
        lost.append(f"no CUDA graphs: {fault}")
    if fault := _fault_of(partial(_try_nucleus_kernel, fast, share), share):
        lost.append(f"no kernel for top-p: {fault}")
    return fast, "; ".join(lost) or None


def _try_nucleus_kernel(runner: PagedRunner, share: Share) -> str | None:
    from deployments.kernels.cuda.nucleus import search_nucleus  # late: it imports Triton

    # Sums of these weights are exact in any order, so the cutoffs must be equal.
    steps = torch.randint(257, (3, _TRIAL_VOCAB), generator=torch.Generator().manual_seed(0))
    weights = steps / 256
    needed = torch.tensor([[0], [0.1], [0.9]]) * weights.sum(dim=1, keepdim=True)
    found = search_nucleus(weights.to(share.device), needed.to(share.device))
    if not found.cpu().equal(sort_nucleus(weights, needed)):
        return "its cutoffs were wrong in a trial"
    runner.search_nucleus = search_nucleus
    return None


def _trial_steps(vocab_size: int, share: Share) -> list[list[Chunk]]:
    """Prompts of two lengths, then decodes. None rewinds, so recurrent models can take it."""
    slots = min(2, share.max_concurrency, share.kv_tokens)
    longest = min(_TRIAL_TOKENS, share.max_context, share.kv_tokens // slots)
    generator = torch.Generator().manual_seed(0)
    steps: list[list[Chunk]] = [[] for _ in range(1 + len(_TRIAL_DECODES))]
    for slot in range(slots):
        length = max(1, longest // (1 + 2 * slot))
        text = torch.randint(vocab_size // 4, vocab_size // 2, (length,), generator=generator)
        start, prompt = 0, max(1, length - sum(_TRIAL_DECODES))
        for step, size in zip(steps, (prompt, *_TRIAL_DECODES), strict=True):
            if tokens := text[start : start + size].tolist():
                step.append(Chunk(slot, start, tokens, min(len(tokens), 8)))
            start += size
    return [step for step in steps if step]


def _run(runner: Runner, steps: list[list[Chunk]]) -> list[torch.Tensor]:
    """The logits of the prompts, and of the decodes: they take different variants of the kernel."""
    try:
        prompts, *decodes = (runner.forward(step).cpu() for step in steps)
        return [prompts, torch.cat(decodes)] if decodes else [prompts]
    finally:
        for chunk in steps[0]:
            runner.free(chunk.slot)


def _fault_of(attempt: Callable[[], str | None], share: Share) -> str | None:
    try:
        return attempt()
    except Exception as error:
        logger.debug("A trial raised", exc_info=True)
        fault = _describe(error)
    try:
        _probe_device(share)
    except Exception as error:
        raise DeviceLost(f"the trial of the Triton kernels left CUDA unusable: {fault}") from error
    return fault


def _probe_device(share: Share) -> None:
    """An illegal access breaks all later calls. A failed capture can break either of these."""
    _free_cached_memory()
    torch.rand(1, device=share.device).item()


def _free_cached_memory() -> None:
    gc.collect()
    torch.cuda.empty_cache()


def _describe(error: Exception) -> str:
    return " ".join(str(error).split())[:300] or type(error).__name__


def _identity(name: str, share: Share) -> list[object]:
    device = torch.cuda.get_device_name() if share.device == "cuda" else share.device
    return [name, share.dtype, device, str(torch.__version__), hardware.installed_version("triton")]
