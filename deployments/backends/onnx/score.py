"""Cross-encoders on ONNX Runtime."""

from transformers import AutoModelForSequenceClassification

from deployments.backends.hf.score import prepare_for_batches, read_margins, skip_unread_tokens
from deployments.backends.onnx.encoder import EncoderTask, load_batcher
from deployments.errors import LoadError
from deployments.protocol.messages import ScoreRequest
from deployments.protocol.specs import RerankerSpec, Share
from deployments.scoring.checkpoint import Checkpoint
from deployments.scoring.interfaces import Scorer
from deployments.scoring.scorer import BatchingScorer

_EXAMPLE_PAIRS = [("tea", "Green tea"), ("Where is it?", "A longer document, to pad the first.")]


def load(spec: RerankerSpec, share: Share) -> Scorer:
    checkpoint = Checkpoint.fetch(spec, share)
    layout = checkpoint.format
    if layout.family != "cross_encoder":
        raise LoadError(f"onnx runs cross-encoders, not {layout.family}. Use transformers")
    task = EncoderTask(
        auto_class=AutoModelForSequenceClassification,
        outputs=["logits"],
        other_kind="an embedding model",
        is_valid_shape=lambda shape: shape in ((1,), (2,)),
        read=lambda logits, _: read_margins(logits),
        pad_id=layout.pad_id,
        examples=layout.encode(ScoreRequest(_EXAMPLE_PAIRS)),
        prepare=lambda model: prepare_for_batches(model, layout.pad_id),
        before_export=skip_unread_tokens,
    )
    batcher = load_batcher(spec, share, task)
    return BatchingScorer(layout, batcher, checkpoint.info(batcher.limits.rows), checkpoint.sign)
