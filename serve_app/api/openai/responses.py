"""Formats deltas as OpenAI's responses. A whole reply is one delta, so both forms share code."""

import codecs
import json
import secrets
import time
from collections.abc import AsyncGenerator, Iterable, Iterator, Sequence
from contextlib import aclosing
from typing import Any

from fastapi import Response

from deployments.protocol.messages import Conversation, Delta, GenerateRequest, TokenLogprob
from serve_app.api.openai.requests import GenerationBody
from serve_app.http.errors import Json, openai_envelope
from serve_app.http.output_parser import ReplyParser
from serve_app.http.sse import EventStream, data_frame
from serve_app.routing.clients import current_caller
from serve_app.routing.router import Model

_IMPOSSIBLE = -9999.0  # OpenAI's stand-in for minus infinity, which JSON lacks


class ChatChoice:
    id_prefix, whole_object, chunk_object = "chatcmpl", "chat.completion", "chat.completion.chunk"

    def __init__(self, conversation: Conversation, call: GenerateRequest) -> None:
        self._parser = ReplyParser(conversation)
        self._wants_logprobs = call.logprobs is not None

    def whole(self, reply: Delta) -> dict[str, Any]:
        parts = self._parser.feed(reply)
        content = parts.content or (None if parts.calls else "")
        message = {"role": "assistant", "content": content, "refusal": None}
        message |= _given(reasoning_content=parts.reasoning, tool_calls=parts.calls)
        return {
            "message": message,
            "logprobs": self._logprobs(reply) if self._wants_logprobs else None,
            "finish_reason": self._parser.finish_reason(reply),
            "stop_reason": reply.stop_reason,
        }

    def first_chunks(self) -> list[str]:
        return [_chunk({"role": "assistant", "content": ""})]

    def chunks(self, delta: Delta) -> Iterator[str]:
        """Each is the JSON of a choice's members, without its index or braces."""
        parts = self._parser.feed(delta)
        if parts.reasoning or delta.logprobs:
            text = _given(reasoning_content=parts.reasoning, content=parts.content)
            yield _chunk(text, logprobs=self._logprobs(delta) if delta.logprobs else None)
        elif parts.content:  # the usual chunk, for which only the text is serialised
            content = json.dumps(parts.content)
            yield f'"delta": {{"content": {content}}}, "logprobs": null, "finish_reason": null'
        for index, call in enumerate(parts.calls, len(self._parser.calls) - len(parts.calls)):
            head = call | {"index": index, "function": call["function"] | {"arguments": ""}}
            rest = {"index": index, "function": {"arguments": call["function"]["arguments"]}}
            yield _chunk({"tool_calls": [head]})
            yield _chunk({"tool_calls": [rest]})
        if delta.finish_reason:
            reason = self._parser.finish_reason(delta)
            yield _chunk({}, finish_reason=reason, stop_reason=delta.stop_reason)

    @staticmethod
    def _logprobs(delta: Delta) -> dict[str, Any]:
        def entry(token: TokenLogprob) -> dict[str, Any]:
            return {"token": _name(token), "logprob": _value(token), "bytes": list(token.piece)}

        content = [
            entry(token) | {"top_logprobs": [entry(other) for other in token.top]}
            for token in delta.logprobs
        ]
        return {"content": content, "refusal": None}


class TextChoice:
    id_prefix, whole_object, chunk_object = "cmpl", "text_completion", "text_completion"

    def __init__(self, call: GenerateRequest) -> None:
        self._wants_logprobs = call.logprobs is not None
        self._characters = codecs.getincrementaldecoder("utf-8")("replace")
        self._offset = 0

    def whole(self, reply: Delta) -> dict[str, Any]:
        return {
            "text": (reply.opening.prompt_text if reply.opening else "") + reply.text,
            "logprobs": self._logprobs(reply) if self._wants_logprobs else None,
            "finish_reason": reply.finish_reason,
            "stop_reason": reply.stop_reason,
        }

    def first_chunks(self) -> list[str]:
        return []

    def chunks(self, delta: Delta) -> Iterator[str]:
        chunk = self.whole(delta)
        if chunk["text"] or delta.logprobs or delta.finish_reason:
            yield _members(chunk)

    def _logprobs(self, delta: Delta) -> dict[str, Any]:
        tokens, offsets = [*delta.prompt_logprobs, *delta.logprobs], []
        for token in tokens:
            offsets.append(self._offset)
            self._offset += len(self._characters.decode(token.piece))
        return {
            "tokens": [_name(token) for token in tokens],
            "token_logprobs": [_value(token) for token in tokens],
            "top_logprobs": [
                None if t.logprob is None else {_name(each): _value(each) for each in (*t.top, t)}
                for t in tokens
            ],
            "text_offset": offsets,
        }


