"""`/generate` with its stream and batch forms, `/metrics` and `/info`."""

import time
from collections.abc import AsyncGenerator
from contextlib import aclosing
from dataclasses import asdict
from typing import Annotated, Any

from fastapi import Request, Response
from pydantic import AliasChoices, BeforeValidator, Field

from deployments.errors import InvalidRequest
from deployments.protocol.messages import GenerateRequest
from deployments.protocol.specs import GptSpec
from serve_app.http.dialect import dialect, fleet_of, model_for
from serve_app.http.errors import Json
from serve_app.http.limits import MAX_PROMPTS, Body, Seed, StopStrings
from serve_app.http.openapi import DETAIL_ERRORS, example
from serve_app.http.sse import EventStream, data_frame
from serve_app.http.vectors import as_list
from serve_app.routing.router import Model
from serve_app.telemetry.stats_actor import ModelView

routes = dialect("Native GPT")
routes.responses = DETAIL_ERRORS

_SAMPLING = ("temperature", "top_k", "top_p")


class _GenerationBody(Body):
    model: str | None = None
    max_length: int = Field(
        256,
        ge=1,
        le=2048,
        validation_alias=AliasChoices("max_length", "max_new_tokens", "max_tokens"),
    )
    """New tokens, within the context. Also taken as `max_new_tokens` or `max_tokens`."""
    temperature: float = Field(0.7, ge=0, le=2)
    top_k: int | None = Field(40, ge=1, le=1000)
    top_p: float | None = Field(0.9, ge=0.1, le=1)
    min_p: float | None = Field(None, ge=0, le=1)
    repetition_penalty: float | None = Field(None, ge=0.01, le=100)
    presence_penalty: float | None = Field(None, ge=-2, le=2)
    frequency_penalty: float | None = Field(None, ge=-2, le=2)
    stop_sequences: Annotated[StopStrings | None, BeforeValidator(as_list)] = Field(
        None, validation_alias=AliasChoices("stop_sequences", "stop")
    )
    """Also taken as `stop`."""
    seed: Seed | None = None
    num_return_sequences: int = Field(1, ge=1, le=5)
    images: Any = Field(None, validation_alias=AliasChoices("images", "image_data"))
    """Not supported."""

    def parameters(self, model: Model) -> dict[str, Any]:
        """As sent, and for those not sent, the model's configured defaults."""
        defaults = _spec(model).default_sampling()
        return {"max_length": self.max_length} | {
            name: getattr(self if name in self.model_fields_set else defaults, name)
            for name in _SAMPLING
        }

    def calls(self, model: Model, prompt: str) -> list[GenerateRequest]:
        if self.images:
            raise InvalidRequest("are not supported here; use /v1/chat/completions", "images")
        given = self.parameters(model)
        # Spelled out, so that the model's generation_config.json changes none of it.
        sampling = asdict(_spec(model).default_sampling())
        sampling |= self.model_dump(include=set(sampling), exclude_none=True)
        sampling |= {
            "temperature": given["temperature"],
            "top_k": given["top_k"] or 0,
            "top_p": given["top_p"] or 1.0,
        }
        stop = tuple(filter(None, self.stop_sequences or ()))
        return GenerateRequest(prompt, sampling, self.max_length, stop).samples(
            self.num_return_sequences
        )


class GenerateBody(_GenerationBody):
    model_config = example(prompt="Once upon a time", max_length=16)

    prompt: str = Field(min_length=1)


class BatchBody(_GenerationBody):
    model_config = example(prompts=["Once upon a time", "In the end"], max_length=16)

    prompts: list[Annotated[str, Field(min_length=1)]] = Field(min_length=1, max_length=MAX_PROMPTS)


