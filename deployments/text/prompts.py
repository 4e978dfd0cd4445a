"""Turns a prompt into tokens, with the chat template and its images, within the model's limits."""

import math
from collections.abc import Sequence
from functools import partial

from deployments.engine.interfaces import ImagePrompt, Tokenizer
from deployments.engine.sequence_input import SequenceInput
from deployments.errors import InvalidRequest, PromptTooLong
from deployments.protocol.messages import (
    Conversation,
    GameState,
    GenerateRequest,
    Prompt,
)
from deployments.protocol.specs import ActionSpec, TextSpec
from deployments.text.constraints import holds_calls
from deployments.text.control_token_escape import ControlTokenEscape, last_characters, unmark
from deployments.text.sight import Sight, count_new_images
from deployments.text.template import ChatTemplate, Rendered

MAX_CHARS_PER_TOKEN = 32  # a text longer than this allows is refused without being tokenised


class Prompts:
    def __init__(
        self, tokenizer: Tokenizer, sight: Sight, spec: TextSpec, max_context: int, vocab_size: int
    ) -> None:
        self.spec = spec  # its limits may change
        self._tokenizer, self._max_context, self._vocab_size = tokenizer, max_context, vocab_size
        self._bos = tokenizer.encode("", add_bos=True)[:1]
        self.template: ChatTemplate | None = None
        if source := spec.chat_template or tokenizer.chat_template:
            self.template = ChatTemplate(
                source, tokenizer, sight.vision.tokens if sight.vision else ()
            )
        self.sight = sight.through(self.template, tokenizer, spec)
        self.escape = self.template.escape if self.template else ControlTokenEscape(tokenizer)

    def render(self, prompt: Prompt, constrained: bool = False) -> Rendered:
        if isinstance(prompt, Conversation):
            if images := prompt.images:
                self.sight.check(images, self.spec)
            if (template := self.sight.template if images else self.template) is None:
                raise InvalidRequest(
                    "this model has no chat template. Use /v1/completions or /generate, or set "
                    "`chat_template` in its config",
                    "model",
                )
            return template.render(prompt, constrained or holds_calls(prompt))
        if isinstance(prompt, GameState):
            assert isinstance(self.spec, ActionSpec)
            state = self.escape.mark(prompt.text)
            return Rendered(self.spec.prompt_template.replace("{state}", state))
        return Rendered(prompt if isinstance(prompt, str) else "")

    def place(
        self,
        prompt: Prompt,
        rendered: Rendered,
        add_bos: bool | None,
        keep: int | None = None,
        namespace: str = "",
    ) -> tuple[list[int], SequenceInput]:
        """The prompt's tokens with those of its images. Only with images are they cut to `keep`."""
        encode = partial(self._encode, prompt, add_bos=add_bos, truncates=keep is not None)
        if not (vision := self.sight.vision) or not rendered.images:
            return encode(rendered.text), SequenceInput(namespace)
        assert isinstance(prompt, Conversation)
        limits = keep, count_new_images(prompt)
        return vision.place(ImagePrompt(rendered.text, rendered.images, encode, namespace, *limits))

    def _encode(
        self, prompt: Prompt, text: str, add_bos: bool | None, truncates: bool = False
    ) -> list[int]:
        if not isinstance(prompt, str | Conversation | GameState):
            self.check_ids(prompt, "prompt")
            return list(prompt)
        most_chars = MAX_CHARS_PER_TOKEN * self._max_context
        if (chars := len(unmark(text))) > most_chars:
            if not truncates:
                least = math.ceil(chars / MAX_CHARS_PER_TOKEN)
                why = f"that is the least for its {chars} characters"
                raise _too_long(prompt, least, self._max_context, why)
            text = last_characters(text, 2 * most_chars)
        if isinstance(prompt, str):
            # Whoever sends a bare prompt is writing the template, so its control tokens count.
            ids = self._tokenizer.encode(text, add_bos=add_bos is not False)
            is_doubled = add_bos is not False and self._bos and ids[:2] == self._bos * 2
            return ids[1:] if is_doubled else ids
        bos = self._tokenizer.encode("", add_bos=True) if add_bos else []
        return bos + self.escape.encode(text)

    def check_length(self, length: int, request: GenerateRequest) -> None:
        prompt, cap = request.prompt, self.spec.max_input_tokens
        if length == 0:
            raise InvalidRequest("the prompt is empty", _field_of(prompt))
        # A cut action list would be a wrong one, so there the whole answer must fit.
        reply = (request.max_tokens or 0) if isinstance(prompt, GameState) else 1
        room = self._max_context - reply
        if cap is not None and cap < min(length, room):
            raise _too_long(prompt, length, cap, f"max_input_tokens allows {cap} tokens")
        if length > room:
            why = f"it must leave room for the reply in a context of {self._max_context} tokens"
            raise _too_long(prompt, length, room, why)

    def check_ids(self, ids: Sequence[int], field: str) -> None:
        for token in ids:
            if not 0 <= token < self._vocab_size:
                message = f"token id {token} is outside the vocabulary of {self._vocab_size}"
                raise InvalidRequest(message, field)


def _field_of(prompt: Prompt) -> str:
    return {Conversation: "messages", GameState: "state"}.get(type(prompt), "prompt")


def _too_long(prompt: Prompt, tokens: int, maximum: int, why: str) -> PromptTooLong:
    """Coding agents shorten their history only when they see these opening words."""
    message = f"prompt is too long: {tokens} tokens > {maximum} maximum; {why}"
    return PromptTooLong(message, _field_of(prompt), tokens, maximum)
