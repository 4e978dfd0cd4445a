"""Loads a transformers model's weights onto the replica's device."""

from pathlib import Path
from typing import Any

import torch

from deployments.errors import LoadError
from deployments.specs import BaseSpec, Share


def load_pretrained(auto_class: Any, folder: Path, spec: BaseSpec, share: Share) -> Any:
    """The model in eval mode. A checkpoint that lacks weights is refused, not filled at random."""
    try:
        model, report = auto_class.from_pretrained(
            folder,
            dtype=getattr(torch, share.dtype),
            device_map="auto" if share.device == "cuda" and share.num_gpus > 1 else share.device,
            trust_remote_code=spec.trust_remote_code,
            output_loading_info=True,
        )
    except Exception as error:
        raise LoadError(f"transformers cannot load {spec.source}: {error}") from error
    if missing := sorted(report["missing_keys"]):
        raise LoadError(f"{spec.source} lacks {len(missing)} weights, such as {missing[0]}")
    return model.eval().requires_grad_(False)
