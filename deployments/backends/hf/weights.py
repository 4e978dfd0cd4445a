"""Loads a transformers model's weights onto the replica's device, quantised as its spec asks."""

from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch
from transformers import PreTrainedConfig

from deployments.errors import LoadError
from deployments.specs import BaseSpec, Share
from deployments.torch_runtime.quantization import quantize

# What transformers itself imports to read such a checkpoint.
_CHECKPOINT_LIBRARIES = {"gptq": ("gptqmodel", "optimum"), "awq": ("gptqmodel",)}


def load_pretrained(auto_class: Any, folder: Path, spec: BaseSpec, share: Share) -> Any:
    """The model in eval mode. A checkpoint that lacks weights is refused, not filled at random.

    It has `is_quantized`, and in `parameter_count` its size before `quantize`.
    """
    stored = _stored_quantization(folder, spec)
    scheme = None if stored else spec.quantization
    spread = share.device == "cuda" and share.num_gpus > 1
    try:
        model, report = auto_class.from_pretrained(
            folder,
            dtype=getattr(torch, share.dtype),
            # The share is sized for the quantised weights, so the floats must stay off the GPU.
            device_map="auto" if spread else "cpu" if scheme else share.device,
            trust_remote_code=spec.trust_remote_code,
            output_loading_info=True,
        )
    except Exception as error:
        raise LoadError(f"transformers cannot load {spec.source}: {error}") from error
    if missing := sorted(report["missing_keys"]):
        raise LoadError(f"{spec.source} lacks {len(missing)} weights, such as {missing[0]}")
    model.eval().requires_grad_(False)
    model.parameter_count = model.num_parameters()
    quantize(model, scheme, None if spread else share.device)
    if scheme and not spread:
        model.to(share.device)
    model.is_quantized = bool(stored or scheme)
    return model


def _stored_quantization(folder: Path, spec: BaseSpec) -> str | None:
    """How the checkpoint is quantised already, once it is clear that this can be served."""
    try:
        config, _ = PreTrainedConfig.get_config_dict(folder)
    except OSError as error:
        raise LoadError(f"transformers cannot load {spec.source}: {error}") from error
    stored = (config.get("quantization_config") or {}).get("quant_method")
    wanted = spec.quantization
    if stored and wanted not in (None, stored):
        raise LoadError(f"{spec.source} is {stored} already, and cannot become {wanted}")
    if wanted in _CHECKPOINT_LIBRARIES and not stored:
        raise LoadError(f"{wanted} needs a checkpoint quantised that way, and {spec.source} is not")
    if missing := [
        name for name in _CHECKPOINT_LIBRARIES.get(stored or "", ()) if not find_spec(name)
    ]:
        raise LoadError(
            f"{spec.source} is {stored}, which transformers reads with {' and '.join(missing)}. "
            "Install Fleetserve with its `gptq` extra, or set `backend: vllm`"
        )
    return stored
