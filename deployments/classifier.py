"""The classifier deployment: texts and pairs in, a score for each label out."""

import time

from deployments.protocol.messages import ClassifyRequest, LabelScores
from deployments.protocol.model_info import ClassifierInfo
from deployments.protocol.specs import ClassifierSpec
from deployments.replica import Replica
from deployments.scoring.interfaces import TextClassifier


class Classifier(Replica[ClassifierSpec, TextClassifier, ClassifierInfo]):
    async def start(self, model: TextClassifier, spec: ClassifierSpec) -> TextClassifier:
        self.info = model.info
        await model.classify(ClassifyRequest(["Hello"], truncate="right"))
        return model

    async def classify(self, request: ClassifyRequest) -> list[LabelScores]:
        started_s = time.monotonic()
        async with self.awake() as classifier:
            scores = await classifier.classify(request)
        self.record_latency(started_s)
        return scores

    async def count_tokens(self, request: ClassifyRequest, most: int) -> int:
        async with self.awake() as classifier:
            return await classifier.count_tokens(request, most)
