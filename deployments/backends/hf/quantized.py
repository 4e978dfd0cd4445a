"""Checks a quantised checkpoint's config and scales, where transformers would pass over them."""

import inspect
import math
from collections.abc import Mapping
from typing import Any

from transformers.quantizers.auto import AUTO_QUANTIZATION_CONFIG_MAPPING

from deployments.errors import LoadError
from deployments.files.quantized_config import FP8_KEYS, GPTQ_KEYS
from deployments.files.stored_tensors import StoredTensors, is_harmless

FP8_METHODS = ("fp8", "mxfp8")
TENSOR_SCALES = {r"\.weight_scale$": ".weight_scale_inv"}
"""Both multiply the weights. transformers knows only the second, which block-wise files use."""

# Beside the arguments of the method's class: what the class takes from `**kwargs`, or is harmless.
_OTHER_KEYS = {
    "fp8": FP8_KEYS,
    "mxfp8": FP8_KEYS,
    "gptq": GPTQ_KEYS,
    "awq": GPTQ_KEYS,
    "bitsandbytes_4bit": {"_load_in_4bit", "_load_in_8bit"},
    "hqq": {"quant_config"},
    "compressed-tensors": {"version", "sparsity_config", "transform_config"},
}
_PASS_ON_EVERY_KEY = ("auto-round", "quark")  # to their own libraries


def quantization_of(config: Any) -> dict[str, Any]:
    """The `quantization_config` that transformers would read. Empty for a float checkpoint."""
    own = getattr(config, "quantization_config", None)
    return own or getattr(config.get_text_config(decoder=True), "quantization_config", None) or {}


def check_method(settings: Mapping[str, Any], stored: StoredTensors) -> None:
    """transformers loads the weights of a method that it does not know as if they were floats."""
    if _method(settings) not in ("", *AUTO_QUANTIZATION_CONFIG_MAPPING):
        raise LoadError(
            f"config.json in {stored.source} sets quantization_config.quant_method to "
            f"{settings.get('quant_method')}, which transformers cannot read. Use the original "
            "weights, or `backend: vllm` if vLLM has that method"
        )


def check_quantization(settings: Mapping[str, Any], stored: StoredTensors) -> None:
    """Raises LoadError for a key that would be ignored, or FP8 weights with unusable scales."""
    method = _method(settings)
    if not settings:
        stored.check_floats()
    elif not method:
        raise LoadError(
            f"config.json in {stored.source} has a quantization_config with no quant_method, as "
            "MLX writes. Use the original weights"
        )
    elif method in AUTO_QUANTIZATION_CONFIG_MAPPING and method not in _PASS_ON_EVERY_KEY:
        arguments = inspect.signature(AUTO_QUANTIZATION_CONFIG_MAPPING[method]).parameters
        known = {"quant_method", *arguments, *_OTHER_KEYS.get(method, ())}
        if unknown := [key for key, value in settings.items() if value and key not in known]:
            raise LoadError(
                f"config.json in {stored.source} sets quantization_config.{unknown[0]}, which "
                f"would be ignored for {method}. Use the original weights, or remove the key if it "
                "does not change how the weights are read"
            )
    if method in FP8_METHODS:
        _check_scales(stored, settings.get("weight_block_size"))


def check_whole_blocks(settings: Mapping[str, Any], stored: StoredTensors) -> None:
    """transformers takes a block's size from the number of scales, and not from the config."""
    block = settings.get("weight_block_size")
    for name, info in stored.infos.items():
        scale = stored.infos.get(f"{name}_scale_inv")
        if block and scale and len(scale.shape) == 2 and not is_harmless(name, {}):
            sizes = zip(info.shape, block, scale.shape, strict=False)
            if any(size % step and count > 1 for size, step, count in sizes):
                raise LoadError(
                    f"{stored.file_of(name)} has {name} in the shape {info.shape}, which the "
                    f"weight_block_size {block} in config.json does not divide, so transformers "
                    "would misplace its scales. Use `backend: vllm`, or the original weights"
                )


def _method(settings: Mapping[str, Any]) -> str:
    is_bitsandbytes = settings.get("load_in_4bit") or settings.get("load_in_8bit")
    return "bitsandbytes_4bit" if is_bitsandbytes else str(settings.get("quant_method") or "")


def _check_scales(stored: StoredTensors, block: list[int] | None) -> None:
    """A weight whose scale is missing is reported by neither transformers nor vLLM."""
    for name, info in stored.infos.items():
        is_layer = name.endswith(".weight") and "embed" not in name
        if not is_layer or not info.dtype.startswith("F8") or is_harmless(name, {}):
            continue
        names = (f"{name}_scale", f"{name}_scale_inv", f"{name.removesuffix('weight')}scale")
        if len(scales := [each for each in names if each in stored.infos]) != 1:
            raise LoadError(
                f"{stored.file_of(name)} has {name} in FP8 with {len(scales)} scales, and it needs "
                "one `weight_scale` or `weight_scale_inv`. Quantise the original weights again"
            )
        grid = stored.infos[scales[0]].shape
        wanted = tuple(math.ceil(n / m) for n, m in zip(info.shape, block or (), strict=False))
        if len(info.shape) == len(grid) == len(wanted) and grid not in (wanted, (1, 1)):
            raise LoadError(
                f"{stored.file_of(name)} has {scales[0]} in the shape {grid}, but the "
                f"weight_block_size in config.json calls for {wanted}. Use the config.json that "
                "these weights were saved with"
            )
