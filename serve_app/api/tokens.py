"""`/tokenize`, `/detokenize`, `/tokenizer_info` and `/version`, in vLLM's form."""

from fastapi import Request
from pydantic import BaseModel, ConfigDict, Field

from deployments.errors import InvalidRequest
from deployments.protocol.messages import Conversation
from serve_app.http import unsupported
from serve_app.http.dialect import dialect, model_for
from serve_app.http.errors import Json, openai_error
from serve_app.http.image_loading import load_images
from serve_app.http.limits import MAX_MESSAGES
from serve_app.http.messages import ConversationBody, Message
from serve_app.http.openapi import OPENAI_ERRORS, example
from serve_app.routing.model_table import GENERATIVE

routes = dialect("Tokens", openai_error)
routes.responses = OPENAI_ERRORS


class TokenizeBody(ConversationBody):
    model_config = example(prompt="Hello, world!") | ConfigDict(extra="allow")

    model: str | None = None
    prompt: str | None = None
    messages: list[Message] = Field([], max_length=MAX_MESSAGES)
    """In place of `prompt`: they go through the chat template."""
    add_special_tokens: bool | None = None
    """If false, `prompt` goes without what the model expects before a text, such as BOS."""


class DetokenizeBody(BaseModel):
    model_config = example(tokens=[1000, 2000])

    model: str | None = None
    tokens: list[int]


@routes.post("/tokenize", summary="Turn a prompt or a conversation into token ids")
async def tokenize(body: TokenizeBody, request: Request) -> Json:
    if (body.prompt is None) != bool(body.messages):
        raise InvalidRequest("send either this or messages", "prompt")
    unsupported.refuse(body, unsupported.TOKENIZE)
    if body.messages and body.add_special_tokens:
        cause = "is not supported with messages, whose template writes the special tokens"
        raise InvalidRequest(cause, "add_special_tokens", unsupported.CODE)
    # Token ids mean something to one model only, so a route gives and takes those of one side.
    model = model_for(request, *GENERATIVE, name=body.model, splits=False)
    prompt = body.conversation() if body.messages else body.prompt
    if isinstance(prompt, Conversation):
        await load_images(prompt, body, model, request)
    tokens = await model.call("tokenize", prompt, body.add_special_tokens is not False)
    max_context = model.plan.share.max_context
    return Json({"count": len(tokens), "max_model_len": max_context, "tokens": tokens})


@routes.post("/detokenize", summary="Turn token ids into text")
async def detokenize(body: DetokenizeBody, request: Request) -> Json:
    model = model_for(request, *GENERATIVE, name=body.model, splits=False)
    return Json({"prompt": await model.call("detokenize", body.tokens)})


@routes.get("/tokenizer_info", summary="Give a tokenizer's special tokens and chat template")
async def tokenizer_info(request: Request, model: str | None = None) -> Json:
    return Json(await model_for(request, *GENERATIVE, name=model).call("tokenizer_info"))


@routes.get("/version", summary="Give Fleetserve's version")
async def version(request: Request) -> Json:
    return Json({"version": request.app.version})
