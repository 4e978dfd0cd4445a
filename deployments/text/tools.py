"""Writes tools, past calls and their results into message text, for what a template leaves out."""

import json
from collections.abc import Sequence
from itertools import groupby

from deployments.text.formats.base import Message, ReplyFormat

_TOOL_LIST = "You can call these functions:\n<tools>\n{tools}\n</tools>\n\n"
TOOL_PROMPT = _TOOL_LIST + (
    "To call one, write its name and arguments as JSON between tool_call tags:\n<tool_call>\n"
    '{{"name": "function_name", "arguments": {{"argument_name": "value"}}}}\n</tool_call>\n'
    "Its result will come back between tool_response tags."
)


def with_tool_prompt(
    messages: Sequence[Message], tools: Sequence[Message], example: str | None = None
) -> list[Message]:
    """The tools in the system message, with an `example` call or else the generic instructions."""
    listed = "\n".join(json.dumps(tool["function"], ensure_ascii=False) for tool in tools)
    prompt = (_TOOL_LIST if example else TOOL_PROMPT).format(tools=listed)
    if example:
        prompt += f"To call one, write its name and arguments in exactly this form:\n{example}"
    if messages[0]["role"] == "system":
        prompt, messages = f"{messages[0]['content']}\n\n{prompt}", messages[1:]
    return [{"role": "system", "content": prompt}, *messages]


def calls_as_text(messages: Sequence[Message], reply_format: ReplyFormat) -> list[Message]:
    turns = [dict(message) for message in messages]
    for turn in turns:
        if calls := turn.pop("tool_calls", None):
            written = reply_format.write_calls([call["function"] for call in calls])
            turn["content"] = "\n".join(filter(None, [turn["content"], written]))
    return list(turns)


def results_as_text(messages: Sequence[Message]) -> list[Message]:
    """Neighbouring results share a user turn, since templates may insist that roles alternate."""
    turns: list[Message] = []
    for is_result, group in groupby(messages, lambda message: message["role"] == "tool"):
        if is_result:
            results = (f"<tool_response>\n{each['content']}\n</tool_response>" for each in group)
            turns.append({"role": "user", "content": "\n".join(results)})
        else:
            turns += group
    return turns
