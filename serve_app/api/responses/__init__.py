"""OpenAI's `/v1/responses`. A request carries its history, or refers to stored responses."""

from dataclasses import replace

from fastapi import Request, Response

from deployments.errors import InvalidRequest
from deployments.protocol.messages import GenerateRequest
from serve_app.api.responses import stored
from serve_app.api.responses.background import Emit
from serve_app.api.responses.output import ResponseOutput
from serve_app.api.responses.recall import with_history
from serve_app.api.responses.request import ResponsesBody
from serve_app.api.responses.saving import Saving, will_store
from serve_app.api.responses.tools import FlatTool
from serve_app.http import unsupported
from serve_app.http.blocks import reply_events, respond_in_blocks
from serve_app.http.dialect import dialect, model_for
from serve_app.http.errors import Json, Problem, openai_error
from serve_app.http.image_loading import load_images
from serve_app.http.image_memory import Hold
from serve_app.http.openapi import OPENAI_ERRORS
from serve_app.routing.clients import current_caller
from serve_app.routing.model_table import GENERATIVE
from serve_app.routing.router import Model


def _format_error(problem: Problem) -> Json:
    if problem.field == "messages":  # as the replica calls this route's `input`
        message = "input" + problem.message.removeprefix("messages")
        problem = replace(problem, field="input", message=message)
    return openai_error(problem)


routes = dialect("Responses", _format_error)
routes.responses = OPENAI_ERRORS
routes.routes += stored.routes.routes


@routes.post("/v1/responses", summary="Answer a conversation, in OpenAI's Responses form")
async def create_response(body: ResponsesBody, request: Request) -> Response:
    """OpenAI's `response`, or with `stream` its events. Its `store` says whether it was kept."""
    unsupported.refuse(body, body.refused)  # first, since state kept elsewhere explains odd input
    caller, store = current_caller(), request.app.state.store
    if body.background and caller.is_batch_line:
        raise InvalidRequest("cannot be used in a batch", "background")
    caller.is_flex |= body.service_tier == "flex"
    is_stored = will_store(body, store)
    body = await with_history(body, store)
    model, call, tools = await _prepare(body, request)
    output = ResponseOutput(model.name, body, tools, is_stored)
    saving = Saving(store, body, output)
    if not body.background:
        before_end = saving.before_end if is_stored else None
        return await respond_in_blocks(
            model, call, output, bool(body.stream), body.deadline_ms, output.accepts, before_end
        )

    async def reply(emit: Emit) -> None:
        model, call, _ = await _prepare(body, request)  # anew, each time that a route falls back
        output.model = model.name
        async for events in reply_events(model, call, output, body.deadline_ms, output.accepts):
            emit(events)

    queued = await request.app.state.background.start(saving, reply, Hold.of(request))
    return await stored.follow(store, output.id) if body.stream else Json(queued)


async def _prepare(
    body: ResponsesBody, request: Request
) -> tuple[Model, GenerateRequest, dict[str, FlatTool]]:
    history = body.history()
    conversation = body.conversation_of(history)
    # `instructions` belong to one turn, so they must not move a conversation to another model.
    turns = [message for message in conversation.messages if message["role"] != "system"]
    model = model_for(request, *GENERATIVE, name=body.model, sticks_to=turns)
    call = body.call_for(conversation)
    await load_images(conversation, body, model, request)
    return model, call, history.flat_tools
