"""Passes `reasoning_effort` to a template's switches, and tells whether the model may think."""

from collections.abc import Mapping
from typing import Any

from deployments.protocol.messages import Conversation
from deployments.text.formats.base import EFFORTS, ReplyFormat
from deployments.text.renderer import THINKING_ON, Renderer

_LEVELS = ("reasoning_effort", "thinking_effort")
_MODES = {True: "enabled", False: "disabled"}  # of `thinking_mode`
_QUESTION = [{"role": "user", "content": "Hello"}]


class Thinking:
    def __init__(self, renderer: Renderer, reply_format: ReplyFormat, thinks: bool) -> None:
        """`thinks` tells that the template knows of reasoning."""
        self.format, self._thinks = reply_format, thinks

        def prompt(**variables: Any) -> str:
            return renderer.sample(_QUESTION, variables=variables)

        self._efforts = {
            name: [effort for effort in reply_format.efforts if prompt(**{name: effort})]
            for name in _LEVELS
            if name in renderer.source
        }
        modes = {prompt(thinking_mode=mode) for mode in _MODES.values()}
        self._has_mode = len(modes - {""}) == len(_MODES)
        off, on = (prompt(**self.variables(effort)) for effort in ("none", "max"))
        self._has_off_switch = off != on and "none" in reply_format.efforts

    def variables(self, effort: str | None) -> dict[str, Any]:
        """The template's switches, with the nearest level that it accepts."""
        if effort is None:
            return {}
        variables: dict[str, Any] = dict.fromkeys(THINKING_ON, effort != "none")
        if self._has_mode:
            variables["thinking_mode"] = _MODES[effort != "none"]
        for name, accepted in self._efforts.items() if effort in EFFORTS else ():
            if levels := [level for level in accepted if level != "none" or effort == "none"]:
                rank = EFFORTS.index
                variables[name] = min(levels, key=lambda level: abs(rank(level) - rank(effort)))
        return variables

    def at_end(
        self, prompt: str, conversation: Conversation, variables: Mapping[str, Any]
    ) -> tuple[str, bool, bool]:
        """The prompt, whether it ends inside the reasoning, and whether reasoning may yet start.

        Where no switch has obeyed `reasoning_effort: none`, the prompt gains an empty reasoning.
        """
        pairs, end = self.format.prose.thoughts.items(), prompt.rstrip()
        if conversation.continue_final_message:
            begun = conversation.messages[-1]["content"]
            return prompt, any(begun.rfind(a) > begun.rfind(b) for a, b in pairs), False
        if not conversation.add_generation_prompt:
            return prompt, False, False
        is_off = any(variables.get(name) is False for name in THINKING_ON)
        must_be_off = is_off and conversation.reasoning_effort == "none"
        for opener, closer in pairs:
            if end.endswith(opener):
                return (prompt + closer, False, False) if must_be_off else (prompt, True, False)
            if end.endswith(closer):
                return prompt, False, False
        if must_be_off and self._thinks and not self._has_off_switch:
            return prompt + self.format.write_thought(""), False, False
        return prompt, False, self._thinks and not (is_off and self._has_off_switch)
