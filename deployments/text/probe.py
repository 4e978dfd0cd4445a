"""Renders sample conversations with a template, to see what the model would write in them."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from deployments.text.call_history import Fit, fitted
from deployments.text.formats.base import Function, Message
from deployments.text.formats.tags import common_prefix
from deployments.text.image_parts import tag
from deployments.text.renderer import THINKING_ON, Renderer

QUESTION, REASONING, ANSWER, RESULT = (
    f"A sample {word}" for word in ("question", "thought", "answer", "result")
)
CALL_IDS = ("sample123", "sample456", "sample789")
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


def answering(**more: Any) -> Message:
    return {"role": "assistant", "content": ANSWER, **more}


def calling(*arguments: Mapping[str, Any], ids: Sequence[str] = CALL_IDS, **more: Any) -> Message:
    """An assistant turn that calls the sample tool, once with each of `arguments`."""
    functions = [{**SAMPLE_FUNCTION, "arguments": each} for each in arguments]
    calls = [{"id": ids[at], "type": "function", "function": f} for at, f in enumerate(functions)]
    return {"role": "assistant", "content": "", "tool_calls": calls, **more}


def result(call_id: str = CALL_IDS[0]) -> Message:
    return {"role": "tool", "content": RESULT, "tool_call_id": call_id}


ASKING: Message = {"role": "user", "content": QUESTION}
SAMPLE_CALL = calling(SAMPLE_FUNCTION["arguments"])


@dataclass(frozen=True)
class Probe:
    renderer: Renderer
    fits: tuple[Fit, ...] = ()

    def render(
        self, *turns: Message, prompt: bool = False, variables: Mapping[str, Any] = THINKING_ON
    ) -> str:
        """The question and then `turns`, or "" if the template refuses them."""
        messages = fitted([ASKING, *turns], self.fits)
        return self.renderer.sample(messages, [SAMPLE_TOOL], prompt, variables=variables)

    def shows_images(self, role: str) -> bool:
        """Whether each image in such a message leaves a mark, and the text around it stays."""

        def with_images(count: int) -> str:
            turn = {"role": role, "content": f"{REASONING}{tag(0) * count}{RESULT}"}
            turns: dict[str, list[Message]] = {
                "system": [turn, ASKING],
                "user": [turn],
                "assistant": [ASKING, turn, ASKING],
                "tool": [ASKING, SAMPLE_CALL, {**result(), **turn}],
            }
            tools = [SAMPLE_TOOL] if role == "tool" else []
            return self.renderer.sample(fitted(turns[role], self.fits), tools)

        one, two = with_images(1), with_images(2)
        is_dumped = re.search(r"type\W+image\b", one)  # as a Python or a JSON list
        return REASONING in one and RESULT in one and len(one) < len(two) and not is_dumped

    def after_question(self, *turns: Message, **options: Any) -> str:
        return self.render(*turns, **options).partition(QUESTION)[2]

    def reply(self, *turns: Message, thought_open: str = "", **options: Any) -> str:
        """From where the model starts to write, or from the tag that opens its reasoning."""
        header = self.after_question(prompt=True)
        if thought_open and header.rstrip().endswith(thought_open):
            header = header.rstrip().removesuffix(thought_open)
        return without_start(self.after_question(*turns, **options), header)


def without_start(text: str, other: str) -> str:
    """`text`, from where it parts from `other`."""
    return text.removeprefix(other if text.startswith(other) else common_prefix(text, other))
