"""Embedding models on vLLM's pooling engine.

vLLM gets a folder without the sentence-transformers files, since it passes over what it cannot
read in them. It pools where it has the mode, and otherwise returns every token's state. Dense
layers and normalisation are ours, as on the other backends.
"""

import tempfile
import weakref
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from deployments.backends.vllm import launch
from deployments.backends.vllm.checks import check_files
from deployments.backends.vllm.pooling import VllmBatcher, batch_arguments
from deployments.engine.step_health import StepHealth
from deployments.files.names import MODULES_FILE
from deployments.protocol.specs import EmbeddingSpec, Share
from deployments.scoring.embedder import BatchingEmbedder
from deployments.scoring.embedding_checkpoint import EmbeddingCheckpoint
from deployments.scoring.inputs import EncodedText
from deployments.scoring.interfaces import Embedder
from deployments.scoring.pipeline import EmbedPipeline
from deployments.scoring.schedule import BATCH_LIMITS
from deployments.scoring.sentence_files import MODEL_FILE, TRANSFORMER_FILES

_POOLING_TYPES = {"cls": "CLS", "mean": "MEAN", "lasttoken": "LAST"}
_HIDDEN_FILES = (MODULES_FILE, MODEL_FILE, *TRANSFORMER_FILES)


def load(spec: EmbeddingSpec, share: Share) -> Embedder:
    checkpoint = EmbeddingCheckpoint.fetch(spec, share)
    limits, head = BATCH_LIMITS[share.device], checkpoint.head
    share = replace(share, max_context=checkpoint.format.longest)
    pooler = pooler_settings(checkpoint.pipeline)

    def read(outputs: list[Tensor], texts: Sequence[EncodedText]) -> np.ndarray:
        if pooler["task"] == "embed":
            return head.project(torch.stack(outputs))
        return head(torch.cat(outputs), texts)

    links = tempfile.TemporaryDirectory(prefix="fleetserve-embed-")
    for path in checkpoint.folder.iterdir():
        if path.name not in _HIDDEN_FILES:
            Path(links.name, path.name).symlink_to(path)
    task_arguments = batch_arguments(limits, share.max_context) | {"pooler_config": pooler}
    check_files(spec)
    llm = launch.start(
        launch.engine_arguments(spec, share, Path(links.name), task_arguments), share
    )
    batcher = VllmBatcher(llm, pooler["task"], read, limits, StepHealth(share.device))
    weakref.finalize(batcher, links.cleanup)
    return BatchingEmbedder(checkpoint, batcher, checkpoint.info())


def pooler_settings(pipeline: EmbedPipeline) -> dict[str, str]:
    mode, *others = pipeline.pooling
    if mode in _POOLING_TYPES and not others and (pipeline.include_prompt or mode == "lasttoken"):
        return {"task": "embed", "seq_pooling_type": _POOLING_TYPES[mode]}
    return {"task": "token_embed", "tok_pooling_type": "ALL"}
