"""Embedding models on ONNX Runtime. The graph gives token states, and the pooling is ours."""

from typing import Any

from deployments.backends.onnx.encoder import EncoderTask, load_batcher
from deployments.protocol.messages import EmbedRequest
from deployments.protocol.specs import EmbeddingSpec, Share
from deployments.scoring.embedder import BatchingEmbedder
from deployments.scoring.embedding_checkpoint import EmbeddingCheckpoint
from deployments.scoring.interfaces import Embedder

_EXAMPLE = EmbedRequest(["Green tea", "A longer text, to pad the first."], truncate="right")


def load(spec: EmbeddingSpec, share: Share) -> Embedder:
    checkpoint = EmbeddingCheckpoint.fetch(spec, share)
    layout, width = checkpoint.format, checkpoint.config.get_text_config().hidden_size
    task = EncoderTask(
        auto_class=checkpoint.auto_class,
        outputs=["last_hidden_state", "token_embeddings"],
        other_kind="a reranker",
        is_valid_shape=lambda shape: shape[1:] == (width,),
        read=checkpoint.head,
        pad_id=layout.pad_id,
        examples=[text for encode in layout.encoders(_EXAMPLE) for text in encode()],
        prepare=_keep_no_cache,
    )
    return BatchingEmbedder(checkpoint, load_batcher(spec, share, task), checkpoint.info())


def _keep_no_cache(model: Any) -> None:
    model.config.use_cache = False
