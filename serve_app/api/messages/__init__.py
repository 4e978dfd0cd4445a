"""Anthropic's `/v1/messages`, and its count of tokens."""

from fastapi import Request, Response
from pydantic import BaseModel

from serve_app.api.messages.output import MessageOutput, error_envelope
from serve_app.api.messages.request import CountTokensBody, MessagesBody
from serve_app.http import unsupported
from serve_app.http.blocks import respond_in_blocks
from serve_app.http.dialect import dialect, model_for
from serve_app.http.errors import Json, Problem
from serve_app.http.image_loading import load_images
from serve_app.http.openapi import OPENAI_ERRORS
from serve_app.routing.model_table import GENERATIVE


class AnthropicCause(BaseModel):
    type: str
    message: str


class AnthropicError(BaseModel):
    type: str
    error: AnthropicCause


def _format_error(problem: Problem) -> Json:
    return problem.response(error_envelope(problem), 400 if problem.status == 422 else None)


routes = dialect("Anthropic", _format_error)
routes.responses = {key: each | {"model": AnthropicError} for key, each in OPENAI_ERRORS.items()}


@routes.post("/v1/messages", summary="Answer a conversation, in Anthropic's form")
async def create_message(body: MessagesBody, request: Request) -> Response:
    """Anthropic's `message`, or with `stream` its events."""
    conversation = body.conversation()
    model = model_for(request, *GENERATIVE, name=body.model, sticks_to=conversation.messages)
    call = body.call(conversation, body.max_tokens)
    await load_images(conversation, body, model, request)
    output = MessageOutput(model.name, body.max_tokens, model.plan.share.max_context)
    return await respond_in_blocks(model, call, output, bool(body.stream), body.deadline_ms)


@routes.post("/v1/messages/count_tokens", summary="Count the tokens of a conversation's prompt")
async def count_tokens(body: CountTokensBody, request: Request) -> Json:
    unsupported.refuse(body, unsupported.COUNT_TOKENS)
    conversation = body.conversation()
    model = model_for(request, *GENERATIVE, name=body.model, sticks_to=conversation.messages)
    await load_images(conversation, body, model, request)
    return Json({"input_tokens": len(await model.call("tokenize", conversation, False))})
