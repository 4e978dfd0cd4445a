"""GGUF's names for the types of weights, and the lengths at which a model changes."""

import math
from collections.abc import Collection, Mapping
from typing import Any

from deployments.protocol.specs import Dtype, ModelSpec

LONG_FACTORS = "rope_factors_long.weight"
ORIGINAL_LENGTH = "rope.scaling.original_context_length"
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


def check_numbers(metadata: Mapping[str, Any]) -> None:
    """Raises ValueError for one with which llama.cpp would load the file, and compute nonsense."""
    for key, value in metadata.items():
        if isinstance(value, float) and key.startswith(f"{metadata['general.architecture']}."):
            is_size = key.endswith(("epsilon", "freq_base", "freq_base_swa", "scaling.factor"))
            if math.isnan(value) or (is_size and not 0 <= value < math.inf):
                raise ValueError(f"its {key} is {value}")


def longrope_length(metadata: Mapping[str, Any], tensors: Collection[str]) -> int | None:
    """The longest sequence that takes LongRoPE's short factors. None for another model."""
    if LONG_FACTORS not in tensors:
        return None
    prefix = metadata["general.architecture"]
    return metadata.get(f"{prefix}.{ORIGINAL_LENGTH}") or metadata.get(f"{prefix}.context_length")


def exact_context_length(metadata: Mapping[str, Any]) -> int | None:
    """llama.cpp ignores Phi-3's sliding window, so that model is right only within it."""
    prefix = metadata["general.architecture"]
    length = metadata.get(f"{prefix}.context_length")
    window = prefix == "phi3" and metadata.get("phi3.attention.sliding_window")
    return min(length, window) if length and window else length
