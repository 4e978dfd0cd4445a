"""OpenAI's `/v1/responses`, without state: every request carries its whole history."""

from dataclasses import replace

from fastapi import Request, Response

from serve_app.api.responses.output import ResponseOutput
from serve_app.api.responses.request import ResponsesBody
from serve_app.http.blocks import respond_in_blocks
from serve_app.http.dialect import dialect, model_for
from serve_app.http.errors import Json, Problem, openai_error
from serve_app.http.image_loading import load_images
from serve_app.http.openapi import OPENAI_ERRORS
from serve_app.routing.model_table import GENERATIVE


def _format_error(problem: Problem) -> Json:
    if problem.field == "messages":  # as the replica calls this route's `input`
        message = "input" + problem.message.removeprefix("messages")
        problem = replace(problem, field="input", message=message)
    return openai_error(problem)


routes = dialect("Responses", _format_error)
routes.responses = OPENAI_ERRORS


@routes.post("/v1/responses", summary="Answer a conversation, in OpenAI's Responses form")
async def create_response(body: ResponsesBody, request: Request) -> Response:
    """OpenAI's `response`, or with `stream` its events. Nothing is stored."""
    model = model_for(request, *GENERATIVE, name=body.model)
    history = body.history()
    conversation = body.conversation_of(history)
    call, stream = body.call_for(conversation), bool(body.stream)
    await load_images(conversation, body, model, request)
    output = ResponseOutput(model.name, body, history.flat_tools)
    return await respond_in_blocks(model, call, output, stream, body.deadline_ms, output.accepts)
