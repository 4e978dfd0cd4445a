"""Estimates the memory of one replica, on its device, from a model's shape and its backend.

Weights and KV are counted from shapes. Activations and the runtime's own memory are upper bounds:
benchmarks/memory_estimate.py and working_memory.py compare them with what a CPU really takes.
"""

import math
from dataclasses import dataclass
from typing import assert_never

from deployments.models.scratch import scratch_widths
from deployments.protocol.budgets import KALM_CACHE_BYTES
from deployments.protocol.specs import ModelSpec, Share
from deployments.sizing.adapter_memory import pool_bytes
from deployments.sizing.backend_descriptor import descriptor_of, step_tokens
from deployments.sizing.compatibility import reranker_family
from deployments.sizing.model_shape import ModelShape
from deployments.sizing.speech_memory import cache_bytes, window_bytes
from deployments.sizing.torch_memory import TorchBackend
from deployments.sizing.vision import vision_bytes


@dataclass(frozen=True)
class Footprint:
    weights_bytes: int
    kv_bytes: int
    working_bytes: int  # activations, or what loading takes for a moment if that is more
    runtime_bytes: int
    adapter_bytes: int = 0  # the pool

    @property
    def total_bytes(self) -> int:
        return sum(vars(self).values())


def estimate(spec: ModelSpec, shape: ModelShape, share: Share) -> Footprint:
    """The share's own `kv_bytes` and `memory_bytes` are not read."""
    backend = descriptor_of(share.backend)
    gpus = max(1, math.ceil(share.num_gpus)) if share.device == "cuda" else 1
    kv_bytes = _kv_bytes(spec, shape, share)
    working_bytes = activation_bytes(spec, shape, share) * gpus
    weights_bytes = backend.weights_bytes(spec, shape, share)
    if share.device == "cpu":
        # Loading is over before any KV is written.
        loading_bytes = backend.loading_peak_bytes(spec, shape, share, weights_bytes)
        working_bytes = max(working_bytes, loading_bytes - weights_bytes - kv_bytes)
    runtime_bytes = backend.runtime_bytes[share.device] * gpus
    tower_bytes, image_bytes = vision_bytes(spec, shape, share)
    weights_bytes, working_bytes = weights_bytes + tower_bytes, working_bytes + image_bytes
    adapter_bytes = 0 if spec.adapters is None else pool_bytes(spec, shape, share)
    return Footprint(weights_bytes, kv_bytes, working_bytes, runtime_bytes, adapter_bytes)


def _kv_bytes(spec: ModelSpec, shape: ModelShape, share: Share) -> int:
    if reranker_family(spec, shape) == "kalm":
        return KALM_CACHE_BYTES
    if spec.task == "transcribe":
        return cache_bytes(shape, share)
    if not share.kv_tokens:
        return 0
    backend = descriptor_of(share.backend)
    state_bytes = backend.recurrent_states(shape, share) * shape.state_elements * 4
    return share.kv_tokens * backend.kv_bytes_per_token(spec, shape, share) + state_bytes


def activation_bytes(spec: ModelSpec, shape: ModelShape, share: Share) -> int:
    """The largest step: one layer's tensors, its attention, and the outputs."""
    backend, tokens = descriptor_of(share.backend), step_tokens(spec, share)
    layer = tokens * (12 * shape.hidden_size + 4 * shape.intermediate_size)
    if shape.description and share.device == "cpu" and isinstance(backend, TorchBackend):
        batches = 1 if spec.task == "generate" else 2  # side by side
        row = 4 * shape.hidden_size + sum(scratch_widths(shape.description).values())
        layer = max(layer, batches * tokens * row)
    match spec.task:
        case "generate":
            # The sampler holds a few float32 copies of each row. A prompt's logprobs need a row
            # for each token.
            output_bytes = (4 * share.max_concurrency + tokens) * shape.vocab_size * 4
        case "score" | "embed" | "classify":
            output_bytes = 0
        case "transcribe":
            output_bytes = window_bytes(spec, shape, share)
        case _:
            assert_never(spec.task)
    attention_bytes = backend.attention_bytes(spec, shape, share)
    return layer * backend.activation_width(share) + attention_bytes + output_bytes
