"""A GGUF file on the C executor. llama.cpp reads its vocabulary, so both have the same tokens."""

from collections.abc import Sequence
from pathlib import Path

import torch

from deployments.backends.llama.model import LlamaModel, rehearse
from deployments.backends.llama.tokenizer import LlamaTokenizer
from deployments.backends.native.gguf_reader import GgufReader
from deployments.engine.interfaces import LoadedModel
from deployments.engine.loop import BatchingEngine
from deployments.errors import HandOver
from deployments.executors.checkpoint import Checkpoint
from deployments.executors.described import Served, described_runner
from deployments.executors.packed_linear import why_no_products
from deployments.files.sources import Source
from deployments.models.description import Inexact, require
from deployments.protocol.model_info import TextInfo
from deployments.protocol.specs import Share, TextSpec
from deployments.sizing.execution import choose_execution
from deployments.sizing.model_shape import ModelShape, read_shape
from deployments.sizing.torch_memory import snapshot_slots


def load(spec: TextSpec, share: Share, parts: Sequence[Path]) -> LoadedModel:
    served, shape = load_runner(spec, share, parts)
    rehearse(*parts)
    tokenizer = LlamaTokenizer(LlamaModel(parts[0], "cpu", vocabulary_only=True))
    info = TextInfo(
        n_layer=shape.layers,
        n_head=shape.heads,
        n_embd=shape.hidden_size,
        block_size=shape.context_limit,
        parameters=shape.parameters,
        model_path=Source.of(spec).public_name(spec.source),
        batches=True,
        **served.execution.info(),
    )
    engine = BatchingEngine(served.runner, tokenizer, share)
    adapters = served.adapter_host(spec, shape, share)
    return LoadedModel(
        engine, tokenizer, served.runner.vocab_size, info, served.held, adapters=adapters
    )


def load_runner(spec: TextSpec, share: Share, parts: Sequence[Path]) -> tuple[Served, ModelShape]:
    shape = read_shape(spec)
    execution = choose_execution(spec, shape, share, kernel_obstacle=why_no_products())
    try:
        require(shape.description, str(shape.undescribed))
        require(execution.layers == "c", "; ".join(execution.reasons))
        assert shape.description
        reader = GgufReader(parts, shape.gguf_names)
        checkpoint = Checkpoint(shape.description, reader, getattr(torch, share.dtype))
        snapshots = snapshot_slots(shape, share)
        return described_runner(checkpoint, share, execution, spec.source, snapshots), shape
    except Inexact as reason:
        text = f"native cannot run {parts[0]}: {reason}. Use `backend: llama_cpp`"
        raise HandOver(text, "llama_cpp") from None
