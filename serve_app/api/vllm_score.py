"""`/v1/score`, in vLLM's form."""

import time
import uuid
from typing import Annotated, Any, Literal

from fastapi import Request
from pydantic import AliasChoices, BaseModel, BeforeValidator, Field

from deployments.errors import InvalidRequest
from deployments.protocol import PairScore, ScoreRequest
from serve_app.http.dialect import dialect, model_for
from serve_app.http.errors import Json, openai_error
from serve_app.http.limits import MAX_DOCUMENTS, Body
from serve_app.http.vectors import as_list

routes = dialect("vLLM score", openai_error)

Texts = Annotated[
    list[str],
    Field(min_length=1, max_length=MAX_DOCUMENTS),
    BeforeValidator(as_list, str | list[str]),
]


class TemplateArguments(BaseModel):
    instruction: str | None = None


class VllmScoreBody(Body):
    model: str | None = None
    queries: Texts = Field(validation_alias=AliasChoices("queries", "text_1", "data_1"))
    """One for all documents, or one for each. Also taken as `text_1` or `data_1`."""
    documents: Texts = Field(
        validation_alias=AliasChoices("documents", "items", "text_2", "data_2")
    )
    """Also taken as `items`, `text_2` or `data_2`."""
    instruction: str | None = None
    """For yes/no models. Null is the model's default."""
    chat_template_kwargs: TemplateArguments | None = None
    use_activation: bool | None = None
    """If false, each score is the margin."""
    max_tokens_per_doc: int = Field(0, ge=0)
    """0 is the model's own limit."""
    max_tokens_per_query: Literal[0] = 0
    """A query's limit cannot be set per request."""
    truncate_prompt_tokens: int | None = Field(None, ge=-1)
    """A pair that this would cut is refused."""
    truncation_side: Literal["left", "right"] | None = None
    """With `left`, a pair that needs cutting is refused."""


@routes.post("/v1/score")
async def score(body: VllmScoreBody, request: Request) -> Json:
    model = model_for(request, "reranker", name=body.model)
    instruction = body.instruction
    if body.chat_template_kwargs and body.chat_template_kwargs.instruction is not None:
        instruction = body.chat_template_kwargs.instruction
    call = ScoreRequest(_pairs(body), instruction, body.max_tokens_per_doc or None)
    scores = await model.score(call, body.deadline_ms)
    data = [_result(index, scored, body) for index, scored in enumerate(scores)]
    tokens = sum(scored.tokens for scored in scores)
    return Json(
        {
            "id": f"score-{uuid.uuid4().hex}",
            "object": "list",
            "created": int(time.time()),
            "model": model.name,
            "data": data,
            "usage": {"prompt_tokens": tokens, "completion_tokens": 0, "total_tokens": tokens},
        }
    )


def _pairs(body: VllmScoreBody) -> list[tuple[str, str]]:
    queries, documents = body.queries, body.documents
    if len(queries) == 1:
        queries = queries * len(documents)
    if len(queries) != len(documents):
        message = f"got {len(queries)} for {len(documents)} documents; send one, or one for each"
        raise InvalidRequest(message, "queries")
    return list(zip(queries, documents, strict=True))


def _result(index: int, scored: PairScore, body: VllmScoreBody) -> dict[str, Any]:
    if 0 < (body.truncate_prompt_tokens or 0) < scored.tokens:
        message = f"pair {index} has {scored.tokens} tokens; cut it with `max_tokens_per_doc`"
        raise InvalidRequest(message, "truncate_prompt_tokens")
    if body.truncation_side == "left" and scored.truncation():
        raise InvalidRequest(f"pair {index} can be cut on the right only", "truncation_side")
    value = scored.margin if body.use_activation is False else scored.score
    return {"index": index, "object": "score", "score": value} | scored.truncation()
