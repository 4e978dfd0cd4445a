"""What the reranker, embedding and classifier deployments need from a backend."""

from collections.abc import Callable, Iterable
from typing import Protocol

from deployments.protocol.messages import (
    Activity,
    ClassifyRequest,
    EmbedRequest,
    LabelScores,
    PairScore,
    ScoreRequest,
    TextVector,
)
from deployments.protocol.model_info import ClassifierInfo, EmbeddingInfo, RerankerInfo


class Scorer(Protocol):
    """Pairs in, margins out. Sigmoid, sorting and top-n happen once, above it."""

    info: RerankerInfo
    held: Callable[[], Iterable[object]]  # the weights that sleep moves

    async def score(self, request: ScoreRequest) -> list[PairScore]:
        """One score per pair, in input order. Cancelling drops the pairs that have not run."""

    async def count_tokens(self, request: ScoreRequest, most: int) -> int:
        """The tokens that `score` would report, with no model work. It stops once over `most`."""

    def activity(self) -> Activity: ...

    def hold_background(self, is_held: bool) -> None: ...

    def check_health(self) -> None:
        """Raise if the scorer is dead or stalled."""

    def close(self) -> None: ...


class Embedder(Protocol):
    """Texts in, vectors out."""

    info: EmbeddingInfo
    held: Callable[[], Iterable[object]]  # the weights that sleep moves

    async def embed(self, request: EmbedRequest) -> list[TextVector]:
        """One vector per input, in order. Cancelling drops the inputs that have not run."""

    async def count_tokens(self, request: EmbedRequest, most: int) -> int:
        """The tokens that `embed` would report, with no model work. It stops once over `most`."""

    def activity(self) -> Activity: ...

    def hold_background(self, is_held: bool) -> None: ...

    def check_health(self) -> None:
        """Raise if the embedder is dead or stalled."""

    def close(self) -> None: ...


class TextClassifier(Protocol):
    """Texts and pairs in, a score for each label out."""

    info: ClassifierInfo
    held: Callable[[], Iterable[object]]  # the weights that sleep moves

    async def classify(self, request: ClassifyRequest) -> list[LabelScores]:
        """In input order. Cancelling drops the inputs that have not run."""

    async def count_tokens(self, request: ClassifyRequest, most: int) -> int:
        """The tokens that `classify` would report. It stops once over `most`."""

    def activity(self) -> Activity: ...

    def hold_background(self, is_held: bool) -> None: ...

    def check_health(self) -> None:
        """Raise if the classifier is dead or stalled."""

    def close(self) -> None: ...
