"""A transformers checkpoint on the batching engine: as a description, or on its own modules."""

from collections.abc import Iterable
from itertools import chain

from transformers import AutoModelForCausalLM

from deployments.backends.hf.described import load_described, planned_execution
from deployments.backends.hf.module_runner import module_runner
from deployments.backends.hf.tower import load_tower
from deployments.backends.hf.weights import load_pretrained
from deployments.engine.interfaces import LoadedModel
from deployments.engine.loop import BatchingEngine
from deployments.executors.checkpoint import Checkpoint
from deployments.executors.described import Served, described_runner
from deployments.executors.packed_linear import held_by
from deployments.executors.weight_memory import Held
from deployments.files.sources import Source
from deployments.models.description import Inexact
from deployments.protocol.model_info import TextInfo
from deployments.protocol.specs import Share, TextSpec
from deployments.sizing.model_shape import ModelShape
from deployments.sizing.torch_memory import snapshot_slots
from deployments.sizing.vision import vision_info
from deployments.tokenization.hf import HfTokenizer


def load(spec: TextSpec, share: Share) -> LoadedModel:
    folder = Source.of(spec).fetch()
    tokenizer = HfTokenizer.load(folder, spec.trust_remote_code)
    served, shape = load_runner(spec, share)
    vision, why_blind = load_tower(folder, spec, shape, share, served.execution, tokenizer)
    info = TextInfo(
        n_layer=shape.layers,
        n_head=shape.heads or None,
        n_embd=shape.hidden_size,
        parameters=shape.parameters,
        batches=served.batching_obstacle is None,
        batches_reason=served.batching_obstacle,
        **served.execution.because(vision.slow_reason if vision else None).info(),
        **vision_info(spec, shape, why_blind),
    )

    def held() -> Iterable[Held]:
        return chain(served.held(), held_by(vision.encoder) if vision else ())

    cache_bytes = vision.cache_bytes if vision else 0
    engine = BatchingEngine(served.runner, tokenizer, share, image_cache_bytes=cache_bytes)
    reader = vision.reader if vision else None
    adapters = served.adapter_host(spec, shape, share)
    return LoadedModel(engine, tokenizer, served.runner.vocab_size, info, held, reader, adapters)


def load_runner(spec: TextSpec, share: Share) -> tuple[Served, ModelShape]:
    folder = Source.of(spec).fetch()
    execution, shape = planned_execution(spec, share)

    def build(checkpoint: Checkpoint) -> Served:
        snapshots = snapshot_slots(shape, share)
        return described_runner(checkpoint, share, execution, spec.source, snapshots)

    if execution.is_described:
        try:
            return load_described(
                build, "lm", AutoModelForCausalLM, folder, spec, shape, share
            ), shape
        except Inexact as reason:
            execution = execution.on_modules(str(reason))
    model = load_pretrained(AutoModelForCausalLM, folder, spec, share)
    return module_runner(model, share, execution, spec.source), shape
