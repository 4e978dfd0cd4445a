"""Passes `reasoning_effort` to a template's switches, and tells whether the model may think."""

from collections.abc import Mapping
from typing import Any

from deployments.protocol import Conversation
from deployments.text.formats.base import EFFORTS, THINK, ReplyFormat
from deployments.text.renderer import Renderer

_SWITCHES = ("enable_thinking", "thinking")
_QUESTION = [{"role": "user", "content": "Hello"}]


class Thinking:
    def __init__(self, renderer: Renderer, reply_format: ReplyFormat) -> None:
        self._format = reply_format
        self._efforts = [
            effort
            for effort in reply_format.efforts
            if renderer.sample(_QUESTION, variables={"reasoning_effort": effort})
        ]
        off, on = (renderer.sample(_QUESTION, variables=self.variables(e)) for e in ("none", "max"))
        self._has_off_switch = off != on and "none" in reply_format.efforts
        opener, closer = reply_format.thought
        self._thinks = opener in renderer.source or (closer in THINK and closer in renderer.source)

    def variables(self, effort: str | None) -> dict[str, Any]:
        """The template's switches, with the nearest level that it accepts."""
        if effort is None:
            return {}
        variables: dict[str, Any] = dict.fromkeys(_SWITCHES, effort != "none")
        levels = [level for level in self._efforts if level != "none" or effort == "none"]
        if levels and effort in EFFORTS:
            rank = EFFORTS.index
            variables["reasoning_effort"] = min(levels, key=lambda e: abs(rank(e) - rank(effort)))
        return variables

    def at_end(
        self, prompt: str, conversation: Conversation, variables: Mapping[str, Any]
    ) -> tuple[str, bool, bool]:
        """The prompt, whether it ends inside the reasoning, and whether reasoning may yet start.

        Where no switch has obeyed `reasoning_effort: none`, the prompt gains an empty reasoning.
        """
        pairs, end = (self._format.thought, THINK), prompt.rstrip()
        if conversation.continue_final_message:
            begun = conversation.messages[-1]["content"]
            return prompt, any(begun.rfind(a) > begun.rfind(b) for a, b in pairs), False
        if not conversation.add_generation_prompt:
            return prompt, False, False
        is_off = any(variables.get(name) is False for name in _SWITCHES)
        must_be_off = is_off and conversation.reasoning_effort == "none"
        for opener, closer in pairs:
            if end.endswith(opener):
                return (prompt + closer, False, False) if must_be_off else (prompt, True, False)
            if end.endswith(closer):
                return prompt, False, False
        if must_be_off and self._thinks and not self._has_off_switch:
            return prompt + self._format.write_thought(""), False, False
        return prompt, False, self._thinks and not (is_off and self._has_off_switch)
