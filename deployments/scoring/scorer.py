"""The Scorer of every backend: a family's pair format in front of the backend's batcher."""

import math
from dataclasses import replace

from deployments.errors import EngineFailure
from deployments.protocol.messages import PairScore, ScoreRequest
from deployments.protocol.model_info import RerankerInfo
from deployments.scoring.batcher import Batched, Batcher, count_tokens
from deployments.scoring.formats import PairFormat
from deployments.scoring.inputs import EncodedPair


class BatchingScorer(Batched[EncodedPair, float]):
    def __init__(
        self,
        pair_format: PairFormat,
        batcher: Batcher[EncodedPair, float],
        info: RerankerInfo,
        sign: int = 1,
    ) -> None:
        super().__init__(batcher)
        self.info = info
        self._format = pair_format
        self._sign = sign

    async def count_tokens(self, request: ScoreRequest, most: int) -> int:
        return await count_tokens(self._format.encoders(request), request.deadline, most)

    async def score(self, request: ScoreRequest) -> list[PairScore]:
        encoders = self._format.encoders(request)
        margins = await self._batcher.submit(
            encoders, request.deadline, request.client, request.background
        )
        if not all(math.isfinite(margin) for _, margin in margins):
            raise EngineFailure(
                "the model gave a score that is not a number; its dtype may overflow"
            )
        scores = [pair.scored(self._sign * margin) for pair, margin in margins]
        if request.instruction and not self._format.reads_instruction:
            return [replace(each, instruction_unread=True) for each in scores]
        return scores
