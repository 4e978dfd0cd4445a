"""Keeps the text of a control token, when a client sends it, from acting as that token.

Untrusted text is marked before it goes into a template. `encode` then reads the template's own
control tokens as tokens, and spells the marked ones out.
"""

import re
import secrets
from collections.abc import Collection, Iterable, Mapping
from functools import cached_property
from typing import Any

from deployments.engine.interfaces import MARKERS, Tokenizer

# Goes after the first character of a control token. Digits pass any template filter unchanged.
_MARK = str(secrets.randbits(128))
_UNASSIGNED = "\U000e0fff"


class ControlTokenEscape:
    def __init__(self, tokenizer: Tokenizer, also: Collection[str] = ()) -> None:
        """`also` are tokens to escape even if the tokenizer does not call them special."""
        self._tokenizer = tokenizer
        controls = tokenizer.control_tokens.keys()
        others = set(also) - controls
        self._split = re.compile(f"({_any_of(controls)})").split
        self._starts = {
            False: re.compile(f"(?={_any_of(controls | others)}).", re.DOTALL),
            True: re.compile(f"(?={_any_of(controls - MARKERS | others)}).", re.DOTALL),
        }
        # A tokenizer always finds such a token, unless its halves are encoded apart.
        self._halve = re.compile(f"{_MARK}(?={_any_of(text[1:] for text in others)})").split

    def mark(self, value: Any, keep_markers: bool = False) -> Any:
        """A copy of a JSON value with the control tokens in all its strings marked."""
        if isinstance(value, str):
            return self._starts[keep_markers].sub(rf"\g<0>{_MARK}", value)
        if isinstance(value, Mapping):
            return {self.mark(k): self.mark(v, keep_markers) for k, v in value.items()}
        if isinstance(value, list | tuple):
            return [self.mark(item, keep_markers) for item in value]
        return value

    def controls_in(self, text: str) -> list[str]:
        return self._split(text)[1::2]

    def encode(self, text: str) -> list[int]:
        """Only the text between the two control tokens around a mark is tokenised apart."""
        if _MARK not in text:
            return self._tokenizer.encode(text)
        parts = ["", *self._split(text), ""]  # so that each text has a control token on each side
        ids, start = [], 0
        for at in range(1, len(parts), 2):
            if _MARK in parts[at]:
                ids += self._tokenizer.encode("".join(parts[start:at]))
                ids += self._spelled_out(*parts[at - 1 : at + 2])
                start = at + 1
        return ids + self._tokenizer.encode("".join(parts[start:]))

    def _spelled_out(self, before: str, text: str, after: str) -> list[int]:
        """A tokenizer may add a space after a control token, or strip those beside it.

        So a letter stands in for the text, to show which whitespace the model would get.
        """
        tokenizer, core = self._tokenizer, text.strip()
        left, _, right = text.partition(core)
        ids = tokenizer.encode(f"{before}{left}a{right}{after}")
        pieces = map(tokenizer.piece, ids[bool(before) : len(ids) - bool(after)])
        seen = b"".join(pieces).decode(errors="replace").partition("a")
        if seen[1] and not (seen[0] + seen[2]).strip():
            left, _, right = seen
        return [i for half in self._halve(left + core + right) for i in self._go_on(unmark(half))]

    def _go_on(self, text: str) -> list[int]:
        """Tokenise without the space that SentencePiece puts before a text."""
        anchor, count = self._anchor
        return self._tokenizer.encode(anchor + text, controls=False)[count:]

    @cached_property
    def _anchor(self) -> tuple[str, int]:
        """A text that takes that space and merges with nothing, and the count of its tokens."""
        tokenizer = self._tokenizer
        anchor = _UNASSIGNED if tokenizer.piece(tokenizer.encode("a")[0]).startswith(b" ") else ""
        return anchor, len(tokenizer.encode(anchor))


def unmark(text: str) -> str:
    return text.replace(_MARK, "")


def last_characters(text: str, count: int) -> str:
    """The end of a marked text, in which marks do not count and none is cut in two."""
    kept = []
    for part in reversed(text.split(_MARK)):
        kept.append(part[max(0, len(part) - count) :])
        if (count := count - len(part)) <= 0:
            break
    return _MARK.join(reversed(kept))


def _any_of(texts: Iterable[str]) -> str:
    longest_first = sorted(filter(None, texts), key=len, reverse=True)
    return "|".join(map(re.escape, longest_first)) or "(?!)"
