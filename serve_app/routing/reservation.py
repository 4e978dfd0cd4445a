"""How many tokens a request holds of its client's limit, from admission until it is charged.

The ingress has no tokenizer. Far from the limit, an estimate does. Near it a replica counts the
prompt first, so that no request is refused, or let through, on a guess.
"""

from collections.abc import Awaitable, Callable, Mapping, Sequence
from functools import cache, partial
from typing import Any

from pydantic_core import to_json

from deployments.errors import PromptTooLong
from deployments.protocol.messages import (
    ClassifyRequest,
    Conversation,
    EmbedRequest,
    GameState,
    GenerateRequest,
    Prompt,
    TextsRequest,
)
from serve_app.routing.clients import Client

REPLY_TOKENS = 256  # the most that a reply holds, whatever its `max_tokens`
FURTHER_REPLY_TOKENS = 64  # the room that each reply after the first needs to be admitted
_ESTIMATED_PART = 0.1  # of a limit, that may be held on estimates
_BYTES_PER_TOKEN = 4
_IMAGE_TOKENS = 4096  # models take from 64 to 16,384

Ask = Callable[..., Awaitable[Any]]
"""Calls a replica's method, by name."""


async def reserve_for_replies(
    client: Client, requests: Sequence[GenerateRequest], max_context: int, ask: Ask
) -> int:
    """Raises unless the client has room for the prompts. The first reply needs none."""
    if not (limit := client.tokens.per_minute):
        return 0
    samples: dict[int, list[GenerateRequest]] = {}
    for request in requests:
        samples.setdefault(id(request.prompt), []).append(request)

    def replies(most: int) -> list[int]:
        return [min(most, request.max_tokens or most) for request in requests]

    further = sum(replies(FURTHER_REPLY_TOKENS)[1:])
    prompts = sum(len(same) * _estimate(same[0].prompt, max_context) for same in samples.values())
    if not _is_far_from_limit(client, prompts + further):
        prompts = 0
        for same in samples.values():
            if prompts + further <= limit:
                prompts += len(same) * await _count(same[0], max_context, ask)
    client.check_room(prompts + further)
    return prompts + sum(replies(min(REPLY_TOKENS, limit // 4)))


async def reserve_for_texts(
    client: Client, request: TextsRequest, max_context: int, ask: Ask
) -> int:
    """Raises unless the client has room for all the texts."""
    if not (limit := client.tokens.per_minute):
        return 0
    if not _is_far_from_limit(client, tokens := estimate_texts(request, max_context)):
        tokens = await ask("count_tokens", request, limit)
    client.check_room(tokens)
    return tokens


def estimate_texts(request: TextsRequest, max_context: int) -> int:
    if isinstance(request, ClassifyRequest):
        texts = ("".join(each) if isinstance(each, tuple) else each for each in request.inputs)
        return sum(_estimate(text, max_context) for text in texts)
    if isinstance(request, EmbedRequest):
        return sum(_estimate(text, max_context) for text in request.inputs)
    size = cache(partial(_estimate, max_context=max_context))  # a query goes with many documents
    return sum(min(size(query) + size(document), max_context) for query, document in request.pairs)


def _is_far_from_limit(client: Client, tokens: int) -> bool:
    bucket = client.tokens
    return bucket.reserved + tokens <= _ESTIMATED_PART * min(bucket.per_minute, bucket.room)


def _estimate(prompt: Prompt, max_context: int) -> int:
    if isinstance(prompt, Conversation):
        size_bytes = len(to_json((_without_images(prompt), prompt.tools)))
        size_bytes += len(prompt.images) * _IMAGE_TOKENS * _BYTES_PER_TOKEN
    elif isinstance(prompt, str | GameState):
        size_bytes = len((prompt if isinstance(prompt, str) else prompt.text).encode())
    else:
        return min(len(prompt), max_context)
    return min(2 + size_bytes // _BYTES_PER_TOKEN, max_context)


def _without_images(conversation: Conversation) -> list[Mapping[str, Any]]:
    return [
        {**message, "content": [part.get("text") for part in message["content"]]}
        if isinstance(message.get("content"), list)
        else message
        for message in conversation.messages
    ]


async def _count(request: GenerateRequest, max_context: int, ask: Ask) -> int:
    """0 for a prompt that is over the context: the model refuses that, in the words agents know."""
    try:
        tokens = len(await ask("tokenize", request.prompt, request.add_special_tokens is not False))
    except PromptTooLong:
        tokens = max_context
    if keep := request.truncate_prompt_tokens:
        return min(tokens, max_context, keep if keep > 0 else tokens)
    return tokens if tokens < max_context else 0
