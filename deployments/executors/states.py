"""The states of recurrent layers, one for each slot, and the runner of a model that has them."""

from collections.abc import Sequence
from typing import Protocol

import torch
from torch import Tensor

from deployments.engine.interfaces import Chunk, Runner


class States(Protocol):
    def copy(self, source: int, target: int) -> None: ...

    def release(self) -> None: ...


class StatePool:
    """float32 tensors of [slots, ...], allocated on first use. A new sequence empties its own."""

    def __init__(self, slots: int, device: str = "cpu") -> None:
        self._slots, self._device = slots, device
        self._tensors: dict[int, Tensor] = {}

    def tensor(self, index: int, *shape: int) -> Tensor:
        """Layer n has its convolution's window at 2n, and its matrices at 2n + 1."""
        if index not in self._tensors:
            self._tensors[index] = torch.empty(self._slots, *shape, device=self._device)
        return self._tensors[index]

    @torch.inference_mode()
    def copy(self, source: int, target: int) -> None:
        for tensor in self._tensors.values():
            tensor[target] = tensor[source]

    def release(self) -> None:
        self._tensors = {}


class HybridRunner(Runner):
    """A state cannot be rewound. It can be copied whole, and a later turn resumes from the copy."""

    rewinds = False
    snapshots = True
    shares_cells = True

    def __init__(self, paged: Runner, states: States, cache_slots: int) -> None:
        """`paged` runs the model, whose `states` have room for `cache_slots` more sequences."""
        self.vocab_size, self.search_nucleus = paged.vocab_size, paged.search_nucleus
        self.cache_slots, self.takes_embeddings = cache_slots, paged.takes_embeddings
        self.runs_ahead = paged.runs_ahead
        self._paged, self._states = paged, states

    def forward(self, chunks: Sequence[Chunk]) -> Tensor:
        return self._paged.forward(chunks)

    def fork(self, source: int, target: int, length: int) -> None:
        self._paged.fork(source, target, length)
        self._states.copy(source, target)

    def free(self, slot: int) -> None:
        self._paged.free(slot)

    def release(self) -> None:
        self._paged.release()
        self._states.release()

    def restore(self) -> str | None:
        return self._paged.restore()
