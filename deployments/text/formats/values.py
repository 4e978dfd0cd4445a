"""Reads argument values as they stream, and writes them as JSON.

One reader takes JSON, Python's literals and notations with a token for a quote, which differ only
in their quotes, keys and constants. Another takes the unquoted text between tags. The tool's schema
types both.
"""

import json
import re
from collections.abc import Callable

from deployments.text.formats.reply import Reply, key_text
from deployments.text.formats.schema import json_type, member, types_of
from deployments.text.formats.stream import Malformed, Parse, TextStream, Write, run_to_end

MAX_DEPTH = 64
QUOTES: tuple[str, ...] = ('"', "'")  # within any other quote, a backslash is plain text

_BARE_KEY = re.compile(r"[^\n:=<>{}()\[\],\"']*")
_WORD = re.compile(r"[\w.+-]*")
_HEX = re.compile(r"[0-9a-fA-F]*")
_NUMBER = re.compile(r"-?(0|[1-9][0-9]*)(\.[0-9]+)?([eE][+-]?[0-9]+)?")
_CONSTANTS = {"True": "true", "False": "false", "None": "null"}
_HEX_DIGITS = {"x": 2, "u": 4, "U": 8}
_STARTS = {
    "null": ("null", "None"),
    "boolean": ("true", "false", "True", "False"),
    "integer": tuple("-0123456789"),
    "number": tuple("-0123456789"),
    "array": ("[",),
    "object": ("{",),
}


def read_value(
    stream: TextStream, write: Write, quotes: tuple[str, ...] = QUOTES, depth: int = 0
) -> Parse[None]:
    if depth > MAX_DEPTH:
        raise Malformed
    yield from stream.space()
    if (yield from stream.peek(*quotes)):
        yield from _read_string(stream, write, quotes)
    elif bracket := (yield from stream.accept("{", "[", "(")):

        def item(index: int) -> Parse[None]:
            write(", " if index else "")
            if bracket == "{":
                write(key_text((yield from read_key(stream, quotes))))
            yield from read_value(stream, write, quotes, depth + 1)

        write("{" if bracket == "{" else "[")
        yield from read_items(stream, {"{": "}", "[": "]", "(": ")"}[bracket], item)
        write("}" if bracket == "{" else "]")
    else:
        word = yield from stream.span(_WORD)
        word = _CONSTANTS.get(word, word)
        if word not in _CONSTANTS.values() and not _NUMBER.fullmatch(word):
            raise Malformed
        write(word)


def read_json(stream: TextStream, quotes: tuple[str, ...] = QUOTES) -> Parse[str]:
    """The next value, whole."""
    parts: list[str] = []
    yield from read_value(stream, parts.append, quotes)
    return "".join(parts)


def read_items(stream: TextStream, closer: str, item: Callable[[int], Parse[None]]) -> Parse[None]:
    """Items with commas between them, and then `closer`. `item` is given each one's index."""
    index = 0
    while True:
        yield from stream.space()
        if (yield from stream.accept(closer)):
            return
        yield from item(index)
        index += 1
        yield from stream.space()
        if not (yield from stream.accept(",")):
            return (yield from stream.expect(closer))


def read_key(stream: TextStream, quotes: tuple[str, ...] = QUOTES) -> Parse[str]:
    if (yield from stream.peek(*quotes)):
        key: str = json.loads((yield from read_json(stream, quotes)))
    elif not (key := (yield from stream.span(_BARE_KEY)).strip()):
        raise Malformed
    yield from stream.expect(":")
    return key


def read_arguments(stream: TextStream, reply: Reply) -> Parse[None]:
    """The open call's arguments, as one object."""

    def argument(_: int) -> Parse[None]:
        reply.start_argument(key := (yield from read_key(stream)))
        types = types_of(member(reply.schema, key, reply.schema), reply.schema)
        yield from read_typed(stream, reply.value, types)

    yield from stream.expect("{")
    yield from read_items(stream, "}", argument)


def read_typed(
    stream: TextStream, write: Write, types: frozenset[str], quotes: tuple[str, ...] = QUOTES
) -> Parse[None]:
    """A literal, with its quotes taken off or put on where `types` allows only that."""
    yield from stream.space()
    if types and "string" not in types and (yield from stream.peek(*quotes)):
        quoted = yield from read_json(stream, quotes)
        write(_as_other_type(json.loads(quoted), types) or quoted)
    elif "string" in types and (yield from stream.peek(*_STARTS["number"], *_STARTS["boolean"])):
        word = yield from read_json(stream)
        fitting = {"boolean"} if word in ("true", "false") else {"number", "integer"}
        write(word if types & fitting else f'"{word}"')
    else:
        yield from read_value(stream, write, quotes)


def read_unquoted(reply: Reply, types: frozenset[str], *closers: str) -> Parse[None]:
    """A value between tags, and its closing tag. With no `types`, whatever reads as JSON is."""
    stream = reply.stream
    starts = [start for name in types or _STARTS for start in _STARTS.get(name, ())]
    is_text = not types or "string" in types
    if is_text and not (yield from stream.peek(*starts)):
        reply.value('"')
        yield from stream.through(closers, lambda text: reply.value(_escape(text)))
        reply.value('"')
    elif not is_text and (yield from stream.peek("{", "[")):
        yield from read_value(stream, reply.value)
        yield from stream.expect(closers[-1])
    else:
        text = yield from stream.text_before(*closers)
        reply.value(_as_other_type(text, types) or f'"{_escape(text)}"')


def _as_other_type(text: str, types: frozenset[str]) -> str | None:
    """The JSON for `text`, unless it is best left a string."""
    stream, parts = TextStream(text.strip(), ended=True), list[str]()

    def whole() -> Parse[None]:
        yield from read_value(stream, parts.append)
        if not (yield from stream.at_end()):
            raise Malformed

    try:
        run_to_end(whole())
        name = json_type(json.loads("".join(parts)))
    except (Malformed, ValueError):
        return None
    fits = "string" not in types or name in types or (name == "integer" and "number" in types)
    return "".join(parts) if fits and name != "string" else None


def _read_string(stream: TextStream, write: Write, quotes: tuple[str, ...]) -> Parse[None]:
    quote = yield from stream.accept(*quotes)
    ends = (quote, "\\") if quote in QUOTES else (quote,)
    write('"')
    while (yield from stream.through(ends, lambda text: write(_escape(text)))) != quote:
        letter = yield from stream.accept(*"n\"\\'/bfrtuxU")
        if count := _HEX_DIGITS.get(letter):
            digits = yield from stream.span(_HEX)
            if len(digits) < count or (code := int(digits[:count], 16)) > 0x10FFFF:
                write(f"\\\\{letter}{digits}")
            else:  # half of a surrogate pair has to stay an escape
                write(json.dumps(chr(code), ensure_ascii=0xD800 <= code < 0xE000)[1:-1])
                write(digits[count:])
        else:  # before any other character, a backslash stands for itself, as in Python
            write({"'": "'", "": "\\\\"}.get(letter, f"\\{letter}"))
    write('"')


def _escape(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)[1:-1]
