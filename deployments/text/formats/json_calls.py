"""Formats in which a call is one JSON object with a name and arguments."""

import json
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from deployments.text.formats.argument_rules import parameters_of
from deployments.text.formats.base import Allowed, Function, ReplyFormat
from deployments.text.formats.lark import GAP, Lark, literal
from deployments.text.formats.reply import Reply
from deployments.text.formats.stream import Malformed, Parse, TextStream, run_to_end
from deployments.text.formats.tags import text_rule
from deployments.text.formats.values import read_arguments, read_items, read_json, read_key

_FIELDS = {"name": "name", "arguments": "arguments", "parameters": "arguments"}


@dataclass(frozen=True, kw_only=True)
class JsonCalls(ReplyFormat):
    name_key: str = "name"
    arguments_key: str = "arguments"

    def read_calls(self, reply: Reply) -> Parse[None]:
        if (self.lead.strip(), self.closer.strip()) != ("[", "]"):
            return (yield from super().read_calls(reply))
        yield from reply.stream.accept(self.opener)  # a model may leave the list out
        yield from self.read_call(reply)

    def read_call(self, reply: Reply) -> Parse[None]:
        keys = self.name_key, self.arguments_key
        return read_call_objects(reply, self.end_call, keys, not self.opener_is_tag)

    def call_rule(self, lark: Lark, function: Function) -> str:
        # In JSON's own lexemes: the lexer is greedy, and a JSON answer may start the same way.
        name = function["name"]
        name_key, value, key = map(literal, (self.name_key, name, self.arguments_key))
        opening = " ".join(map(literal, ["{", name_key, ": ", value, ", ", key, ": "]))
        after = text_rule(lark, self.after_call, name)
        return f'{opening} {lark.json(parameters_of(function))} "}}" {after}'


@dataclass(frozen=True, kw_only=True)
class Hermes(JsonCalls):
    """`<tool_call>{"name": ..., "arguments": ...}</tool_call>`"""

    name: str = "hermes"
    opener: str = "<tool_call>"
    lead: str = "\n"
    after_call: str = "\n</tool_call>"
    separator: str = "\n<tool_call>\n"

    def is_taught_by(self, prompt: str) -> bool:
        return re.search(r"<tool_call>\s*\[?\s*\{", prompt) is not None

    def write_calls(self, functions: Sequence[Function]) -> str:
        calls = (json.dumps(function, ensure_ascii=False) for function in functions)
        return "\n".join(f"<tool_call>\n{call}\n</tool_call>" for call in calls)


@dataclass(frozen=True, kw_only=True)
class Generic(Hermes):
    """Hermes calls, asked for by Fleetserve's own tool prompt."""

    name: str = "generic"
    calls_follow_text = False  # if a template renders calls, their opener is not known


@dataclass(frozen=True, kw_only=True)
class Granite(JsonCalls):
    """`<|tool_call|>[{"name": ..., "arguments": ...}]`"""

    name: str = "granite"
    opener: str = "<|tool_call|>"
    lead: str = "["
    separator: str = ", "
    closer: str = "]"

    def is_taught_by(self, prompt: str) -> bool:
        return f"{self.opener} followed by a JSON list" in prompt

    def write_calls(self, functions: Sequence[Function]) -> str:
        return self.opener + json.dumps(functions, ensure_ascii=False)


@dataclass(frozen=True, kw_only=True)
class BareJson(JsonCalls):
    """A reply that starts as a call of one of the tools, with no tag. Llama 3 may write one."""

    name: str = "llama3"
    opener: str = "<|python_tag|>"
    separator: str = "; "
    end_tokens: tuple[str, ...] = ("<|eom_id|>",)
    calls_follow_text = False

    def read_answer(self, reply: Reply) -> Parse[None]:
        reply.content((yield from reply.stream.space()))
        if reply.tools and (yield from reply.stream.peek("{")):
            yield from reply.attempt(self.read_calls(reply))
        yield from super().read_answer(reply)

    def read_calls(self, reply: Reply) -> Parse[None]:
        stream, keys = reply.stream, (self.name_key, self.arguments_key)
        marked = yield from stream.accept(self.opener)
        while True:
            yield from read_call_object(reply, keys, must_be_known=not marked)
            yield from reply.check_call_ends(";", "{")
            reply.end_call()
            yield from stream.accept(";")
            yield from stream.space()
            if not (yield from stream.peek("{")):
                return

    def answer_rule(self, lark: Lark, allowed: Allowed) -> str:
        options = [self.calls_rule(lark, allowed)] if allowed.call else []
        if allowed.prose:
            return rf"{GAP}? {options[0]} | /\s*[^\s{{](.|\n)*/"
        return " | ".join(filter(None, [*options, allowed.answer]))


def read_call_objects(
    reply: Reply,
    end_call: Callable[[Reply, bool], Parse[None]],
    keys: tuple[str, str] = ("name", "arguments"),
    must_be_known: bool = False,
) -> Parse[None]:
    """One object, or a list of them."""
    stream = reply.stream
    yield from stream.space()
    is_list = yield from stream.accept("[")
    while True:
        yield from read_call_object(reply, keys, must_be_known)
        if not is_list:
            return (yield from end_call(reply, False))
        yield from reply.check_call_ends(",", "]")
        if not (yield from stream.accept(",")):
            yield from stream.accept("]")
            return (yield from end_call(reply, True))
        reply.end_call()


def read_call_object(reply: Reply, keys: tuple[str, str], must_be_known: bool) -> Parse[None]:
    """The arguments stream if the name comes before them. Other keys, such as `id`, are skipped."""
    stream, known = reply.stream, _FIELDS | dict(zip(keys, ("name", "arguments"), strict=True))
    fields: dict[str, str] = {}
    started = False

    def start() -> None:
        name = json.loads(fields["name"]) if fields.get("name", "").startswith('"') else None
        reply.start_call(name, must_be_known)

    def field(index: int) -> Parse[None]:
        nonlocal started
        key = yield from read_key(stream)
        if must_be_known and not index and key not in ("type", "id", *known):
            raise Malformed  # an answer in JSON, which should not be held back
        key = known.get(key, key)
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
            quoted = TextStream(arguments.strip(), ended=True)
            run_to_end(read_arguments(quoted, reply))
            if quoted.unread:
                raise Malformed
