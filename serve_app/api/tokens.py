"""`/tokenize` and `/detokenize`, in vLLM's form."""

from fastapi import Request
from pydantic import BaseModel

from serve_app.fleet import GENERATIVE
from serve_app.wire.messages import ConversationBody
from serve_app.wire.problems import Json, openai_error
from serve_app.wire.routing import dialect, model_for

routes = dialect("Tokens", openai_error)


class TokenizeText(BaseModel):
    model: str | None = None
    prompt: str
    add_special_tokens: bool = True


class TokenizeChat(ConversationBody):
    model: str | None = None


class DetokenizeBody(BaseModel):
    model: str | None = None
    tokens: list[int]


@routes.post("/tokenize")
async def tokenize(body: TokenizeText | TokenizeChat, request: Request) -> Json:
    model = model_for(request, *GENERATIVE, name=body.model)
    if isinstance(body, TokenizeText):
        tokens = await model.call("tokenize", body.prompt, body.add_special_tokens)
    else:
        tokens = await model.call("tokenize", body.conversation(), False)
    max_context = model.plan.share.max_context
    return Json({"count": len(tokens), "max_model_len": max_context, "tokens": tokens})


@routes.post("/detokenize")
async def detokenize(body: DetokenizeBody, request: Request) -> Json:
    model = model_for(request, *GENERATIVE, name=body.model)
    return Json({"prompt": await model.call("detokenize", body.tokens)})
