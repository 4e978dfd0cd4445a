"""One chat template, and the shape in which it takes messages, which is found by trying each."""

import secrets
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from deployments.text.formats.base import Message
from deployments.text.image_parts import as_parts, indexes_in
from deployments.text.sandbox import compile_template

_CUT = f"{secrets.randbits(64)} "  # where a continued message ends; digits pass any filter
REASONING_KEYS = ("reasoning_content", "thinking", "reasoning", None)
THINKING_ON: Mapping[str, Any] = {"enable_thinking": True, "thinking": True}
THINKING_OFF: Mapping[str, Any] = dict.fromkeys(THINKING_ON, False)


class Refusal(Exception):
    """The template does not take this conversation."""


@dataclass(frozen=True)
class Renderer:
    source: str
    tokens: Mapping[str, str]
    content_as_parts: bool = False  # as multimodal templates need
    no_tools: tuple[()] | None = None  # what `tools` is when there are none
    reasoning_key: str | None = "reasoning_content"  # None: a `thinking` part of the content

    def render(
        self,
        messages: Sequence[Message],
        tools: Sequence[Message] = (),
        add_generation_prompt: bool = True,
        continue_final_message: bool = False,
        variables: Mapping[str, Any] | None = None,
    ) -> str:
        if continue_final_message:
            *earlier, last = messages
            messages = [*earlier, {**last, "content": (last["content"] or "") + _CUT}]
        context = {"documents": None, **self.tokens, **(variables or {})}
        context["messages"] = [self._shaped(message) for message in messages]
        context["tools"] = list(tools) or self.no_tools
        context["add_generation_prompt"] = add_generation_prompt
        try:
            text = compile_template(self.source).render(context)
        except Exception as error:  # a template is a program, and raises what it likes
            raise Refusal(str(error)) from error
        if not continue_final_message:
            return text
        begun, found, after = text.rpartition(_CUT.strip())
        if not found:
            raise Refusal("it leaves out the message that is to be continued")
        return begun if after.startswith(" ") else begun.rstrip()  # the template trims

    def sample(self, messages: Sequence[Message], *args: Any, **options: Any) -> str:
        """As `render`, with "" for a refusal."""
        try:
            return self.render(messages, *args, **options)
        except Refusal:
            return ""

    def fitted_to_text(self) -> "Renderer | None":
        """A renderer that shows a user's text, if there is any."""
        question = [{"role": "user", "content": _CUT}]
        for parts, no_tools in [(False, None), (False, ()), (True, None)]:
            renderer = replace(self, content_as_parts=parts, no_tools=no_tools)
            if _CUT.strip() in renderer.sample(question):
                return renderer
        return None

    def _shaped(self, message: Message) -> Message:
        shaped, parts = dict(message), []
        if reasoning := shaped.pop("reasoning_content", None):
            if self.reasoning_key:
                shaped[self.reasoning_key] = reasoning
            else:
                parts.append({"type": "thinking", "thinking": reasoning})
        if indexes_in(shaped["content"]):
            shaped["content"] = [*parts, *as_parts(shaped["content"])]
        elif parts or self.content_as_parts:
            shaped["content"] = [*parts, {"type": "text", "text": shaped["content"] or ""}]
        return shaped