async def respond(
    model: Model,
    body: GenerationBody,
    calls: Sequence[GenerateRequest],
    choices: Sequence[ChatChoice | TextChoice],
) -> Response:
    style, caller = choices[0], current_caller()
    caller.is_flex |= body.service_tier == "flex"
    head = {
        "id": f"{style.id_prefix}-{secrets.token_hex(12)}",
        "object": style.chunk_object if body.stream else style.whole_object,
        "created": int(time.time()),
        "model": model.name,
    }
    if body.service_tier or caller.is_background:
        head["service_tier"] = "flex" if caller.is_background else "default"
    if not body.stream:
        replies = await model.complete(calls, body.deadline_ms)
        bodies = [{"index": i, **choices[i].whole(reply)} for i, reply in enumerate(replies)]
        return Json({**head, "choices": bodies, "usage": _usage(replies, body)})

    with_usage = bool(body.stream_options and body.stream_options.include_usage)
    if with_usage:
        head["usage"] = None

    start = f'data: {{{_members(head)}, "choices": [{{"index": '  # serialised once for a stream

    def framed(index: int, chunks: Iterable[str]) -> str:
        return "".join([f"{start}{index}, {chunk}}}]}}\n\n" for chunk in chunks])

    async def frames() -> AsyncGenerator[str, None]:
        latest = [Delta()] * len(calls)
        # The SDK's streaming helper needs the choices to open in order, which replies do not.
        opening = "".join(framed(i, choice.first_chunks()) for i, choice in enumerate(choices))
        async with aclosing(model.generate(calls, body.deadline_ms)) as deltas:
            async for index, delta in deltas:
                latest[index] = delta
                yield opening + framed(index, choices[index].chunks(delta))
                opening = ""
        if with_usage:
            yield data_frame({**head, "choices": [], "usage": _usage(latest, body)})
        yield "data: [DONE]\n\n"

    return await EventStream(frames(), lambda error: data_frame(openai_envelope(error))).opened()


def _usage(replies: Sequence[Delta], body: GenerationBody) -> dict[str, Any]:
    samples = body.n or 1  # a prompt counts once, however many replies it gets
    groups = [replies[start : start + samples] for start in range(0, len(replies), samples)]
    prompt_tokens = sum(group[0].prompt_tokens for group in groups)
    completion_tokens = sum(reply.completion_tokens for reply in replies)
    cached_tokens = sum(min(reply.cached_tokens for reply in group) for group in groups)
    return {
        "prompt_tokens": prompt_tokens,
        "completion_tokens": completion_tokens,
        "total_tokens": prompt_tokens + completion_tokens,
        "prompt_tokens_details": {"cached_tokens": cached_tokens},
    }


def _chunk(delta: Any, **members: Any) -> str:
    return _members({"delta": delta, "logprobs": None, "finish_reason": None} | members)


def _members(value: dict[str, Any]) -> str:
    return json.dumps(value)[1:-1]


def _given(**values: Any) -> dict[str, Any]:
    return {name: value for name, value in values.items() if value}


def _name(token: TokenLogprob) -> str:
    try:
        return token.piece.decode()
    except UnicodeDecodeError:  # part of a character
        return "bytes:" + "".join(f"\\x{byte:02x}" for byte in token.piece)


def _value(token: TokenLogprob) -> float | None:
    return None if token.logprob is None else max(token.logprob, _IMPOSSIBLE)
