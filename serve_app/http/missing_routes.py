"""Answers a route that other servers have, and this one lacks, with what to use instead."""

import re
from dataclasses import replace

from fastapi import Request, Response

from serve_app.http.errors import detail_error, openai_error, to_problem

_REMEDIES = {
    "use POST /v1/chat/completions": ("/chat/completions", "/v1/chat", "/v2/chat", "/api/chat"),
    "use POST /v1/completions": ("/completion", "/completions", "/api/generate"),
    "use POST /v1/completions with `stream`": ("/generate_stream",),
    "use POST /v1/embeddings": (
        "/embedding",
        "/embeddings",
        "/pooling",
        "/api/embed",
        "/api/embeddings",
    ),
    "use Cohere's POST /v2/embed": ("/v1/embed",),
    "use POST /tei/embed: a text-embeddings-inference client's base URL ends in /tei": ("/embed",),
    "use POST /tei/embed, which gives one dense vector for a text": (
        "/tei/embed_all",
        "/tei/embed_sparse",
    ),
    "use POST /v1/responses": ("/responses",),
    "use POST /v1/messages": ("/messages", "/v1/complete"),
    "the anthropic SDK's base URL has no /v1 at its end": ("/v1/v1",),
    "use POST /v1/responses, with `previous_response_id` or the whole history as `input`": (
        "/v1/responses",
        "/v1/conversations",
        "/v1/assistants",
        "/v1/threads",
    ),
    "use OpenAI's POST /v1/batches": ("/batches", "/v1/messages/batches"),
    "use POST /v1/files": ("/files", "/v1/uploads"),
    "use GET /v1/models": ("/models", "/api/tags"),
    "use POST /v1/rerank": ("/reranking", "/v1/reranking"),
    "use POST /classify": ("/v1/classify", "/v1/moderations"),
    "use POST /v1/audio/transcriptions": ("/audio", "/inference", "/asr"),
    "use POST /tokenize": ("/v1/tokenize",),
    "use POST /detokenize": ("/v1/detokenize",),
    "this server writes text only": ("/v1/audio", "/v1/images", "/v1/realtime"),
}
_REMEDY_BY_PATH = {path: remedy for remedy, paths in _REMEDIES.items() for path in paths}


async def no_such_route(request: Request, error: Exception) -> Response:
    """Handles 404 and 405, in the envelope that the path's client expects."""
    path = request.scope["path"].removeprefix(request.scope.get("root_path", ""))
    problem = to_problem(error)
    if problem.status == 404:
        problem = replace(problem, message=f"{problem.message}: {_remedy(path)}")
    if "/v1/messages" in path:
        kind = "not_found_error" if problem.status == 404 else "invalid_request_error"
        body = {"type": "error", "error": {"type": kind, "message": problem.message}}
        response = problem.response(body)
    else:
        response = (openai_error if "/v1/" in path else detail_error)(problem)
    response.headers.update(getattr(error, "headers", None) or {})
    return response


def _remedy(path: str) -> str:
    """That of the longest known path that this one is, or lies under."""
    path = re.sub(r"^/models/[^/]+", "", path) + "/"
    known = [each for each in _REMEDY_BY_PATH if path.startswith(each + "/")]
    return _REMEDY_BY_PATH[max(known, key=len)] if known else "/docs lists the routes"
