"""From a description's checkpoint to its executor, and on to its runner or its pooled model."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace

import torch

from deployments.adapters.base import AdapterBase
from deployments.adapters.loader import AdapterHost
from deployments.engine.interfaces import Runner, prefill_tokens
from deployments.executors.checkpoint import Checkpoint
from deployments.executors.compiled import CompiledExecutor
from deployments.executors.device_check import guarded
from deployments.executors.eager import TorchExecutor
from deployments.executors.executor import Executor
from deployments.executors.fast_path import serving_runner
from deployments.executors.long_rope import SharedLongRopeRunner
from deployments.executors.packed_linear import Packer, new_packer
from deployments.executors.pooled import PooledModel
from deployments.executors.runner import PagedRunner
from deployments.executors.states import HybridRunner
from deployments.executors.verify import Reference, mismatch, probe_batch, verify
from deployments.executors.weight_memory import Held
from deployments.models.description import Experts, Inexact, require
from deployments.models.sample import sample
from deployments.protocol.specs import Share, TextSpec
from deployments.sizing.adapter_memory import pool_bytes
from deployments.sizing.execution import Execution
from deployments.sizing.model_shape import ModelShape


@dataclass(frozen=True)
class Served:
    runner: Runner
    execution: Execution
    held: Callable[[], Iterable[Held]]
    batching_obstacle: str | None = None
    executor: Executor | None = None  # None on transformers' modules

    def adapter_host(self, spec: TextSpec, shape: ModelShape, share: Share) -> AdapterHost | None:
        if (executor := self.executor) is None:
            return None
        return AdapterHost(
            AdapterBase(spec, executor.description),
            pool_bytes(spec, shape, share),
            executor.adapter_bytes,
            lambda lora, _: executor.load_adapter(lora),
        )


@torch.inference_mode()
def verified_packer(checkpoint: Checkpoint) -> tuple[Packer | None, str | None]:
    """A packer with which the C executor matches the torch one, on a sample of the model."""
    description = sample(checkpoint.description, checkpoint.reader.format_of)
    small = replace(checkpoint, description=description)
    texts, batch = probe_batch(description.embedding)
    plain = TorchExecutor(small, expands=True)
    expected = plain(batch) if description.lm_head else plain.hidden(batch)
    # Integer products round their input, and rounding may send a token to another expert.
    is_exact = checkpoint.dtype is torch.float32 and plain.has_float_weights
    is_exact = is_exact and not description.bodies(Experts)

    def fault(packer: Packer) -> str | None:
        fast = CompiledExecutor(small, Packer(packer.kernels, packer.dot_products), len(texts))
        if not description.lm_head:
            return mismatch(fast.hidden(batch), expected, is_exact, "states")
        reference = Reference(texts, expected.split([*map(len, texts)]), is_exact)
        return reference.fault(PagedRunner(fast, reference.vocab_size, reference.tokens, "cpu"))

    best = new_packer(checkpoint.dtype)
    return verify([best, Packer(best.kernels)] if best.dot_products else [best], fault)


def pooled_model(
    checkpoint: Checkpoint, share: Share, execution: Execution, name: str
) -> tuple[PooledModel, str | None]:
    """The model without its head, and what it lost in its check. Raises Inexact if it failed."""
    headless = replace(checkpoint, description=checkpoint.description.with_head("none"))
    if execution.layers == "c":
        packer, fault = verified_packer(checkpoint)
        if not packer:
            raise Inexact(f"the C executor failed: {fault}")
        return PooledModel(CompiledExecutor(headless, packer)), None

    executor = TorchExecutor(headless, share.device)

    def attempt() -> tuple[PooledModel | None, str | None]:
        from deployments.executors.triton_pooled import checked_model  # late: it imports Triton

        return checked_model(executor, share)

    model, reason = guarded(name, share, attempt)
    if not model:
        raise Inexact(reason)
    return model, reason


def described_runner(
    checkpoint: Checkpoint, share: Share, execution: Execution, name: str, snapshots: int = 0
) -> Served:
    """`snapshots` is how many recurrent states it keeps besides those of the running sequences.

    Raises Inexact if the C executor fails its check, on weights that only it can hold.
    """
    description, slots = checkpoint.description, share.max_concurrency + snapshots
    assert description.lm_head
    packer, fault = verified_packer(checkpoint) if execution.layers == "c" else (None, None)
    executor: Executor
    if packer:
        executor = CompiledExecutor(checkpoint, packer, slots)
    else:
        if fault:
            require(not checkpoint.reader.is_quantized, f"the C executor failed: {fault}")
            execution = execution.on_torch(f"the C executor failed: {fault}")
        executor = TorchExecutor(checkpoint, share.device, slots)
    vocab_size = description.lm_head.outputs
    paged, execution = serving_runner(executor, vocab_size, share, name, execution, executor)
    paged.takes_embeddings = True
    runner: Runner = paged
    if description.is_recurrent:
        runner = HybridRunner(paged, executor.states, snapshots)
    elif share.max_context > (description.short_tokens or share.max_context):
        runner = SharedLongRopeRunner(paged, executor, prefill_tokens(share))
    return Served(runner, execution, executor.held, executor=executor)
