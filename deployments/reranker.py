"""The reranker deployment: pairs of query and document in, margins out."""

import time

from deployments.protocol.messages import PairScore, ScoreRequest
from deployments.protocol.model_info import RerankerInfo
from deployments.protocol.specs import RerankerSpec
from deployments.replica import Replica
from deployments.scoring.interfaces import Scorer


class Reranker(Replica[RerankerSpec, Scorer, RerankerInfo]):
    async def start(self, model: Scorer, spec: RerankerSpec) -> Scorer:
        self.info = model.info
        await model.score(ScoreRequest([("Hello", "Hello")]))
        return model

    async def score(self, request: ScoreRequest) -> list[PairScore]:
        started_s = time.monotonic()
        async with self.awake() as scorer:
            scores = await scorer.score(request)
        self.record_latency(started_s)
        return scores

    async def count_tokens(self, request: ScoreRequest, most: int) -> int:
        async with self.awake() as scorer:
            return await scorer.count_tokens(request, most)
