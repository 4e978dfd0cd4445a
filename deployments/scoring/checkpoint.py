"""What every reranker backend reads before the weights: the family, its format and its limits."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any, get_args

from transformers import AutoConfig, AutoTokenizer

from deployments.errors import LoadError
from deployments.scoring.formats import CrossEncoderFormat, KalmFormat, PairFormat, Qwen3Format
from deployments.sources import Source
from deployments.specs import EncoderChunkSize, RerankerFamily, RerankerSpec, Share

_FORMATS: dict[RerankerFamily, type[PairFormat]] = {
    "cross_encoder": CrossEncoderFormat,
    "qwen3": Qwen3Format,
    "kalm": KalmFormat,
}
# These number their positions from after the padding id, so the first few cannot be used.
_OFFSET_POSITIONS = frozenset({"roberta", "xlm-roberta", "xlm-roberta-xl", "camembert", "mpnet"})


@dataclass(frozen=True)
class Checkpoint:
    folder: Path
    config: Any  # the model's config, from transformers
    format: PairFormat
    spec: RerankerSpec
    share: Share

    @classmethod
    def fetch(cls, spec: RerankerSpec, share: Share) -> "Checkpoint":
        folder = Source.of(spec).fetch()
        try:
            config = AutoConfig.from_pretrained(folder, trust_remote_code=spec.trust_remote_code)
            tokenizer = AutoTokenizer.from_pretrained(
                folder, trust_remote_code=spec.trust_remote_code
            )
        except (OSError, ValueError) as error:
            raise LoadError(f"cannot read {spec.source}: {error}") from error
        # Without its files, transformers makes a tokenizer that knows only the special tokens.
        if not tokenizer.is_fast or len(tokenizer) <= len(tokenizer.all_special_ids):
            raise LoadError(f"{spec.source} has no tokenizer.json")
        family = _family(config, spec)
        if _is_classifier(config) and config.num_labels > 2:
            raise LoadError(f"{spec.source} has {config.num_labels} labels; a reranker has 1 or 2")
        if family == "kalm" and share.dtype == "float16":
            raise LoadError("KaLM overflows in float16. Set dtype to bfloat16 or float32")
        max_length = min(share.max_context, _positions(config) or share.max_context)
        return cls(folder, config, _FORMATS[family](tokenizer, spec, max_length), spec, share)

    @property
    def is_classifier(self) -> bool:
        """Whether the weights end in a scoring head, and not in a language model's."""
        return _is_classifier(self.config)

    def facts(self, batch_size: int) -> dict[str, Any]:
        """The Scorer's `facts`, for a backend that runs on one device."""
        pools = self.format.family == "kalm"
        return {
            "family": self.format.family,
            "query_max_length": self.format.query_max_length,
            "document_max_length": self.format.document_max_length,
            "encoder_chunk_size": self.spec.encoder_chunk_size if pools else None,
            "supported_encoder_chunk_sizes": list(get_args(EncoderChunkSize)) if pools else [],
            "max_model_len": self.format.max_length,
            "batch_size": batch_size,
            "dtype": self.share.dtype,
            "gpu_memory_utilization": min(self.share.num_gpus, 1.0),
            "tensor_parallel_size": 1,
        }


def _is_classifier(config: Any) -> bool:
    return any(name.endswith("ForSequenceClassification") for name in config.architectures or ())


def _family(config: Any, spec: RerankerSpec) -> RerankerFamily:
    if spec.family != "auto":
        if (spec.family == "kalm") != (config.model_type == "t5gemma2"):
            raise LoadError(f"{spec.source} is a {config.model_type} model, not {spec.family}")
        return spec.family
    if config.model_type == "t5gemma2":
        return "kalm"
    # Qwen3 rerankers need their template even once converted to a classifier.
    if config.model_type.startswith("qwen3"):
        return "qwen3"
    if _is_classifier(config):
        return "cross_encoder"
    raise LoadError(
        f"{spec.source} ({config.model_type}) is not a cross-encoder, a Qwen3 reranker or KaLM. "
        "If it answers Qwen3's yes/no prompt, set `family: qwen3`"
    )


def _positions(config: Any) -> int | None:
    positions = getattr(config.get_text_config(decoder=True), "max_position_embeddings", None)
    if positions and config.model_type in _OFFSET_POSITIONS:
        return int(positions - config.pad_token_id - 1)
    return positions
