"""What a reranker deployment needs from a backend (Scorer), and what a model is given."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Protocol

from deployments.model_info import EmbeddingInfo, RerankerInfo
from deployments.protocol import Activity, EmbedRequest, PairScore, ScoreRequest, TextVector


class Scorer(Protocol):
    """Pairs in, margins out. Sigmoid, sorting and top-n happen once, above it."""

    info: RerankerInfo

    async def score(self, request: ScoreRequest) -> list[PairScore]:
        """One score per pair, in input order. Cancelling drops the pairs that have not run."""

    def activity(self) -> Activity: ...

    def check_health(self) -> None:
        """Raise if the scorer is dead or stalled."""

    def close(self) -> None: ...


class Embedder(Protocol):
    """Texts in, vectors out."""

    info: EmbeddingInfo

    async def embed(self, request: EmbedRequest) -> list[TextVector]:
        """One vector per input, in order. Cancelling drops the inputs that have not run."""

    def activity(self) -> Activity: ...

    def check_health(self) -> None:
        """Raise if the embedder is dead or stalled."""

    def close(self) -> None: ...


@dataclass(frozen=True)
class EncodedPair:
    """A pair as its model reads it, already cut to fit."""

    ids: Sequence[int]
    second_segment: int | None = None  # where segment id 1 starts, if the model has segments
    encoder_ids: Sequence[int] = ()  # KaLM: the document, which `ids` then leaves out
    query_truncated: bool = False
    document_truncated: bool = False

    @property
    def tokens(self) -> int:
        return len(self.ids) + len(self.encoder_ids)

    def scored(self, margin: float) -> PairScore:
        return PairScore(margin, self.tokens, self.query_truncated, self.document_truncated)


Forward = Callable[[Sequence[EncodedPair]], Sequence[float]]
"""Runs one batch and returns a margin per pair. It blocks the thread that calls it."""
