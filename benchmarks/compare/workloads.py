"""The work that servers are given. Round N of a workload is the same requests for every server."""

from collections.abc import Awaitable, Callable, Mapping
from dataclasses import dataclass, field, replace
from random import Random
from typing import Any

from serve_app.bench import prompts
from serve_app.bench.client import BenchError, Client, Sample
from serve_app.bench.load import Round, run_round

TEXTS_PER_REQUEST = 32
_SAMPLED = {"temperature": 0.7, "top_p": 0.9}
_SMOKE_TOKENS = 8
_WARM_UP_TOKENS = 4


@dataclass(frozen=True)
class Workload:
    name: str
    send: Callable[["Workload", Client, str, Random], Awaitable[Sample]]  # given the model's name
    unit: str
    streams: int
    warm_up_streams: int = 1
    # For chat. A sentence is about 13 tokens.
    sentences: int = 0
    shared_sentences: int = 0  # in a system prompt that all requests have
    new_tokens: int = 0
    sampling: Mapping[str, Any] = field(default_factory=lambda: {"temperature": 0})

    async def run(self, client: Client, model: str, label: object) -> Round:
        seed = f"{self.name}/{label}"
        return await run_round(
            lambda rng: self.send(self, client, model, rng), self.streams, 1, seed
        )

    async def warm_up(self, client: Client, model: str) -> None:
        """It also puts a shared system prompt in the server's cache, as real traffic would."""
        tokens = min(self.new_tokens, _WARM_UP_TOKENS)
        brief = replace(self, streams=self.warm_up_streams, new_tokens=tokens)
        await brief.run(client, model, "warm-up")

    def shrunk(self) -> "Workload":
        """Only to check that a server answers it."""
        return replace(
            self,
            streams=min(self.streams, 2),
            warm_up_streams=0,
            sentences=min(self.sentences, 2),
            shared_sentences=min(self.shared_sentences, 2),
            new_tokens=min(self.new_tokens, _SMOKE_TOKENS),
        )


async def _chat(work: Workload, client: Client, model: str, rng: Random) -> Sample:
    # Without a system message the template adds its own, the same for all, and a server that
    # caches by the token would skip half of a short prompt where a block cache cannot.
    system = prompts.passage(Random(work.name), work.shared_sentences) or prompts.tag(rng)
    user = f"{prompts.passage(rng, work.sentences)} Tell the whole story."
    messages = [{"role": "system", "content": system}, {"role": "user", "content": user}]
    body = {"model": model, "messages": messages, "max_tokens": work.new_tokens, "ignore_eos": True}
    sample = await client.generate("/v1/chat/completions", {**body, **work.sampling})
    if sample.count != work.new_tokens:
        raise BenchError(f"asked for {work.new_tokens} tokens, but got {sample.count}")
    return sample


async def _rerank(_: Workload, client: Client, model: str, rng: Random) -> Sample:
    return await client.rerank(model, *prompts.search(rng, TEXTS_PER_REQUEST))


async def _embed(_: Workload, client: Client, model: str, rng: Random) -> Sample:
    return await client.embed(model, prompts.search(rng, TEXTS_PER_REQUEST)[1])


SHORT_1 = Workload("short-1", _chat, "tokens", 1, sentences=2, new_tokens=64)
SHORT_16 = Workload("short-16", _chat, "tokens", 16, 16, sentences=2, new_tokens=48)
RETRIEVAL_8 = Workload("retrieval-8", _chat, "tokens", 8, sentences=40, new_tokens=48)
LONG_1 = Workload("long-1", _chat, "tokens", 1, 0, sentences=143, new_tokens=32)
GREEDY = (SHORT_1, SHORT_16, RETRIEVAL_8, LONG_1)
SAMPLED = tuple(
    replace(
        each, name=f"{each.name}-sampled", sampling=_SAMPLED, warm_up_streams=int(each is SHORT_1)
    )
    for each in GREEDY
)
SHARED_24 = Workload(
    "shared-24", _chat, "tokens", 24, sentences=1, shared_sentences=155, new_tokens=32
)
SHORT_4 = Workload("short-4", _chat, "tokens", 4, sentences=2, new_tokens=24)
RERANK = Workload("rerank", _rerank, "pairs", 8)
EMBED = Workload("embed", _embed, "texts", 8)
