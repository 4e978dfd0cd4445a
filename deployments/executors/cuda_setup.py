"""What a process adjusts before it loads a model on a GPU. Nothing here opens a CUDA context."""

import torch


def disable_cudnn_attention() -> None:
    """From sm_90 on, SDPA prefers cuDNN, which builds a new plan for every sequence length."""
    torch.backends.cuda.enable_cudnn_sdp(False)
