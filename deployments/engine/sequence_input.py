"""All that decides a sequence's KV besides its tokens. The scheduler sees only its cache keys."""

from __future__ import annotations

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

if TYPE_CHECKING:
    from torch import Tensor


@dataclass(frozen=True)
class Embedded:
    """Vectors that take the place of some tokens' own embeddings."""

    start: int  # the position of the first
    vectors: Tensor  # [tokens, width]
    digest: bytes  # of what they were made from


@dataclass(frozen=True)
class SequenceInput:
    namespace: str = ""  # sequences share a cached prefix only within one
    embedded: Sequence[Embedded] = ()

    def cache_keys(self, tokens: Sequence[int]) -> NDArray[np.int64]:
        """A token is its own key. An embedded one gets 63 bits of a hash, as a negative number."""
        keys = np.array(tokens, np.int64)
        for each in self.embedded:
            own = keys[each.start : each.start + len(each.vectors)]
            hashes = np.frombuffer(hashlib.shake_128(each.digest).digest(own.nbytes), np.int64)
            own[:] = hashes | np.iinfo(np.int64).min
        return keys
