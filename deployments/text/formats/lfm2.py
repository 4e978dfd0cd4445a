"""LFM2's format, in Python: `<|tool_call_start|>[NAME(KEY="TEXT")]<|tool_call_end|>`."""

import json
import re
from collections.abc import Mapping, Sequence
from typing import Any

from deployments.text.formats.argument_rules import ArgumentRules
from deployments.text.formats.base import NAME, Allowed, Function, ReplyFormat
from deployments.text.formats.json_calls import read_call_object
from deployments.text.formats.lark import Lark
from deployments.text.formats.reply import Reply
from deployments.text.formats.stream import Malformed, Parse
from deployments.text.formats.values import read_arguments


class Lfm2(ReplyFormat):
    name = "lfm2"
    opener, closer, separator = "<|tool_call_start|>", "]<|tool_call_end|>", ", "
    call_markers = (opener, "<|tool_call_end|>")

    def is_taught_by(self, prompt: str) -> bool:
        return re.search(r"List of tools: (<\|tool_list_start\|>)?\[\{", prompt) is not None

    def write_calls(self, functions: Sequence[Function]) -> str:
        calls = (f"{each['name']}({_write_arguments(each['arguments'])})" for each in functions)
        return f"{self.opener}[{', '.join(calls)}{self.closer}"

    def read_call(self, reply: Reply) -> Parse[None]:
        stream = reply.stream
        yield from stream.space()
        yield from stream.accept("[")
        yield from stream.space()
        if (yield from stream.peek("{")):  # as it writes when a system prompt asks for JSON
            return (yield from read_call_object(reply))
        name = yield from stream.span(NAME)
        if not (yield from stream.peek("(")):
            raise Malformed
        reply.start_call(name)
        yield from read_arguments(stream, reply, "(=)")
        reply.end_call()

    def call_rule(self, lark: Lark, function: Function) -> str:
        rules = ArgumentRules(lark, function)

        def member(key: str, schema: Any) -> str:
            return f'{key} "=" {lark.one_of(map(rules.json, rules.alternatives(schema)))}'

        return f'{lark.text(function["name"])} "(" {rules.arguments(member, ", ")} ")"'

    def calls_rule(self, lark: Lark, allowed: Allowed) -> str:
        return f'"[" {super().calls_rule(lark, allowed)}'


def _write_arguments(arguments: Any) -> str:
    if not isinstance(arguments, Mapping):
        return str(arguments)
    return ", ".join(f"{key}={_write(value)}" for key, value in arguments.items())


def _write(value: Any) -> str:
    if isinstance(value, list):
        return f"[{', '.join(map(_write, value))}]"
    if isinstance(value, Mapping):
        return "{" + ", ".join(f"{_write(k)}: {_write(v)}" for k, v in value.items()) + "}"
    return json.dumps(value, ensure_ascii=False) if isinstance(value, str) else repr(value)
