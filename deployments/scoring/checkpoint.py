"""What every reranker backend reads before the weights: the family, its format and its limits."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any, get_args

from transformers import AutoConfig, AutoTokenizer

from deployments.budgets import OFFSET_POSITIONS
from deployments.errors import LoadError
from deployments.model_info import RerankerInfo
from deployments.scoring.family import family_of, family_refusal, is_classifier, prompt_refusal
from deployments.scoring.formats import CrossEncoderFormat, KalmFormat, PairFormat, Qwen3Format
from deployments.sources import Source
from deployments.specs import BaseSpec, EncoderChunkSize, RerankerFamily, RerankerSpec, Share

_FORMATS: dict[RerankerFamily, type[PairFormat]] = {
    "cross_encoder": CrossEncoderFormat,
    "qwen3": Qwen3Format,
    "kalm": KalmFormat,
}


@dataclass(frozen=True)
class Checkpoint:
    folder: Path
    config: Any  # the model's config, from transformers
    format: PairFormat
    spec: RerankerSpec
    share: Share

    @classmethod
    def fetch(cls, spec: RerankerSpec, share: Share) -> "Checkpoint":
        folder, config, tokenizer, max_length = read_model_files(spec, share)
        if reason := family_refusal(spec, config.model_type, architecture_of(config), share.dtype):
            raise LoadError(reason)
        family = family_of(spec, config.model_type)
        if is_classifier(architecture_of(config)) and config.num_labels > 2:
            raise LoadError(f"{spec.source} has {config.num_labels} labels; a reranker has 1 or 2")
        layout = _FORMATS[family](tokenizer, spec, max_length)
        # The plan reads no tokenizer, and knows only the common decoders.
        if spec.family == "auto" and isinstance(layout, CrossEncoderFormat) and layout.joins_texts:
            raise LoadError(prompt_refusal(spec))
        return cls(folder, config, layout, spec, share)

    @property
    def is_classifier(self) -> bool:
        return is_classifier(architecture_of(self.config))

    def info(self, batch_size: int) -> RerankerInfo:
        """The Scorer's `info`, for a backend that runs on one device."""
        pools = self.format.family == "kalm"
        return RerankerInfo(
            family=self.format.family,
            query_max_length=self.format.query_max_length,
            document_max_length=self.format.document_max_length,
            encoder_chunk_size=self.spec.encoder_chunk_size if pools else None,
            supported_encoder_chunk_sizes=list(get_args(EncoderChunkSize)) if pools else [],
            max_model_len=self.format.max_length,
            batch_size=batch_size,
            dtype=self.share.dtype,
            gpu_memory_utilization=min(self.share.num_gpus, 1.0),
        )


def read_model_files(spec: BaseSpec, share: Share) -> tuple[Path, Any, Any, int]:
    """The folder, transformers' config and tokenizer, and the most tokens of one input."""
    folder = Source.of(spec).fetch()
    try:
        config = AutoConfig.from_pretrained(folder, trust_remote_code=spec.trust_remote_code)
        tokenizer = AutoTokenizer.from_pretrained(folder, trust_remote_code=spec.trust_remote_code)
    except (OSError, ValueError) as error:
        raise LoadError(f"cannot read {spec.source}: {error}") from error
    # Without its files, transformers makes a tokenizer that knows only the special tokens.
    if not tokenizer.is_fast or len(tokenizer) <= len(tokenizer.all_special_ids):
        raise LoadError(f"{spec.source} has no tokenizer.json")
    max_length = min(share.max_context, _positions(config) or share.max_context)
    return folder, config, tokenizer, max_length


def architecture_of(config: Any) -> str:
    return (config.architectures or [""])[0]


def _positions(config: Any) -> int | None:
    positions = getattr(config.get_text_config(decoder=True), "max_position_embeddings", None)
    if positions and config.model_type in OFFSET_POSITIONS:
        return int(positions - config.pad_token_id - 1)
    return positions
