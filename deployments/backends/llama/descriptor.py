"""What the plan knows of llama.cpp."""

import math
from dataclasses import replace
from typing import get_args

from gguf.constants import GGML_QUANT_SIZES, GGMLQuantizationType

from deployments.files.gguf_types import gguf_type
from deployments.protocol.specs import Device, ModelSpec, Quantization, Share
from deployments.sizing.attention_memory import step_bytes
from deployments.sizing.backend_descriptor import CHECKPOINT_TYPES, BackendDescriptor, step_tokens
from deployments.sizing.model_shape import ModelShape

ARCHITECTURES = {"llama": "llama", "mistral": "llama", "qwen2": "qwen2", "qwen3": "qwen3"}
"""The model types that are converted to GGUF, and llama.cpp's name for each."""


class LlamaCpp(BackendDescriptor):
    loaders = {"generate": "generate"}
    formats = ("gguf", "safetensors")
    quantizations = frozenset(get_args(Quantization)) - CHECKPOINT_TYPES
    first_choice_for = frozenset({"action"})
    gpu_library = ("llama_cpp", "lib/*ggml-cuda*")
    gpu_owner = "library"
    most_sequences = 256

    def refusal(self, spec: ModelSpec, shape: ModelShape, device: Device) -> str | None:
        if shape.format == "gguf" or shape.is_bare_gpt or shape.model_type in ARCHITECTURES:
            return super().refusal(spec, shape, device)
        return (
            f"only {', '.join(ARCHITECTURES)} models are converted to GGUF, not "
            f"{shape.model_type}. Give a .gguf file as the source, or use transformers"
        )

    def spans_gpus(self, spec: ModelSpec, shape: ModelShape, gpus: int) -> bool:
        return True

    def weights_bytes(self, spec: ModelSpec, shape: ModelShape, share: Share) -> int:
        if shape.format == "gguf":
            return shape.stored_bytes
        kind = gguf_type(spec, share.dtype)
        # The embedding and the head are never stored in fewer than 8 bits.
        ends = shape.embedding_parameters + shape.own_head_parameters
        ends_kind = "q8_0" if kind.startswith("q") else kind
        return _size_bytes(ends, ends_kind) + _size_bytes(shape.parameters - ends, kind)

    def kv_bytes_per_token(self, spec: ModelSpec, shape: ModelShape, share: Share) -> int:
        # See `longrope`: sequences on either side of that length have a cache of their own.
        caches = 2 if share.max_context > (shape.config.get("longrope_length") or math.inf) else 1
        return caches * shape.kv_elements_per_token * (4 if _is_float32(spec, shape, share) else 2)

    def attention_bytes(self, spec: ModelSpec, shape: ModelShape, share: Share) -> int:
        """It reads its cache in place, under a mask as wide as the whole pool."""
        # Only float32 runs without flash attention, and so builds its scores.
        score_bytes = 4 * _is_float32(spec, shape, share)
        if share.device == "cuda" and not score_bytes:
            return super().attention_bytes(spec, shape, share)
        pool = replace(share, max_context=share.kv_tokens)
        return step_bytes(shape, pool, step_tokens(spec, share), 0, score_bytes)

    def activation_width(self, share: Share) -> int:
        return 4


def _is_float32(spec: ModelSpec, shape: ModelShape, share: Share) -> bool:
    return (shape.quant_method or gguf_type(spec, share.dtype)) == "f32"


def _size_bytes(parameters: int, kind: str) -> int:
    block_elements, block_bytes = GGML_QUANT_SIZES[GGMLQuantizationType[kind.upper()]]
    return parameters * block_bytes // block_elements


DESCRIPTOR = LlamaCpp()
