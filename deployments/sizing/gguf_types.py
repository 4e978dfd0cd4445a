"""GGUF's names for the types of weights."""

from deployments.specs import Dtype, ModelSpec

GGUF_ALIASES = {
    "int8": "q8_0",
    "int4": "q4_0",
    "float32": "f32",
    "float16": "f16",
    "bfloat16": "bf16",
}


def gguf_type(spec: ModelSpec, dtype: Dtype) -> str:
    """What safetensors are converted to for llama.cpp: q8_0, q4_0, ..., f32, f16 or bf16."""
    wanted: str = spec.quantization or dtype
    if spec.quantization is None and spec.dtype == "auto":
        wanted = spec.kind_gguf_type or wanted
    return GGUF_ALIASES.get(wanted, wanted)
