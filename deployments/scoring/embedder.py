"""The Embedder of every backend. What a request may choose is applied here, after the batch."""

import asyncio
from collections.abc import Sequence

import numpy as np

from deployments.errors import EngineFailure, InvalidRequest
from deployments.protocol.messages import EmbedRequest, TextVector
from deployments.protocol.model_info import EmbeddingInfo
from deployments.scoring.batcher import Batched, Batcher, count_tokens
from deployments.scoring.embedding_checkpoint import EmbeddingCheckpoint
from deployments.scoring.inputs import EncodedText

_INLINE_VALUES = 2**18  # more take over a millisecond to finish, and leave the event loop


class BatchingEmbedder(Batched[EncodedText, np.ndarray]):
    def __init__(
        self,
        checkpoint: EmbeddingCheckpoint,
        batcher: Batcher[EncodedText, np.ndarray],
        info: EmbeddingInfo,
    ) -> None:
        """The batcher gives the vectors of `checkpoint.head`, which are not yet normalised."""
        super().__init__(batcher)
        self.info = info
        self._format = checkpoint.format
        self._normalize = checkpoint.pipeline.normalize
        self._is_matryoshka = checkpoint.is_matryoshka

    async def embed(self, request: EmbedRequest) -> list[TextVector]:
        self._check_dimensions(request.dimensions)
        encoders = self._format.encoders(request)
        results = await self._batcher.submit(
            encoders, request.deadline, request.client, request.background
        )
        if len(results) * self.info.dimensions > _INLINE_VALUES:
            return await asyncio.to_thread(self._finish, results, request)
        return self._finish(results, request) if results else []

    async def count_tokens(self, request: EmbedRequest, most: int) -> int:
        self._check_dimensions(request.dimensions)
        return await count_tokens(self._format.encoders(request), request.deadline, most)

    def _check_dimensions(self, wanted: int | None) -> None:
        full = self.info.dimensions
        if wanted is None or wanted == full:
            return
        if not 0 < wanted < full:
            raise InvalidRequest(f"must be from 1 to the model's {full}", "dimensions")
        if not self._is_matryoshka:
            raise InvalidRequest(
                f"this model's vectors have {full} dimensions, and only a Matryoshka model's can "
                "be shortened. If it is one, set `matryoshka: true` in its config",
                "dimensions",
            )

    def _finish(
        self, results: Sequence[tuple[EncodedText, np.ndarray]], request: EmbedRequest
    ) -> list[TextVector]:
        vectors = np.stack([vector for _, vector in results], dtype="<f4")
        if not np.isfinite(vectors).all():
            raise EngineFailure(
                "the model gave a value that is not a number; its dtype may overflow"
            )
        # sentence-transformers applies a folder's `truncate_dim` last. A request that asks for
        # a length, or for unit vectors, has them shortened first.
        if request.dimensions or request.normalize:
            vectors = vectors[:, : request.dimensions or self.info.dimensions]
        if self._normalize if request.normalize is None else request.normalize:
            vectors /= np.maximum(np.linalg.norm(vectors, axis=1, keepdims=True), 1e-12)
        return [
            TextVector(vector[: self.info.dimensions].tobytes(), text.tokens, text.truncated)
            for (text, _), vector in zip(results, vectors, strict=True)
        ]
