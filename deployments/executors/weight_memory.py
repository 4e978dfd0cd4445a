"""Room for a model's packed weights, side by side in huge pages, which are read a fifth faster."""

import mmap
from contextlib import suppress

import torch
from torch import Tensor

_REGION_BYTES = 256 << 20
_ALIGNMENT_BYTES = 64


class WeightMemory:
    """Nothing may write here once the model is loaded: sleep can make it a read-only file."""

    def __init__(self) -> None:
        self.regions: list[mmap.mmap] = []  # each is in use up to its position

    def take(self, size_bytes: int) -> memoryview:
        aligned_bytes = size_bytes + -size_bytes % _ALIGNMENT_BYTES
        if not self.regions or len(self.regions[-1]) - self.regions[-1].tell() < aligned_bytes:
            self._add_region(max(aligned_bytes, _REGION_BYTES))
        region = self.regions[-1]
        start = region.tell()
        region.seek(start + aligned_bytes)
        return memoryview(region)[start : start + size_bytes]

    def keep(self, tensor: Tensor) -> Tensor:
        """A contiguous copy of it."""
        room = torch.frombuffer(self.take(tensor.nbytes), dtype=tensor.dtype)
        return room.view(tensor.shape).copy_(tensor)

    def _add_region(self, size_bytes: int) -> None:
        """What is left of the last one was never touched, so it takes no memory."""
        self.regions.append(mmap.mmap(-1, size_bytes, flags=mmap.MAP_PRIVATE))
        with suppress(OSError):  # a kernel without huge pages
            self.regions[-1].madvise(mmap.MADV_HUGEPAGE)


Held = Tensor | WeightMemory | mmap.mmap
"""Memory that a loaded model lists for sleep. A map is of a file, and read-only."""
