"""What every reply format has: how to read a reply, and how to constrain one.

The usual layout is reasoning between two tags, then prose, then calls. A format is a value, which
a replica reads from the model's template and sends to the ingress with each reply.
"""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

from deployments.text.formats.lark import ANY_TEXT, GAP, Lark, literal
from deployments.text.formats.reply import Reply
from deployments.text.formats.stream import Parse, run_to_end
from deployments.text.formats.tags import TAG, expect, first_word, skip, text_rule, tokens_in

Message = Mapping[str, Any]
Function = Mapping[str, Any]

THINK = ("<think>", "</think>")
EFFORTS = ("none", "minimal", "low", "medium", "high", "xhigh", "max")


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


@dataclass(frozen=True)
class Prose:
    """The tags around a reply's reasoning and its answer."""

    thought: tuple[str, str] = THINK  # `<think>` is always understood too
    closes_unopened: bool = False  # a reply without reasoning may start with the closing tag
    answer_open: str = ""
    answer_close: str = ""
    trailer: str = ""  # what the model writes last, before the token that ends its turn

    @property
    def thoughts(self) -> dict[str, str]:
        return dict([self.thought, THINK])

    @property
    def endings(self) -> tuple[str, ...]:
        return tuple(filter(None, (self.answer_close, self.trailer)))


