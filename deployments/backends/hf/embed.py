"""Embedding models on transformers, encoders and decoders alike, behind the shared batcher."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import torch

from deployments.backends.hf.fused_encoder import accelerate_encoder
from deployments.backends.hf.grouped_attention import avoid_scores
from deployments.backends.hf.score import padded_tensors
from deployments.backends.hf.split_batcher import SplitBatcher
from deployments.backends.hf.weights import load_pretrained
from deployments.engine.step_health import StepHealth
from deployments.protocol.specs import EmbeddingSpec, Share
from deployments.scoring.batcher import Batcher
from deployments.scoring.embedder import BatchingEmbedder
from deployments.scoring.embedding_checkpoint import EmbeddingCheckpoint
from deployments.scoring.inputs import EncodedText, join
from deployments.scoring.interfaces import Embedder
from deployments.scoring.schedule import BATCH_LIMITS


def load(spec: EmbeddingSpec, share: Share) -> Embedder:
    checkpoint = EmbeddingCheckpoint.fetch(spec, share)
    model = load_pretrained(checkpoint.auto_class, checkpoint.folder, spec, share)
    model.config.use_cache = False
    avoid_scores(model, share)
    fused, report = accelerate_encoder(model, share)
    head, pad_id = checkpoint.head, checkpoint.format.pad_id

    @torch.inference_mode()
    def forward(texts: Sequence[EncodedText]) -> np.ndarray:
        if fused is None:
            inputs = padded_tensors(texts, pad_id, model.device)
            return head(model(**inputs).last_hidden_state, texts)
        if head.reads_first_token_only(texts):
            return head.project(fused.states(*join(texts), first_only=True))
        return head(fused.states(*join(texts)), texts)

    limits, health = BATCH_LIMITS[share.device], StepHealth(share.device)
    batcher = (SplitBatcher if fused else Batcher)(forward, limits, health)
    info = replace(checkpoint.info(), kernels=report.kernels, kernels_reason=report.reason)
    return BatchingEmbedder(checkpoint, batcher, info)
