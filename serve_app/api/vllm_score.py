"""`/v1/score`, in vLLM's form."""

import time
import uuid
from typing import Annotated

from fastapi import Request
from pydantic import AliasChoices, BeforeValidator, Field

from deployments.errors import InvalidRequest
from serve_app.http.dialect import dialect, model_for
from serve_app.http.errors import Json, openai_error
from serve_app.http.limits import MAX_DOCUMENTS
from serve_app.http.scoring import ScoringBody, warnings_of
from serve_app.http.vectors import as_list

routes = dialect("vLLM score", openai_error)

Texts = Annotated[
    list[str],
    Field(min_length=1, max_length=MAX_DOCUMENTS),
    BeforeValidator(as_list, str | list[str]),
]


class VllmScoreBody(ScoringBody):
    queries: Texts = Field(validation_alias=AliasChoices("queries", "text_1", "data_1"))
    """One for all documents, or one for each. Also taken as `text_1` or `data_1`."""
    documents: Texts = Field(
        validation_alias=AliasChoices("documents", "items", "text_2", "data_2")
    )
    """Also taken as `items`, `text_2` or `data_2`."""


@routes.post("/v1/score")
async def score(body: VllmScoreBody, request: Request) -> Json:
    model = model_for(request, "reranker", name=body.model)
    scores = await body.scores(request, _pairs(body))
    data = [
        {"index": index, "object": "score", "score": body.value(scored)} | scored.truncation()
        for index, scored in enumerate(scores)
    ]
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
        | warnings_of(scores)
    )


def _pairs(body: VllmScoreBody) -> list[tuple[str, str]]:
    queries, documents = body.queries, body.documents
    if len(queries) == 1:
        queries = queries * len(documents)
    if len(queries) != len(documents):
        message = f"got {len(queries)} for {len(documents)} documents; send one, or one for each"
        raise InvalidRequest(message, "queries")
    return list(zip(queries, documents, strict=True))
