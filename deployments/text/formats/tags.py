"""The fixed text of a reply format: how it divides into tags, and how it is read and enforced.

Such text may have slots, for the parts that differ from call to call.
"""

import re
from collections.abc import Iterable
from functools import lru_cache
from itertools import takewhile

from deployments.text.formats.lark import Lark
from deployments.text.formats.stream import Malformed, Parse, TextStream

SLOTS = NAME_SLOT, KEY_SLOT, ID_SLOT, INDEX_SLOT = "\ue000", "\ue001", "\ue002", "\ue003"
NAME = re.compile(r"[\w.:/-]*")
CALL_ID = "[a-zA-Z0-9]{9}"

_LEFT, _RIGHT = "«‹⟦⟨〈《【◁", "»›⟧⟩〉》】▷"
_TAG = rf"<+[^<>\[\]\s]+>+|\[+[\w/:|]+\]+|[{_LEFT}][^\s{_LEFT}{_RIGHT}]+[{_RIGHT}]"
TAG = re.compile(_TAG)
# A tag may be a word between two tokens, `<|open|>think<|sep|>`, or have a token as its prefix.
WORDED_TAG = re.compile(rf"(?:{_TAG})(?:\w+(?:{_TAG}))?")
_COMPOUND_TAG = re.compile(rf"(?:<\|[^<>\s]+\|>(?=<[^|]))?{WORDED_TAG.pattern}")
_UNIT = re.compile(rf"{_COMPOUND_TAG.pattern}|\w+|.", re.DOTALL)
_SLOT = re.compile(f"([{''.join(SLOTS)}])")
_OPTIONAL_ID = re.compile(f"((?:{_TAG}){ID_SLOT})")


def common_prefix(*texts: str) -> str:
    """It never ends inside a tag or a word."""
    return "".join(_shared(map(_UNIT.findall, texts)))


def common_suffix(*texts: str) -> str:
    return "".join(reversed(_shared(_UNIT.findall(text)[::-1] for text in texts)))


def _shared(sequences: Iterable[list[str]]) -> list[str]:
    columns = zip(*sequences, strict=False)
    return [column[0] for column in takewhile(lambda column: len(set(column)) == 1, columns)]


def through_first_tag(text: str) -> str:
    """Without a tag, its first line."""
    tag = _COMPOUND_TAG.search(text)
    return text[: tag.end()] if tag else re.split(r"(?<=\S)\s*\n", text)[0].rstrip()


def through_last_tag(text: str) -> str:
    """Without a tag, up to its last line."""
    ends = [tag.end() for tag in _COMPOUND_TAG.finditer(text)]
    return text[: ends[-1]] if ends else text.rpartition("\n")[0] or text


@lru_cache(maxsize=1024)
def first_word(text: str) -> str:
    """Enough of the text's start to know it by."""
    return through_first_tag(_SLOT.split("".join(text.split()[:1]))[0])


@lru_cache(maxsize=1024)
def pieces(text: str) -> tuple[str, ...]:
    """Its tags, slots and words. Models differ in the whitespace that they put between them."""
    parts = (part for word in text.split() for part in _SLOT.split(word))
    return tuple(piece for part in parts for piece in re.split(f"({_TAG})", part) if piece)


@lru_cache(maxsize=256)
def tokens_in(text: str, tokens: frozenset[str]) -> tuple[str, ...]:
    """Longest first, and without those that ordinary text may be made of."""
    found = (token for token in tokens if token in text and _is_markup(token))
    return tuple(sorted(found, key=lambda token: (-len(token), token)))


def _is_markup(token: str) -> bool:
    text = token.strip()
    return not (text.replace("_", "").isalnum() or (text.isascii() and len(text) < 3))


def expect(stream: TextStream, text: str) -> Parse[None]:
    """Consume fixed text. A model may leave out a call's id, with the tag that announces it."""
    for at, part in enumerate(_OPTIONAL_ID.split(text)):
        if at % 2:
            yield from stream.space()
            if not (yield from stream.peek(part[:-1])):
                continue
        for piece in pieces(part):
            yield from stream.space()
            if not (yield from stream.span(NAME) if piece in SLOTS else stream.accept(piece)):
                raise Malformed


def skip(stream: TextStream, text: str) -> Parse[None]:
    """Consume as much of a closing text as the model has written."""
    for piece in pieces(text):
        yield from stream.space()
        yield from stream.span(NAME) if piece in SLOTS else stream.accept_ending(piece)


def text_rule(lark: Lark, text: str, name: str = "", key: str = "") -> str:
    """The grammar of fixed text. `key` is an expression."""
    slots = {KEY_SLOT: key, ID_SLOT: f"/{CALL_ID}/", INDEX_SLOT: "/[0-9]{1,4}/"}
    rules = []
    for at, part in enumerate(_OPTIONAL_ID.split(text.replace(NAME_SLOT, name))):
        rule = " ".join(slots.get(each) or lark.text(each) for each in _SLOT.split(part))
        rules.append(f"({rule})?" if at % 2 else rule)
    return " ".join(rules)
