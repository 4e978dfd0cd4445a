"""Writes the grammar, in llguidance's Lark syntax, for a constraint and for enforced tool calls."""

from deployments.engine.interfaces import Tokenizer
from deployments.errors import InvalidRequest
from deployments.protocol import Constraint, Conversation
from deployments.text.formats import GENERIC
from deployments.text.formats.base import Allowed, ReplyFormat
from deployments.text.formats.lark import Lark, literal, regex
from deployments.text.formats.schema import UnsupportedSchema


def holds_calls(conversation: Conversation) -> bool:
    strict = any(tool["function"].get("strict") for tool in conversation.tools)
    return conversation.tool_required or strict


def build_grammar(
    tokenizer: Tokenizer,
    constraint: Constraint | None,
    conversation: Conversation | None = None,
    reply_format: ReplyFormat | None = None,
    in_reasoning: bool = False,
    may_think: bool = False,
) -> str | None:
    """None if the reply is free. With tools that are not required, a call also meets `constraint`.

    A strict tool leaves prose free, and holds only the calls to their schemas. Reasoning is free.
    """
    if constraint and constraint.kind == "lark":
        return constraint.value
    conversation, reply_format = conversation or Conversation([]), reply_format or GENERIC
    if not (constraint or holds_calls(conversation)):
        return None
    lark = Lark(tokenizer, (*reply_format.reply_markers, *reply_format.call_markers))
    field = "tools"
    try:
        calls = [reply_format.call_rule(lark, tool["function"]) for tool in conversation.tools]
        answer = None
        if constraint and not conversation.tool_required:
            field = constraint.field
            answer = _answer(lark, constraint)
        allowed = Allowed(
            call=lark.one_of(calls) if calls else None,
            parallel=conversation.parallel_tool_calls,
            answer=answer,
            prose=not (answer or conversation.tool_required),
            in_reasoning=in_reasoning,
            may_think=may_think,
            continued=conversation.continue_final_message,
        )
        return lark.source(reply_format.reply_rule(lark, allowed))
    except (UnsupportedSchema, RecursionError) as error:
        cause = error if isinstance(error, UnsupportedSchema) else "it is nested too deeply"
        message = f"the output cannot be constrained to this schema: {cause}"
        raise InvalidRequest(message, field, "bad_grammar") from None


def _answer(lark: Lark, constraint: Constraint) -> str:
    if constraint.kind == "json_schema":
        return lark.json(constraint.value)
    if constraint.kind == "choice":
        return lark.one_of(map(literal, constraint.value))
    return regex(constraint.value)
