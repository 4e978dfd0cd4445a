"""Formats in which a call is one JSON object with a name and arguments."""

import json
import re
from collections.abc import Sequence

from deployments.text.formats.argument_rules import parameters_of
from deployments.text.formats.base import (
    Allowed,
    Function,
    Message,
    ReplyFormat,
    one_call_per_turn,
)
from deployments.text.formats.lark import GAP, Lark, literal
from deployments.text.formats.reply import Reply
from deployments.text.formats.stream import Malformed, Parse, TextStream, run_to_end
from deployments.text.formats.values import read_arguments, read_items, read_json, read_key

_ARGUMENT_KEYS = ("arguments", "parameters")


class JsonCalls(ReplyFormat):
    arguments_key = "arguments"

    def read_call(self, reply: Reply) -> Parse[None]:
        return read_call_objects(reply)

    def call_rule(self, lark: Lark, function: Function) -> str:
        # In JSON's own lexemes: the lexer is greedy, and a JSON answer may start the same way.
        name, key = literal(function["name"]), literal(self.arguments_key)
        opening = " ".join(map(literal, ["{", '"name"', ": ", name, ", ", key, ": "]))
        return f'{opening} {lark.json(parameters_of(function))} "}}"'


class Hermes(JsonCalls):
    """`<tool_call>{"name": ..., "arguments": ...}</tool_call>`"""

    name = "hermes"
    opener, closer = call_markers = "<tool_call>", "</tool_call>"
    separator = "</tool_call>\n<tool_call>"

    def is_taught_by(self, prompt: str) -> bool:
        return re.search(r"<tool_call>\s*\[?\s*\{", prompt) is not None

    def write_calls(self, functions: Sequence[Function]) -> str:
        calls = (json.dumps(function, ensure_ascii=False) for function in functions)
        return "\n".join(f"<tool_call>\n{call}\n</tool_call>" for call in calls)

    def call_rule(self, lark: Lark, function: Function) -> str:
        return rf'"\n" {super().call_rule(lark, function)} "\n"'


class Generic(Hermes):
    """Hermes calls, asked for by Fleetserve's own tool prompt."""

    name = "generic"
    calls_follow_text = False  # if a template renders calls, their opener is not known


class JsonList(JsonCalls):
    """A marker, and then all the calls as one JSON list."""

    separator = ", "

    def read_calls(self, reply: Reply) -> Parse[None]:
        yield from reply.stream.accept(self.opener)
        yield from self.read_call(reply)

    def calls_rule(self, lark: Lark, allowed: Allowed) -> str:
        return f'" "? "[" {super().calls_rule(lark, allowed)} "]"'


class Granite(JsonList):
    """`<|tool_call|>[{"name": ..., "arguments": ...}]`"""

    name = "granite"
    opener = "<|tool_call|>"
    call_markers = (opener,)

    def is_taught_by(self, prompt: str) -> bool:
        return f"{self.opener} followed by a JSON list" in prompt

    def write_calls(self, functions: Sequence[Function]) -> str:
        return self.opener + json.dumps(functions, ensure_ascii=False)


class Llama3(JsonCalls):
    """A reply that starts as `{"name": ..., "parameters": ...}`, with one of the tools' names."""

    name = "llama3"
    opener, separator = "<|python_tag|>", "; "
    call_markers = (opener,)
    calls_follow_text = False
    end_tokens = ("<|eom_id|>",)
    arguments_key = "parameters"

    def fit_history(self, messages: Sequence[Message]) -> Sequence[Message]:
        return one_call_per_turn(messages)

    def read_answer(self, reply: Reply) -> Parse[None]:
        reply.content((yield from reply.stream.space()))
        if reply.tools and (yield from reply.stream.peek("{")):
            yield from reply.attempt(self.read_calls(reply))
        yield from super().read_answer(reply)

    def read_calls(self, reply: Reply) -> Parse[None]:
        stream = reply.stream
        marked = yield from stream.accept(self.opener)
        while True:
            yield from read_call_object(reply, must_be_known=not marked)
            yield from stream.space()
            yield from stream.accept(";")
            yield from stream.space()
            if not (yield from stream.peek("{")):
                return

    def answer_rule(self, lark: Lark, allowed: Allowed) -> str:
        options = [self.calls_rule(lark, allowed)] if allowed.call else []
        if allowed.prose:
            return rf"{GAP}? {options[0]} | /\s*[^\s{{](.|\n)*/"
        return " | ".join(filter(None, [*options, allowed.answer]))


def read_call_objects(reply: Reply) -> Parse[None]:
    """One object, or a list of them."""
    stream = reply.stream
    yield from stream.space()
    if not (yield from stream.accept("[")):
        return (yield from read_call_object(reply))
    yield from stream.space()
    if not (yield from stream.peek("{")):
        raise Malformed
    yield from read_items(stream, "]", lambda _: read_call_object(reply))


def read_call_object(reply: Reply, must_be_known: bool = False) -> Parse[None]:
    """The arguments stream if the name comes before them. Other keys, such as `id`, are skipped."""
    stream = reply.stream
    fields: dict[str, str] = {}
    started = False

    def start() -> None:
        name = json.loads(fields["name"]) if fields.get("name", "").startswith('"') else None
        if must_be_known and name not in reply.tools:
            raise Malformed
        reply.start_call(name)

    def field(index: int) -> Parse[None]:
        nonlocal started
        key = yield from read_key(stream)
        if must_be_known and not index and key not in ("name", "type", *_ARGUMENT_KEYS):
            raise Malformed  # an answer in JSON, which should not be held back
        key = "arguments" if key in _ARGUMENT_KEYS else key
        yield from stream.space()
        if (
            key == "arguments"
            and "name" in fields
            and not started
            and (yield from stream.peek("{"))
        ):
            started = True
            start()
            yield from read_arguments(stream, reply)
        else:
            fields[key] = yield from read_json(stream)

    yield from stream.expect("{")
    yield from read_items(stream, "}", field)
    if not started:
        arguments = fields.get("arguments", "null")
        if arguments.startswith('"'):  # some models quote them
            arguments = json.loads(arguments).encode(errors="backslashreplace").decode()
        start()
        if arguments not in ("null", "", "[]"):
            run_to_end(read_arguments(TextStream(arguments, ended=True), reply))
    reply.end_call()
