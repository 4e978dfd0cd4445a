"""One chat template, and the shape in which it takes messages, which is found by trying each."""

import secrets
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from jinja2 import TemplateError

from deployments.text.formats.base import Message
from deployments.text.sandbox import compile_template

_CUT = f"{secrets.randbits(64)} "  # where a continued message ends; digits pass any filter
_REASONING_KEYS = ("reasoning_content", "thinking", "reasoning")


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
        """Raises whatever the template does."""
        if continue_final_message:
            *earlier, last = messages
            messages = [*earlier, {**last, "content": (last["content"] or "") + _CUT}]
        text = compile_template(self.source).render(
            {"documents": None, **self.tokens, **(variables or {})},
            messages=[self._shaped(message) for message in messages],
            tools=list(tools) or self.no_tools,
            add_generation_prompt=add_generation_prompt,
        )
        if not continue_final_message:
            return text
        begun, found, after = text.rpartition(_CUT.strip())
        if not found:
            raise TemplateError("it leaves out the message that is to be continued")
        return begun if after.startswith(" ") else begun.rstrip()  # the template trims

    def sample(self, messages: Sequence[Message], *args: Any, **options: Any) -> str:
        """As `render`, with "" for a refusal."""
        try:
            return self.render(messages, *args, **options)
        except Exception:  # a template is a program, and raises what it likes
            return ""

    def fitted_to_text(self) -> "Renderer | None":
        """A renderer that shows a user's text, if there is any."""
        question = [{"role": "user", "content": _CUT}]
        for parts, no_tools in [(False, None), (False, ()), (True, None)]:
            renderer = replace(self, content_as_parts=parts, no_tools=no_tools)
            if _CUT.strip() in renderer.sample(question):
                return renderer
        return None

    def fitted_to_reasoning(self, turns: Sequence[Message], opener: str) -> "Renderer":
        """A renderer that shows the reasoning of the second of `turns`, if there is any."""
        question, answer, *rest = turns
        turns = [question, {**answer, "reasoning_content": _CUT}, *rest]
        for key in (*_REASONING_KEYS, None):
            renderer = replace(self, reasoning_key=key)
            text = renderer.sample(turns, variables={"enable_thinking": True, "thinking": True})
            # A template that knows nothing of parts may still dump them as JSON.
            if (_CUT.strip() if key else opener + _CUT.strip()) in text:
                return renderer
        return self

    def _shaped(self, message: Message) -> Message:
        shaped, parts = dict(message), []
        if reasoning := shaped.pop("reasoning_content", None):
            if self.reasoning_key:
                shaped[self.reasoning_key] = reasoning
            else:
                parts.append({"type": "thinking", "thinking": reasoning})
        if parts or self.content_as_parts:
            shaped["content"] = [*parts, {"type": "text", "text": shaped["content"] or ""}]
        return shaped