@dataclass(frozen=True, kw_only=True)
class ReplyFormat(ABC):
    """Calls are written `opener lead CALL after_call (separator CALL after_call)* closer`."""

    name: str = "template"
    prose: Prose = Prose()
    opener: str = ""
    lead: str = ""
    after_call: str = ""
    separator: str = ""
    closer: str = ""
    end_tokens: tuple[str, ...] = ()  # they end the model's turn, whatever its config lists

    calls_follow_text: ClassVar[bool] = True  # if not, a message holds either text or calls
    efforts: ClassVar[tuple[str, ...]] = EFFORTS  # the `reasoning_effort`s that its models know

    def reply_texts(self) -> tuple[str, ...]:
        """The fixed text that a reply without calls may have."""
        return (*self.prose.thought, *THINK, self.prose.answer_open, *self.prose.endings)

    def call_texts(self) -> tuple[str, ...]:
        return (self.opener + self.lead, self.after_call, self.separator, self.closer)

    def markers(self, tokens: frozenset[str], calls: bool = True) -> tuple[str, ...]:
        """Those of a tokenizer's added `tokens` that replies are written with."""
        texts = (*self.reply_texts(), *(self.call_texts() if calls else ()))
        return tokens_in("\0".join(texts), tokens)

    def is_taught_by(self, prompt: str) -> bool:
        """Whether a rendered tool prompt asks for this format. If so, `write_calls` must work."""
        return False

    def write_calls(self, functions: Sequence[Function]) -> str:
        """Past calls as message text, for a template that does not render `tool_calls`."""
        raise NotImplementedError

    def write_thought(self, text: str) -> str:
        return text.join(self.prose.thought)

    def read(self, reply: Reply) -> Parse[None]:
        yield from self.read_thought(reply)
        if self.prose.answer_open:
            space = yield from reply.stream.space()
            if not (yield from reply.stream.accept(self.prose.answer_open)):
                reply.content(space)
        yield from self.read_answer(reply)

    def read_thought(self, reply: Reply) -> Parse[None]:
        stream, closers = reply.stream, self.prose.thoughts
        ends = tuple(closers.values())
        if not reply.in_reasoning:
            space = yield from stream.space()
            if self.prose.closes_unopened and (yield from stream.accept(self.prose.thought[1])):
                yield from stream.space()
                return
            if not (opener := (yield from stream.accept(*closers))):
                reply.content(space)
                return
            reply.start_reasoning(space)
            ends = (closers[opener],)
        # A call inside the reasoning is a draft, unless the reply ends with it.
        held: list[str] = []
        calls = (self.opener,) if reply.tools and len(self.opener) > 2 else ()
        yield from stream.until((*ends, *calls), reply.reasoning)
        if (yield from stream.until(ends, held.append)):
            reply.reasoning("".join(held))
            yield from stream.accept(*ends)
            reply.end_reasoning()
        elif held:
            rest = reply.replay("".join(held))
            run_to_end(self.read_answer(rest))
            reply.end_unclosed_reasoning("".join(held), rest.events)

    def read_answer(self, reply: Reply) -> Parse[None]:
        markers = (*((self.opener,) if reply.tools else ()), *self.prose.endings)
        while found := (yield from reply.stream.until(markers, reply.content)):
            if found == self.opener:
                yield from reply.attempt(self.read_calls(reply))
            else:
                yield from reply.stream.accept(found)

    def read_calls(self, reply: Reply) -> Parse[None]:
        """From the opener to the closer, which the end of the reply may cut short."""
        stream, closing = reply.stream, first_word(self.closer)
        yield from stream.accept(self.opener)
        yield from expect(stream, self.lead)
        while True:
            yield from self.read_call(reply)
            if self.opens_each_call:
                return
            yield from stream.space()
            if (yield from stream.peek_ending(*filter(None, [closing]))):
                return (yield from skip(stream, self.closer))
            following = first_word(self.separator)
            if not closing and following and not (yield from stream.peek(following)):
                return
            yield from expect(stream, self.separator)

    @property
    def opens_each_call(self) -> bool:
        return self.separator.lstrip().startswith(self.opener)

    def read_call(self, reply: Reply) -> Parse[None]:
        """One call and `after_call`, for a format that keeps the usual layout."""
        raise NotImplementedError

    def end_call(self, reply: Reply, is_closed: bool = False) -> Parse[None]:
        """`is_closed` tells that a tag has ended the arguments, and not just a bracket."""
        if not is_closed:
            texts = (self.after_call, self.separator, self.closer, self.opener, self.prose.trailer)
            yield from reply.check_call_ends(*filter(None, map(first_word, texts)))
        yield from skip(reply.stream, self.after_call)
        reply.end_call()

    @property
    def opener_is_tag(self) -> bool:
        """If not, prose may hold it too, and only a known tool's name starts a call."""
        return TAG.search(self.opener) is not None

    @abstractmethod
    def call_rule(self, lark: Lark, function: Function) -> str:
        """The grammar of one call of `function`, and of `after_call`."""

    def calls_rule(self, lark: Lark, allowed: Allowed) -> str:
        """All that follows the opener."""
        more = f"({text_rule(lark, self.separator)} {allowed.call})*" if allowed.parallel else ""
        lead, closer = text_rule(lark, self.lead), text_rule(lark, self.closer)
        return lark.rule(f"{lead} {allowed.call} {more} {closer}")

    def answer_rule(self, lark: Lark, allowed: Allowed) -> str:
        """All that follows the reasoning."""
        prose = self.prose
        opening, closing = lark.optional(prose.answer_open), lark.optional(prose.answer_close)
        answer = allowed.answer and f"{opening} {allowed.answer} {closing}"
        if not allowed.call:
            return str(answer)
        rest = self.calls_rule(lark, allowed)
        calls = f"{lark.text(self.opener)} {rest}"
        if not allowed.prose:
            calls = f"{opening} {closing} {calls}"
            return f"{calls} | {answer}" if answer else calls
        # Free text takes in the tags that are spelled out, but no token.
        opening, closing, trailer = (
            lark.optional(text) if lark.has_token(text) else ""
            for text in (prose.answer_open, prose.answer_close, prose.trailer)
        )
        text = lark.text_without(self.opener)
        if closing:
            return f"{opening} {text} {closing} ({GAP}? {calls} | {trailer})"
        return f"{opening} ({lark.text_through(self.opener)} {rest} | {text} {trailer})"

    def reply_rule(self, lark: Lark, allowed: Allowed) -> str:
        answer = lark.rule(self.answer_rule(lark, allowed))
        options = [] if allowed.in_reasoning else [answer]
        for opener, closer in self.prose.thoughts.items():
            if allowed.in_reasoning:
                thought = lark.text_through(closer)
            elif allowed.prose and not lark.has_token(opener + closer):
                # The lexer reads this as the start of the prose, until the closer.
                thought = lark.text_through(closer, rf"(/\s*/ {literal(opener)} {ANY_TEXT})")
            elif allowed.prose or allowed.may_think:
                thought = f"{GAP}? {lark.text(opener)} {lark.text_through(closer)}"
                if self.prose.closes_unopened:
                    thought = f"({thought} | {lark.text(closer)})"
            else:
                break
            options.append(f"{thought} {GAP}? {answer}")
        return " | ".join(options)
