"""OpenAI's models, chat completions and completions."""

from typing import Any

from fastapi import Request, Response

from deployments.errors import InvalidRequest
from deployments.protocol.kinds import KINDS
from serve_app.api.openai.requests import ChatCompletionBody, CompletionBody
from serve_app.api.openai.responses import ChatChoice, TextChoice, respond
from serve_app.http.dialect import dialect, fleet_of, model_for
from serve_app.http.errors import Json, openai_error
from serve_app.http.image_loading import load_images
from serve_app.http.limits import MAX_REPLIES
from serve_app.http.openapi import OPENAI_ERRORS
from serve_app.routing.clients import current_caller
from serve_app.routing.model_table import GENERATIVE, Fleet
from serve_app.routing.router import Model

routes = dialect("OpenAI", openai_error)
routes.responses = OPENAI_ERRORS


@routes.get("/v1/models", summary="List the models")
async def list_models(request: Request) -> Json:
    fleet, client = fleet_of(request), current_caller().client
    cards = [
        _model_card(fleet, model, name)
        for model in (*fleet.models.values(), *fleet.adapters.served.values())
        if client.may_use(model.name, model.aliases)
        for name in (model.name, *model.aliases)
    ]
    cards += [_route_card(fleet, name) for name in fleet.routes.specs if client.may_use(name)]
    return Json({"object": "list", "data": cards})


@routes.get("/v1/models/{model:path}", summary="Describe a model, by name, alias or source")
async def retrieve_model(model: str, request: Request) -> Json:
    fleet = fleet_of(request)
    if model in fleet.routes.specs:
        return Json(_route_card(fleet, fleet.permitted(model, tuple(KINDS))))
    found = model_for(request, *KINDS, name=model)
    return Json(_model_card(fleet, found, model if model in found.aliases else found.name))


@routes.post("/chat/completions", include_in_schema=False)
@routes.post("/v1/chat/completions", summary="Answer a conversation")
async def chat_completions(body: ChatCompletionBody, request: Request) -> Response:
    """OpenAI's `chat.completion`, or with `stream` its chunks as server-sent events."""
    conversation = body.conversation()
    model = model_for(request, *GENERATIVE, name=body.model, sticks_to=conversation.messages)
    calls = body.calls(conversation)
    await load_images(conversation, body, model, request, len(calls))
    return await respond(model, body, calls, [ChatChoice(conversation, call) for call in calls])


@routes.post("/completions", include_in_schema=False)
@routes.post("/v1/completions", summary="Continue prompts")
async def completions(body: CompletionBody, request: Request) -> Response:
    """OpenAI's `text_completion`. Choices go by prompt, then by sample."""
    prompts = body.prompts()
    is_text = isinstance(prompts[0], str)  # ids are those that /tokenize gave, of one side
    model = model_for(request, "gpt", *GENERATIVE, name=body.model, splits=is_text)
    if (replies := len(prompts) * (body.n or 1)) > MAX_REPLIES:
        raise InvalidRequest(f"asks for {replies} replies, over the limit of {MAX_REPLIES}", "n")
    calls = [call for prompt in prompts for call in body.calls(prompt)]
    return await respond(model, body, calls, [TextChoice(call) for call in calls])


def _model_card(fleet: Fleet, model: Model, name: str) -> dict[str, Any]:
    return _card(fleet, name) | {
        "root": model.source,
        "parent": None if name == model.deployment else model.deployment,
        "kind": model.spec.kind,
        "max_model_len": model.plan.share.max_context,
    }


def _route_card(fleet: Fleet, name: str) -> dict[str, Any]:
    """Its context is the longest of its models', since a long prompt falls back to that one."""
    contexts = [model.plan.share.max_context for model in fleet.routes.models(name)]
    return _card(fleet, name) | {
        "root": name,
        "parent": None,
        "kind": fleet.kind_of(name),
        "max_model_len": max(contexts, default=0),
        "route": fleet.visible_members(name),
    }


def _card(fleet: Fleet, name: str) -> dict[str, Any]:
    created = int(fleet.started_at)
    return {"id": name, "object": "model", "created": created, "owned_by": "fleetserve"}
