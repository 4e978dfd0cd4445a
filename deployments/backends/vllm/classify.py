"""Text classifiers on vLLM's pooling engine. It gives logits, and the activation is ours."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from deployments.backends.vllm import launch
from deployments.backends.vllm.checks import check_files
from deployments.backends.vllm.pooling import VllmBatcher, batch_arguments
from deployments.engine.step_health import StepHealth
from deployments.files.transformers_catalog import has_head
from deployments.protocol.specs import ClassifierSpec, Share
from deployments.scoring.classifier import BatchingClassifier, ClassifierCheckpoint
from deployments.scoring.inputs import Encoded, EncodedText
from deployments.scoring.interfaces import TextClassifier
from deployments.scoring.schedule import BATCH_LIMITS


def load(spec: ClassifierSpec, share: Share) -> TextClassifier:
    checkpoint = ClassifierCheckpoint.fetch(spec, share)
    limits = BATCH_LIMITS[share.device]
    share = replace(share, max_context=checkpoint.format.max_length)
    task_arguments = batch_arguments(limits, share.max_context)
    check_files(spec)
    arguments = launch.engine_arguments(spec, share, checkpoint.folder, task_arguments)
    llm = launch.start(arguments, share)
    batcher = _Batcher(llm, "classify", _logits, limits, StepHealth(share.device))
    if not has_head(checkpoint.config.model_type, "MASKED_LM"):
        batcher.skipped_id = checkpoint.pad_id
    return BatchingClassifier(checkpoint.format, batcher, checkpoint.info)


class _Batcher(VllmBatcher[EncodedText, np.ndarray]):
    """vLLM reads a decoder's last token, and transformers its last one that is not padding."""

    skipped_id: int | None = None

    async def _output(self, row: Encoded) -> Any:
        end = len(row.ids)
        while end > 1 and row.ids[end - 1] == self.skipped_id:
            end -= 1
        return await super()._output(replace(row, ids=row.ids[:end]))


def _logits(outputs: list[Tensor], _: Sequence[EncodedText]) -> np.ndarray:
    return torch.stack(outputs).float().numpy()
