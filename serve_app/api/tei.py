"""The routes of text-embeddings-inference, whose clients' base URL then ends in `/tei`."""

from typing import Annotated, Any, Literal

from fastapi import HTTPException, Request, Response
from pydantic import Field, field_validator

from deployments.errors import InvalidRequest
from deployments.protocol.messages import ClassifyRequest, EmbedRequest, best_first
from deployments.protocol.settings import AnyCase
from serve_app.http.dialect import dialect, fleet_of, model_for
from serve_app.http.errors import Json, Problem
from serve_app.http.limits import MAX_DOCUMENTS, Body
from serve_app.http.scoring import ScoringBody
from serve_app.http.vectors import MAX_TEXTS, TextsOrIds, as_list, floats, vectors_response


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


class TeiEmbedBody(Body):
    model: str | None = None
    inputs: TextsOrIds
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


TextOrPair = Annotated[list[str], Field(min_length=1, max_length=2)]


class TeiPredictBody(Body):
    model: str | None = None
    inputs: (
        str | TextOrPair | Annotated[list[TextOrPair], Field(min_length=1, max_length=MAX_TEXTS)]
    )
    """A text; a list of two, which is one pair; or a batch, as a list of lists of one or two."""
    raw_scores: bool = False
    """Logits, in place of probabilities."""
    truncate: bool | None = None
    """Unless true, an input that does not fit is refused."""
    truncation_direction: Direction = "right"

    @field_validator("inputs", mode="before")
    @classmethod
    def _explain_flat_batch(cls, inputs: Any) -> Any:
        if isinstance(inputs, list) and len(inputs) > 2 and isinstance(inputs[0], str):
            raise ValueError('a list of texts is one pair. Send a batch as [["a"], ["b"], ["c"]]')
        return inputs


@routes.post("/predict", summary="Classify texts or pairs")
@routes.post("/tei/predict", include_in_schema=False)
async def predict(body: TeiPredictBody, request: Request) -> Json:
    """Every label with its score, the best first. For a batch, a list of those."""
    inputs: Any = as_list(body.inputs)
    is_batch = isinstance(inputs[0], list)
    call = ClassifyRequest(
        [each[0] if len(each) == 1 else tuple(each) for each in (inputs if is_batch else [inputs])],
        body.raw_scores,
        truncate=body.truncation_direction if body.truncate else None,
    )
    model = model_for(request, "classifier", name=body.model)
    predictions = [
        [{"score": score, "label": label} for label, score in each.ranked()]
        for each in await model.classify(call, body.deadline_ms)
    ]
    return Json(predictions if is_batch else predictions[0])


@routes.get("/tei/info")
async def info(request: Request) -> Json:
    """Of the embedding model; without one, of the reranker, or else of the classifier."""
    model = model_for(request, "embedding", "reranker", "classifier")
    (view,) = await fleet_of(request).views([model.name])
    known = view.info or await model.call("describe")  # only a model that has never run is woken
    reranks = model.spec.kind == "reranker"
    if model.spec.kind == "embedding":
        pooling = str(known["pooling"]).replace("lasttoken", "last_token")
        model_type: dict[str, Any] = {"embedding": {"pooling": pooling}}
    else:
        labels: Any = ["LABEL_0"] if reranks else known["labels"]
        ids = {label: index for index, label in enumerate(labels)}
        model_type = {model.spec.kind: {"id2label": dict(enumerate(labels)), "label2id": ids}}
    return Json(
        {
            "model_id": model.source,
            "served_model_name": model.name,
            "model_sha": model.spec.revision,
            "model_dtype": known["dtype"],
            "model_type": model_type,
            "max_input_length": known["max_model_len" if reranks else "max_input_length"],
            "max_client_batch_size": MAX_DOCUMENTS if reranks else MAX_TEXTS,
            "max_concurrent_requests": model.plan.share.max_concurrency + model.spec.max_queue,
            "auto_truncate": reranks,
            "version": request.app.version,
        }
    )
