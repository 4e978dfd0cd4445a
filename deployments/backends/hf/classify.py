"""Text classifiers of any architecture, behind the shared batcher."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from itertools import count
from typing import Any

import numpy as np
import torch
from transformers import AutoModelForSequenceClassification

from deployments.backends.hf.described import load_pooled
from deployments.backends.hf.grouped_attention import avoid_scores
from deployments.backends.hf.score import padded_tensors, prepare_for_batches, skip_unread_tokens
from deployments.backends.hf.split_batcher import unpadded_batcher
from deployments.backends.hf.weights import load_pretrained
from deployments.engine.step_health import StepHealth
from deployments.executors.checkpoint import Checkpoint
from deployments.executors.packed_linear import held_by, pack_if_chosen
from deployments.executors.pooled import LabelHead, PooledModel
from deployments.executors.verify import mismatch
from deployments.models.description import require
from deployments.protocol.specs import ClassifierSpec, Share
from deployments.scoring.batcher import Batcher
from deployments.scoring.classifier import BatchingClassifier, ClassifierCheckpoint
from deployments.scoring.inputs import EncodedText
from deployments.scoring.interfaces import TextClassifier
from deployments.scoring.schedule import BATCH_LIMITS


def load(spec: ClassifierSpec, share: Share) -> TextClassifier:
    checkpoint = ClassifierCheckpoint.fetch(spec, share)
    files = AutoModelForSequenceClassification, checkpoint.folder, spec, share
    limits, health, info = BATCH_LIMITS[share.device], StepHealth(share.device), checkpoint.info
    described, execution = load_pooled(partial(_Described, checkpoint.pad_id), "classifier", *files)
    batcher: Batcher[EncodedText, np.ndarray]
    if described:
        batcher = unpadded_batcher(described, limits, health, share.device)
    else:
        model = load_pretrained(*files)
        avoid_scores(model, share)
        execution = pack_if_chosen(model.base_model, execution)
        forward = _OnModules(model, checkpoint.pad_id)
        if forward.is_altered_by_padding(checkpoint.examples()):
            info = replace(info, batches=False, batches_reason="padding alters its results")
            limits = replace(limits, rows=1)
        batcher = Batcher(forward, limits, health)
    classifier = BatchingClassifier(checkpoint.format, batcher, replace(info, **execution.info()))
    classifier.held = described.model.held if described else partial(held_by, model)
    return classifier


class _Described:
    def __init__(self, pad_id: int | None, weights: Checkpoint, model: PooledModel) -> None:
        description = weights.description
        require(description.classifier, "it has no classifier")
        assert description.classifier
        self._head, self._pad_id = LabelHead.of(description.classifier, weights), pad_id
        self.model = model

    def __call__(self, texts: Sequence[EncodedText]) -> np.ndarray:
        return self._head.logits(self.model, texts, self._pad_id).numpy()


class _OnModules:
    def __init__(self, model: Any, pad_id: int | None) -> None:
        self._model, self._pad_id = model, pad_id
        # BART and T5 read a text's last end token, and want equally many in each row of a batch.
        self._end_id = model.config.eos_token_id if model.config.is_encoder_decoder else None
        skip_unread_tokens(model)

    def __call__(self, texts: Sequence[EncodedText]) -> list[np.ndarray]:
        if self._end_id is None:
            return list(self._logits(texts).numpy())
        groups: defaultdict[int, dict[int, EncodedText]] = defaultdict(dict)
        for at, text in enumerate(texts):
            if self._end_id not in text.ids:  # token ids, or a text without its frame
                text = replace(text, ids=[*text.ids[:-1], self._end_id])
            groups[text.ids.count(self._end_id)][at] = text
        found: dict[int, np.ndarray] = {}
        for group in groups.values():
            found.update(zip(group, self._logits([*group.values()]).numpy(), strict=True))
        return [found[at] for at in range(len(texts))]

    def is_altered_by_padding(self, texts: Sequence[EncodedText]) -> bool:
        """As in FNet, which has no mask."""
        alone = torch.cat([self._logits([text]) for text in texts])
        is_exact = self._model.dtype is torch.float32 and not self._model.is_quantized
        return mismatch(self._logits(texts), alone, is_exact) is not None

    @torch.inference_mode()
    def _logits(self, texts: Sequence[EncodedText]) -> torch.Tensor:
        pad_id = self._pad_id
        if pad_id is None:  # then each text's own last token is read, so none may end in this
            last_ids = {text.ids[-1] for text in texts}
            pad_id = next(token for token in count() if token not in last_ids)
        prepare_for_batches(self._model, pad_id)
        inputs = padded_tensors(texts, pad_id, self._model.device)
        return self._model(**inputs).logits.float().cpu()
