"""The work that servers are given. Round N of a workload is the same requests for every server."""

import json
from collections.abc import Awaitable, Callable, Mapping
from dataclasses import dataclass, replace
from random import Random
from typing import Any

from deployments.action_table import ActionTable
from deployments.specs import ActionSpec
from serve_app.bench import prompts
from serve_app.bench.client import BenchError, Client, Sample
from serve_app.bench.load import Round, run_round

NEW_TOKENS = 48
DOCUMENTS_PER_REQUEST = 32
FIRST_TURN_SENTENCES = 76  # with the template, about 1,000 tokens
# The action kind's defaults. The top-k changes next to nothing at this temperature, but without
# it llama.cpp would sort the vocabulary for every token.
ACTION_SAMPLING = {"temperature": 0.1, "top_k": 40, "top_p": 0.95, "min_p": 0.0}

_ACTION_SPEC = ActionSpec(source="any")


@dataclass(frozen=True)
class Target:
    """One model of a running server."""

    client: Client
    model: str
    endless: Mapping[str, Any]  # the request fields that keep a reply from ending early
    new_tokens: int = NEW_TOKENS


@dataclass(frozen=True)
class Workload:
    name: str
    send: Callable[[Target, Random], Awaitable[Sample]]
    unit: str
    streams: int
    requests_per_stream: int = 1

    async def run(self, target: Target, label: object) -> Round:
        seed = f"{self.name}/{label}"
        return await run_round(
            lambda rng: self.send(target, rng), self.streams, self.requests_per_stream, seed
        )

    async def warm_up(self, target: Target) -> None:
        """At the full batch size, but short."""
        brief = replace(target, new_tokens=min(target.new_tokens, 4))
        await replace(self, requests_per_stream=1).run(brief, "warm-up")


async def _generate(target: Target, route: str, **prompt: Any) -> Sample:
    body = {"model": target.model, "max_tokens": target.new_tokens, "temperature": 0}
    sample = await target.client.generate(route, {**body, **target.endless, **prompt})
    if sample.count != target.new_tokens:
        raise BenchError(f"asked for {target.new_tokens} tokens, but got {sample.count}")
    return sample


async def _converse(target: Target, tag: str, *turns: str) -> Sample:
    # Without a system message the template adds its own, the same for all, and a server that
    # caches by the token would skip half of each prompt where one that caches by the block cannot.
    messages = [{"role": "system", "content": tag}]
    messages += [{"role": ("user", "assistant")[i % 2], "content": t} for i, t in enumerate(turns)]
    return await _generate(target, "/v1/chat/completions", messages=messages)


async def _chat(target: Target, rng: Random) -> Sample:
    return await _converse(target, prompts.tag(rng), prompts.question(rng))


async def _quote(target: Target, rng: Random) -> Sample:
    request = f"Repeat this text word for word:\n\n{prompts.passage(rng, 5)}"
    return await _converse(target, prompts.tag(rng), request)


async def _second_turn(target: Target, rng: Random) -> Sample:
    """Only its time to the first token means anything."""
    target = replace(target, new_tokens=min(target.new_tokens, 8))
    tag, text = prompts.tag(rng), f"{prompts.passage(rng, FIRST_TURN_SENTENCES)}\n\nSum this up."
    first = await _converse(target, tag, text)
    return await _converse(target, tag, text, first.text, "Who is named first?")


async def _continue(target: Target, rng: Random) -> Sample:
    return await _generate(target, "/v1/completions", prompt=prompts.opening(rng))


async def _rerank(target: Target, rng: Random) -> Sample:
    return await target.client.rerank(target.model, *prompts.search(rng, DOCUMENTS_PER_REQUEST))


async def _query(target: Target, rng: Random) -> Sample:
    body = {"state": prompts.game_state(rng)}
    return _valid(await target.client.act(f"/models/{target.model}/query", body))


async def _query_llama(target: Target, rng: Random) -> Sample:
    """What `/query` does, spelt out for llama.cpp's `/completion`."""
    body = {
        "prompt": _ACTION_SPEC.prompt_template.replace("{state}", prompts.game_state(rng)),
        "grammar": action_gbnf(_ACTION_SPEC),
        "n_predict": ActionTable(_ACTION_SPEC).max_tokens,
        "samplers": ["top_k", "temperature", "top_p"],
        "response_fields": ["content"],
        **ACTION_SAMPLING,
    }
    return _valid(await target.client.act("/completion", body, "content"))


def action_gbnf(spec: ActionSpec) -> str:
    """The action table's grammar in llama.cpp's notation."""
    choices = [
        json.dumps(code) + ' [0-9] "." [0-9] [0-9]' * action.timed
        for code, action in spec.actions.items()
    ]
    return (
        f'root ::= " " action (", " action){{0,{spec.max_actions - 1}}}\n'
        f"action ::= {' | '.join(choices)}\n"
    )


def _valid(sample: Sample) -> Sample:
    if not ActionTable(_ACTION_SPEC).parse(sample.text):
        raise BenchError(f"{sample.text!r} is no action list")
    return sample


CHAT_1 = Workload("chat-1", _chat, "tokens", streams=1, requests_per_stream=2)
CHAT_4 = Workload("chat-4", _chat, "tokens", streams=4)
CHAT_16 = Workload("chat-16", _chat, "tokens", streams=16)
CHAT_64 = Workload("chat-64", _chat, "tokens", streams=64)
QUOTE = Workload("quote", _quote, "tokens", streams=1, requests_per_stream=2)
SECOND_TURN = Workload("second-turn", _second_turn, "tokens", streams=1)
GPT_16 = Workload("gpt-16", _continue, "tokens", streams=16)
RERANK = Workload("rerank", _rerank, "pairs", streams=8)
ACTIONS = Workload("actions", _query, "actions", streams=20, requests_per_stream=2)
LLAMA_ACTIONS = replace(ACTIONS, send=_query_llama)
