"""`/rerank` and `/score`."""

from typing import Any

from fastapi import Request
from pydantic import BaseModel, Field

from deployments.errors import InvalidRequest
from deployments.protocol.messages import PairScore, best_first
from serve_app.http.dialect import dialect
from serve_app.http.errors import Json
from serve_app.http.limits import MAX_DOCUMENTS
from serve_app.http.openapi import DETAIL_ERRORS, example
from serve_app.http.scoring import ScoringBody, warnings_of

routes = dialect("Rerank")
routes.responses = DETAIL_ERRORS


class _MarginBody(ScoringBody):
    return_margin: bool = False


class RerankBody(_MarginBody):
    model_config = example(query="Who wrote Emma?", documents=["It rains.", "Austen wrote Emma."])

    query: str
    documents: list[str] = Field(min_length=1, max_length=MAX_DOCUMENTS)
    top_k: int | None = None
    """Null is all."""
    top_n: int | None = None
    """Another name for `top_k`."""
    return_documents: bool | None = None

    def result_count(self) -> int | None:
        counts = self.model_dump(include={"top_k", "top_n"}, exclude_none=True)
        for name, count in counts.items():
            if count < 0:
                raise InvalidRequest("must not be negative", name)
        if len(set(counts.values())) > 1:
            raise InvalidRequest("differs from top_k; send one of them", "top_n")
        return next(iter(counts.values()), None)


class Pair(BaseModel):
    query: str
    document: str
    id: Any = None


class ScoreBody(_MarginBody):
    model_config = example(pairs=[{"query": "Who wrote Emma?", "document": "Austen wrote Emma."}])

    pairs: list[Pair] = Field(min_length=1, max_length=MAX_DOCUMENTS)


@routes.post("/rerank", summary="Rank documents for a query, best first")
async def rerank(body: RerankBody, request: Request) -> Json:
    count = body.result_count()
    scores = await body.scores(request, [(body.query, document) for document in body.documents])
    results = [
        _result(index, scores[index], body)
        | {"relevance_score": body.value(scores[index])}
        | ({"document": {"text": body.documents[index]}} if body.return_documents else {})
        for index in best_first(scores, count)
    ]
    return Json({"object": "rerank", "results": results} | warnings_of(scores))


@routes.post("/score", summary="Score query and document pairs, in their order")
async def score(body: ScoreBody, request: Request) -> Json:
    scores = await body.scores(request, [(pair.query, pair.document) for pair in body.pairs])
    results = [
        _result(index, scores[index], body) | ({} if pair.id is None else {"id": pair.id})
        for index, pair in enumerate(body.pairs)
    ]
    return Json({"object": "score", "results": results} | warnings_of(scores))


def _result(index: int, scored: PairScore, body: _MarginBody) -> dict[str, Any]:
    result: dict[str, Any] = {"index": index, "score": body.value(scored)}
    if body.return_margin:
        result["margin"] = scored.margin
    return result | scored.truncation()
