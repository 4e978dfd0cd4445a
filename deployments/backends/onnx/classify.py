"""Text classifiers on ONNX Runtime."""

from transformers import AutoModelForSequenceClassification

from deployments.backends.hf.score import prepare_for_batches, skip_unread_tokens
from deployments.backends.onnx.encoder import EncoderTask, load_batcher
from deployments.protocol.specs import ClassifierSpec, Share
from deployments.scoring.classifier import BatchingClassifier, ClassifierCheckpoint
from deployments.scoring.interfaces import TextClassifier


def load(spec: ClassifierSpec, share: Share) -> TextClassifier:
    checkpoint = ClassifierCheckpoint.fetch(spec, share)
    pad_id = checkpoint.pad_id or 0
    task = EncoderTask(
        auto_class=AutoModelForSequenceClassification,
        outputs=["logits"],
        other_kind="an embedding model",
        is_valid_shape=lambda shape: shape == (len(checkpoint.info.labels),),
        read=lambda logits, _: logits.float().cpu().numpy(),
        pad_id=pad_id,
        examples=checkpoint.examples(),
        prepare=lambda model: prepare_for_batches(model, pad_id),
        before_export=skip_unread_tokens,
    )
    return BatchingClassifier(checkpoint.format, load_batcher(spec, share, task), checkpoint.info)
