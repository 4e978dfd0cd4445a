"""Arguments that are written one by one, each as a key and a value between fixed texts.

A value is a literal (`days=2, port="Dover"`), or bare text between tags, which the tool's schema
types. There a list or an object is JSON, or more such tags.
"""

import json
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

from deployments.text.formats import schema as schemas
from deployments.text.formats.argument_rules import ArgumentRules, refuse_unsupported
from deployments.text.formats.base import Function
from deployments.text.formats.lark import Lark, literal
from deployments.text.formats.literal_rules import LiteralRules, items_rule
from deployments.text.formats.reply import Reply, key_text
from deployments.text.formats.stream import Malformed, Parse, TextStream
from deployments.text.formats.tags import (
    KEY_SLOT,
    NAME_SLOT,
    common_prefix,
    expect,
    first_word,
    pieces,
    text_rule,
)
from deployments.text.formats.values import MAX_DEPTH, QUOTES, read_typed, read_unquoted


class Around(NamedTuple):
    """The text between a key and a value of one JSON type, and the text after the value."""

    type: str
    before: str
    after: str


@dataclass(frozen=True, kw_only=True)
class Members:
    key_open: str = ""
    values: tuple[Around, ...]  # the first serves for the types that are not listed
    separator: str = ""
    closer: str  # after the last
    quote: str = ""  # values are literals. A quote other than `"` has no escapes
    item: str = ""  # a list is tags too, and this is the key of each item
    sorts: bool = False

    def texts(self) -> tuple[str, ...]:
        around = (text for each in self.values for text in (each.before, each.after))
        return (self.key_open, self.separator, self.closer, self.quote, *around)

    def read(self, reply: Reply, name: str) -> Parse[None]:
        stream, closer, count = reply.stream, self.closer.replace(NAME_SLOT, name).strip(), 0
        while True:
            yield from stream.space()
            if count and (separator := self.separator.strip()):
                if not (yield from stream.accept(separator)):
                    return (yield from expect(stream, closer))
                yield from stream.space()
            if (yield from stream.accept(closer)):
                return
            key = yield from self._read_key(stream)
            reply.start_argument(key)
            yield from self._read_value(reply, key, schemas.member(reply.schema, key, reply.schema))
            count += 1

    @cached_property
    def _after_key(self) -> str:
        return common_prefix(*(each.before for each in self.values))

    def _read_key(self, stream: TextStream) -> Parse[str]:
        yield from expect(stream, self.key_open)
        parts: list[str] = []
        yield from stream.until((*pieces(self._after_key)[:1], "\n"), parts.append)
        key = "".join(parts).strip()
        for quote in self._quotes if self.quote else ():
            key = key.removeprefix(quote).removesuffix(quote)
        # After an unescaped quote, the rest of a string would pass for a key.
        if not key or (self.quote and any(quote in key for quote in self._quotes)):
            raise Malformed
        yield from expect(stream, self._after_key)
        return key

    @property
    def _quotes(self) -> tuple[str, ...]:
        return QUOTES if self.quote in QUOTES else (self.quote, *QUOTES)

    def _read_value(self, reply: Reply, key: str, schema: Any, depth: int = 0) -> Parse[None]:
        stream, types = reply.stream, schemas.types_of(schema, reply.schema)
        read = self._after_key.rstrip()
        labels = sorted({each.before.removeprefix(read) for each in self.values}, key=len)
        label = yield from stream.accept(*reversed(labels))
        fitting = [each for each in self.values if each.before == read + label]
        if not fitting and labels[0].strip():
            raise Malformed
        after = (fitting or self.values)[0].after
        if self.quote:
            yield from read_typed(stream, reply.value, types, self._quotes)
            return (yield from expect(stream, after.replace(KEY_SLOT, key)))
        if [each.type for each in fitting] == ["string"] and (not types or "string" in types):
            types = frozenset({"string"})
        closer = after.replace(KEY_SLOT, key)
        if self.item and (not types or types & {"array", "object"}):
            is_empty = yield from stream.peek(closer)
            if not is_empty and (yield from stream.peek(first_word(self.key_open))):
                return (yield from self._read_nested(reply, closer, schema, depth + 1))
            if is_empty and types and "string" not in types:
                reply.value("[]" if "array" in types else "{}")
                return (yield from expect(stream, closer))
        yield from read_unquoted(reply, types, closer, closer.lstrip() or closer)

    def _read_nested(self, reply: Reply, closer: str, schema: Any, depth: int) -> Parse[None]:
        stream, root, end = reply.stream, reply.schema, ""
        if depth > MAX_DEPTH:
            raise Malformed
        types = schemas.types_of(schema, root)
        while not (yield from stream.accept(closer.strip())):
            key = yield from self._read_key(stream)
            if end:
                reply.value(", ")
            else:
                is_list = key == self.item and (not types or "array" in types)
                start, end = ("[", "]") if is_list else ("{", "}")
                reply.value(start)
            if end == "]":
                inner = schemas.item(schema, root)
            else:
                inner = schemas.member(schema, key, root)
                reply.value(key_text(key))
            yield from self._read_value(reply, key, inner, depth)
            yield from stream.space()
        reply.value(end)

    def rule(self, lark: Lark, function: Function) -> str:
        rules = _MemberRules(lark, function, self)
        arguments = rules.arguments(rules.member, self.separator, self.sorts)
        return f"{arguments} {text_rule(lark, self.closer, function['name'])}"

    def around(self, type_name: str) -> Around:
        return next((each for each in self.values if each.type == type_name), self.values[0])


class _MemberRules(ArgumentRules):
    def __init__(self, lark: Lark, function: Function, layout: Members) -> None:
        super().__init__(lark, function)
        self._layout = layout
        self._literals = LiteralRules(lark, function, layout.quote, layout.sorts)

    def member(self, key: str, schema: Any) -> str:
        layout, lark = self._layout, self.lark

        def values() -> str:
            options = (self._value(key, each) for each in self.typed(schema))
            return lark.one_of(dict.fromkeys(options))

        value = lark.recursive((self, key, repr(schema)), values)
        return f"{text_rule(lark, layout.key_open)} {key} {value}"

    def _value(self, key: str, schema: schemas.Schema) -> str:
        layout, lark, name = self._layout, self.lark, schema["type"]
        _, before, after = layout.around(name)
        if key.startswith('"'):  # a known key. For any other, the closing tag may name any
            after = after.replace(KEY_SLOT, json.loads(key))
        after, slot, rest = after.partition(KEY_SLOT)
        ending = text_rule(lark, slot + rest, key=key)
        if layout.quote and layout.quote not in QUOTES:
            value = self._literals.value(schema)
        elif name == "string" and not layout.quote:
            closer = after.lstrip() or after
            text = self.string_through(schema, closer, after.removesuffix(closer))
            return f"{lark.text(before)} {text} {ending}"
        elif layout.item and name in ("array", "object"):
            value = self._nested(schema)
        else:
            value = self.json(schema)
        return f"{lark.text(before)} {value} {lark.text(after)} {ending}"

    def _nested(self, schema: schemas.Schema) -> str:
        refuse_unsupported(schema, also={"enum"})
        if schema["type"] == "object":
            return self.members(schema, self.member, self._layout.separator, self._layout.sorts)
        key = literal(self._layout.item)
        return items_rule(schema, lambda each: self.lark.rule(self.member(key, each)), "")
