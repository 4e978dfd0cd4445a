"""Where the GPU tests run, and in which dtypes."""

import os

import torch

if os.environ.get("TRITON_INTERPRET") == "1":
    DEVICE = "cpu"
else:
    suits = torch.cuda.is_available() and torch.cuda.get_device_capability() >= (8, 0)
    DEVICE = "cuda" if suits else None

ON_GPU = DEVICE == "cuda"

TOLERANCES = {torch.float32: 1e-4 if ON_GPU else 2e-5, torch.float16: 4e-3}
if ON_GPU:
    TOLERANCES[torch.bfloat16] = 3e-2  # the interpreter computes bfloat16 wrongly, with no error
