"""The work that servers are given. Round N of a workload is the same requests for every server."""

import json
from collections.abc import Awaitable, Callable, Mapping
from dataclasses import dataclass, field, replace
from random import Random
from typing import Any

from deployments.protocol.specs import ActionSpec
from deployments.text.action_table import ActionTable
from serve_app.bench import prompts
from serve_app.bench.client import BenchError, Client, Sample
from serve_app.bench.load import Round, run_round

TEXTS_PER_REQUEST = 32
_SAMPLED = {"temperature": 0.7, "top_p": 0.9}
_SMOKE_TOKENS = 8
_WARM_UP_TOKENS = 4
_ACTION = ActionSpec(source="builtin:sumobot")  # for its prompt, codes and sampling


@dataclass(frozen=True)
class Workload:
    name: str
    send: Callable[["Workload", Client, str, Random], Awaitable[Sample]]  # given the model's name
    unit: str
    streams: int
    warm_up_streams: int = 1
    requests: int = 1  # that each stream sends in a round, one after another
    # For chat. A sentence is about 12 words, or 13 tokens.
    sentences: int = 0
    shared_sentences: int = 0  # in a system prompt that all requests have
    new_tokens: int = 0
    sampling: Mapping[str, Any] = field(default_factory=lambda: {"temperature": 0}, hash=False)

    async def run(self, client: Client, model: str, label: object) -> Round:
        seed = f"{self.name}/{label}"
        return await run_round(
            lambda rng: self.send(self, client, model, rng), self.streams, self.requests, seed
        )

    async def warm_up(self, client: Client, model: str) -> None:
        """It also puts a shared system prompt in the server's cache, as real traffic would."""
        tokens = min(self.new_tokens, _WARM_UP_TOKENS)
        brief = replace(self, streams=self.warm_up_streams, requests=1, new_tokens=tokens)
        await brief.run(client, model, "warm-up")

    def shrunk(self) -> "Workload":
        """Only to check that a server answers it."""
        return replace(
            self,
            streams=min(self.streams, 2),
            warm_up_streams=0,
            requests=1,
            sentences=min(self.sentences, 2),
            shared_sentences=min(self.shared_sentences, 2),
            new_tokens=min(self.new_tokens, _SMOKE_TOKENS),
        )


async def chat(work: Workload, client: Client, model: str, rng: Random) -> Sample:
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


async def _query(_: Workload, client: Client, model: str, rng: Random) -> Sample:
    return await client.act("/query", {"model": model, "state": prompts.game_state(rng)})


def action_gbnf(spec: ActionSpec) -> str:
    """`ActionTable`'s grammar in llama.cpp's notation."""
    seconds = ' [0-9] "." [0-9] [0-9]'
    codes = " | ".join(json.dumps(code) + seconds * a.timed for code, a in spec.actions.items())
    return f'root ::= " " action (", " action){{0,{spec.max_actions - 1}}}\naction ::= {codes}\n'


async def _query_llama_server(_: Workload, client: Client, _model: str, rng: Random) -> Sample:
    sampling = _ACTION.default_sampling()
    body = {
        "prompt": _ACTION.prompt_template.replace("{state}", prompts.game_state(rng)),
        "grammar": action_gbnf(_ACTION),
        "n_predict": ActionTable(_ACTION).max_tokens,
        "temperature": sampling.temperature,
        "top_p": sampling.top_p,
        "response_fields": ["content"],
    }
    return await client.act("/completion", body, "content")


SHORT_1 = Workload("short-1", chat, "tokens", 1, sentences=2, new_tokens=64)
SHORT_16 = Workload("short-16", chat, "tokens", 16, 16, sentences=2, new_tokens=48)
RETRIEVAL_8 = Workload("retrieval-8", chat, "tokens", 8, sentences=40, new_tokens=48)
LONG_1 = Workload("long-1", chat, "tokens", 1, 0, sentences=143, new_tokens=32)
GREEDY = (SHORT_1, SHORT_16, RETRIEVAL_8, LONG_1)
SAMPLED = tuple(
    replace(
        each, name=f"{each.name}-sampled", sampling=_SAMPLED, warm_up_streams=int(each is SHORT_1)
    )
    for each in GREEDY
)
SHARED_24 = Workload(
    "shared-24", chat, "tokens", 24, sentences=1, shared_sentences=155, new_tokens=32
)
SHORT_4 = Workload("short-4", chat, "tokens", 4, sentences=2, new_tokens=24)
PROMPTS_6 = Workload("prompts-6", chat, "tokens", 6, sentences=52, new_tokens=4)  # 620 words
SHORT_12 = Workload("short-12", chat, "tokens", 12, 12, sentences=2, new_tokens=32)
PROMPT_1 = Workload("prompt-1", chat, "tokens", 1, 0, sentences=143, new_tokens=4)
FAMILY = (SHORT_1, SHORT_12, PROMPT_1)
BRIEF_1 = Workload("brief-1", chat, "tokens", 1, sentences=1, new_tokens=36)
BRIEF_6 = Workload("brief-6", chat, "tokens", 6, 0, sentences=1, new_tokens=20)
PAGE_1 = Workload("page-1", chat, "tokens", 1, 0, sentences=37, new_tokens=4)  # 500 tokens
Q4_K_M = (BRIEF_1, BRIEF_6, PAGE_1)
BOTS_20 = Workload("bots-20", _query, "actions", 20, 20, requests=2)
BOTS_20_ON_LLAMA_SERVER = replace(BOTS_20, send=_query_llama_server)
RERANK = Workload("rerank", _rerank, "pairs", 8)
EMBED = Workload("embed", _embed, "texts", 8)
