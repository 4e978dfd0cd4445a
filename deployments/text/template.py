"""Renders a conversation with a model's chat template, in Jinja's sandbox."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from jinja2 import TemplateError

from deployments.errors import InvalidRequest
from deployments.protocol import Conversation, ToolFormat
from deployments.text import tools
from deployments.text.control_token_escape import ControlTokenEscape, unmark
from deployments.text.tools import Message

# The renderer's own arguments. A client must not replace the template, for one.
_RESERVED = frozenset(
    {"conversations", "messages", "tools", "chat_template", "return_assistant_tokens_mask"}
    | {"add_generation_prompt", "continue_final_message"}
)


@dataclass(frozen=True)
class Rendered:
    text: str  # still marked: encode it with the ControlTokenEscape
    tool_format: ToolFormat | None = None
    in_reasoning: bool = False  # the text ends between the think tags


class ChatTemplate:
    def __init__(
        self,
        templates: str | Mapping[str, str],
        tokens: Mapping[str, str],
        escape: ControlTokenEscape,
    ) -> None:
        named = {"default": templates} if isinstance(templates, str) else templates
        self._default = named.get("default") or next(iter(named.values()))
        self._with_tools = named.get("tool_use", self._default)
        self._tool_format = tools.detect_format(self._with_tools)
        self.format_name = self._tool_format or "generic"
        self.format_reason = None if self._tool_format else "its template has no known tool format"
        self._tokens = tokens
        self._escape = escape

    def render(self, conversation: Conversation) -> Rendered:
        if clash := sorted(conversation.template_kwargs.keys() & {*_RESERVED, *self._tokens}):
            raise InvalidRequest(f"'{clash[0]}' cannot be set here", "chat_template_kwargs")
        mark = self._escape.mark
        # Templates find a past reply's reasoning by its markers, so those stay.
        messages = [mark(m, keep_markers=m["role"] == "assistant") for m in conversation.messages]
        offered = mark(conversation.tools)
        if self._tool_format and (offered or self._with_tools is self._default):
            template, messages = self._with_tools, tools.fit_history(messages, self._tool_format)
        else:
            template, messages, offered = self._default, tools.as_plain_turns(messages, offered), []
        try:
            try:
                text = self._apply(template, messages, offered, conversation)
            except TemplateError:
                if len(messages) < 2 or (messages[0]["role"], messages[1]["role"]) != _OPENING:
                    raise
                text = self._apply(template, _fold_system(messages), offered, conversation)
        except Exception as error:  # a template is a program, and raises what it likes
            cause = unmark(str(error)).partition("\n")[0]
            raise InvalidRequest(f"the chat template refuses these: {cause}", "messages") from None
        begun = messages[-1]["content"] if conversation.continue_final_message else ""
        return Rendered(
            text,
            (self._tool_format or "hermes") if conversation.tools else None,
            text.rstrip().endswith("<think>") or begun.rfind("<think>") > begun.rfind("</think>"),
        )

    def _apply(
        self,
        template: str,
        messages: Sequence[Message],
        offered: Sequence[Message],
        conversation: Conversation,
    ) -> str:
        # Imported here: a model without chat requests need not pay for transformers.
        from transformers.utils.chat_template_utils import render_jinja_template

        texts, _ = render_jinja_template(
            [messages],
            tools=offered or None,
            chat_template=template,
            add_generation_prompt=conversation.add_generation_prompt,
            continue_final_message=conversation.continue_final_message,
            **self._tokens,
            **self._escape.mark(conversation.template_kwargs),
        )
        return texts[0]


_OPENING = ("system", "user")


def _fold_system(messages: Sequence[Message]) -> list[Message]:
    """For a template that has no system role: its text opens the first user turn."""
    system, user, *rest = messages
    return [{**user, "content": f"{system['content']}\n\n{user['content']}"}, *rest]
