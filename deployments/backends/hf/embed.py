"""Embedding models, encoders and decoders alike, behind the shared batcher."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch

from deployments.backends.hf.described import load_pooled
from deployments.backends.hf.grouped_attention import avoid_scores
from deployments.backends.hf.score import padded_tensors
from deployments.backends.hf.split_batcher import unpadded_batcher
from deployments.backends.hf.weights import load_pretrained
from deployments.engine.step_health import StepHealth
from deployments.executors.packed_linear import held_by, pack_if_chosen
from deployments.executors.pooled import PooledModel
from deployments.protocol.specs import EmbeddingSpec, Share
from deployments.scoring.batcher import Batcher
from deployments.scoring.embedder import BatchingEmbedder
from deployments.scoring.embedding_checkpoint import EmbeddingCheckpoint
from deployments.scoring.inputs import EncodedText
from deployments.scoring.interfaces import Embedder
from deployments.scoring.pooling import Head
from deployments.scoring.schedule import BATCH_LIMITS


def load(spec: EmbeddingSpec, share: Share) -> Embedder:
    checkpoint = EmbeddingCheckpoint.fetch(spec, share)
    files = checkpoint.auto_class, checkpoint.folder, spec, share
    limits, health = BATCH_LIMITS[share.device], StepHealth(share.device)
    pooled, execution = load_pooled(lambda _, model: model, "none", *files)
    batcher: Batcher[EncodedText, np.ndarray]
    if pooled:
        forward = partial(_embed_described, pooled, checkpoint.head)
        batcher = unpadded_batcher(forward, limits, health, share.device)
    else:
        model = load_pretrained(*files)
        model.config.use_cache = False
        avoid_scores(model, share)
        execution = pack_if_chosen(model.base_model, execution)
        batcher = Batcher(partial(_embed_on_modules, model, checkpoint), limits, health)
    embedder = BatchingEmbedder(checkpoint, batcher, replace(checkpoint.info(), **execution.info()))
    embedder.held = pooled.held if pooled else partial(held_by, model)
    return embedder


@torch.inference_mode()
def _embed_described(model: PooledModel, head: Head, texts: Sequence[EncodedText]) -> np.ndarray:
    if row := head.only_row(texts):
        return head.project(model.states(texts, row))
    return head(model.states(texts), texts)


@torch.inference_mode()
def _embed_on_modules(
    model: Any, checkpoint: EmbeddingCheckpoint, texts: Sequence[EncodedText]
) -> np.ndarray:
    inputs = padded_tensors(texts, checkpoint.format.pad_id, model.device)
    return checkpoint.head(model(**inputs).last_hidden_state, texts)
