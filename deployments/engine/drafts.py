"""Guesses a reply's next tokens from an earlier place where the same tokens occurred.

A draft is fed with the last real token. Each of its tokens is kept only if the sampler picks that
very token, so drafting changes the speed and never the choice.
"""

from collections.abc import Sequence
from dataclasses import dataclass

CHEAP_ROWS = {"cpu": 12, "cuda": 64}
"""Up to this many rows, a step is bound by memory, and takes little longer than a step of one."""

_NGRAM = 3
_MAX_DRAFT = 11


@dataclass(frozen=True)
class DraftLimits:
    cheap_rows: int  # guesses fill a step only up to this many rows
    cheap_context: float  # a longer sequence gets none: its rows cost too much


class NgramLookup:
    """The longer the text has been repeating itself, the longer the draft."""

    def __init__(self, tokens: Sequence[int]) -> None:
        self._tokens = tokens  # the sequence's own list, which grows
        self._follows: dict[tuple[int, ...], int] = {}  # where each n-gram last ended
        self._indexed = _NGRAM
        self._least_match = _NGRAM

    def propose(self) -> list[int]:
        tokens = self._tokens
        shifted = (tokens[self._indexed - back :] for back in range(_NGRAM, 0, -1))
        ngrams = zip(*shifted, strict=False)
        self._follows.update(zip(ngrams, range(self._indexed, len(tokens)), strict=False))
        self._indexed = max(self._indexed, len(tokens))
        source = self._follows.get(tuple(tokens[-_NGRAM:]), 0)
        longest = min(source, _MAX_DRAFT + self._least_match)
        match = next(
            (n for n in range(longest) if tokens[source - 1 - n] != tokens[-1 - n]), longest
        )
        length = min(_MAX_DRAFT, 2 * (match - self._least_match + 1))
        return list(tokens[source : source + length]) if length > 0 else []

    def record(self, accepted: int) -> None:
        """After a wasted draft it takes a longer match to try again, so bad guessing dies out."""
        self._least_match = max(_NGRAM, self._least_match + (-1 if accepted else 1))
