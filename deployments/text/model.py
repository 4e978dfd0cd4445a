"""A loaded generative model: turns each request into a Job for its engine. Needs no Ray."""

import asyncio
from collections.abc import AsyncGenerator, Mapping, Sequence
from contextlib import aclosing, suppress
from dataclasses import replace
from typing import Any

from deployments.engine.interfaces import Job, LoadedModel
from deployments.errors import InvalidRequest
from deployments.protocol import (
    Constraint,
    Conversation,
    Delta,
    GameState,
    GenerateRequest,
    Opening,
    Prompt,
    merge,
)
from deployments.specs import ActionSpec, Share, TextSpec
from deployments.text.constraints import build_grammar
from deployments.text.control_token_escape import ControlTokenEscape, last_characters, unmark
from deployments.text.template import ChatTemplate, Rendered

MAX_CHARS_PER_TOKEN = 32  # a text longer than this allows is refused without being tokenised


class TextModel:
    def __init__(self, loaded: LoadedModel, spec: TextSpec, share: Share, worker: str = "") -> None:
        self.engine = loaded.engine
        self.tokenizer = loaded.tokenizer
        self.max_context = share.max_context
        self._vocab_size = loaded.vocab_size
        self._worker = worker
        self._escape = ControlTokenEscape(self.tokenizer)
        self.template: ChatTemplate | None = None
        if source := spec.chat_template or self.tokenizer.chat_template:
            self.template = ChatTemplate(source, self.tokenizer.template_tokens, self._escape)
        self.reply_format = self.template.format_name if self.template else None
        self.reply_format_reason = self.template.format_reason if self.template else None
        self.reconfigure(spec)

    def reconfigure(self, spec: TextSpec) -> None:
        """Apply the sampling defaults and limits of `spec` to the requests from now on."""
        self._spec = spec
        self._defaults = spec.default_sampling()
        self._eos_ids = self.tokenizer.eos_ids | set(spec.eos_token_ids)

    async def generate(self, request: GenerateRequest) -> AsyncGenerator[Delta, None]:
        """The reply's deltas. The first carries the Opening. Closing the generator aborts."""
        job, opening = await asyncio.to_thread(self._prepare, request)
        try:
            async with aclosing(self.engine.generate(job)) as deltas:
                yield replace(await anext(deltas), opening=opening)
                async for delta in deltas:
                    yield delta
        except InvalidRequest as error:
            if error.field is None and job.grammar:  # the engine does not know where it came from
                error.field = request.constraint.field if request.constraint else "tools"
            raise

    async def complete(self, request: GenerateRequest) -> Delta:
        return merge([delta async for delta in self.generate(request)])

    async def warm_up(self) -> str:
        """Pay the first request's one-off costs now. Returns a few tokens of real output."""
        if self.template and self._spec.kind == "chat":
            with suppress(InvalidRequest):
                hello = Conversation([{"role": "user", "content": "Hello"}])
                await asyncio.to_thread(self.template.render, hello)
        request = GenerateRequest("Hello", {"temperature": 0}, max_tokens=4)
        with suppress(InvalidRequest):  # a tokenizer without grammar support still serves
            await self.complete(replace(request, constraint=Constraint("choice", ["a"], "")))
        return (await self.complete(request)).text

    def tokenize(self, prompt: Prompt, add_bos: bool = True) -> list[int]:
        return self._encode(prompt, add_bos and isinstance(prompt, str))[0]

    def detokenize(self, ids: Sequence[int]) -> str:
        """The text with its control tokens, so that it reverses `tokenize`."""
        self._check_ids(ids, "tokens")
        names = {token: text for text, token in self.tokenizer.control_tokens.items()}
        parts, start = [], 0
        for end in (i for i, token in enumerate(ids) if token in names):
            parts += [self.tokenizer.decode(ids[start:end]), names[ids[end]]]
            start = end + 1
        return "".join([*parts, self.tokenizer.decode(ids[start:])])

    def tokenizer_info(self) -> dict[str, Any]:
        """The named special tokens and the chat template, as in `tokenizer_config.json`."""
        template = self._spec.chat_template or self.tokenizer.chat_template
        if isinstance(template, Mapping):
            template = template.get("default") or next(iter(template.values()))
        return {
            **dict.fromkeys(("bos_token", "eos_token", "pad_token")),
            **self.tokenizer.template_tokens,
            "chat_template": template,
            "model_max_length": self.max_context,
        }

    def _prepare(self, request: GenerateRequest) -> tuple[Job, Opening]:
        keep = self._tokens_to_keep(request)
        ids, rendered = self._encode(request.prompt, request.add_special_tokens, keep is not None)
        if keep is not None and len(ids) > keep:
            ids, rendered = ids[-keep:], replace(rendered, text="")
        self._check_length(len(ids), request)
        sampling = replace(self._defaults, **request.sampling)
        self._check_ids(list(sampling.logit_bias), "logit_bias")
        self._check_ids(request.stop_token_ids, "stop_token_ids")
        conversation = request.prompt if isinstance(request.prompt, Conversation) else None
        tool_format, in_reasoning = rendered.tool_format, rendered.in_reasoning
        limits = request.max_tokens, self._spec.max_output_tokens, self.max_context - len(ids)
        job = Job(
            prompt_ids=ids,
            max_tokens=min(limit for limit in limits if limit is not None),
            sampling=sampling,
            eos_ids=frozenset() if request.ignore_eos else self._eos_ids,
            stop=request.stop,
            grammar=build_grammar(
                self.tokenizer, request.constraint, conversation, tool_format, in_reasoning
            ),
            logprobs=request.logprobs,
            prompt_logprobs=request.echo
            and request.logprobs is not None
            and not request.resume_ids,
            deadline=request.deadline,
            resume_ids=request.resume_ids,
            prefix_reuse=self._spec.prefix_reuse,
            speculation=self._spec.speculation,
            client=request.client,
            min_tokens=request.min_tokens,
            stop_ids=frozenset(request.stop_token_ids),
            include_stop_text=request.include_stop_text,
            shown_ids=self._shown_ids(request),
        )
        echo = (unmark(rendered.text) or self.detokenize(ids)) if request.echo else ""
        return job, Opening(self._worker, echo, tool_format, in_reasoning)

    def _tokens_to_keep(self, request: GenerateRequest) -> int | None:
        if request.truncate_prompt_tokens != -1:
            return request.truncate_prompt_tokens
        limits = request.max_tokens, self._spec.max_output_tokens
        reply = min((limit for limit in limits if limit), default=1)
        if reply >= self.max_context:
            message = f"leaves no room for a prompt in a context of {self.max_context} tokens"
            raise InvalidRequest(message, "max_tokens")
        return min(self.max_context - reply, self._spec.max_input_tokens or self.max_context)

    def _shown_ids(self, request: GenerateRequest) -> frozenset[int]:
        """The control tokens that stay in the reply's text, where stop strings can match them."""
        controls = self.tokenizer.control_tokens
        if not request.skip_special_tokens:
            return frozenset(controls.values())
        names = [name for stop in request.stop for name in self._escape.controls_in(stop)]
        return frozenset(controls[name] for name in names)

    def _encode(
        self, prompt: Prompt, add_bos: bool | None, truncates: bool = False
    ) -> tuple[list[int], Rendered]:
        if isinstance(prompt, Conversation):
            if self.template is None:
                raise InvalidRequest(
                    "this model has no chat template. Use /v1/completions or /generate, or set "
                    "`chat_template` in its config",
                    "model",
                )
            rendered = self.template.render(prompt)
        elif isinstance(prompt, GameState):
            assert isinstance(self._spec, ActionSpec)
            state = self._escape.mark(prompt.text)
            rendered = Rendered(self._spec.prompt_template.replace("{state}", state))
        elif isinstance(prompt, str):
            rendered = Rendered(prompt)
        else:
            self._check_ids(prompt, "prompt")
            return list(prompt), Rendered("")

        text, most_chars = rendered.text, MAX_CHARS_PER_TOKEN * self.max_context
        if (chars := len(unmark(text))) > most_chars:
            if not truncates:
                limit = f"the context holds {self.max_context}"
                raise _too_long(f"{chars} characters", limit, prompt)
            text = last_characters(text, 2 * most_chars)
        if isinstance(prompt, str):
            # Whoever sends a bare prompt is writing the template, so its control tokens count.
            return self.tokenizer.encode(text, add_bos=add_bos is not False), rendered
        bos = self.tokenizer.encode("", add_bos=True) if add_bos else []
        return bos + self._escape.encode(text), rendered

    def _check_length(self, length: int, request: GenerateRequest) -> None:
        prompt, cap = request.prompt, self._spec.max_input_tokens
        if length == 0:
            raise InvalidRequest("the prompt is empty", _field_of(prompt))
        # A cut action list would be a wrong one, so there the whole answer must fit.
        reply = (request.max_tokens or 0) if isinstance(prompt, GameState) else 1
        if length + reply > self.max_context:
            limit = f"it must leave room for the reply in a context of {self.max_context}"
            raise _too_long(f"{length} tokens", limit, prompt)
        if cap is not None and length > cap:
            raise _too_long(f"{length} tokens", f"max_input_tokens allows {cap}", prompt)

    def _check_ids(self, ids: Sequence[int], field: str) -> None:
        for token in ids:
            if not 0 <= token < self._vocab_size:
                message = f"token id {token} is outside the vocabulary of {self._vocab_size}"
                raise InvalidRequest(message, field)


def _field_of(prompt: Prompt) -> str:
    return {Conversation: "messages", GameState: "state"}.get(type(prompt), "prompt")


def _too_long(size: str, limit: str, prompt: Prompt) -> InvalidRequest:
    message = f"the prompt has {size}, but {limit} tokens"
    return InvalidRequest(message, _field_of(prompt), "context_length_exceeded")
