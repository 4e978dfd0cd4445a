"""`/tokenize`, `/detokenize`, `/tokenizer_info` and `/version`, in vLLM's form."""

from fastapi import Request
from pydantic import BaseModel, Field

from deployments.errors import InvalidRequest
from serve_app.http.dialect import dialect, model_for
from serve_app.http.errors import Json, openai_error
from serve_app.http.limits import MAX_MESSAGES
from serve_app.http.messages import ConversationBody, Message
from serve_app.http.openapi import OPENAI_ERRORS, example
from serve_app.routing.model_table import GENERATIVE

routes = dialect("Tokens", openai_error)
routes.responses = OPENAI_ERRORS


class TokenizeBody(ConversationBody):
    model_config = example(prompt="Hello, world!")

    model: str | None = None
    prompt: str | None = None
    messages: list[Message] = Field([], max_length=MAX_MESSAGES)
    """In place of `prompt`: they go through the chat template."""
    add_special_tokens: bool = True
    """Whether `prompt` gets what the model expects before a text, such as a BOS token."""


class DetokenizeBody(BaseModel):
    model_config = example(tokens=[1000, 2000])

    model: str | None = None
    tokens: list[int]


@routes.post("/tokenize", summary="Turn a prompt or a conversation into token ids")
async def tokenize(body: TokenizeBody, request: Request) -> Json:
    if (body.prompt is None) != bool(body.messages):
        raise InvalidRequest("send either this or messages", "prompt")
    model = model_for(request, *GENERATIVE, name=body.model)
    prompt = body.conversation() if body.messages else body.prompt
    tokens = await model.call("tokenize", prompt, body.add_special_tokens)
    max_context = model.plan.share.max_context
    return Json({"count": len(tokens), "max_model_len": max_context, "tokens": tokens})


@routes.post("/detokenize", summary="Turn token ids into text")
async def detokenize(body: DetokenizeBody, request: Request) -> Json:
    model = model_for(request, *GENERATIVE, name=body.model)
    return Json({"prompt": await model.call("detokenize", body.tokens)})


@routes.get("/tokenizer_info", summary="Give a tokenizer's special tokens and chat template")
async def tokenizer_info(request: Request, model: str | None = None) -> Json:
    return Json(await model_for(request, *GENERATIVE, name=model).call("tokenizer_info"))


@routes.get("/version", summary="Give Fleetserve's version")
async def version(request: Request) -> Json:
    return Json({"version": request.app.version})
