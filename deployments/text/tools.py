"""Puts tools and past tool calls to a model in a form that its chat template can render."""

import hashlib
import json
from collections.abc import Mapping, Sequence
from typing import Any

from deployments.protocol import ToolFormat

Message = Mapping[str, Any]

TOOL_PROMPT = """\
You can call these functions:
<tools>
{tools}
</tools>

To call one, write its name and arguments as JSON between tool_call tags:
<tool_call>
{{"name": "function_name", "arguments": {{"argument_name": "value"}}}}
</tool_call>
Its result will come back between tool_response tags."""


def detect_format(template: str) -> ToolFormat | None:
    """The format that a template teaches its model, if it is one whose calls can be parsed."""
    if "tools" not in template:
        return None
    if "<tool_call>" in template and "<function=" not in template and "<arg_key>" not in template:
        return "hermes"
    if "[TOOL_CALLS]" in template:
        return "mistral_args" if "[ARGS]" in template else "mistral"
    if "<|start_header_id|>" in template and "parameters" in template:
        return "llama3"
    return None


def fit_history(messages: Sequence[Message], tool_format: ToolFormat) -> list[Message]:
    """Meet the rules that the Llama 3 and Mistral templates raise on."""
    fitted: list[Message] = []
    for message in messages:
        calls = message.get("tool_calls")
        if tool_format == "llama3" and calls:  # one call per turn
            fitted += [{**message, "tool_calls": [call]} for call in calls]
        elif tool_format == "mistral" and calls:
            calls = [{**call, "id": _mistral_id(call["id"])} for call in calls]
            fitted.append({**message, "tool_calls": calls})
        elif tool_format == "mistral" and message["role"] == "tool":
            fitted.append({**message, "tool_call_id": _mistral_id(message["tool_call_id"])})
        else:
            fitted.append(message)
    return fitted


def as_plain_turns(messages: Sequence[Message], tools: Sequence[Message]) -> list[Message]:
    """For a template without tools: write them, the calls and the results into ordinary turns."""
    turns: list[dict[str, Any]] = []
    previous_role = None
    for message in messages:
        turn = {key: value for key, value in message.items() if key != "tool_calls"}
        if calls := message.get("tool_calls"):
            blocks = [f"<tool_call>\n{_dumps(call['function'])}\n</tool_call>" for call in calls]
            turn["content"] = "\n".join(filter(None, [message["content"], *blocks]))
        elif message["role"] == "tool":
            result = f"<tool_response>\n{message['content']}\n</tool_response>"
            if previous_role == "tool":  # templates may insist that roles alternate
                result = f"{turns.pop()['content']}\n{result}"
            turn = {"role": "user", "content": result}
        turns.append(turn)
        previous_role = message["role"]
    if tools:
        prompt = TOOL_PROMPT.format(tools="\n".join(_dumps(tool["function"]) for tool in tools))
        if turns[0]["role"] == "system":
            prompt = f"{turns.pop(0)['content']}\n\n{prompt}"
        turns.insert(0, {"role": "system", "content": prompt})
    return list(turns)


def _mistral_id(call_id: str) -> str:
    return hashlib.sha256(call_id.encode()).hexdigest()[:9]


def _dumps(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)
