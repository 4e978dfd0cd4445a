"""Text that arrives in pieces, for parsers written as generators.

A parser yields when it needs more text, and is resumed after each `push`. It never reads a
character twice, and what it decides does not depend on where the pieces were cut.
"""

import re
from collections.abc import Callable, Generator
from functools import lru_cache
from typing import TypeVar

from deployments.engine.detokenizer import partial_match

T = TypeVar("T")
Parse = Generator[None, None, T]
Write = Callable[[str], object]

_SPACE = re.compile(r"\s*")


class Malformed(Exception):
    """The text is not what the parser expects."""


class TextStream:
    def __init__(self, text: str = "", ended: bool = False) -> None:
        self._text, self._at, self._ended = text, 0, ended
        self._recorded: list[str] | None = None

    def push(self, text: str, ended: bool) -> None:
        self._text, self._at, self._ended = self._text[self._at :] + text, 0, ended

    def start_recording(self) -> None:
        self._recorded = []

    def stop_recording(self) -> str:
        """What has been consumed since `start_recording`."""
        text, self._recorded = "".join(self._recorded or ()), None
        return text

    @property
    def unread(self) -> str:
        return self._text[self._at :]

    def at_end(self) -> Parse[bool]:
        while self._at == len(self._text) and not self._ended:
            yield
        return self._at == len(self._text)

    def peek(self, *options: str) -> Parse[str]:
        """The first of the options that comes next, or "" if none does."""
        for option in options:
            while not self._ended and self._is_start_of(option):
                yield
            if self._text.startswith(option, self._at):
                return option
        return ""

    def peek_ending(self, *options: str) -> Parse[bool]:
        """Whether one of the options comes next, or the stream ends before it is complete."""
        if (yield from self.peek(*options)) or (yield from self.at_end()):
            return True
        return any(map(self._is_start_of, options))

    def accept(self, *options: str) -> Parse[str]:
        found = yield from self.peek(*options)
        return self._take(self._at + len(found))

    def expect(self, text: str) -> Parse[None]:
        """Consume `text`, with any whitespace before it and in place of its own."""
        for word in text.split():
            yield from self.space()
            if not (yield from self.accept(word)):
                raise Malformed

    def accept_ending(self, text: str) -> Parse[bool]:
        """Consume `text`, or as much of it as there is before the stream ends."""
        if (yield from self.accept(text)):
            return True
        if cut := self._is_start_of(text):
            self._take(len(self._text))
        return cut

    def span(self, run: re.Pattern[str]) -> Parse[str]:
        """Consume the longest match of `run`, which is a character class and a star."""
        parts = []
        while match := run.match(self._text, self._at):
            parts.append(self._take(match.end()))
            if self._at < len(self._text) or self._ended:
                break
            yield
        return "".join(parts)

    def space(self) -> Parse[str]:
        return self.span(_SPACE)

    def until(self, markers: tuple[str, ...], write: Write) -> Parse[str]:
        """Write the text before the next marker, and return that unconsumed; "" at the end."""
        search = _any_of(markers).search
        while True:
            if match := search(self._text, self._at):
                end = match.start()
            elif self._ended:
                end = len(self._text)
            else:
                end = self._at + partial_match(self._text[self._at :], markers)
            if end > self._at:
                write(self._take(end))
            if match or self._ended:
                return match[0] if match else ""
            yield

    def through(self, markers: tuple[str, ...], write: Write) -> Parse[str]:
        """As `until`, but the marker must come, and is consumed."""
        if not (marker := (yield from self.until(markers, write))):
            raise Malformed
        return self._take(self._at + len(marker))

    def text_before(self, *markers: str) -> Parse[str]:
        parts: list[str] = []
        yield from self.through(markers, parts.append)
        return "".join(parts)

    def _is_start_of(self, text: str) -> bool:
        return len(self._text) - self._at < len(text) and text.startswith(self._text[self._at :])

    def _take(self, end: int) -> str:
        text, self._at = self._text[self._at : end], end
        if self._recorded is not None:
            self._recorded.append(text)
        return text


def run_to_end(parse: Parse[object]) -> None:
    """Run a parser over a stream that has ended, on which it never waits."""
    next(parse, None)


@lru_cache(maxsize=1024)
def _any_of(markers: tuple[str, ...]) -> re.Pattern[str]:
    return re.compile("|".join(map(re.escape, markers)) or r"\Z(?!)")
