"""Turns a conversation into a prompt with a chat template, and says how to read the reply."""

import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from deployments.engine.interfaces import MARKERS, Tokenizer
from deployments.errors import InvalidRequest
from deployments.protocol.messages import PARSED_BY_REPLICA, Conversation, Image
from deployments.text import recognition, tools
from deployments.text.call_history import fitted
from deployments.text.control_token_escape import ControlTokenEscape, unmark
from deployments.text.formats import GENERIC
from deployments.text.formats.base import Message, ReplyFormat
from deployments.text.formats.json_calls import Generic
from deployments.text.formats.tags import TAG, tokens_in
from deployments.text.history import render_whole
from deployments.text.image_parts import indexes_in, moved_to_users, with_tags
from deployments.text.probe import ASKING, SAMPLE_CALL, Probe, answering, result
from deployments.text.recognition import ToolSupport
from deployments.text.renderer import Refusal, Renderer
from deployments.text.response_template import ResponseTemplate
from deployments.text.thinking import Thinking
from deployments.text.tool_schemas import ToolSchemas

# The renderer's own arguments. A client must not replace the template, for one.
_RESERVED = frozenset(
    {"conversations", "messages", "tools", "chat_template", "return_assistant_tokens_mask"}
    | {"add_generation_prompt", "continue_final_message"}
)
_ROLES = ("system", "user", "assistant", "tool")


@dataclass(frozen=True)
class Rendered:
    text: str  # still marked: encode it with the ControlTokenEscape
    format: ReplyFormat | None = None  # None: the prompt is no conversation
    response_template: ResponseTemplate | None = None  # it parses the reply, in the format's place
    in_reasoning: bool = False  # the text ends inside the reasoning
    may_think: bool = False  # the model may open its reply with reasoning
    images: Sequence[Image] = ()  # in the order of their placeholders


