"""Formats in which a call is a name between markers, and then its arguments as JSON."""

import json
import re
from collections.abc import Sequence

from deployments.text.formats.argument_rules import parameters_of
from deployments.text.formats.base import NAME, Allowed, Function, Message, ReplyFormat
from deployments.text.formats.lark import Lark
from deployments.text.formats.reply import Reply
from deployments.text.formats.stream import Malformed, Parse
from deployments.text.formats.values import read_arguments

DEEPSEEK_TURNS = ("<｜User｜>", "<｜Assistant｜>")


class NamedCalls(ReplyFormat):
    before_name = ""
    after_name = ""
    after_arguments = ""

    def read_call(self, reply: Reply) -> Parse[None]:
        stream = reply.stream
        yield from stream.expect(self.before_name)
        yield from stream.space()
        name = yield from self.read_name(reply)
        yield from stream.expect(self.after_name)
        reply.start_call(name)
        yield from read_arguments(stream, reply)
        reply.end_call()
        for word in self.after_arguments.split():
            yield from stream.space()
            for part in filter(None, re.split("(?=<)", word)):
                yield from stream.accept_ending(part)

    def read_name(self, reply: Reply) -> Parse[str]:
        return reply.stream.span(NAME)

    def call_rule(self, lark: Lark, function: Function) -> str:
        before, after = lark.text(self.before_name), lark.text(self.after_name)
        name, arguments = self.name_rule(lark, function["name"]), lark.json(parameters_of(function))
        return f"{before} {name} {after} {arguments} {lark.text(self.after_arguments)}"

    def name_rule(self, lark: Lark, name: str) -> str:
        return lark.text(name)


class DeepSeekV31(NamedCalls):
    name = "deepseek_v3.1"
    opener, closer = "<｜tool▁calls▁begin｜>", "<｜tool▁calls▁end｜>"
    before_name = "<｜tool▁call▁begin｜>"
    after_name = "<｜tool▁sep｜>"
    after_arguments = "<｜tool▁call▁end｜>"
    call_markers = (opener, closer, before_name, after_name, after_arguments)
    turn_tokens = (*DEEPSEEK_TURNS, "<｜tool▁output▁begin｜>", "<｜tool▁output▁end｜>")


class DeepSeekV3(DeepSeekV31):
    """V3 and R1, which put the arguments in a Markdown code block."""

    name = "deepseek_v3"
    separator = "\n"
    before_name = "<｜tool▁call▁begin｜>function<｜tool▁sep｜>"
    after_name = "\n```json\n"
    after_arguments = "\n```<｜tool▁call▁end｜>"

    def fit_history(self, messages: Sequence[Message]) -> Sequence[Message]:
        """Empty content beside calls would be rendered as a turn of its own."""
        return [
            {**message, "content": message["content"] or None}
            if message.get("tool_calls")
            else message
            for message in messages
        ]


class Kimi(NamedCalls):
    """The name is written `functions.NAME:INDEX`."""

    name = "kimi"
    opener, closer = "<|tool_calls_section_begin|>", "<|tool_calls_section_end|>"
    before_name = "<|tool_call_begin|>"
    after_name = "<|tool_call_argument_begin|>"
    after_arguments = "<|tool_call_end|>"
    call_markers = (opener, closer, before_name, after_name, after_arguments)

    def fit_history(self, messages: Sequence[Message]) -> Sequence[Message]:
        """Some of its templates write a call's id in the name's place."""
        ids: dict[str, str] = {}
        fitted, count = [], 0
        for message in map(dict, messages):
            if calls := [dict(call) for call in message.get("tool_calls") or ()]:
                for call in calls:
                    own = f"functions.{call['function']['name']}:{count}"
                    ids[call.get("id", "")], call["id"], count = own, own, count + 1
                message["tool_calls"] = calls
            elif (call_id := message.get("tool_call_id")) in ids:
                message["tool_call_id"] = ids[call_id]
            fitted.append(message)
        return fitted

    def read_name(self, reply: Reply) -> Parse[str]:
        call_id = yield from reply.stream.span(NAME)
        return re.sub(r"^functions\.|:\d+$", "", call_id)

    def name_rule(self, lark: Lark, name: str) -> str:
        return f"{lark.text(f'functions.{name}:')} /[0-9]{{1,4}}/"


class Functionary(NamedCalls):
    """Each part is `>>>RECIPIENT`, a newline and a body. The prompt ends with the first `>>>`."""

    name = "functionary"
    opener = separator = ">>>"
    after_name = "\n"
    _TO_USER = "all\n"

    def fit_history(self, messages: Sequence[Message]) -> Sequence[Message]:
        """Its templates take the arguments as text."""

        def as_text(call: Message) -> Message:
            arguments = call["function"]["arguments"]
            if not isinstance(arguments, str):
                arguments = json.dumps(arguments, ensure_ascii=False)
            return {**call, "function": {**call["function"], "arguments": arguments}}

        return [
            {**m, "tool_calls": list(map(as_text, m["tool_calls"]))} if m.get("tool_calls") else m
            for m in messages
        ]

    def read(self, reply: Reply) -> Parse[None]:
        if not reply.continued and not (yield from reply.stream.accept(self._TO_USER)):
            yield from reply.attempt(self.read_call(reply))
        yield from self.read_answer(reply)

    def read_calls(self, reply: Reply) -> Parse[None]:
        if not (yield from reply.stream.accept(self.opener + self._TO_USER)):
            yield from super().read_calls(reply)

    def read_name(self, reply: Reply) -> Parse[str]:
        name = yield from reply.stream.span(NAME)
        if name not in reply.tools or not (yield from reply.stream.peek("\n")):
            raise Malformed  # `>>>` is also Python's prompt
        return name

    def reply_rule(self, lark: Lark, allowed: Allowed) -> str:
        options = [self.calls_rule(lark, allowed)] if allowed.call else []
        to_user = "" if allowed.continued else lark.text(self._TO_USER)
        if allowed.prose:
            options.append(f"{to_user} ({self.answer_rule(lark, allowed)})")
        elif allowed.answer:
            options.append(f"{to_user} {allowed.answer}")
        return " | ".join(options)
