"""Builds a grammar in llguidance's Lark syntax. Methods return expressions to join with spaces."""

import json
import re
from collections.abc import Callable, Collection, Hashable, Iterable
from typing import Any

from deployments.engine.interfaces import Tokenizer
from deployments.text.formats.schema import Schema, UnsupportedSchema

ANY_TEXT = r"/(.|\n)*/"
GAP = r"/\n\n?/"
MAX_GRAMMAR_CHARS = 8_000_000

# With free whitespace, a weak model can pad until it runs out of tokens.
_JSON_STYLE = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
# The lexer is greedy and never backtracks, so no lexeme may run past the end of another.
_LEXEME = re.compile(r"\w+|.", re.DOTALL)


class Lark:
    def __init__(self, tokenizer: Tokenizer, markers: Collection[str]) -> None:
        # llguidance matches an added token by its id only, never by its text.
        self._ids: dict[str, int] = {}
        for marker in markers:
            ids = [token for token in tokenizer.encode(marker) if tokenizer.piece(token).strip()]
            if len(ids) == 1:
                self._ids[marker] = ids[0]
        self._tokens = re.compile(f"({'|'.join(map(re.escape, self._ids)) or '(?!)'})")
        self._names: dict[Hashable, str] = {}
        self._lines: list[str] = []
        self._chars = 0

    def source(self, start: str) -> str:
        return "\n".join([f"start: {start}", *self._lines])

    def rule(self, body: str) -> str:
        return self._define(body, "rule", lambda: body)

    def recursive(self, key: Hashable, body: Callable[[], str]) -> str:
        """A rule whose `body` may ask for the same `key` again."""
        return self._define(key, "rule", body)

    def terminal(self, body: str) -> str:
        return self._define(("terminal", body), "TERMINAL", lambda: body)

    def one_of(self, options: Iterable[str]) -> str:
        if not (body := " | ".join(options)):
            raise UnsupportedSchema("no value meets it")
        return self.rule(body)

    def text(self, text: str) -> str:
        """Fixed text, in which the markers that are tokens are those tokens."""
        items: list[str] = []
        for index, part in enumerate(self._tokens.split(text)):
            items += (
                [f"<[{self._ids[part]}]>"] if index % 2 else map(literal, _LEXEME.findall(part))
            )
        return " ".join(items)

    def optional(self, text: str) -> str:
        return f"({self.text(text)})?" if text else ""

    def has_token(self, text: str) -> bool:
        return self._tokens.search(text) is not None

    def json(self, schema: Schema) -> str:
        return self.rule(f"%json {json.dumps({**schema, 'x-guidance': _JSON_STYLE})}")

    def text_without(self, marker: str, text: str = ANY_TEXT) -> str:
        # Spelled out, a token would count for the reply's parser and not for the grammar.
        banned = token[0] if (token := self._tokens.search(marker)) else marker
        return self.terminal(f"{text} & ~({ANY_TEXT} {literal(banned)} {ANY_TEXT})")

    def text_through(self, marker: str, text: str = ANY_TEXT, gap: str = "") -> str:
        """What matches the terminal `text` and does not hold `marker`; `gap`; and then `marker`."""
        head, *rest = self._tokens.split(marker, maxsplit=1)
        ending = literal(gap + head) if gap + head else ""
        lexeme = self.terminal(f"{self.text_without(marker, text)} {ending}")
        if rest:
            return f"{lexeme} {self.text(''.join(rest))}"
        lazy = f"{ANY_TEXT} {ending}" if text == ANY_TEXT and not gap else lexeme
        return self._define(("lazy", lazy), "rule", lambda: lazy, "[lazy]")

    def _define(self, key: Hashable, kind: str, body: Callable[[], str], options: str = "") -> str:
        if key not in self._names:
            name = self._names[key] = f"{kind}_{len(self._names)}"
            line = f"{name}{options}: {body()}"
            self._lines.append(line)
            self._chars += len(line)
            if self._chars > MAX_GRAMMAR_CHARS:
                raise UnsupportedSchema("its grammar is too large")
        return self._names[key]


def literal(text: Any) -> str:
    return json.dumps(text, ensure_ascii=False).replace("\x7f", r"\u007f")


def regex(pattern: str) -> str:
    """Escape what would end a /regex/ early. The whole text is matched, so anchors can go."""
    pattern = pattern.removeprefix("^")
    escaped, after_backslash = [], False
    for char in pattern:
        text = {"/": "/", "\n": "n", "\r": "r"}.get(char)
        escaped.append(("\\" * (not after_backslash) + text) if text else char)
        anchor = char == "$" and not after_backslash
        after_backslash = char == "\\" and not after_backslash
    if pattern and anchor:
        escaped.pop()
    return f"/(?:{''.join(escaped)})/"
