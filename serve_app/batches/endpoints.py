"""The routes that a batch's lines may be sent to."""

from dataclasses import dataclass

from deployments.protocol.specs import Kind
from serve_app.routing.model_table import GENERATIVE


@dataclass(frozen=True)
class Endpoint:
    path: str
    kinds: tuple[Kind, ...]  # of the models that answer it, the default's first

    @property
    def generates(self) -> bool:
        return self.kinds[0] in GENERATIVE


_SERVED = (
    Endpoint("/v1/chat/completions", tuple(GENERATIVE)),
    Endpoint("/v1/completions", ("gpt", *GENERATIVE)),
    Endpoint("/v1/responses", tuple(GENERATIVE)),
    Endpoint("/v1/embeddings", ("embedding",)),
    Endpoint("/v1/rerank", ("reranker",)),
    Endpoint("/v2/rerank", ("reranker",)),
    Endpoint("/rerank", ("reranker",)),
    Endpoint("/classify", ("classifier",)),
)
ENDPOINTS = {endpoint.path: endpoint for endpoint in _SERVED}
ENDPOINTS["/v1/classify"] = ENDPOINTS["/classify"]  # as one who knows only OpenAI's would write it
