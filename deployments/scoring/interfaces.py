"""What a reranker deployment needs from a backend."""

from collections.abc import Mapping
from typing import Any, Protocol

from deployments.protocol import Activity, PairScore, ScoreRequest


class Scorer(Protocol):
    """Pairs in, margins out. Sigmoid, sorting and top-n happen once, above it."""

    # For `/health`: query_max_length, document_max_length, max_model_len, batch_size and so on.
    facts: Mapping[str, Any]

    async def score(self, request: ScoreRequest) -> list[PairScore]:
        """One score per pair, in input order. Cancelling drops the pairs that have not run."""

    def activity(self) -> Activity: ...

    def check_health(self) -> None:
        """Raise if the scorer is dead or stalled."""

    def close(self) -> None: ...
