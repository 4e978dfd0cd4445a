"""Turns a reply's tokens into text, one at a time, and ends it at a stop string.

The joined pieces equal the decoding of the whole reply. What has been released depends only on the
tokens pushed so far, so replaying them on another replica restores the same state.
"""

from collections.abc import Callable, Sequence

_BROKEN = "\ufffd"
_MAX_CONTEXT_TOKENS = 8
_FIRST_TOKENS = 2048  # of a vocabulary; some of them are whole characters


class Detokenizer:
    def __init__(
        self,
        decode: Callable[[Sequence[int]], str],
        prompt_ids: Sequence[int],
        stop: Sequence[str] = (),
        include_stop_text: bool = False,
    ) -> None:
        self.stopped: str | None = None  # the stop string that matched
        self._include_stop_text = include_stop_text
        self._decode = decode
        self._stop = stop
        self._held = ""  # could be the start of a stop string
        # A token's text depends on what precedes it (SentencePiece drops a leading space), so new
        # tokens are decoded behind some context that starts and ends between characters.
        self._context: list[int] = []
        self._new: list[int] = []
        self._read_chars = 0
        for count in range(1, _MAX_CONTEXT_TOKENS + 1):
            if self._set_context(list(prompt_ids[-count:])):
                break
        else:
            if decode(prompt_ids[-_MAX_CONTEXT_TOKENS:]):  # it ends in U+FFFD: other text will do
                any(self._set_context([token]) for token in range(_FIRST_TOKENS))

    def push(self, token: int, may_stop: bool = True) -> str:
        """The text that this token makes safe to send."""
        self._new.append(token)
        window = self._decode(self._context + self._new)
        whole = window.rstrip(_BROKEN)
        text = whole[self._read_chars :]
        self._read_chars += len(text)
        if whole == window and self._set_context(self._new):
            self._new = []
        return self._release(text, may_stop)

    def flush(self, may_stop: bool = True) -> str:
        """All that was held back, at the end of the reply."""
        if self.stopped:
            return ""
        rest = self._decode(self._context + self._new)[self._read_chars :]
        return self._release(rest, may_stop) + self._held

    def _set_context(self, tokens: list[int]) -> bool:
        text = self._decode(tokens)
        if not text or text[0] == _BROKEN or text[-1] == _BROKEN:
            return False
        self._context, self._read_chars = tokens, len(text)
        return True

    def _release(self, text: str, may_stop: bool) -> str:
        if not self._stop:
            return text
        old_chars, text = len(self._held), self._held + text
        # Only a match that ends in the new text counts.
        found = ((text.find(stop, max(0, old_chars - len(stop) + 1)), stop) for stop in self._stop)
        if may_stop and (matches := [match for match in found if match[0] >= 0]):
            (at, stop), self._held = min(matches), ""
            self.stopped = stop
            return text[: at + len(stop) if self._include_stop_text else at]
        safe = partial_match(text, self._stop)
        self._held = text[safe:]
        return text[:safe]


def partial_match(text: str, needles: Sequence[str]) -> int:
    """Where the longest ending of `text` that could grow into a needle starts; else its length."""
    earliest = len(text)
    for needle in needles:
        at = text.find(needle[0], max(0, len(text) - len(needle) + 1))
        while 0 <= at < earliest and not needle.startswith(text[at:]):
            at = text.find(needle[0], at + 1)
        if at >= 0:
            earliest = min(earliest, at)
    return earliest
