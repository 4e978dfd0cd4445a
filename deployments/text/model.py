"""A loaded generative model: turns each request into a Job for its engine. Needs no Ray."""

import asyncio
from collections.abc import AsyncGenerator, AsyncIterator, Hashable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import aclosing, asynccontextmanager, suppress
from copy import copy
from dataclasses import replace
from typing import Any

from cachetools import LRUCache

from deployments.adapters.loader import Adapter, AdapterLoader
from deployments.adapters.lora import OwnText
from deployments.adapters.peft_config import OWN_MODEL
from deployments.engine.interfaces import Job, LoadedModel
from deployments.engine.reply import Reply
from deployments.engine.sequence_input import SequenceInput
from deployments.errors import AdapterRefused, InvalidRequest
from deployments.protocol.messages import (
    PARSED_BY_REPLICA,
    AdapterRef,
    Constraint,
    Conversation,
    Delta,
    GenerateRequest,
    Opening,
    Prompt,
    merge,
)
from deployments.protocol.specs import Share, TextSpec
from deployments.sizing.model_sampling import model_defaults
from deployments.text.constraints import build_grammar, loosened, unenforceable_tool
from deployments.text.control_token_escape import unmark
from deployments.text.own_tokenizer import own_tokenizer
from deployments.text.prompts import Prompts
from deployments.text.response_template import TemplateParser
from deployments.text.sight import Sight
from deployments.text.template import ChatTemplate, Rendered

_MOST_TEMPLATES = 16  # of adapters, that are kept ready

Started = tuple[AsyncGenerator[Delta, None], Delta, TemplateParser | None]  # the rest, the first


