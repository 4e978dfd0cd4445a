"""Turns a reply's tokens into text, one at a time, and ends it at a stop string.

The joined pieces equal the decoding of the whole reply. What has been released depends only on the
tokens pushed so far, so replaying them on another replica restores the same state.
"""

from collections.abc import Callable, Sequence

_BROKEN = "\ufffd"
_MAX_CONTEXT_TOKENS = 8


class Detokenizer:
    def __init__(
        self,
        decode: Callable[[Sequence[int]], str],
        prompt_ids: Sequence[int],
        stop: Sequence[str] = (),
    ) -> None:
        self.stopped = False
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

    def push(self, token: int) -> str:
        """The text that this token makes safe to send."""
        self._new.append(token)
        window = self._decode(self._context + self._new)
        whole = window.rstrip(_BROKEN)
        text = whole[self._read_chars :]
        self._read_chars += len(text)
        if whole == window and self._set_context(self._new):
            self._new = []
        return self._release(text)

    def flush(self) -> str:
        """All that was held back, at the end of the reply."""
        if self.stopped:
            return ""
        text = self._release(self._decode(self._context + self._new)[self._read_chars :])
        return text + self._held

    def _set_context(self, tokens: list[int]) -> bool:
        text = self._decode(tokens)
        if not text or text[0] == _BROKEN or text[-1] == _BROKEN:
            return False
        self._context, self._read_chars = tokens, len(text)
        return True

    def _release(self, text: str) -> str:
        text = self._held + text
        if matches := [at for stop in self._stop if (at := text.find(stop)) >= 0]:
            self.stopped, self._held = True, ""
            return text[: min(matches)]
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
