"""Gemma 4's format: `<|tool_call>call:NAME{KEY:<|"|>TEXT<|"|>,KEY:3}<tool_call|>`."""

from collections.abc import Sequence
from typing import Any

from deployments.text.formats.argument_rules import ArgumentRules, refuse_unsupported
from deployments.text.formats.base import NAME, Function, Message, ReplyFormat
from deployments.text.formats.lark import Lark
from deployments.text.formats.reply import Reply
from deployments.text.formats.schema import Schema, json_type, keyword
from deployments.text.formats.stream import Parse
from deployments.text.formats.values import GEMMA_QUOTE, read_arguments

_ALL_TYPES = ["string", "number", "boolean", "null", "array", "object"]


class Gemma4(ReplyFormat):
    name = "gemma4"
    opener, closer = "<|tool_call>", "<tool_call|>"
    separator = closer + opener
    call_markers = (opener, closer, GEMMA_QUOTE)
    thought = ("<|channel>thought", "<channel|>")
    reply_markers = ("<|channel>", "<channel|>")
    end_tokens = ("<|tool_response>", "<turn|>")

    def misplaces_text(self, messages: Sequence[Message]) -> bool:
        """After the results, where it ends the turn that the model should go on with."""
        return messages[-1]["role"] == "tool"

    def read_call(self, reply: Reply) -> Parse[None]:
        yield from reply.stream.expect("call:")
        reply.start_call((yield from reply.stream.span(NAME)))
        yield from read_arguments(reply.stream, reply)
        reply.end_call()

    def call_rule(self, lark: Lark, function: Function) -> str:
        rules = _ValueRules(lark, function)
        return f"{lark.text('call:' + function['name'])} {rules.value(rules.root)}"


class _ValueRules(ArgumentRules):
    """Keys are bare and sorted, as the model's template writes them, and there are no spaces."""

    def value(self, schema: Any) -> str:
        def options() -> str:
            typed = [
                {**each, "type": name}
                for each in self.alternatives(schema)
                for name in ([each["type"]] if "type" in each else _ALL_TYPES)
            ]
            return self.lark.one_of(map(self._typed, typed))

        return self.lark.recursive((self, repr(schema)), options)

    def _typed(self, schema: Schema) -> str:
        lark, name = self.lark, schema["type"]
        if name == "string":
            return f"{lark.text(GEMMA_QUOTE)} {self.string_through(schema, GEMMA_QUOTE)}"
        if name not in ("array", "object"):
            return self.json(schema)
        if "enum" in schema:
            return lark.one_of(lark.text(_write(value)) for value in schema["enum"])
        if name == "array":
            return f'"[" {self._items(schema)} "]"'
        members = self.members(schema, lambda k, v: f'{k} ":" {self.value(v)}', ",", sort=True)
        return f'"{{" {members} "}}"'

    def _items(self, schema: Schema) -> str:
        refuse_unsupported(schema)
        least, most = keyword(schema, "minItems", int, 0), keyword(schema, "maxItems", int, None)
        fixed = [self.value(each) for each in keyword(schema, "prefixItems", list, [])[:most]]
        if schema.get("items") is False or most == len(fixed):
            return ' "," '.join(fixed)
        item = self.value(schema.get("items", True))
        head = fixed or [item]
        counts = f"{max(0, least - len(head))},{'' if most is None else most - len(head)}"
        items = ' "," '.join(head) + ("" if most == len(head) else f' ("," {item}){{{counts}}}')
        return items if least else f"({items})?"


def _write(value: Any) -> str:
    match json_type(value):
        case "string":
            return f"{GEMMA_QUOTE}{value}{GEMMA_QUOTE}"
        case "array":
            return f"[{','.join(map(_write, value))}]"
        case "object":
            return "{" + ",".join(f"{key}:{_write(value[key])}" for key in sorted(value)) + "}"
    return "null" if value is None else str(value).lower()