class ChatTemplate:
    def __init__(
        self,
        templates: str | Mapping[str, str],
        tokenizer: Tokenizer,
        image_tokens: Collection[str] = (),
    ) -> None:
        named = {"default": templates} if isinstance(templates, str) else templates
        self.source = named.get("default") or next(iter(named.values()))
        self._tokens = tokenizer.template_tokens
        plain = Renderer(self.source, self._tokens)
        with_tools = Renderer(named.get("tool_use", self.source), self._tokens)
        showing = plain.fitted_to_text()
        self._shows_text = showing is not None  # if not, no repair of a conversation can help
        plain, with_tools = showing or plain, with_tools.fitted_to_text() or with_tools

        probe = recognition.fitted_probe(with_tools)
        eos_texts = [text for text, i in tokenizer.control_tokens.items() if i in tokenizer.eos_ids]
        self._support = recognition.recognise(probe, eos_texts)
        self.format = self._support.format
        self.format_name, self.format_reason = self.format.name, self._support.reason
        self._response_template: ResponseTemplate | None = None
        self._response_template_reads_calls = False
        if spec := getattr(tokenizer, "response_template", None):
            self._try_response_template(spec, probe, tokenizer)

        self._with_tools = probe.renderer
        self._schemas = ToolSchemas(probe.renderer)
        self._thinking = self._plain_thinking = Thinking(plain, self.format, self._support.thinks)
        self._plain = probe.renderer
        if with_tools.source != self.source:  # the default template may have tags of its own
            plain_probe = recognition.fitted_probe(plain)
            own = recognition.recognise(plain_probe, eos_texts)
            self._plain = plain_probe.renderer
            self._plain_thinking = Thinking(plain, own.format, own.thinks)
        # Not every tokenizer calls the tokens special that a turn or a call is made of.
        formats = self.format, self._plain_thinking.format
        markers = {m for each in formats for m in each.markers(tokenizer.added_tokens)} - MARKERS
        markers |= _turn_tokens(probe, tokenizer) | tokenizer.added_tokens & {*image_tokens}
        self.escape = ControlTokenEscape(tokenizer, markers)

    @property
    def shows_images(self) -> bool:
        return "user" in self._image_roles[self._plain.source]

    def render(self, conversation: Conversation, constrained: bool = False) -> Rendered:
        """`constrained` tells that a grammar will hold the reply to a format of ours."""
        if clash := sorted(conversation.template_kwargs.keys() & {*_RESERVED, *self._tokens}):
            raise InvalidRequest(f"'{clash[0]}' cannot be set here", "chat_template_kwargs")
        if images := conversation.images:
            conversation = replace(conversation, messages=with_tags(conversation.messages))
        support, response_template = self._support, None
        if not constrained and (self._response_template_reads_calls or not conversation.tools):
            response_template = self._response_template
            if self._response_template_reads_calls:
                support = replace(support, renders_calls=True)
        thinking = self._thinking if conversation.tools else self._plain_thinking
        variables = thinking.variables(conversation.reasoning_effort)
        variables |= self.escape.mark(conversation.template_kwargs)
        try:
            text, order = self._prompt(conversation, support, variables, images)
        except (Refusal, RecursionError) as error:
            cause = unmark(str(error)).partition("\n")[0]
            raise InvalidRequest(f"the chat template refuses these: {cause}", "messages") from None
        text, in_reasoning, may_think = thinking.at_end(text, conversation, variables)
        shown = [images[index] for index in order]
        return Rendered(text, thinking.format, response_template, in_reasoning, may_think, shown)

    @cached_property
    def _image_roles(self) -> dict[str, set[str]]:
        """By a template's source: the roles in whose messages it shows an image."""
        probes = (Probe(each, self._support.fits) for each in (self._with_tools, self._plain))
        return {each.renderer.source: {*filter(each.shows_images, _ROLES)} for each in probes}

    def _prompt(
        self,
        conversation: Conversation,
        support: ToolSupport,
        variables: Mapping[str, Any],
        images: Sequence[Image],
    ) -> tuple[str, list[int]]:
        """The text, and the index of each image in it."""
        mark = self.escape.mark
        # Templates find a past reply's reasoning by its markers, so those stay.
        messages = [mark(m, keep_markers=m["role"] == "assistant") for m in conversation.messages]
        offered, renderer = conversation.listed_tools, self._with_tools
        is_generic = isinstance(support.format, Generic) and not support.renders_calls
        if is_generic or not (offered or renderer.source == self.source):
            renderer = self._plain
            messages = tools.results_as_text(tools.calls_as_text(messages, GENERIC))
        elif not support.renders_calls:
            messages = tools.calls_as_text(messages, support.format)
        if offered and (is_generic or support.example):
            messages, offered = tools.with_tool_prompt(messages, mark(offered), support.example), []
        offered = mark([self._schemas.shown_whole(tool) for tool in offered])
        if images:
            messages = moved_to_users(given := messages, self._image_roles[renderer.source])
            if conversation.continue_final_message and messages[-1]["role"] != given[-1]["role"]:
                raise Refusal("it shows no image in the message that is to be continued")
        order: list[int] = []

        def render(messages: Sequence[Message]) -> str:
            ending = conversation.add_generation_prompt, conversation.continue_final_message
            messages = fitted(messages, support.fits)
            order[:] = indexes_in(*(message["content"] for message in messages)) if images else ()
            return renderer.render(messages, offered, *ending, variables)

        text = render_whole(messages, render, support) if self._shows_text else render(messages)
        if lost := {*range(len(images))} - {*order}:
            raise Refusal(f"it would leave out the image at {images[min(lost)].where}")
        return text, order

    def _try_response_template(
        self, spec: Mapping[str, Any], probe: Probe, tokenizer: Tokenizer
    ) -> None:
        """Use the maker's, unless it only describes a known format, whose arguments can stream."""
        try:
            template = ResponseTemplate(spec, tokenizer.control_tokens)
        except (ValueError, TypeError) as error:
            if self.format_reason:
                self.format_reason += f", and its response_template is not valid: {error}"
            return
        sample = probe.reply(SAMPLE_CALL, variables={})
        is_generic = isinstance(self.format, Generic)
        reads_calls = recognition.lists_tools(probe) and template.reads_call(sample)
        if not is_generic and not reads_calls:
            return
        if is_generic or not template.describes(self.format, sample):
            self._response_template, self._response_template_reads_calls = template, reads_calls
            if reads_calls:
                self.format_name, self.format_reason = PARSED_BY_REPLICA, None


def _turn_tokens(probe: Probe, tokenizer: Tokenizer) -> set[str]:
    """The added tokens between turns, but for plain tags, which clients write on purpose."""
    text = probe.render(answering(), ASKING, prompt=True) + probe.render(SAMPLE_CALL, result())
    tags = filter(TAG.fullmatch, tokens_in(text, tokenizer.added_tokens))
    return {tag for tag in tags if not re.fullmatch(r"</?\w+>", tag)} - MARKERS
