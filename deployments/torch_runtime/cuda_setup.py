"""What a process adjusts before it loads a model on a GPU. Nothing here opens a CUDA context."""

import logging
from dataclasses import replace

import torch

from deployments import hardware
from deployments.specs import Share

logger = logging.getLogger(__name__)


def fit_to_gpu(share: Share) -> Share:
    """The share, in a dtype that the replica's own GPUs have. Its memory stays the same."""
    if share.device != "cuda":
        return share
    disable_cudnn_attention()
    if share.dtype == "bfloat16" and (old := [g for g in hardware.gpus() if not g.has_bfloat16]):
        logger.warning("The %s has no bfloat16, so the model runs in float16", old[0].name)
        return replace(share, dtype="float16")
    return share


def disable_cudnn_attention() -> None:
    """From sm_90 on, SDPA prefers cuDNN, which builds a new plan for every sequence length."""
    torch.backends.cuda.enable_cudnn_sdp(False)
