"""The Scorer of every backend: a family's pair format in front of the backend's batcher."""

import math

from deployments.errors import EngineFailure
from deployments.model_info import RerankerInfo
from deployments.protocol import PairScore, ScoreRequest
from deployments.scoring.batcher import Batched, Batcher
from deployments.scoring.formats import PairFormat
from deployments.scoring.inputs import EncodedPair


class BatchingScorer(Batched[EncodedPair, float]):
    def __init__(
        self, pair_format: PairFormat, batcher: Batcher[EncodedPair, float], info: RerankerInfo
    ) -> None:
        super().__init__(batcher)
        self.info = info
        self._format = pair_format

    async def score(self, request: ScoreRequest) -> list[PairScore]:
        encoders = self._format.encoders(request)
        margins = await self._batcher.submit(encoders, request.deadline, request.client)
        if not all(math.isfinite(margin) for _, margin in margins):
            raise EngineFailure(
                "the model gave a score that is not a number; its dtype may overflow"
            )
        return [pair.scored(margin) for pair, margin in margins]
