"""Writes the grammar, in llguidance's Lark syntax, for a constraint and for enforced tool calls."""

import asyncio
from collections.abc import Sequence
from dataclasses import replace

from deployments.engine.interfaces import Engine, Job, Tokenizer
from deployments.errors import InvalidRequest
from deployments.protocol.messages import Constraint, Conversation
from deployments.text.formats import GENERIC
from deployments.text.formats.base import Allowed, Message, ReplyFormat
from deployments.text.formats.lark import Lark, literal, regex
from deployments.text.formats.schema import JSON_TYPES, UnsupportedSchema, types_of

_MORE_MEMBERS = ("additionalProperties", "patternProperties", "$ref", "allOf", "anyOf", "oneOf")


def is_strict(tool: Message) -> bool:
    return bool(tool["function"].get("strict"))


def holds_calls(conversation: Conversation) -> bool:
    return conversation.tool_required or any(map(is_strict, conversation.tools))


def loosened(conversation: Conversation) -> Conversation:
    """Of a tool that is not strict, only its arguments' names and types stay."""
    tools = [tool if is_strict(tool) else _loose(tool) for tool in conversation.tools]
    return replace(conversation, tools=tools)


def _loose(tool: Message) -> Message:
    root = tool["function"].get("parameters") or {"properties": {}}
    schema: dict[str, object] = {"type": "object"}
    if isinstance(properties := root.get("properties"), dict):
        types = {key: types_of(each, root) for key, each in properties.items()}
        schema["properties"] = {
            key: {"type": sorted(names)} if names and names <= {*JSON_TYPES, "integer"} else {}
            for key, names in types.items()
        }
        if isinstance(required := root.get("required"), list):
            schema["required"] = [key for key in properties if key in required]
        schema["additionalProperties"] = any(map(root.get, _MORE_MEMBERS))
    return {"function": {"name": tool["function"]["name"], "parameters": schema}}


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
    lark = Lark(tokenizer, reply_format.markers(tokenizer.added_tokens))
    field, subject = "tools", ""
    try:
        calls = []
        for tool in conversation.tools:
            subject = f"the schema of the tool '{tool['function']['name']}'"
            calls.append(reply_format.call_rule(lark, tool["function"]))
        answer, subject = None, "this schema"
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
        message = f"the output cannot be constrained to {subject}: {cause}"
        raise InvalidRequest(message, field, "bad_grammar") from None


async def unenforceable_tool(
    tools: Sequence[Message], engine: Engine, tokenizer: Tokenizer, reply_format: ReplyFormat
) -> str | None:
    """The name of a strict tool whose grammar the engine refuses, found by bisection."""

    async def is_refused(some: Sequence[Message]) -> bool:
        calls = Conversation([], some, tool_required=True)
        try:
            grammar = await asyncio.to_thread(build_grammar, tokenizer, None, calls, reply_format)
            async for _ in engine.generate(Job([0], max_tokens=1, grammar=grammar)):
                pass
        except InvalidRequest:
            return True
        return False

    suspects = list(filter(is_strict, tools))
    while len(suspects) > 1:
        half = len(suspects) // 2
        suspects = suspects[:half] if await is_refused(suspects[:half]) else suspects[half:]
    return suspects[0]["function"]["name"] if suspects and await is_refused(suspects) else None


def _answer(lark: Lark, constraint: Constraint) -> str:
    if constraint.kind == "json_schema":
        return lark.json(constraint.value)
    if constraint.kind == "choice":
        return lark.one_of(map(literal, constraint.value))
    return regex(constraint.value)
