"""The classifier of every backend: what it reads before the weights, and its work after a batch."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import numpy as np

from deployments.errors import EngineFailure, LoadError
from deployments.files.sources import Source
from deployments.protocol.messages import ClassifyRequest, LabelScores
from deployments.protocol.model_info import ClassifierInfo
from deployments.protocol.specs import ClassifierSpec, Share
from deployments.scoring.batcher import Batched, Batcher, count_tokens
from deployments.scoring.inputs import EncodedText
from deployments.scoring.label_format import LabelFormat
from deployments.scoring.labels import activation_of
from deployments.scoring.model_files import most_tokens, read_config, read_tokenizer
from deployments.scoring.transformer_settings import TransformerSettings

_EXAMPLES = ClassifyRequest(["Green tea", "A longer text, to pad the first."], truncate="right")


@dataclass(frozen=True)
class ClassifierCheckpoint:
    folder: Path
    config: Any  # the model's config, from transformers
    format: LabelFormat
    info: ClassifierInfo
    pad_id: int | None  # its config's. A decoder's head reads the last token that is another

    @classmethod
    def fetch(cls, spec: ClassifierSpec, share: Share) -> Self:
        folder = Source.of(spec).fetch()
        config = read_config(folder, spec)
        if sorted(config.id2label) != list(range(len(config.id2label))):
            raise LoadError(f"`id2label` in the config.json of {spec.source} must count from 0")
        tokenizer = read_tokenizer(folder, spec, TransformerSettings())
        max_length = most_tokens(config, share)
        if spec.max_context is None:
            max_length = min(max_length, tokenizer.model_max_length)
        info = ClassifierInfo(
            labels=tuple(str(label) for _, label in sorted(config.id2label.items())),
            activation=activation_of(config.to_dict()),
            max_input_length=max_length,
            dtype=share.dtype,
        )
        text = config.get_text_config()
        pad_id = getattr(text, "pad_token_id", None)
        pad_id = pad_id if pad_id is not None and 0 <= pad_id < text.vocab_size else None
        return cls(
            folder, config, LabelFormat(tokenizer, max_length, text.vocab_size), info, pad_id
        )

    def examples(self) -> list[EncodedText]:
        """Of different lengths."""
        return self.format.encode(_EXAMPLES)


class BatchingClassifier(Batched[EncodedText, np.ndarray]):
    def __init__(
        self, layout: LabelFormat, batcher: Batcher[EncodedText, np.ndarray], info: ClassifierInfo
    ) -> None:
        """The batcher gives each input's logits."""
        super().__init__(batcher)
        self.info = info
        self._format = layout

    async def count_tokens(self, request: ClassifyRequest, most: int) -> int:
        return await count_tokens(self._format.encoders(request), request.deadline, most)

    async def classify(self, request: ClassifyRequest) -> list[LabelScores]:
        encoders = self._format.encoders(request)
        results = await self._batcher.submit(
            encoders, request.deadline, request.client, request.background
        )
        activation = "none" if request.raw_scores else self.info.activation
        scores = _activate([logits for _, logits in results], activation) if results else []
        return [
            LabelScores(self.info.labels, own, text.tokens, text.truncated)
            for (text, _), own in zip(results, scores, strict=True)
        ]


def _activate(rows: Sequence[np.ndarray], activation: str) -> list[list[float]]:
    logits = np.stack(rows, dtype=np.float64)
    if not np.isfinite(logits).all():
        raise EngineFailure("the model gave a score that is not a number; its dtype may overflow")
    if activation == "softmax":
        logits = np.exp(logits - np.logaddexp.reduce(logits, axis=1, keepdims=True))
    elif activation == "sigmoid":
        logits = np.exp(-np.logaddexp(0, -logits))
    return logits.tolist()
