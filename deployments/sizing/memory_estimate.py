"""Estimates the memory of one replica, on its device, from a model's shape.

Weights and KV are counted from shapes. Activations and the runtime's own memory are upper bounds:
benchmarks/memory_estimate.py compares them with what CPU replicas really take.
"""

import math
from dataclasses import dataclass
from functools import cache

from gguf.constants import GGML_QUANT_SIZES, GGMLQuantizationType

from deployments.sizing.model_shape import ModelShape
from deployments.engine.interfaces import STEP_TOKENS
from deployments.hardware import c_compiler
from deployments.scoring.schedule import BATCH_LIMITS
from deployments.specs import Device, Dtype, ModelSpec, Share
from deployments.sizing.compatibility import reranker_family

MIB = 1 << 20
_DTYPE_BYTES = {"float32": 4, "float16": 2, "bfloat16": 2}
_GGUF_TYPES = {
    "int8": "q8_0",
    "int4": "q4_0",
    "float32": "f32",
    "float16": "f16",
    "bfloat16": "bf16",
}
_TORCH_QUANTIZED_BYTES = {"int8": 1.005, "int4": 0.625}  # for each weight, scales included
_ONNX_QUANTIZED_BYTES = {"int8": 1.125, "int4": 0.66}
_EXPORT_COPIES = 3  # of the float32 weights, at the peak of an export to ONNX
_KALM_CACHE_BYTES = 256 * MIB  # pooled document states, in place of KV

# On a CPU: Python, Ray and the libraries. On a GPU: the CUDA context, kernels and graphs.
_RUNTIME_BYTES: dict[Device, int] = {"cpu": 700 * MIB, "cuda": 600 * MIB}
_VLLM_RUNTIME_BYTES: dict[Device, int] = {"cpu": 2500 * MIB, "cuda": 1500 * MIB}


@dataclass(frozen=True)
class Footprint:
    weights_bytes: int
    kv_bytes: int
    working_bytes: int  # activations, or what loading takes for a moment if that is more
    runtime_bytes: int

    @property
    def total_bytes(self) -> int:
        return self.weights_bytes + self.kv_bytes + self.working_bytes + self.runtime_bytes


def gguf_type(spec: ModelSpec, dtype: Dtype) -> str:
    """What safetensors are converted to for llama.cpp: q8_0, q4_0, ..., f32, f16 or bf16."""
    wanted: str = spec.quantization or dtype
    if spec.kind == "action" and spec.quantization is None and spec.dtype == "auto":
        wanted = "q8_0"
    return _GGUF_TYPES.get(wanted, wanted)


def estimate(spec: ModelSpec, shape: ModelShape, share: Share) -> Footprint:
    """The share's own `kv_bytes` and `memory_bytes` are not read."""
    gpus = max(1, math.ceil(share.num_gpus)) if share.device == "cuda" else 1
    runtime = _VLLM_RUNTIME_BYTES if share.backend == "vllm" else _RUNTIME_BYTES
    is_kalm = reranker_family(spec, shape) == "kalm"
    kv_bytes = _KALM_CACHE_BYTES if is_kalm else _kv_bytes(spec, shape, share, gpus)
    working_bytes = _activation_bytes(spec, shape, share) * gpus
    weights_bytes = _weights_bytes(spec, shape, share)
    if share.device == "cpu":
        # Loading is over before any KV is written.
        loading_bytes = _loading_peak_bytes(shape, share, weights_bytes)
        working_bytes = max(working_bytes, loading_bytes - weights_bytes - kv_bytes)
    return Footprint(weights_bytes, kv_bytes, working_bytes, runtime[share.device] * gpus)


