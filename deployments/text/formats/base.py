"""What every reply format has: how to read a reply, constrain one, and pass history to a template.

The defaults describe the usual layout: reasoning between two tags, then prose, then calls.
"""

import re
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from deployments.text.formats.lark import ANY_TEXT, GAP, Lark, literal
from deployments.text.formats.reply import Reply
from deployments.text.formats.stream import Parse

Message = Mapping[str, Any]
Function = Mapping[str, Any]

THINK = ("<think>", "</think>")
EFFORTS = ("none", "minimal", "low", "medium", "high", "xhigh", "max")
NAME = re.compile(r"[\w.:/-]*")


@dataclass(frozen=True)
class Allowed:
    """What a constrained reply may be. The strings are grammar expressions."""

    call: str | None  # a call of any of the tools
    parallel: bool
    answer: str | None
    prose: bool  # any text, which calls may follow
    in_reasoning: bool
    may_think: bool
    continued: bool  # the prompt ends inside the assistant's message


class ReplyFormat(ABC):
    name: str
    opener: str  # before the first call
    separator: str = ""  # between two calls
    closer: str = ""  # after the last call
    calls_follow_text = True  # if not, a message holds either text or calls
    call_markers: tuple[str, ...] = ()  # those parts of a call that may be tokens of their own
    thought = THINK  # the tags around reasoning; `<think>` is always understood too
    reply_markers: tuple[str, ...] = THINK  # the tokens that a reply without calls may have
    end_tokens: tuple[str, ...] = ()  # they end the model's turn, whatever its config lists
    turn_tokens: tuple[str, ...] = ()  # they start a turn, but tokenizers do not call them special
    efforts: tuple[str, ...] = EFFORTS  # the values of `reasoning_effort` that its models know

    def is_taught_by(self, prompt: str) -> bool:
        """Whether a rendered tool prompt asks for this format. If so, `write_calls` must work."""
        return False

    def write_calls(self, functions: Sequence[Function]) -> str:
        """Past calls as message text, for a template that does not render `tool_calls`."""
        raise NotImplementedError

    def write_thought(self, text: str) -> str:
        return text.join(self.thought)

    def fit_history(self, messages: Sequence[Message]) -> Sequence[Message]:
        """The messages in the form that this format's templates insist on."""
        return messages

    def misplaces_text(self, messages: Sequence[Message]) -> bool:
        """Whether its templates would spoil this prompt by where they put text beside calls."""
        return False

    def read(self, reply: Reply) -> Parse[None]:
        yield from self.read_thought(reply)
        yield from self.read_answer(reply)

    def read_thought(self, reply: Reply) -> Parse[None]:
        stream, closers = reply.stream, dict([self.thought, THINK])
        ends = tuple(closers.values())
        if not reply.in_reasoning:
            space = yield from stream.space()
            if not (opener := (yield from stream.accept(*closers))):
                reply.content(space)
                return
            reply.start_reasoning(space)
            ends = (closers[opener],)
        if (yield from stream.until(ends, reply.reasoning)):
            yield from stream.accept(*ends)
            reply.end_reasoning()

    def read_answer(self, reply: Reply) -> Parse[None]:
        while (yield from reply.stream.until((self.opener,) if reply.tools else (), reply.content)):
            yield from reply.attempt(self.read_calls(reply))

    def read_calls(self, reply: Reply) -> Parse[None]:
        """From the opener to the closer, which the end of the reply may cut short."""
        stream = reply.stream
        yield from stream.accept(self.opener)
        while True:
            yield from self.read_call(reply)
            yield from stream.space()
            closed = yield from stream.accept_ending(self.closer.strip())
            if closed or self.opener in self.separator:
                return
            yield from stream.expect(self.separator)

    def read_call(self, reply: Reply) -> Parse[None]:
        """One call, for a format that keeps the usual layout."""
        raise NotImplementedError

    @abstractmethod
    def call_rule(self, lark: Lark, function: Function) -> str:
        """The grammar of one call of `function`, without the opener and the closer."""

    def calls_rule(self, lark: Lark, allowed: Allowed) -> str:
        """All that follows the opener."""
        more = f"({lark.text(self.separator)} {allowed.call})*" if allowed.parallel else ""
        return lark.rule(f"{allowed.call} {more} {lark.text(self.closer)}")

    def answer_rule(self, lark: Lark, allowed: Allowed) -> str:
        """All that follows the reasoning."""
        if not allowed.call:
            return str(allowed.answer)
        calls = self.calls_rule(lark, allowed)
        if allowed.prose:
            return f"{lark.text_through(self.opener)} {calls} | {lark.text_without(self.opener)}"
        calls = f"{lark.text(self.opener)} {calls}"
        return f"{calls} | {allowed.answer}" if allowed.answer else calls

    def reply_rule(self, lark: Lark, allowed: Allowed) -> str:
        answer = lark.rule(self.answer_rule(lark, allowed))
        options = [] if allowed.in_reasoning else [answer]
        for opener, closer in dict([self.thought, THINK]).items():
            if allowed.in_reasoning:
                thought = lark.text_through(closer)
            elif allowed.prose and not lark.has_token(opener + closer):
                # The lexer reads this as the start of the prose, until the closer.
                thought = lark.text_through(closer, rf"(/\s*/ {literal(opener)} {ANY_TEXT})")
            elif allowed.prose or allowed.may_think:
                thought = f"{GAP}? {lark.text(opener)} {lark.text_through(closer)}"
            else:
                break
            options.append(f"{thought} {GAP}? {answer}")
        return " | ".join(options)


def one_call_per_turn(messages: Sequence[Message]) -> list[Message]:
    """Each call in an assistant turn of its own, followed by its result."""
    turns: list[Message] = []
    at = 0
    while at < len(messages):
        message, at = messages[at], at + 1
        if len(calls := message.get("tool_calls") or ()) < 2:
            turns.append(message)
            continue
        results: dict[str, list[Message]] = {}
        while at < len(messages) and messages[at]["role"] == "tool":
            results.setdefault(messages[at].get("tool_call_id", ""), []).append(messages[at])
            at += 1
        for call in calls:
            turns.append({**message, "tool_calls": [call]})
            turns += [own.pop(0)] if (own := results.get(call.get("id", ""))) else []
            message = {"role": "assistant", "content": ""}
        turns += [result for unmatched in results.values() for result in unmatched]
    return turns
