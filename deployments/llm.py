"""One model in this process, on any backend, without Ray or HTTP."""

import asyncio
import os
import threading
import time
from collections import Counter
from collections.abc import AsyncGenerator, Awaitable, Iterator, Sequence
from contextlib import aclosing
from dataclasses import dataclass
from typing import Any, Self, TypeVar

from deployments.adapters.listing import sources_of
from deployments.backends.loading import load_model
from deployments.errors import EngineFailure, InvalidRequest
from deployments.files.sources import Source
from deployments.media.image_files import Picture, image_of
from deployments.protocol.messages import (
    AdapterRef,
    Conversation,
    Delta,
    GenerateRequest,
    Prompt,
    merge,
)
from deployments.protocol.specs import ChatSpec, GptSpec
from deployments.sizing.backend_descriptor import descriptors
from deployments.sizing.shares import standalone_share
from deployments.text.model import TextModel

T = TypeVar("T")


@dataclass(frozen=True)
class Generation:
    text: str
    tokens: list[int]
    generation_time_ms: float
    tokens_per_second: float
    prompt_tokens: int
    generated_tokens: int
    finish_reason: str
    engine: str


class LLM:
    """Loads and warms up a model. `settings` are the keys of a model in `config.yaml`.

    It may be called from several threads, and their requests share batches.
    """

    def __init__(self, source: str | os.PathLike[str], **settings: Any) -> None:
        self._spec = spec = _spec_of(source=os.fspath(source), **settings)
        backends = (spec.backend, *spec.fallback)
        shares = [standalone_share(spec.model_copy(update={"backend": each})) for each in backends]
        loaded = load_model(spec, shares)
        self.engine = loaded.share.backend
        self.fallback_reason = loaded.fallback_reason
        self._model = TextModel(loaded.model, spec, loaded.share)
        self._totals: Counter[str] = Counter()
        self._loop = asyncio.new_event_loop()
        self._thread = threading.Thread(target=self._loop.run_forever, name="llm", daemon=True)
        self._thread.start()
        self._wait(self._model.warm_up())

    def generate(
        self,
        prompt: str,
        system_prompt: str | None = None,
        max_tokens: int = 1024,
        temperature: float = 0.7,
        top_p: float = 0.95,
        seed: int | None = None,
        images: Sequence[Picture] = (),
        adapter: str | None = None,
    ) -> Generation:
        """Applies the chat template where the model has one. `images` come before the prompt."""
        settings = system_prompt, max_tokens, temperature, top_p, seed, adapter
        return self._wait(self._complete(self._request(prompt, images, *settings)))

    def batch(
        self,
        prompts: Sequence[str],
        system_prompt: str | None = None,
        max_tokens: int = 1024,
        temperature: float = 0.7,
        top_p: float = 0.95,
        seed: int | None = None,
        images: Sequence[Sequence[Picture]] | None = None,
        adapter: str | None = None,
    ) -> list[Generation]:
        """`generate` for each prompt, all at once, in order. `images` has a list for each."""
        if isinstance(prompts, str):
            raise InvalidRequest("prompts must be a list of strings", "prompts")
        settings = system_prompt, max_tokens, temperature, top_p, seed, adapter
        images = [()] * len(prompts) if images is None else images
        if not isinstance(images, list | tuple) or len(images) != len(prompts):
            raise InvalidRequest("images must hold one list for each prompt", "images")
        requests = [
            self._request(prompt, own, *settings, where=f"images.{index}")
            for index, (prompt, own) in enumerate(zip(prompts, images, strict=True))
        ]
        return self._wait(self._complete_all(requests))

    def stream(
        self,
        prompt: str,
        system_prompt: str | None = None,
        max_tokens: int = 1024,
        temperature: float = 0.7,
        top_p: float = 0.95,
        seed: int | None = None,
        images: Sequence[Picture] = (),
        adapter: str | None = None,
    ) -> Iterator[str]:
        """The reply's text as it comes. Closing the iterator stops the reply."""
        settings = system_prompt, max_tokens, temperature, top_p, seed, adapter
        deltas = self._counted(self._request(prompt, images, *settings))
        try:
            while delta := self._wait(anext(deltas, None)):
                if delta.text:
                    yield delta.text
        finally:
            if self._thread.is_alive():
                self._wait(deltas.aclose())

    def get_performance_stats(self) -> dict[str, Any]:
        """Over the finished requests. Times add up, so requests that overlap each count in full."""
        requests, tokens = self._totals["requests"], self._totals["tokens"]
        time_ms = self._totals["time_us"] / 1000
        return {
            "total_requests": requests,
            "total_tokens": tokens,
            "total_time_ms": time_ms,
            "avg_time_per_request_ms": time_ms / max(1, requests),
            "avg_tokens_per_second": 1000 * tokens / time_ms if time_ms else 0.0,
            "engine": self.engine,
            "model": self._spec.source,
            "quantization": self._spec.quantization,
        }

    def close(self) -> None:
        if self._thread.is_alive():
            self._model.engine.close()
            if self._model.adapters:
                self._model.adapters.close()
            self._loop.call_soon_threadsafe(self._loop.stop)
            self._thread.join()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _request(
        self,
        text: str,
        pictures: Sequence[Picture],
        system_prompt: str | None,
        max_tokens: int,
        temperature: float,
        top_p: float,
        seed: int | None,
        adapter: str | None,
        where: str = "images",
    ) -> GenerateRequest:
        valid = {
            "max_tokens": max_tokens >= 1,
            "temperature": temperature >= 0,
            "top_p": 0 < top_p <= 1,
        }
        for name in (name for name, ok in valid.items() if not ok):
            raise InvalidRequest(f"{name} is out of range", name)
        if not isinstance(pictures, list | tuple):
            raise InvalidRequest(f"{where} must be a list of paths, bytes or Pillow images", where)
        images = [image_of(each, f"{where}.{index}") for index, each in enumerate(pictures)]
        prompt: Prompt = f"{system_prompt}\n\n{text}" if system_prompt else text
        if self._model.template or images:
            shown = [{"type": "image", "image": image} for image in images]
            content = [*shown, {"type": "text", "text": text}] if images else text
            system = [{"role": "system", "content": system_prompt}] if system_prompt else []
            prompt = Conversation([*system, {"role": "user", "content": content}])
        sampling = {"temperature": temperature, "top_p": top_p, "seed": seed}
        return GenerateRequest(prompt, sampling, max_tokens, adapter=self._adapter(adapter))

    def _adapter(self, name: str | None) -> AdapterRef | None:
        if name is None:
            return None
        if (source := sources_of(self._spec.adapters or {})[0].get(name)) is None:
            raise InvalidRequest(f"'{name}' is not among this model's `adapters`", "adapter")
        return AdapterRef(name, source)

    async def _counted(self, request: GenerateRequest) -> AsyncGenerator[Delta, None]:
        started_s = time.monotonic()
        async with aclosing(self._model.generate(request)) as deltas:
            async for delta in deltas:
                if delta.finish_reason:
                    time_us = round(1e6 * (time.monotonic() - started_s))
                    self._totals.update(requests=1, tokens=delta.completion_tokens, time_us=time_us)
                yield delta

    async def _complete_all(self, requests: Sequence[GenerateRequest]) -> list[Generation]:
        tasks = [asyncio.create_task(self._complete(request)) for request in requests]
        try:
            return await asyncio.gather(*tasks)
        finally:
            for task in tasks:
                task.cancel()

    async def _complete(self, request: GenerateRequest) -> Generation:
        started_s = time.monotonic()
        reply = merge([delta async for delta in self._counted(request)])
        seconds = time.monotonic() - started_s
        return Generation(
            text=reply.text,
            tokens=list(reply.token_ids),
            generation_time_ms=1000 * seconds,
            tokens_per_second=reply.completion_tokens / seconds,
            prompt_tokens=reply.prompt_tokens,
            generated_tokens=reply.completion_tokens,
            finish_reason=str(reply.finish_reason),
            engine=self.engine,
        )

    def _wait(self, work: Awaitable[T]) -> T:
        async def run() -> T:
            return await work

        if not self._thread.is_alive():
            raise EngineFailure("this LLM has been closed")
        future = asyncio.run_coroutine_threadsafe(run(), self._loop)
        try:
            return future.result()
        finally:
            future.cancel()  # after Ctrl-C, so that the engine stops too


def _spec_of(**settings: Any) -> ChatSpec | GptSpec:
    """A backend for GPTs implies that kind, but a GGUF file is a chat model on any backend."""
    if settings.get("kind") == "gpt":
        return GptSpec(**settings)
    if "kind" in settings or not _is_for_gpts(settings.get("backend")):
        return ChatSpec(**settings)
    source = Source.of(spec := GptSpec(**settings))
    is_gguf = source.weight_files(source.list_files())[0].endswith(".gguf")
    return ChatSpec(**settings) if is_gguf else spec


def _is_for_gpts(backend: object) -> bool:
    return any(each.name == backend and "gpt" in each.first_choice_for for each in descriptors())
