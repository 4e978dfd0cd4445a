"""`/chat`: named server-sent events, or one whole reply."""

from collections.abc import AsyncGenerator
from contextlib import aclosing
from dataclasses import replace
from typing import Any

from fastapi import Request, Response
from pydantic import Field

from deployments.protocol.messages import Delta
from deployments.protocol.specs import ChatSpec
from serve_app.http.dialect import dialect, model_for
from serve_app.http.errors import Json
from serve_app.http.generation import SamplingBody
from serve_app.http.image_loading import load_images
from serve_app.http.messages import ConversationBody
from serve_app.http.openapi import DETAIL_ERRORS, example
from serve_app.http.output_parser import ReplyParser
from serve_app.http.sse import EventStream, data_frame

routes = dialect("Chat")
routes.responses = DETAIL_ERRORS

DEFAULT_MAX_TOKENS = 8192


class ChatBody(SamplingBody, ConversationBody):
    model_config = example(messages=[{"role": "user", "content": "Hello!"}], max_tokens=32)

    stream: bool = True
    max_tokens: int | None = Field(None, ge=1)
    """By default 8192. Never more than the room left in the context."""
    max_completion_tokens: int | None = Field(None, ge=1)
    """Another name for `max_tokens`."""
    temperature: float | None = Field(None, ge=0, le=100)
    """Null is 0.6, unless the model's `sampling` says otherwise. 0 is greedy."""


@routes.post("/chat", summary="Answer a conversation")
async def chat(body: ChatBody, request: Request) -> Response:
    """Streams `token` events and then one `done` or `error`; or gives `{content, usage}`."""
    conversation = body.conversation()
    model = model_for(request, "chat", name=body.model, sticks_to=conversation.messages)
    assert isinstance(model.spec, ChatSpec)
    limit = body.max_tokens or body.max_completion_tokens or DEFAULT_MAX_TOKENS
    call = body.call(conversation, limit)
    # This route's default holds over that of the model's generation_config.json.
    defaults = {"temperature": model.spec.default_sampling().temperature}
    call = replace(call, sampling={**defaults, **call.sampling})
    await load_images(conversation, body, model, request)
    parser = ReplyParser(conversation, verbatim=True)  # these clients fold `<think>` themselves

    def text_of(delta: Delta) -> str:
        parts = parser.feed(delta)
        return parts.reasoning + parts.content

    def ending(delta: Delta) -> dict[str, Any]:
        usage = {"prompt_tokens": delta.prompt_tokens, "completion_tokens": delta.completion_tokens}
        calls = {"tool_calls": parser.calls} if parser.calls else {}
        return {"usage": usage, "finish_reason": parser.finish_reason(delta), **calls}

    async def frames() -> AsyncGenerator[str, None]:
        async with aclosing(model.generate([call], body.deadline_ms)) as deltas:
            async for _, delta in deltas:
                yield _event("token", text) if (text := text_of(delta)) else ""
                if delta.finish_reason:
                    yield _event("done", "", **ending(delta))

    if body.stream:
        return await EventStream(frames(), lambda error: _event("error", error.message)).opened()
    (reply,) = await model.complete([call], body.deadline_ms)
    return Json({"content": text_of(reply).strip(), **ending(reply)})


def _event(kind: str, content: str, **extra: Any) -> str:
    return f"event: {kind}\n" + data_frame({"type": kind, "content": content, **extra})
