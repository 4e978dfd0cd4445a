"""The embedding deployment: texts in, vectors out."""

import time

from deployments.protocol.messages import EmbedRequest, TextVector
from deployments.protocol.model_info import EmbeddingInfo
from deployments.protocol.specs import EmbeddingSpec
from deployments.replica import Replica
from deployments.scoring.interfaces import Embedder


class Embedding(Replica[EmbeddingSpec, Embedder, EmbeddingInfo]):
    async def start(self, model: Embedder, spec: EmbeddingSpec) -> Embedder:
        self.info = model.info
        await model.embed(EmbedRequest(["Hello"], truncate="right"))
        return model

    async def embed(self, request: EmbedRequest) -> list[TextVector]:
        started_s = time.monotonic()
        async with self.awake() as embedder:
            vectors = await embedder.embed(request)
        self.record_latency(started_s)
        return vectors

    async def count_tokens(self, request: EmbedRequest, most: int) -> int:
        async with self.awake() as embedder:
            return await embedder.count_tokens(request, most)
