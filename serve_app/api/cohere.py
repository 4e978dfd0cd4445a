"""Cohere's `/v1/rerank`, `/v2/rerank` and `/v2/embed`. A ranking has Jina's fields too."""

import json
import uuid
from collections.abc import Callable
from typing import Annotated, Any, Literal

import numpy as np
from fastapi import Request, Response
from pydantic import AliasChoices, BaseModel, Field

from deployments.errors import InvalidRequest
from deployments.protocol.messages import EmbedRequest, TextRole, TextVector, best_first
from deployments.protocol.settings import AnyCase
from serve_app.http.dialect import dialect, model_for
from serve_app.http.errors import Json, Problem
from serve_app.http.limits import MAX_DOCUMENTS, Body
from serve_app.http.scoring import ScoringBody, warnings_of
from serve_app.http.vectors import (
    CUT_ENDS,
    MAX_TEXTS,
    TextList,
    base64_text,
    floats,
    vectors_response,
)

MAX_RANK_FIELDS = 64

Document = str | dict[str, Any]


def _format_error(problem: Problem) -> Json:
    """Cohere's clients read `message`, and Jina's `detail`."""
    body = {"message": problem.message, "detail": problem.message}
    return problem.response(body, 400 if problem.status == 422 else None)


routes = dialect("Cohere and Jina", _format_error)


class RelevantSpans(BaseModel):
    mode: Literal["enabled", "disabled"]


class CohereRerankBody(ScoringBody):
    query: str
    documents: list[Document] = Field(min_length=1, max_length=MAX_DOCUMENTS)
    top_n: int | None = Field(None, ge=1, validation_alias=AliasChoices("top_n", "top_k"))
    """Null is all. Also taken as `top_k`."""
    return_documents: bool | None = None
    """Null is true on `/v1/rerank`, as Jina has it, and false on `/v2/rerank`."""
    rank_fields: list[str] | None = Field(None, max_length=MAX_RANK_FIELDS)
    """The keys of an object document to read, in order. Null is `text`."""
    max_chunks_per_doc: int | None = Field(None, ge=1)
    """Only a document's start is read, so above 1 a document that does not fit is refused."""
    relevant_spans: RelevantSpans | None = None
    """Cannot be enabled."""
    truncation: bool | None = None
    """If false, a pair that does not fit is refused."""
    return_embeddings: Literal[False] | None = None
    """Cannot be true."""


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
    scores = await body.scores(request, pairs)

    if body.truncation is False and any(scored.truncation() for scored in scores):
        raise InvalidRequest("is false, and a pair is too long for the model", "truncation")
    cut = [index for index, scored in enumerate(scores) if scored.document_truncated]
    if cut and (body.max_chunks_per_doc or 1) > 1:
        message = f"document {cut[0]} needs more than one chunk, and only one is supported"
        raise InvalidRequest(message, "max_chunks_per_doc")
    results = []
    for index in best_first(scores, body.top_n):
        result: dict[str, Any] = {"index": index, "relevance_score": body.value(scores[index])}
        if with_documents:
            document = body.documents[index]
            result["document"] = {"text": document} if isinstance(document, str) else document
        results.append(result | scores[index].truncation())

    tokens = sum(scored.tokens for scored in scores)
    meta = _meta(version, tokens, len(cut), f"{len(scores)} documents")
    meta |= warnings_of(scores, *meta.get("warnings", ()))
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


def _meta(version: str, tokens: int, cut_count: int, inputs: str) -> dict[str, Any]:
    meta: dict[str, Any] = {"api_version": {"version": version}, "tokens": {"input_tokens": tokens}}
    return meta | ({"warnings": [f"{cut_count} of {inputs} were truncated"]} if cut_count else {})


def _text(document: Document, fields: list[str], index: int) -> str:
    if isinstance(document, str):
        return document
    values = [document[field] for field in fields if document.get(field) is not None]
    if not values:
        raise InvalidRequest("has no `text`, or none of `rank_fields`", f"documents.{index}")
    return "\n".join(v if isinstance(v, str) else json.dumps(v, ensure_ascii=False) for v in values)


class TextContent(BaseModel):
    type: Literal["text"]
    text: str


class EmbedInput(BaseModel):
    content: list[TextContent] = Field(min_length=1)


class CohereEmbedBody(Body):
    model: str | None = None
    texts: TextList | None = None
    inputs: list[EmbedInput] | None = Field(None, min_length=1, max_length=MAX_TEXTS)
    """In place of `texts`."""
    images: list[str] | None = None
    """Not supported."""
    input_type: (
        Literal["search_query", "search_document", "classification", "clustering"] | None
    ) = None
    """Puts the model's prompt for such a text before it, if the model has one."""
    embedding_types: list[Literal["float", "base64", "binary", "ubinary"]] | None = None
    output_dimension: int | None = Field(None, ge=1)
    max_tokens: int | None = Field(None, ge=1)
    """Lowers the model's limit on a text."""
    truncate: Annotated[Literal["none", "start", "end"] | None, AnyCase] = None
    """The end to cut off a text that is too long. Null refuses such a text."""

    def all_texts(self) -> list[str]:
        if self.images:
            raise InvalidRequest("are not supported: send text only", "images")
        if bool(self.texts) == bool(self.inputs):
            raise InvalidRequest("send either this or inputs", "texts")
        joined = ("\n".join(part.text for part in each.content) for each in self.inputs or ())
        return self.texts or list(joined)


def _sign_bits(vector: TextVector) -> np.ndarray:
    return np.packbits(floats(vector) > 0)


_ROLES: dict[str | None, TextRole] = {
    "search_query": "query",
    "search_document": "document",
    "classification": "classification",
    "clustering": "clustering",
}
_ENCODINGS: dict[str, Callable[[TextVector], Any]] = {
    "float": floats,
    "base64": base64_text,
    "ubinary": _sign_bits,
    "binary": lambda vector: _sign_bits(vector).astype(np.int16) - 128,
}


@routes.post("/v2/embed")
async def embed(body: CohereEmbedBody, request: Request) -> Response:
    model, texts = model_for(request, "embedding", name=body.model), body.all_texts()
    call = EmbedRequest(
        texts,
        role=_ROLES.get(body.input_type),
        truncate=CUT_ENDS.get(body.truncate),
        dimensions=body.output_dimension,
        max_tokens=body.max_tokens,
    )
    vectors = await model.embed(call, body.deadline_ms)
    tokens = sum(vector.tokens for vector in vectors)
    cut_count = sum(vector.truncated for vector in vectors)
    names = dict.fromkeys(body.embedding_types or ["float"])
    return await vectors_response(
        {
            "id": str(uuid.uuid4()),
            "response_type": "embeddings_by_type",
            "embeddings": {name: list(map(_ENCODINGS[name], vectors)) for name in names},
            "texts": texts,
            "meta": _meta("2", tokens, cut_count, f"{len(texts)} texts"),
        }
    )
