"""All that decides a sequence's KV besides its tokens. The scheduler sees only its cache keys."""

from __future__ import annotations

import hashlib
from collections.abc import Callable, Generator, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

if TYPE_CHECKING:
    from torch import Tensor

Encoding = Generator[Future[Any] | None, None, "Tensor"]
"""Makes an image's vectors, a slice of the work at a time. It yields a future that it waits for.

They are [layers, tokens, width]. The first are the tokens' embeddings, and each further one is
added to the output of a layer, from the first on.
"""


@dataclass(frozen=True)
class Embedded:
    """An image, whose vectors take the place of some tokens' own embeddings."""

    runs: Sequence[range]  # the positions of those tokens
    digest: bytes  # of the image and the namespace
    encode: Callable[[], Encoding]
    grid: tuple[int, int] | None = None  # M-RoPE: the rows and columns of its one run
    attends_both_ways: bool = False  # within its one run, which no chunk may then cut

    @property
    def start(self) -> int:
        return self.runs[0].start

    @property
    def end(self) -> int:
        return self.runs[-1].stop

    @property
    def tokens(self) -> int:
        return sum(map(len, self.runs))


@dataclass(frozen=True)
class SequenceInput:
    namespace: str = ""  # sequences share a cached prefix only within one
    embedded: Sequence[Embedded] = ()  # in the prompt's order
    # By digest. The engine keeps them here from their encoding until the prompt has been read.
    vectors: dict[bytes, Tensor] = field(default_factory=dict, compare=False, repr=False)
    adapter: object = None  # its weights, as the backend loaded them; the namespace names them

    def cache_keys(self, tokens: Sequence[int]) -> NDArray[np.int64]:
        """A token is its own key. An image's get 63 bits of a hash each, as negative numbers.

        So does the token before one that attends both ways: no shared prefix ends right there.
        """
        keys = np.array(tokens, np.int64)
        for each in self.embedded:
            own = keys[max(0, each.start - each.attends_both_ways) : each.end]
            hashes = np.frombuffer(hashlib.shake_128(each.digest).digest(own.nbytes), np.int64)
            own ^= hashes
            own |= np.iinfo(np.int64).min
        return keys

    def positions(self, start: int, end: int) -> Sequence[int]:
        """For RoPE. A grid's tokens share one, and the grid counts as long as its longer side."""
        if not self.embedded or start >= self.embedded[-1].end:
            return range(start - self._skipped_positions, end - self._skipped_positions)
        indexes, positions = np.arange(start, end), np.arange(start, end)
        for each in self.embedded:
            if each.grid:
                within = (indexes - each.start).clip(0)
                positions -= np.where(indexes < each.end, within, each.tokens - max(each.grid))
        return positions.tolist()

    def whole_run_at(self, position: int) -> range | None:
        """The tokens that attend both ways, if a chunk that ends here would cut them."""
        runs = (each.runs[0] for each in self.embedded if each.attends_both_ways)
        return next((run for run in runs if run.start < position < run.stop), None)

    @cached_property
    def _skipped_positions(self) -> int:
        return sum(each.tokens - max(each.grid) for each in self.embedded if each.grid)