@routes.post("/generate", summary="Continue a prompt")
async def generate(body: GenerateBody, request: Request) -> Json:
    model, started_s = model_for(request, "gpt", name=body.model), time.monotonic()
    replies = await model.complete(body.calls(model, body.prompt), body.deadline_ms)
    return Json(
        {
            "generated_text": [reply.text for reply in replies],
            "finish_reasons": [reply.finish_reason for reply in replies],
            "prompt": body.prompt,
            "generation_time": time.monotonic() - started_s,
            "parameters": body.parameters(model) | {"num_return_sequences": len(replies)},
        }
    )


@routes.post("/generate/stream", summary="Continue a prompt, as a stream")
async def generate_stream(body: GenerateBody, request: Request) -> Response:
    """One sequence, whatever `num_return_sequences` says: the frames have no index."""
    model = model_for(request, "gpt", name=body.model)
    calls = body.calls(model, body.prompt)[:1]
    limit_tokens = min(body.max_length, _spec(model).max_output_tokens or body.max_length)

    async def frames() -> AsyncGenerator[str, None]:
        async with aclosing(model.generate(calls, body.deadline_ms)) as deltas:
            async for _, delta in deltas:
                yield data_frame({"token": delta.text}) if delta.text else ""
        is_full = delta.finish_reason == "length" and delta.completion_tokens < limit_tokens
        cause = {"finish_reason": "length", "context_full": True} if is_full else {}
        yield data_frame({"done": True, **cause})

    stream = EventStream(frames(), lambda error: data_frame({"error": error.message}), "text/plain")
    return await stream.opened()


@routes.post("/generate/batch", summary="Continue several prompts")
async def generate_batch(body: BatchBody, request: Request) -> Json:
    model, started_s = model_for(request, "gpt", name=body.model), time.monotonic()
    calls = [call for prompt in body.prompts for call in body.calls(model, prompt)]
    texts = [reply.text for reply in await model.complete(calls, body.deadline_ms)]
    each = body.num_return_sequences
    return Json(
        {
            "generated_texts": [
                texts[start : start + each] for start in range(0, len(texts), each)
            ],
            "prompts": body.prompts,
            "generation_time": time.monotonic() - started_s,
            "parameters": body.parameters(model) | {"num_prompts": len(body.prompts)},
        }
    )


@routes.get("/metrics", summary="Count requests and cache hits")
async def metrics(request: Request) -> Json:
    """Of the whole model. Each generated sequence counts as a request."""
    model, fleet = model_for(request, "gpt"), fleet_of(request)
    (view,) = await fleet.views([model.name])
    requests, hits, misses = (view.totals[k] for k in ("requests", "cache_hits", "cache_misses"))
    busy_s = view.totals["busy_us"] / 1e6
    return Json(
        {
            "total_requests": requests,
            "errors": view.totals["errors"],
            "cache_hits": hits,
            "cache_misses": misses,
            "cache_hit_rate": hits / max(1, hits + misses),
            "avg_generation_time": busy_s / max(1, requests),
            "total_generation_time": busy_s,
            "requests_per_second": view.requests_per_s,
            "memory_usage_percent": view.memory_percent,
            **_settings(model, view),
        }
    )


@routes.get("/info", summary="Describe the model's architecture")
async def info(request: Request) -> Json:
    model = model_for(request, "gpt")
    (view,) = await fleet_of(request).views([model.name])
    known = view.info or await model.call("describe")  # only a model that has never run is woken
    shape = ("vocab_size", "n_layer", "n_head", "n_embd", "parameters")
    return Json(
        {
            "model_name": model.source,
            **{name: known.get(name) for name in shape},
            "block_size": known.get("block_size", model.plan.share.max_context),
            **_settings(model, view),
        }
    )


def _settings(model: Model, view: ModelView) -> dict[str, Any]:
    return {
        "device": model.plan.share.device,
        "quantization_enabled": model.spec.quantization is not None,
        "cache_size": view.cache_size,
        "max_cache_size": _spec(model).cache_size * max(1, view.reporting),
    }


def _spec(model: Model) -> GptSpec:
    assert isinstance(model.spec, GptSpec)
    return model.spec
