"""Turns a conversation into a prompt with a chat template, and says how to read the reply."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from jinja2 import UndefinedError

from deployments.engine.interfaces import MARKERS, Tokenizer
from deployments.errors import InvalidRequest
from deployments.protocol import PARSED_BY_REPLICA, Conversation
from deployments.text import recognition, tools
from deployments.text.control_token_escape import ControlTokenEscape, unmark
from deployments.text.formats import GENERIC
from deployments.text.formats.base import Message, ReplyFormat
from deployments.text.history import render_whole
from deployments.text.recognition import ToolSupport
from deployments.text.renderer import Renderer
from deployments.text.response_template import ResponseTemplate
from deployments.text.thinking import Thinking

# The renderer's own arguments. A client must not replace the template, for one.
_RESERVED = frozenset(
    {"conversations", "messages", "tools", "chat_template", "return_assistant_tokens_mask"}
    | {"add_generation_prompt", "continue_final_message"}
)


@dataclass(frozen=True)
class Rendered:
    text: str  # still marked: encode it with the ControlTokenEscape
    format: ReplyFormat | None = None  # None: the prompt is no conversation
    response_template: ResponseTemplate | None = None  # it parses the reply, in the format's place
    in_reasoning: bool = False  # the text ends inside the reasoning
    may_think: bool = False  # the model may open its reply with reasoning


class ChatTemplate:
    def __init__(self, templates: str | Mapping[str, str], tokenizer: Tokenizer) -> None:
        named = {"default": templates} if isinstance(templates, str) else templates
        self.source = named.get("default") or next(iter(named.values()))
        self._tokens = tokenizer.template_tokens
        plain = Renderer(self.source, self._tokens)
        with_tools = Renderer(named.get("tool_use", self.source), self._tokens)
        fitted = plain.fitted_to_text()
        self._shows_text = fitted is not None  # if not, no repair of a conversation can help
        plain, with_tools = fitted or plain, with_tools.fitted_to_text() or with_tools

        self._support = recognition.recognise(with_tools)
        self.format = self._support.format
        self.format_name, self.format_reason = self.format.name, self._support.reason
        self._response_template: ResponseTemplate | None = None
        self._response_template_reads_calls = False
        if spec := getattr(tokenizer, "response_template", None):
            self._try_response_template(spec, with_tools, tokenizer)

        turns, opener = self.format.fit_history(recognition.SAMPLE_TURNS), self.format.thought[0]
        self._plain = plain.fitted_to_reasoning(turns, opener)
        self._with_tools = with_tools.fitted_to_reasoning(turns, opener)
        self._thinking = Thinking(plain, self.format)
        # llama.cpp does not call Harmony's or Gemma's markers special, though their makers do.
        markers = {*self.format.reply_markers, *self.format.call_markers} - MARKERS
        self.escape = ControlTokenEscape(tokenizer, markers.union(self.format.turn_tokens))

    def render(self, conversation: Conversation, constrained: bool = False) -> Rendered:
        """`constrained` tells that a grammar will hold the reply to a format of ours."""
        if clash := sorted(conversation.template_kwargs.keys() & {*_RESERVED, *self._tokens}):
            raise InvalidRequest(f"'{clash[0]}' cannot be set here", "chat_template_kwargs")
        support, response_template = self._support, None
        if not constrained and (self._response_template_reads_calls or not conversation.tools):
            response_template = self._response_template
            if self._response_template_reads_calls:
                support = ToolSupport(self.format, renders_calls=True)
        try:
            variables = self._thinking.variables(conversation.reasoning_effort)
            variables |= self.escape.mark(conversation.template_kwargs)
            text = self._prompt(conversation, support, variables)
        except Exception as error:  # a template is a program, and raises what it likes
            cause = unmark(str(error)).partition("\n")[0]
            raise InvalidRequest(f"the chat template refuses these: {cause}", "messages") from None
        text, in_reasoning, may_think = self._thinking.at_end(text, conversation, variables)
        return Rendered(text, self.format, response_template, in_reasoning, may_think)

    def _prompt(
        self, conversation: Conversation, support: ToolSupport, variables: Mapping[str, Any]
    ) -> str:
        mark = self.escape.mark
        # Templates find a past reply's reasoning by its markers, so those stay.
        messages = [mark(m, keep_markers=m["role"] == "assistant") for m in conversation.messages]
        offered, renderer = mark(conversation.tools), self._with_tools
        is_generic = support.format is GENERIC and not support.renders_calls
        if is_generic or not (offered or renderer.source == self.source):
            renderer = self._plain
            messages = tools.results_as_text(tools.calls_as_text(messages, GENERIC))
        elif not support.renders_calls:
            messages = tools.calls_as_text(messages, support.format)
        if offered and (is_generic or support.example):
            messages, offered = tools.with_tool_prompt(messages, offered, support.example), []

        def render(messages: Sequence[Message]) -> str:
            turns = support.format.fit_history(messages)
            ending = conversation.add_generation_prompt, conversation.continue_final_message
            try:
                return renderer.render(turns, offered, *ending, variables)
            except (UndefinedError, TypeError):
                return renderer.render(turns, tools.with_optional_keys(offered), *ending, variables)

        if not self._shows_text:
            return render(messages)
        return render_whole(messages, render, support.format)

    def _try_response_template(
        self, spec: Mapping[str, Any], renderer: Renderer, tokenizer: Tokenizer
    ) -> None:
        """Use the maker's, unless it only describes a known format, whose arguments can stream."""
        try:
            template = ResponseTemplate(spec, tokenizer.control_tokens)
        except (ValueError, TypeError) as error:
            if self.format_reason:
                self.format_reason += f", and its response_template is not valid: {error}"
            return
        sample = recognition.sample_reply(renderer, self.format)
        reads_calls = recognition.lists_tools(renderer) and template.reads_call(sample)
        if self.format is not GENERIC and not reads_calls:
            return
        if self.format is GENERIC or not template.describes(self.format, sample):
            self._response_template, self._response_template_reads_calls = template, reads_calls
            if reads_calls:
                self.format_name, self.format_reason = PARSED_BY_REPLICA, None
