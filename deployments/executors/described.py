"""From a description's checkpoint to its executor, and for generation to its runner."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
import torch

from deployments.adapters.base import AdapterBase
from deployments.adapters.loader import AdapterHost
from deployments.engine.interfaces import STEP_TOKENS, Runner
from deployments.engine.longrope import LongRopeRunner
from deployments.executors.batch import whole_batch
from deployments.executors.checkpoint import Checkpoint
from deployments.executors.compiled import CompiledExecutor
from deployments.executors.eager import TorchExecutor
from deployments.executors.executor import Executor
from deployments.executors.fast_path import serving_runner
from deployments.executors.packed_linear import Packer, new_packer
from deployments.executors.runner import PagedRunner
from deployments.executors.states import HybridRunner
from deployments.executors.verify import (
    LONG_TOKENS,
    SHORT_TOKENS,
    Reference,
    mismatch,
    probe_texts,
    verify,
)
from deployments.executors.weight_memory import Held
from deployments.models.description import Experts, require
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
    small, embedding = replace(checkpoint, description=description), description.embedding
    longest = LONG_TOKENS
    if embedding.positions:
        skipped = 0 if embedding.padding_id is None else embedding.padding_id + 1
        longest = min(longest, embedding.positions.outputs - skipped)
    lengths = [longest, min(longest, SHORT_TOKENS)]
    texts = probe_texts(embedding.tokens.outputs, lengths)
    batch = whole_batch(np.concatenate(texts), np.array(lengths), padding_id=embedding.padding_id)
    plain = TorchExecutor(small, expands=True)
    expected = plain(batch) if description.lm_head else plain.hidden(batch)
    # Integer products round their input, and rounding may send a token to another expert.
    is_exact = checkpoint.dtype is torch.float32 and plain.has_float_weights
    is_exact = is_exact and not description.bodies(Experts)

    def fault(packer: Packer) -> str | None:
        fast = CompiledExecutor(small, Packer(packer.kernels, packer.dot_products), len(texts))
        if not description.lm_head:
            return mismatch(fast.hidden(batch), expected, is_exact, "states")
        reference = Reference(texts, expected.split(lengths), is_exact)
        return reference.fault(PagedRunner(fast, reference.vocab_size, reference.tokens, "cpu"))

    best = new_packer(checkpoint.dtype)
    return verify([best, Packer(best.kernels)] if best.dot_products else [best], fault)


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
    elif (short_tokens := description.short_tokens) and share.max_context > short_tokens:
        long = paged.with_model(partial(executor, long_rope=True))
        runner = LongRopeRunner(paged, long, short_tokens, STEP_TOKENS[share.device])
    return Served(runner, execution, executor.held, executor=executor)
