"""The routes of text-embeddings-inference, whose clients' base URL then ends in `/tei`."""

from typing import Annotated, Any, Literal

from fastapi import HTTPException, Request, Response
from pydantic import BeforeValidator, Field

from deployments.errors import InvalidRequest
from deployments.protocol.messages import EmbedRequest, best_first
from deployments.protocol.settings import AnyCase
from serve_app.http.dialect import dialect, fleet_of, model_for
from serve_app.http.errors import Json, Problem
from serve_app.http.limits import MAX_DOCUMENTS, Body
from serve_app.http.scoring import ScoringBody
from serve_app.http.vectors import MAX_TEXTS, as_list, floats, vectors_response
from serve_app.routing.model_table import public_source


def _format_error(problem: Problem) -> Json:
    usual = "validation" if problem.status < 500 else "backend"
    kind = {429: "overloaded", 503: "unhealthy"}.get(problem.status, usual)
    status = 413 if problem.code == "context_length_exceeded" else None
    return problem.response({"error": problem.message, "error_type": kind}, status)


routes = dialect("Text Embeddings Inference", _format_error)


Direction = Annotated[Literal["left", "right"], AnyCase]


class TeiRerankBody(ScoringBody):
    query: str
    texts: list[str] = Field(min_length=1, max_length=MAX_DOCUMENTS)
    top_n: int | None = Field(None, ge=1)
    """Null is all."""
    return_text: bool = False
    truncate: bool | None = None
    """If false, a pair that does not fit is refused."""
    truncation_direction: Direction = "right"
    """With `left`, a pair that does not fit is refused."""


@routes.post("/tei/rerank")
async def rerank(body: TeiRerankBody, request: Request) -> Json:
    scores = await body.scores(request, [(body.query, text) for text in body.texts])
    if scores[0].instruction_unread:  # the answer is a list, with no place for a warning
        raise InvalidRequest("the model takes none; leave it out", "instruction")
    if cut := [index for index, scored in enumerate(scores) if scored.truncation()]:
        if body.truncate is False:
            message = f"texts.{cut[0]}: too long with the query for the model; set `truncate`"
            raise HTTPException(413, message)
        if body.truncation_direction == "left":
            message = f"text {cut[0]} can be cut on the right only"
            raise InvalidRequest(message, "truncation_direction")
    ranks = []
    for index in best_first(scores, body.top_n):
        scored = scores[index]
        rank: dict[str, Any] = {"index": index, "score": body.value(scored)}
        if body.return_text:
            rank["text"] = body.texts[index]
        ranks.append(rank | scored.truncation())
    return Json(ranks)


def _as_batch(inputs: Any) -> Any:
    is_one_list_of_ids = isinstance(inputs, list) and inputs and isinstance(inputs[0], int)
    return [inputs] if is_one_list_of_ids else as_list(inputs)


Batch = Annotated[list[str | list[int]], Field(min_length=1, max_length=MAX_TEXTS)]


class TeiEmbedBody(Body):
    model: str | None = None
    inputs: Annotated[Batch, BeforeValidator(_as_batch, str | list[int] | Batch)]
    """Texts, or the model's own token ids with its special tokens; or one such input."""
    normalize: bool = True
    prompt_name: str | None = None
    dimensions: int | None = Field(None, ge=1)
    truncate: bool | None = None
    """Unless true, an input that does not fit is refused."""
    truncation_direction: Direction = "right"


@routes.post("/tei", include_in_schema=False)  # where huggingface_hub's client posts
@routes.post("/tei/embed")
async def embed(body: TeiEmbedBody, request: Request) -> Response:
    call = EmbedRequest(
        body.inputs,
        body.prompt_name,
        truncate=body.truncation_direction if body.truncate else None,
        normalize=body.normalize,
        dimensions=body.dimensions,
    )
    vectors = await model_for(request, "embedding", name=body.model).embed(call, body.deadline_ms)
    return await vectors_response([floats(vector) for vector in vectors])


@routes.get("/tei/info")
async def info(request: Request) -> Json:
    """Of the embedding model; without one, of the reranker."""
    model = model_for(request, "embedding", "reranker")
    (view,) = await fleet_of(request).views([model.name])
    known = view.info or await model.call("describe")  # only a model that has never run is woken
    if embeds := model.spec.kind == "embedding":
        pooling = str(known["pooling"]).replace("lasttoken", "last_token")
        model_type: dict[str, Any] = {"embedding": {"pooling": pooling}}
    else:
        model_type = {"reranker": {"id2label": {"0": "LABEL_0"}, "label2id": {"LABEL_0": 0}}}
    return Json(
        {
            "model_id": public_source(model.spec),
            "served_model_name": model.name,
            "model_sha": model.spec.revision,
            "model_dtype": known["dtype"],
            "model_type": model_type,
            "max_input_length": known["max_input_length" if embeds else "max_model_len"],
            "max_client_batch_size": MAX_TEXTS if embeds else MAX_DOCUMENTS,
            "max_concurrent_requests": model.plan.share.max_concurrency + model.spec.max_queue,
            "auto_truncate": not embeds,
            "version": request.app.version,
        }
    )
