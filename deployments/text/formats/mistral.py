"""Mistral's two formats: a JSON list up to Nemo, and a name before the arguments after it."""

import hashlib
import re
from collections.abc import Sequence

from deployments.text.formats.base import NAME, THINK, Message, ReplyFormat
from deployments.text.formats.json_calls import JsonList, read_call_objects
from deployments.text.formats.lark import Lark
from deployments.text.formats.named_calls import NamedCalls
from deployments.text.formats.reply import Reply
from deployments.text.formats.stream import Parse

_CALL_ID = "[a-zA-Z0-9]{9}"


class _MistralFamily(ReplyFormat):
    opener = "[TOOL_CALLS]"
    call_markers = (opener, "[CALL_ID]", "[ARGS]")
    thought = ("[THINK]", "[/THINK]")
    reply_markers = (*thought, *THINK)

    def fit_history(self, messages: Sequence[Message]) -> Sequence[Message]:
        """Its templates refuse a call id that is not nine letters or digits."""
        fitted = []
        for message in map(dict, messages):
            if calls := message.get("tool_calls"):
                message["tool_calls"] = [{**c, "id": _short_id(c.get("id", ""))} for c in calls]
            elif message["role"] == "tool":
                message["tool_call_id"] = _short_id(message.get("tool_call_id", ""))
            fitted.append(message)
        return fitted


class Mistral(_MistralFamily, JsonList):
    """`[TOOL_CALLS][{"name": ..., "arguments": ...}]`"""

    name = "mistral"


class MistralArgs(_MistralFamily, NamedCalls):
    """`[TOOL_CALLS]NAME[ARGS]{...}`. Some models write `[CALL_ID]ID` after the name."""

    name = "mistral_args"
    separator = "[TOOL_CALLS]"
    after_name = "[ARGS]"

    def read_call(self, reply: Reply) -> Parse[None]:
        yield from reply.stream.space()
        is_list = yield from reply.stream.peek("[")
        yield from read_call_objects(reply) if is_list else super().read_call(reply)

    def read_name(self, reply: Reply) -> Parse[str]:
        name = yield from reply.stream.span(NAME)
        if (yield from reply.stream.accept("[CALL_ID]")):
            yield from reply.stream.span(NAME)
        return name

    def name_rule(self, lark: Lark, name: str) -> str:
        return f"{lark.text(name)} ({lark.text('[CALL_ID]')} /{_CALL_ID}/)?"


def _short_id(call_id: str) -> str:
    if re.fullmatch(_CALL_ID, call_id):
        return call_id
    return hashlib.sha256(call_id.encode()).hexdigest()[:9]
