"""`/classify`, in vLLM's form."""

import time
import uuid
from typing import Any, Literal

from fastapi import Request
from pydantic import model_validator

from deployments.protocol.messages import ClassifyRequest
from serve_app.http.dialect import dialect, model_for
from serve_app.http.errors import Json, openai_error
from serve_app.http.generation import TokenLimit
from serve_app.http.limits import Body
from serve_app.http.openapi import OPENAI_ERRORS, example
from serve_app.http.vectors import TextsOrIds

routes = dialect("vLLM classify", openai_error)
routes.responses = OPENAI_ERRORS


class ClassifyBody(Body):
    model_config = example(input=["What a lovely day!", "The train is late again."])

    model: str | None = None
    input: TextsOrIds
    """Texts, or the model's own token ids with its special tokens; or one such input."""
    use_activation: bool | None = None
    """If false, `probs` has the logits."""
    add_special_tokens: bool = True
    truncate_prompt_tokens: TokenLimit | None = None
    """Cut each text to this many tokens; -1 is the model's limit. Null refuses a longer one."""
    truncation_side: Literal["left", "right"] | None = None
    """The end to cut. Null is as the model's files say, which is usually `right`."""
    padding: Literal["do_not_pad"] | None = None

    @model_validator(mode="before")
    @classmethod
    def _refuse_messages(cls, body: Any) -> Any:
        if isinstance(body, dict) and body.get("messages"):
            raise ValueError("`messages` is not supported. Send the rendered text as `input`")
        return body


@routes.post("/classify", summary="Classify texts")
async def classify(body: ClassifyBody, request: Request) -> Json:
    model, limit = model_for(request, "classifier", name=body.model), body.truncate_prompt_tokens
    call = ClassifyRequest(
        body.input,
        raw_scores=body.use_activation is False,
        truncate=(body.truncation_side or "auto") if limit else None,
        max_tokens=None if limit == -1 else limit,
        add_special_tokens=body.add_special_tokens,
    )
    results = await model.classify(call, body.deadline_ms)
    data = [
        {
            "index": index,
            "label": each.ranked()[0][0],
            "probs": each.scores,
            "num_classes": len(each.scores),
        }
        | ({"truncated": True} if each.truncated else {})
        for index, each in enumerate(results)
    ]
    tokens = sum(each.tokens for each in results)
    return Json(
        {
            "id": f"classify-{uuid.uuid4().hex}",
            "object": "list",
            "created": int(time.time()),
            "model": model.name,
            "data": data,
            "usage": {"prompt_tokens": tokens, "completion_tokens": 0, "total_tokens": tokens},
        }
    )
