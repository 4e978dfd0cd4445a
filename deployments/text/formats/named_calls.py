"""Formats in which a call is a name, and then its arguments: as JSON, or one by one."""

import re
from dataclasses import dataclass

from deployments.text.formats.argument_rules import parameters_of
from deployments.text.formats.base import Allowed, Function, ReplyFormat
from deployments.text.formats.json_calls import read_call_objects
from deployments.text.formats.lark import Lark
from deployments.text.formats.members import Members
from deployments.text.formats.reply import Reply
from deployments.text.formats.stream import Malformed, Parse
from deployments.text.formats.tags import (
    ID_SLOT,
    INDEX_SLOT,
    NAME,
    NAME_SLOT,
    TAG,
    expect,
    text_rule,
)
from deployments.text.formats.values import read_arguments

_NAME_SUFFIX = re.compile(rf"[\w.:/{ID_SLOT}{INDEX_SLOT}-]*")


@dataclass(frozen=True, kw_only=True)
class NamedCalls(ReplyFormat):
    after_name: str = ""
    members: Members | None = None  # None: the arguments are a JSON object

    def call_texts(self) -> tuple[str, ...]:
        members = self.members.texts() if self.members else ()
        return (*super().call_texts(), self.after_name, *members)

    def read_call(self, reply: Reply) -> Parse[None]:
        stream = reply.stream
        yield from stream.space()
        if self.opener_is_tag and (yield from stream.peek("{", "[{")):  # as a prompt may ask
            return (yield from read_call_objects(reply, self.end_call))
        name = yield from self.read_name(reply)
        reply.start_call(name, must_be_known=not self.opener_is_tag)
        yield from self.members.read(reply, name) if self.members else read_arguments(stream, reply)
        yield from self.end_call(reply, bool(self.members and TAG.search(self.members.closer)))

    def read_name(self, reply: Reply) -> Parse[str]:
        """Also reads `after_name`, which may start with what could be more of a name: `:0`."""
        name = yield from reply.stream.span(NAME)
        rest = _NAME_SUFFIX.sub("", self.after_name, count=1)
        if suffix := self.after_name.removesuffix(rest):
            pattern = re.escape(suffix).replace(INDEX_SLOT, r"\d+").replace(ID_SLOT, r"\w+")
            name = re.sub(f"{pattern}$", "", name)
        yield from expect(reply.stream, rest)
        return name

    def call_rule(self, lark: Lark, function: Function) -> str:
        name, members = function["name"], self.members
        arguments = members.rule(lark, function) if members else lark.json(parameters_of(function))
        opening = text_rule(lark, NAME_SLOT + self.after_name, name)
        return f"{opening} {arguments} {text_rule(lark, self.after_call, name)}"


@dataclass(frozen=True, kw_only=True)
class Functionary(NamedCalls):
    """Each part is `>>>RECIPIENT`, a newline and a body. The prompt ends with the first `>>>`."""

    name: str = "functionary"
    opener: str = ">>>"
    separator: str = ">>>"
    after_name: str = "\n"
    _TO_USER = "all\n"

    def read(self, reply: Reply) -> Parse[None]:
        if not reply.continued and not (yield from reply.stream.accept(self._TO_USER)):
            yield from reply.attempt(self.read_call(reply))
        yield from self.read_answer(reply)

    def read_calls(self, reply: Reply) -> Parse[None]:
        if not (yield from reply.stream.accept(self.opener + self._TO_USER)):
            yield from super().read_calls(reply)

    def read_name(self, reply: Reply) -> Parse[str]:
        name = yield from reply.stream.span(NAME)
        if not (yield from reply.stream.peek("\n")):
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
