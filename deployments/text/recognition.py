"""Finds a template's reply format: it renders a sample call, and each format tries to read it back.

A template that lists tools but renders no calls is known by what its tool prompt asks for.
"""

import json
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from deployments.protocol import ReplyEvent
from deployments.text.formats import GENERIC, NATIVE
from deployments.text.formats.base import Function, Message, ReplyFormat
from deployments.text.formats.reply import Reply
from deployments.text.formats.stream import run_to_end
from deployments.text.renderer import Renderer

# Also the example in Fleetserve's own tool prompt.
SAMPLE_FUNCTION: Function = {
    "name": "function_name",
    "arguments": {"argument_name": "value", "count": 2},
}
SAMPLE_TOOL = {
    "type": "function",
    "function": {
        "name": "function_name",
        "description": "A sample tool",
        "parameters": {
            "type": "object",
            "properties": {
                "argument_name": {"type": "string", "description": "A text"},
                "count": {"type": "integer", "description": "A number"},
            },
            "required": ["argument_name"],
        },
    },
}
_CALL = {"id": "sample123", "type": "function", "function": SAMPLE_FUNCTION}
SAMPLE_TURNS: Sequence[Message] = (
    {"role": "user", "content": "A sample question"},
    {"role": "assistant", "content": "", "tool_calls": [_CALL]},
    {"role": "tool", "content": "A sample result", "tool_call_id": "sample123"},
)


@dataclass(frozen=True)
class ToolSupport:
    format: ReplyFormat = GENERIC
    reason: str | None = None  # why the format is the generic one
    renders_calls: bool = False  # if not, past calls are written into the text
    example: str | None = None  # a call, for a template that lists no tools


def recognise(renderer: Renderer) -> ToolSupport:
    listed = lists_tools(renderer)
    prompt = renderer.sample(SAMPLE_TURNS[:1], [SAMPLE_TOOL])
    for each in NATIVE:
        text = sample_reply(renderer, each)
        if calls_in(read_whole(each, text)) != [SAMPLE_FUNCTION]:
            continue
        if not _shows_result(renderer, each.fit_history(SAMPLE_TURNS)):
            return ToolSupport(reason="its chat template does not render a tool's result")
        if listed:
            return ToolSupport(each, renders_calls=True)
        if each.closer and each.closer in text:
            example = text[text.rindex(each.opener) : text.rindex(each.closer)] + each.closer
            return ToolSupport(each, renders_calls=True, example=example)
    if not listed:
        return ToolSupport(reason="its chat template takes no tools")
    if SAMPLE_FUNCTION["name"] not in sample_reply(renderer, GENERIC):
        for each in NATIVE:
            if each.is_taught_by(prompt) and _shows_result(renderer, SAMPLE_TURNS):
                return ToolSupport(each)
    return ToolSupport(reason="no known format reads back a call that its chat template renders")


def lists_tools(renderer: Renderer) -> bool:
    return "argument_name" in renderer.sample(SAMPLE_TURNS[:1], [SAMPLE_TOOL])


def sample_reply(renderer: Renderer, reply_format: ReplyFormat) -> str:
    """The sample call as the template renders it, from where the model would start to write."""
    turns, question = reply_format.fit_history(SAMPLE_TURNS[:2]), SAMPLE_TURNS[0]["content"]
    prompt = renderer.sample(turns[:1], [SAMPLE_TOOL])
    whole = renderer.sample(turns, [SAMPLE_TOOL], add_generation_prompt=False)
    if prompt and whole.startswith(prompt):
        return whole.removeprefix(prompt)
    return whole.rpartition(question)[2]  # the prompt ends in a way that history does not


def read_whole(reply_format: ReplyFormat, text: str) -> list[ReplyEvent]:
    reply = Reply([SAMPLE_TOOL])
    reply.stream.push(text, ended=True)
    run_to_end(reply_format.read(reply))
    return reply.events


def calls_in(events: Iterable[ReplyEvent]) -> list[Function]:
    calls, name, arguments = [], "", ""
    for kind, text in events:
        if kind == "call_start":
            name, arguments = text, ""
        elif kind == "arguments":
            arguments += text
        elif kind == "call_end":
            calls.append({"name": name, "arguments": json.loads(arguments)})
    return list(calls)


def _shows_result(renderer: Renderer, turns: Sequence[Message]) -> bool:
    return SAMPLE_TURNS[2]["content"] in renderer.sample(turns, [SAMPLE_TOOL])
