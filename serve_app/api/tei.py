"""`/tei/rerank`, in the form of text-embeddings-inference. Its clients' base URL ends in `/tei`."""

from typing import Annotated, Any, Literal

from fastapi import HTTPException, Request
from pydantic import Field

from deployments.errors import InvalidRequest
from deployments.protocol import ScoreRequest, best_first
from deployments.settings import AnyCase
from serve_app.http.dialect import dialect, model_for
from serve_app.http.errors import Json, Problem
from serve_app.http.limits import MAX_DOCUMENTS, Body


def _format_error(problem: Problem) -> Json:
    usual = "validation" if problem.status < 500 else "backend"
    kind = {429: "overloaded", 503: "unhealthy"}.get(problem.status, usual)
    return problem.response({"error": problem.message, "error_type": kind})


routes = dialect("Text Embeddings Inference", _format_error)


class TeiRerankBody(Body):
    query: str
    texts: list[str] = Field(min_length=1, max_length=MAX_DOCUMENTS)
    raw_scores: bool = False
    """If true, each score is the margin."""
    return_text: bool = False
    truncate: bool | None = None
    """If false, a pair that does not fit is refused."""
    truncation_direction: Annotated[Literal["left", "right"], AnyCase] = "right"
    """With `left`, a pair that does not fit is refused."""


@routes.post("/tei/rerank")
async def rerank(body: TeiRerankBody, request: Request) -> Json:
    call = ScoreRequest([(body.query, text) for text in body.texts])
    scores = await model_for(request, "reranker").score(call, body.deadline_ms)
    if cut := [index for index, scored in enumerate(scores) if scored.truncation()]:
        if body.truncate is False:
            message = f"texts.{cut[0]}: too long with the query for the model; set `truncate`"
            raise HTTPException(413, message)
        if body.truncation_direction == "left":
            message = f"text {cut[0]} can be cut on the right only"
            raise InvalidRequest(message, "truncation_direction")
    ranks = []
    for index in best_first(scores, None):
        scored = scores[index]
        rank: dict[str, Any] = {"index": index}
        rank["score"] = scored.margin if body.raw_scores else scored.score
        if body.return_text:
            rank["text"] = body.texts[index]
        ranks.append(rank | scored.truncation())
    return Json(ranks)
