"""Sends one request and times its answer. Any failure is a BenchError, never a sample.

On aiohttp, whose parser is in C: the client may share its cores with the server that it measures.
"""

import json
import ssl
import time
from collections.abc import AsyncIterator, Mapping
from contextlib import asynccontextmanager
from dataclasses import dataclass
from io import BytesIO
from typing import Any, Self

import aiohttp

from deployments.errors import FleetError

_SILENCE_TIMEOUT_S = 300

Payload = Mapping[str, Any] | aiohttp.FormData


class BenchError(FleetError):
    """The server did not do the work that was to be measured."""


@dataclass(frozen=True)
class Sample:
    """One answered request."""

    count: int  # of tokens, pairs, texts, actions or seconds of audio
    latency_s: float
    text: str = ""
    prompt_tokens: int | None = None
    arrivals_s: tuple[float, ...] = ()  # of each streamed piece of text, since the request


class Client:
    def __init__(
        self, url: str, api_key: str | None = None, tls: ssl.SSLContext | bool = True
    ) -> None:
        self._url = url.rstrip("/")
        self._session = aiohttp.ClientSession(
            headers={"Authorization": f"Bearer {api_key}"} if api_key else {},
            # A connection each: servers drop idle ones at different times, and a reused one that
            # has just been dropped would fail the run.
            connector=aiohttp.TCPConnector(limit=0, force_close=True, ssl=tls),
            timeout=aiohttp.ClientTimeout(sock_connect=30, sock_read=_SILENCE_TIMEOUT_S),
        )

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self._session.close()

    async def generate(self, route: str, body: Mapping[str, Any]) -> Sample:
        """Stream from one of OpenAI's routes. A chunk may hold many tokens, so usage counts."""
        body = {**body, "stream": True, "stream_options": {"include_usage": True}}
        pieces, arrivals_s, usage = [], [], None
        started_s = time.perf_counter()
        async with self._post(route, body) as response:
            async for line in response.content:
                if not line.startswith(b"data: {"):
                    continue
                chunk = json.loads(line[len("data: ") :])
                if chunk.get("error"):
                    raise BenchError(f"{route} failed in mid-stream: {chunk['error']}")
                usage = chunk.get("usage") or usage
                if piece := _text_of(chunk):
                    pieces.append(piece)
                    arrivals_s.append(time.perf_counter() - started_s)
        if usage is None:
            raise BenchError(f"{route} ended its stream without reporting usage")
        return Sample(
            usage["completion_tokens"],
            time.perf_counter() - started_s,
            "".join(pieces),
            usage["prompt_tokens"],
            tuple(arrivals_s),
        )

    async def rerank(self, model: str, query: str, documents: list[str]) -> Sample:
        body = {"model": model, "query": query, "documents": documents}
        answer, latency_s = await self._ask("/v1/rerank", body)
        tokens = answer.get("usage", {}).get("total_tokens")
        return Sample(len(answer["results"]), latency_s, prompt_tokens=tokens)

    async def embed(self, model: str, texts: list[str]) -> Sample:
        body = {"model": model, "input": texts, "encoding_format": "base64"}
        answer, latency_s = await self._ask("/v1/embeddings", body)
        tokens = answer.get("usage", {}).get("total_tokens")
        return Sample(len(answer["data"]), latency_s, prompt_tokens=tokens)

    async def classify(self, model: str, texts: list[str]) -> Sample:
        answer, latency_s = await self._ask("/classify", {"model": model, "input": texts})
        return Sample(len(answer["data"]), latency_s, prompt_tokens=answer["usage"]["total_tokens"])

    async def transcribe(self, model: str, audio: bytes) -> Sample:
        form = aiohttp.FormData({"model": model})
        form.add_field("file", BytesIO(audio), filename="speech")
        answer, latency_s = await self._ask("/v1/audio/transcriptions", form)
        return Sample(answer["usage"]["seconds"], latency_s, answer["text"])

    async def act(self, route: str, body: Mapping[str, Any], field: str = "raw_output") -> Sample:
        """Ask for one action list, which the answer has as text in `field`."""
        answer, latency_s = await self._ask(route, body)
        if not answer.get(field):  # `/query` reports its failures with status 200
            raise BenchError(f"{route} gave no action: {answer.get('error', answer)}")
        return Sample(1, latency_s, answer[field])

    async def _ask(self, route: str, body: Payload) -> tuple[Any, float]:
        started_s = time.perf_counter()
        async with self._post(route, body) as response:
            return await response.json(), time.perf_counter() - started_s

    @asynccontextmanager
    async def _post(self, route: str, body: Payload) -> AsyncIterator[aiohttp.ClientResponse]:
        sent: dict[str, Any] = {"data" if isinstance(body, aiohttp.FormData) else "json": body}
        try:
            async with self._session.post(self._url + route, **sent) as response:
                if response.status != 200:
                    detail = (await response.text())[:300]
                    raise BenchError(f"{route} answered {response.status}: {detail}")
                yield response
        except (aiohttp.ClientError, TimeoutError, ValueError) as error:
            raise BenchError(f"{route} failed: {str(error) or type(error).__name__}") from error


def _text_of(chunk: Mapping[str, Any]) -> str:
    choice = (chunk.get("choices") or [{}])[0]
    delta = choice.get("delta") or {}
    return choice.get("text") or delta.get("content") or delta.get("reasoning_content") or ""
