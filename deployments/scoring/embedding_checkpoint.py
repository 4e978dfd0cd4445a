"""What every embedding backend reads before the weights: the pipeline, the format and the head."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from transformers import AutoModel, AutoModelForTextEncoding

from deployments.model_info import EmbeddingInfo
from deployments.scoring.checkpoint import architecture_of, read_model_files
from deployments.scoring.pipeline import Pipeline, read_pipeline
from deployments.scoring.pooling import Head
from deployments.scoring.text_format import TextFormat
from deployments.specs import EmbeddingSpec, Share

_ENCODER_DECODERS = frozenset({"t5", "mt5", "umt5"})  # of which only the encoder is used


@dataclass(frozen=True)
class EmbeddingCheckpoint:
    folder: Path
    config: Any  # the model's config, from transformers
    pipeline: Pipeline
    format: TextFormat
    head: Head
    spec: EmbeddingSpec
    share: Share

    @classmethod
    def fetch(cls, spec: EmbeddingSpec, share: Share) -> "EmbeddingCheckpoint":
        folder, config, tokenizer, max_length = read_model_files(spec, share)
        is_decoder = architecture_of(config).endswith("ForCausalLM")
        pipeline = read_pipeline(folder, is_decoder and getattr(config, "is_causal", True))
        if spec.max_context is None:
            max_length = min(max_length, pipeline.max_seq_length or tokenizer.model_max_length)
        text_config = config.get_text_config()
        layout = TextFormat(tokenizer, pipeline, max_length, text_config.vocab_size)
        head = Head(pipeline, text_config.hidden_size)
        return cls(folder, config, pipeline, layout, head, spec, share)

    @property
    def auto_class(self) -> Any:
        has_decoder = self.config.model_type in _ENCODER_DECODERS
        return AutoModelForTextEncoding if has_decoder else AutoModel

    @property
    def is_matryoshka(self) -> bool:
        declared = ("is_matryoshka", "matryoshka_dimensions")
        return self.spec.matryoshka or any(getattr(self.config, key, None) for key in declared)

    def info(self) -> EmbeddingInfo:
        dimensions = self.head.dimensions
        return EmbeddingInfo(
            dimensions=min(dimensions, self.pipeline.truncate_dim or dimensions),
            pooling="+".join(self.pipeline.pooling),
            max_input_length=self.format.max_length,
            dtype=self.share.dtype,
            prompt_names=[name for name, text in self.pipeline.prompts.items() if text],
        )
