"""Sends indexes to a device without waiting for it."""

from collections.abc import Sequence

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor


def upload(array: NDArray[np.integer], target: Tensor) -> None:
    """torch reuses the pinned memory only after the copy has run."""
    source = torch.from_numpy(array)
    target.copy_(source.pin_memory() if target.is_cuda else source, non_blocking=True)


def uploaded(arrays: Sequence[NDArray[np.integer]], device: torch.device | str) -> list[Tensor]:
    """As int64 tensors of the same shapes, in one copy."""
    packed = np.concatenate(arrays, axis=None, dtype=np.int64)
    if torch.device(device).type == "cpu":
        target = torch.from_numpy(packed)
    else:
        upload(packed, target := torch.empty(len(packed), dtype=torch.int64, device=device))
    return views_like(arrays, target)


def views_like(arrays: Sequence[NDArray[np.integer]], packed: Tensor) -> list[Tensor]:
    """Of a tensor that has those arrays end to end."""
    parts = zip(packed.split([each.size for each in arrays]), arrays, strict=True)
    return [part if each.ndim == 1 else part.view(each.shape) for part, each in parts]