class TextModel:
    def __init__(self, loaded: LoadedModel, spec: TextSpec, share: Share, worker: str = "") -> None:
        self.engine = loaded.engine
        self.tokenizer = loaded.tokenizer
        self.max_context = share.max_context
        self._vocab_size = loaded.vocab_size
        self._worker = worker
        self._own = model_defaults(spec)
        self.adapters = AdapterLoader(loaded.adapters, spec) if loaded.adapters else None
        self._adapter: Adapter | None = None  # in a copy that `adapted` makes
        self._image_threads = ThreadPoolExecutor(2, "images")  # so that they never hold up text
        self.prompts = Prompts(
            self.tokenizer, Sight.of(loaded), spec, self.max_context, self._vocab_size
        )
        self.reply_format = self.template.format_name if self.template else None
        self.reply_format_reason = self.template.format_reason if self.template else None
        self.reconfigure(spec)

    @property
    def template(self) -> ChatTemplate | None:
        return self.prompts.template

    @property
    def sight(self) -> Sight:
        return self.prompts.sight

    def reconfigure(self, spec: TextSpec) -> None:
        """Apply the sampling defaults and limits of `spec` to the requests from now on."""
        self._spec = self.prompts.spec = spec
        self._by_text: LRUCache[str, TextModel] = LRUCache(_MOST_TEMPLATES)
        self._read_defaults()

    def _read_defaults(self) -> None:
        self._defaults = self._spec.default_sampling(self._own.sampling)
        self._eos_ids = self.tokenizer.eos_ids | set(self._spec.eos_token_ids)

    @asynccontextmanager
    async def adapted(
        self, ref: AdapterRef | None, digest: str | None = None
    ) -> AsyncIterator["TextModel"]:
        """This model with an adapter, which stays loaded meanwhile."""
        if ref is None:
            yield self
            return
        if self.adapters is None:
            raise AdapterRefused.because(ref.name, f"its model's backend runs none. {OWN_MODEL}")
        async with self.adapters.lease(ref, digest) as adapter:
            by_text, text = self._by_text, adapter.lora.text
            if (model := by_text.get(repr(text))) is None:
                model = by_text[repr(text)] = await asyncio.to_thread(self._with_text, ref, text)
            model = copy(model)
            model._adapter = adapter
            if adapter.lora.layout.adapts_tower:
                model.prompts = copy(model.prompts)
                model.prompts.sight = Sight(None, "its adapter changes its vision tower")
            yield model

    def _with_text(self, ref: AdapterRef, text: OwnText) -> "TextModel":
        model = copy(self)
        model.tokenizer = own_tokenizer(self.tokenizer, ref, text)
        model._own = text.defaults or self._own
        if model.tokenizer is not self.tokenizer:
            sizes = self.max_context, self._vocab_size
            model.prompts = Prompts(model.tokenizer, self.sight, self._spec, *sizes)
        model._read_defaults()
        return model

    async def generate(self, request: GenerateRequest) -> AsyncGenerator[Delta, None]:
        """The reply's deltas. The first carries the Opening. Closing the generator aborts."""
        try:
            async with self.adapted(request.adapter, request.adapter_digest) as model:
                deltas, first, parser = await model._start_with_tools(request)
                async with aclosing(deltas):
                    yield parser.with_events(first) if parser else first
                    async for delta in deltas:
                        yield parser.with_events(delta) if parser else delta
        except InvalidRequest as error:
            if error.field is None and error.code == "bad_grammar":  # the engine cannot know
                error.field = request.constraint.field if request.constraint else "tools"
            raise

    async def _start_with_tools(self, request: GenerateRequest) -> Started:
        """Only strict tools must be enforceable, and one that is not is named."""
        tools = request.prompt.tools if isinstance(request.prompt, Conversation) else ()
        try:
            return await self._start(request)
        except InvalidRequest as error:
            if error.code != "bad_grammar" or not tools:
                raise
        try:
            return await self._start(request, loose=True)
        except InvalidRequest as error:
            assert self.template
            where = self.engine, self.tokenizer, self.template.format
            if error.field or not (name := await unenforceable_tool(tools, *where)):
                raise
            message = f"the tool '{name}' is strict, but {error}. Change it, or drop `strict`"
            raise InvalidRequest(message, "tools", error.code) from None

    async def _start(self, request: GenerateRequest, loose: bool = False) -> Started:
        has_images = isinstance(request.prompt, Conversation) and request.prompt.images
        threads, loop = self._image_threads if has_images else None, asyncio.get_running_loop()
        job, opening, parser = await loop.run_in_executor(threads, self._prepare, request, loose)
        if self.sight.vision and has_images:
            await self.sight.vision.check(job.sequence_input)
        deltas = self.engine.generate(job)
        return deltas, replace(await anext(deltas), opening=opening), parser

    async def complete(self, request: GenerateRequest) -> Delta:
        return merge([delta async for delta in self.generate(request)])

    async def warm_up(self) -> str:
        """Pay the first request's one-off costs now. Returns a few tokens of real output."""
        request = GenerateRequest("Hello", {"temperature": 0}, max_tokens=4)
        with suppress(InvalidRequest):  # a tokenizer without grammar support still serves
            await self.complete(replace(request, constraint=Constraint("choice", ["a"], "")))
        return (await self.complete(request)).text

    def tokenize(self, prompt: Prompt, add_bos: bool = True) -> list[int]:
        return self.prompts.place(
            prompt, self.prompts.render(prompt), add_bos and isinstance(prompt, str)
        )[0]

    def detokenize(self, ids: Sequence[int]) -> str:
        """The text with its control tokens, so that it reverses `tokenize`."""
        self.prompts.check_ids(ids, "tokens")
        names = {token: text for text, token in self.tokenizer.control_tokens.items()}
        parts, start = [], 0
        for end in (i for i, token in enumerate(ids) if token in names):
            parts += [self.tokenizer.decode(ids[start:end]), names[ids[end]]]
            start = end + 1
        return "".join([*parts, self.tokenizer.decode(ids[start:])])

    def tokenizer_info(self) -> dict[str, Any]:
        """The named special tokens and the chat template, as in `tokenizer_config.json`."""
        return {
            **dict.fromkeys(("bos_token", "eos_token", "pad_token", "unk_token")),
            **self.tokenizer.template_tokens,
            "chat_template": self.template.source if self.template else None,
            "model_max_length": self.max_context,
        }

    def _prepare(
        self, request: GenerateRequest, loose: bool = False
    ) -> tuple[Job, Opening, TemplateParser | None]:
        prompt, keep = request.prompt, self._tokens_to_keep(request)
        rendered = self.prompts.render(prompt, request.constraint is not None)
        ids, given = self.prompts.place(
            prompt, rendered, request.add_special_tokens, keep, request.client
        )
        echo = unmark(rendered.text) if request.echo else ""
        if keep is not None and (len(ids) > keep or rendered.images):
            ids, echo = ids[-keep:], ""
        job = self._job(request, ids, given, rendered, loose)
        echo = (echo or self.detokenize(ids)) if request.echo else ""

        parser = None
        reply_format: Hashable = rendered.format
        if rendered.response_template and isinstance(prompt, Conversation):
            reply_format = PARSED_BY_REPLICA
            parser = TemplateParser(rendered.response_template, rendered.text, prompt.tools)
            parser.feed(self._resumed_text(job), final=False)
        opening = Opening(self._worker, echo, reply_format, rendered.in_reasoning)
        if adapter := self._adapter:
            job = replace(job, input=adapter.applied_to(job.sequence_input))
            opening = replace(opening, adapter_digest=adapter.digest)
        return job, opening, parser

    def _job(
        self,
        request: GenerateRequest,
        ids: list[int],
        given: SequenceInput,
        rendered: Rendered,
        loose: bool,
    ) -> Job:
        self.prompts.check_length(len(ids), request)
        sampling = replace(self._defaults, **request.sampling)
        self.prompts.check_ids(list(sampling.logit_bias), "logit_bias")
        self.prompts.check_ids(request.stop_token_ids, "stop_token_ids")
        bias = {token: v for token, v in self._own.logit_bias.items() if token < self._vocab_size}
        sampling = replace(sampling, logit_bias={**bias, **sampling.logit_bias})
        conversation = request.prompt if isinstance(request.prompt, Conversation) else None
        conversation = loosened(conversation) if conversation and loose else conversation
        limits = request.max_tokens, self._spec.max_output_tokens, self.max_context - len(ids)
        max_tokens = min(limit for limit in limits if limit is not None)
        end_ids = self._control_ids(rendered.format.end_tokens if rendered.format else ())
        reply = conversation, rendered.format, rendered.in_reasoning, rendered.may_think
        scores_prompt = request.echo and request.logprobs is not None and not request.resume_ids
        return Job(
            prompt_ids=ids,
            max_tokens=max_tokens,
            sampling=sampling,
            eos_ids=frozenset() if request.ignore_eos else self._eos_ids | end_ids,
            stop=(*request.stop, *self._own.stop),
            grammar=build_grammar(self.tokenizer, request.constraint, *reply),
            logprobs=request.logprobs,
            prompt_logprobs=scores_prompt,
            deadline=request.deadline,
            resume_ids=request.resume_ids,
            prefix_reuse=self._spec.prefix_reuse,
            speculation=self._spec.speculation,
            client=request.client,
            background=request.background,
            min_tokens=min(request.min_tokens or self._own.min_tokens, max_tokens),
            stop_ids=frozenset(request.stop_token_ids),
            include_stop_text=request.include_stop_text,
            shown_ids=self._shown_ids(request, rendered),
            input=given,
        )

    def _tokens_to_keep(self, request: GenerateRequest) -> int | None:
        if request.truncate_prompt_tokens != -1:
            return request.truncate_prompt_tokens
        limits = request.max_tokens, self._spec.max_output_tokens
        reply = min((limit for limit in limits if limit), default=1)
        if reply >= self.max_context:
            message = f"leaves no room for a prompt in a context of {self.max_context} tokens"
            raise InvalidRequest(message, "max_tokens")
        return min(self.max_context - reply, self._spec.max_input_tokens or self.max_context)

    def _shown_ids(self, request: GenerateRequest, rendered: Rendered) -> frozenset[int]:
        """The control tokens that stay in the text, for stop strings and the reply's parser."""
        if not request.skip_special_tokens:
            return frozenset(self.tokenizer.control_tokens.values())
        stops = (*request.stop, *self._own.stop)
        names = [name for stop in stops for name in self.prompts.escape.controls_in(stop)]
        if rendered.response_template:
            names += rendered.response_template.markers
        elif rendered.format and isinstance(request.prompt, Conversation):
            has_tools = bool(request.prompt.tools)
            names += rendered.format.markers(self.tokenizer.added_tokens, has_tools)
        return self._control_ids(names)

    def _control_ids(self, names: Sequence[str]) -> frozenset[int]:
        controls = self.tokenizer.control_tokens
        return frozenset(controls[name] for name in names if name in controls)

    def _resumed_text(self, job: Job) -> str:
        """What the client has been sent of the reply."""
        reply = Reply(replace(job, resume_ids=()), self.tokenizer, None)
        for token in job.resume_ids:
            reply.push(token)
        return reply.take_delta(0, 0, 0).text