def _weights_bytes(spec: ModelSpec, shape: ModelShape, share: Share) -> int:
    if shape.format == "gguf" and share.backend == "native":
        # A code and a 32nd of a float32 scale for each weight. A tied head is a second copy.
        return (shape.parameters + shape.tied_head_parameters) * 9 // 8
    if shape.format in ("gguf", "onnx") or shape.quant_method:
        return shape.stored_bytes
    if share.backend == "llama_cpp":
        return _converted_bytes(shape, gguf_type(spec, share.dtype))
    width = _DTYPE_BYTES[share.dtype]
    # Embeddings and experts stay as they are. Any other layout gives a tied head its own copy.
    floats = shape.embedding_parameters + shape.expert_parameters
    linear = shape.parameters - floats - shape.own_head_parameters
    head = shape.tied_head_parameters + shape.own_head_parameters
    if spec.quantization:
        widths = _ONNX_QUANTIZED_BYTES if share.backend == "onnx" else _TORCH_QUANTIZED_BYTES
        return int(floats * width + linear * widths[spec.quantization] + head * widths["int8"])
    if _is_packed(shape, share):
        return floats * width + (linear + head) * (2 if shape.dtype == "bfloat16" else 4)
    return (floats + linear + head if share.backend == "onnx" else shape.parameters) * width


def _is_packed(shape: ModelShape, share: Share) -> bool:
    """Whether `backends.packing` lays the weights out for the CPU kernel."""
    is_torch = share.backend in ("transformers", "native") and not shape.state_elements
    return is_torch and (share.device, share.dtype) == ("cpu", "float32") and _has_compiler()


@cache
def _has_compiler() -> bool:
    return c_compiler() is not None


def _loading_peak_bytes(shape: ModelShape, share: Share, weights_bytes: int) -> int:
    """The RAM that the weights take for a moment while they load."""
    if shape.format in ("gguf", "onnx") and share.backend != "native":
        return weights_bytes
    if share.backend == "onnx":
        return _EXPORT_COPIES * 4 * shape.parameters
    if share.backend in ("transformers", "native") and not shape.quant_method:
        # The whole model is built in its dtype before any of it is packed or quantised.
        weights_bytes = max(weights_bytes, shape.parameters * _DTYPE_BYTES[share.dtype])
    return weights_bytes + shape.stored_bytes  # the checkpoint is mapped meanwhile


def _converted_bytes(shape: ModelShape, kind: str) -> int:
    def size_bytes(parameters: int, name: str) -> int:
        block_elements, block_bytes = GGML_QUANT_SIZES[GGMLQuantizationType[name.upper()]]
        return parameters * block_bytes // block_elements

    # The embedding and the head are never stored in fewer than 8 bits.
    ends = shape.embedding_parameters + shape.own_head_parameters
    ends_kind = "q8_0" if kind.startswith("q") else kind
    return size_bytes(ends, ends_kind) + size_bytes(shape.parameters - ends, kind)


def _kv_bytes(spec: ModelSpec, shape: ModelShape, share: Share, gpus: int) -> int:
    if not share.kv_tokens:
        return 0
    width = _DTYPE_BYTES[share.dtype]
    if share.backend == "llama_cpp":
        width = 4 if (shape.quant_method or gguf_type(spec, share.dtype)) == "f32" else 2
    # Tensor parallelism gives every GPU at least one KV head, a copy if there are too few.
    copies = max(1, gpus // max(shape.kv_heads, 1)) if share.backend == "vllm" else 1
    states = share.max_concurrency * shape.state_elements * 4
    return share.kv_tokens * shape.kv_elements_per_token * width * copies + states


def _activation_bytes(spec: ModelSpec, shape: ModelShape, share: Share) -> int:
    """The largest step: one layer's tensors, its attention scores, and the logits."""
    width = 4 if share.backend == "llama_cpp" else _DTYPE_BYTES[share.dtype]
    per_token = (12 * shape.hidden_size + 4 * shape.intermediate_size) * width
    if spec.kind == "reranker":
        tokens = max(BATCH_LIMITS[share.device].tokens, share.max_context)
        scores = 0 if share.backend == "vllm" else tokens * share.max_context * shape.heads
        return tokens * per_token + scores * width
    tokens = STEP_TOKENS[share.device] + share.max_concurrency
    # The sampler holds a few float32 copies of each row; a prompt's logprobs need a row a token.
    logits = (4 * share.max_concurrency + tokens) * shape.vocab_size * 4
    if share.backend == "vllm":
        return tokens * per_token + logits
    # Attention reads a copy of one layer's KV, under a mask for the heads that share a key.
    layer_kv = share.kv_tokens * shape.kv_elements_per_token // shape.layers
    mask = tokens * share.max_context * (shape.heads // max(shape.kv_heads, 1) + 2)
    return tokens * per_token + logits + (2 * layer_kv + mask) * width
