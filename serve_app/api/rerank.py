"""`/rerank` and `/score`."""

from typing import Any

from fastapi import Request
from pydantic import BaseModel, Field

from deployments.errors import InvalidRequest
from deployments.protocol import PairScore, ScoreRequest, best_first
from serve_app.http.dialect import dialect, model_for
from serve_app.http.errors import Json
from serve_app.http.limits import MAX_DOCUMENTS, Body
from serve_app.http.openapi import DETAIL_ERRORS, example

routes = dialect("Rerank")
routes.responses = DETAIL_ERRORS


class _ScoringBody(Body):
    instruction: str | None = None
    """For yes/no models. Null is the model's default."""
    return_margin: bool = False


class RerankBody(_ScoringBody):
    model_config = example(query="Who wrote Emma?", documents=["It rains.", "Austen wrote Emma."])

    query: str
    documents: list[str] = Field(min_length=1, max_length=MAX_DOCUMENTS)
    top_k: int | None = None
    """Null is all."""


class Pair(BaseModel):
    query: str
    document: str
    id: Any = None


class ScoreBody(_ScoringBody):
    model_config = example(pairs=[{"query": "Who wrote Emma?", "document": "Austen wrote Emma."}])

    pairs: list[Pair] = Field(min_length=1, max_length=MAX_DOCUMENTS)


@routes.post("/rerank", summary="Rank documents for a query, best first")
async def rerank(body: RerankBody, request: Request) -> Json:
    if body.top_k is not None and body.top_k < 0:
        raise InvalidRequest("must not be negative", "top_k")
    call = ScoreRequest([(body.query, document) for document in body.documents], body.instruction)
    scores = await model_for(request, "reranker").score(call, body.deadline_ms)
    results = [_result(index, scores[index], body) for index in best_first(scores, body.top_k)]
    return Json({"object": "rerank", "results": results})


@routes.post("/score", summary="Score query and document pairs, in their order")
async def score(body: ScoreBody, request: Request) -> Json:
    call = ScoreRequest([(pair.query, pair.document) for pair in body.pairs], body.instruction)
    scores = await model_for(request, "reranker").score(call, body.deadline_ms)
    results = [
        _result(index, scores[index], body) | ({} if pair.id is None else {"id": pair.id})
        for index, pair in enumerate(body.pairs)
    ]
    return Json({"object": "score", "results": results})


def _result(index: int, scored: PairScore, body: _ScoringBody) -> dict[str, Any]:
    result: dict[str, Any] = {"index": index, "score": scored.score}
    if body.return_margin:
        result["margin"] = scored.margin
    return result | scored.truncation()
