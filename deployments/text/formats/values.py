"""Reads argument values as they stream, and writes them as JSON.

One reader takes JSON, Python's literals and Gemma's notation, which differ only in their quotes,
keys and constants. Another takes the unquoted text between tags, and types it by the tool's schema.
"""

import json
import re
from collections.abc import Callable, Sequence

from deployments.text.formats.reply import Reply
from deployments.text.formats.schema import json_type
from deployments.text.formats.stream import Malformed, Parse, TextStream, Write, run_to_end

GEMMA_QUOTE = '<|"|>'
MAX_DEPTH = 64

_QUOTES = ('"', "'", GEMMA_QUOTE)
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


def read_value(stream: TextStream, write: Write, depth: int = 0) -> Parse[None]:
    if depth > MAX_DEPTH:
        raise Malformed
    yield from stream.space()
    if (yield from stream.peek(*_QUOTES)):
        yield from _read_string(stream, write)
    elif bracket := (yield from stream.accept("{", "[", "(")):

        def item(index: int) -> Parse[None]:
            write(", " if index else "")
            if bracket == "{":
                key = yield from read_key(stream)
                write(f"{json.dumps(key, ensure_ascii=not key.isprintable())}: ")
            yield from read_value(stream, write, depth + 1)

        write("{" if bracket == "{" else "[")
        yield from read_items(stream, {"{": "}", "[": "]", "(": ")"}[bracket], item)
        write("}" if bracket == "{" else "]")
    else:
        word = yield from stream.span(_WORD)
        word = _CONSTANTS.get(word, word)
        if word not in _CONSTANTS.values() and not _NUMBER.fullmatch(word):
            raise Malformed
        write(word)


def read_json(stream: TextStream) -> Parse[str]:
    """The next value, whole."""
    parts: list[str] = []
    yield from read_value(stream, parts.append)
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


def read_key(stream: TextStream, sign: str = ":") -> Parse[str]:
    if (yield from stream.peek(*_QUOTES)):
        key: str = json.loads((yield from read_json(stream)))
    elif not (key := (yield from stream.span(_BARE_KEY)).strip()):
        raise Malformed
    yield from stream.expect(sign)
    return key


def read_arguments(stream: TextStream, reply: Reply, signs: Sequence[str] = "{:}") -> Parse[None]:
    """The open call's arguments. `signs` are the opener, what follows a key, and the closer."""
    opener, sign, closer = signs

    def argument(_: int) -> Parse[None]:
        types = reply.start_argument((yield from read_key(stream, sign)))
        yield from stream.space()
        if types and "string" not in types and (yield from stream.peek(*_QUOTES)):
            quoted = yield from read_json(stream)
            reply.value(_as_other_type(json.loads(quoted), types) or quoted)
        else:
            yield from read_value(stream, reply.value)

    yield from stream.expect(opener)
    yield from read_items(stream, closer, argument)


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


def _read_string(stream: TextStream, write: Write) -> Parse[None]:
    quote = yield from stream.accept(*_QUOTES)
    ends = (quote,) if quote == GEMMA_QUOTE else (quote, "\\")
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
