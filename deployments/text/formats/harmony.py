"""Harmony, gpt-oss's format: a reply is several messages, each with a channel and a recipient.

`<|channel|>analysis<|message|>REASONING<|end|><|start|>assistant<|channel|>final<|message|>TEXT`
"""

import re
from dataclasses import dataclass

from deployments.text.formats.argument_rules import parameters_of
from deployments.text.formats.base import Allowed, Function, Prose, ReplyFormat
from deployments.text.formats.lark import Lark
from deployments.text.formats.reply import Reply
from deployments.text.formats.stream import Parse
from deployments.text.formats.values import read_arguments

_START, _END, _CHANNEL, _MESSAGE = "<|start|>", "<|end|>", "<|channel|>", "<|message|>"
_ENDINGS = (_END, "<|call|>", "<|return|>")
_NEXT = f"{_START}assistant"
_RECIPIENT = re.compile(r"\bto=(functions\.)?([^\s<]+)")
_ANALYSIS = Prose((f"{_CHANNEL}analysis{_MESSAGE}", _END))


@dataclass(frozen=True, kw_only=True)
class Harmony(ReplyFormat):
    name: str = "harmony"
    prose: Prose = _ANALYSIS
    end_tokens: tuple[str, ...] = ("<|call|>", "<|return|>")
    calls_follow_text = False
    efforts = ("low", "medium", "high")

    def write_thought(self, text: str) -> str:
        return super().write_thought(text) + _NEXT

    def reply_texts(self) -> tuple[str, ...]:
        return (_START, _CHANNEL, _MESSAGE, "<|constrain|>", *_ENDINGS)

    def read(self, reply: Reply) -> Parse[None]:
        stream = reply.stream
        if reply.continued or not (yield from stream.peek(_CHANNEL, " to=", "to=", _START)):
            yield from self._read_body(reply, reply.in_reasoning)
        seen = set()
        while True:
            parts: list[str] = []
            has_body = yield from stream.until((_MESSAGE,), parts.append)
            header = "".join(parts)
            if not has_body:
                if _START not in header and _CHANNEL not in header:  # text after the last message
                    reply.content(re.sub("|".join(map(re.escape, _ENDINGS)), "", header))
                return
            yield from stream.accept(_MESSAGE)
            recipient = _RECIPIENT.search(header)
            if reply.tools and recipient and (recipient[1] or recipient[2] in reply.tools):
                yield from reply.attempt(self._read_call(reply, recipient[2]))
                yield from self._read_body(reply, is_reasoning=False)
                continue
            if is_reasoning := f"{_CHANNEL}analysis" in header:
                reply.start_reasoning()
            if is_reasoning in seen:
                (reply.reasoning if is_reasoning else reply.content)("\n\n")
            seen.add(is_reasoning)
            yield from self._read_body(reply, is_reasoning)

    def _read_body(self, reply: Reply, is_reasoning: bool) -> Parse[None]:
        write = reply.reasoning if is_reasoning else reply.content
        ended = yield from reply.stream.until((*_ENDINGS, _START, _CHANNEL), write)
        if ended and is_reasoning:
            reply.end_reasoning()

    def _read_call(self, reply: Reply, name: str) -> Parse[None]:
        reply.start_call(name)
        yield from read_arguments(reply.stream, reply)
        yield from self.end_call(reply)

    def call_rule(self, lark: Lark, function: Function) -> str:
        recipient = lark.text(f" to=functions.{function['name']}")
        channel, constrain = lark.text(f"{_CHANNEL}commentary"), lark.text("<|constrain|>")
        header = f'({channel} {recipient} | {recipient} {channel}) (" "? {constrain} | " ") "json"'
        return f"{header} {lark.text(_MESSAGE)} {lark.json(parameters_of(function))}"

    def reply_rule(self, lark: Lark, allowed: Allowed) -> str:
        """A call ends the turn, so there is only one."""
        rest = f"{lark.text_through(_END)} {lark.text(_NEXT)}"
        final = lark.text(f"{_CHANNEL}final")
        final += f' (" "? {lark.text("<|constrain|>json")})? {lark.text(_MESSAGE)}'
        answer = lark.text_without(_CHANNEL) if allowed.prose else allowed.answer
        if allowed.continued:
            return answer or f"{lark.text(_END + _NEXT)} {allowed.call}"
        options = [allowed.call, answer and f"{final} {answer}"]
        if allowed.prose:
            options.append(f"{lark.text(f'{_CHANNEL}commentary{_MESSAGE}')} {rest} {allowed.call}")
        thought = f"({lark.text(self.prose.thought[0])} {rest})?" if allowed.may_think else ""
        return f"{thought} {lark.one_of(filter(None, options))}"
