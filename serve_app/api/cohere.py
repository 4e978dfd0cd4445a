"""`/v1/rerank` and `/v2/rerank`. One answer carries the fields of both Cohere and Jina."""

import json
import uuid
from typing import Any, Literal

from fastapi import Request
from pydantic import BaseModel, Field

from deployments.errors import InvalidRequest
from deployments.protocol import ScoreRequest, best_first
from serve_app.http.dialect import dialect, model_for
from serve_app.http.errors import Json, Problem
from serve_app.http.limits import MAX_DOCUMENTS, Body

MAX_RANK_FIELDS = 64

Document = str | dict[str, Any]


def _format_error(problem: Problem) -> Json:
    """Cohere's clients read `message`, and Jina's `detail`."""
    body = {"message": problem.message, "detail": problem.message}
    return problem.response(body, 400 if problem.status == 422 else None)


routes = dialect("Cohere and Jina", _format_error)


class RelevantSpans(BaseModel):
    mode: Literal["enabled", "disabled"]


class CohereRerankBody(Body):
    model: str | None = None
    query: str
    documents: list[Document] = Field(min_length=1, max_length=MAX_DOCUMENTS)
    top_n: int | None = Field(None, ge=1)
    """Null is all."""
    return_documents: bool | None = None
    """Null is true on `/v1/rerank`, as Jina has it, and false on `/v2/rerank`."""
    rank_fields: list[str] | None = Field(None, max_length=MAX_RANK_FIELDS)
    """The keys of an object document to read, in order. Null is `text`."""
    max_tokens_per_doc: int | None = Field(None, ge=1)
    max_chunks_per_doc: int | None = Field(None, ge=1)
    """Only a document's start is read, so above 1 a document that does not fit is refused."""
    relevant_spans: RelevantSpans | None = None
    """Cannot be enabled."""
    instruction: str | None = None
    """For yes/no models. Null is the model's default."""


@routes.post("/v1/rerank")
async def rerank_v1(body: CohereRerankBody, request: Request) -> Json:
    return await _rerank(body, request, "1", with_documents=body.return_documents is not False)


@routes.post("/v2/rerank")
async def rerank_v2(body: CohereRerankBody, request: Request) -> Json:
    return await _rerank(body, request, "2", with_documents=bool(body.return_documents))


async def _rerank(
    body: CohereRerankBody, request: Request, version: str, with_documents: bool
) -> Json:
    model = model_for(request, "reranker", name=body.model)
    if body.relevant_spans and body.relevant_spans.mode == "enabled":
        raise InvalidRequest("is not supported", "relevant_spans")
    fields = list(dict.fromkeys(body.rank_fields or ["text"]))
    pairs = [(body.query, _text(each, fields, at)) for at, each in enumerate(body.documents)]
    call = ScoreRequest(pairs, body.instruction, body.max_tokens_per_doc)
    scores = await model.score(call, body.deadline_ms)

    cut = [index for index, scored in enumerate(scores) if scored.document_truncated]
    if cut and (body.max_chunks_per_doc or 1) > 1:
        message = f"document {cut[0]} needs more than one chunk, and only one is supported"
        raise InvalidRequest(message, "max_chunks_per_doc")
    results = []
    for index in best_first(scores, body.top_n):
        result: dict[str, Any] = {"index": index, "relevance_score": scores[index].score}
        if with_documents:
            document = body.documents[index]
            result["document"] = {"text": document} if isinstance(document, str) else document
        results.append(result | scores[index].truncation())

    tokens = sum(scored.tokens for scored in scores)
    meta: dict[str, Any] = {"api_version": {"version": version}, "tokens": {"input_tokens": tokens}}
    if cut:  # `top_n` may leave out the results that say so
        meta["warnings"] = [f"{len(cut)} of {len(scores)} documents were truncated"]
    return Json(
        {
            "id": str(uuid.uuid4()),
            "object": "list",
            "model": model.name,
            "results": results,
            "meta": meta,
            "usage": {"prompt_tokens": tokens, "total_tokens": tokens},
        }
    )


def _text(document: Document, fields: list[str], index: int) -> str:
    if isinstance(document, str):
        return document
    values = [document[field] for field in fields if document.get(field) is not None]
    if not values:
        raise InvalidRequest("has no `text`, or none of `rank_fields`", f"documents.{index}")
    return "\n".join(v if isinstance(v, str) else json.dumps(v, ensure_ascii=False) for v in values)
