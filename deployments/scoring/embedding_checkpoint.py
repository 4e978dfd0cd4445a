"""What every embedding backend reads before the weights: the pipeline, the format and the head."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from transformers import AutoModel, AutoModelForTextEncoding

from deployments.files.adapters import ADAPTER_FOLDER
from deployments.files.names import ADAPTER_CONFIG
from deployments.files.sources import Source
from deployments.protocol.model_info import EmbeddingInfo
from deployments.protocol.specs import EmbeddingSpec, Share
from deployments.scoring.model_files import (
    architecture_of,
    most_tokens,
    read_config,
    read_tokenizer,
)
from deployments.scoring.pipeline import EmbedPipeline
from deployments.scoring.pooling import Head
from deployments.scoring.prompts import Prompts
from deployments.scoring.sentence_files import SentenceFiles, read_section
from deployments.scoring.text_format import TextFormat

_ENCODER_DECODERS = frozenset({"t5", "mt5", "umt5"})  # of which only the encoder is used


@dataclass(frozen=True)
class EmbeddingCheckpoint:
    folder: Path
    config: Any  # the model's config, from transformers
    pipeline: EmbedPipeline
    format: TextFormat
    head: Head
    spec: EmbeddingSpec
    share: Share

    @classmethod
    def fetch(cls, spec: EmbeddingSpec, share: Share) -> "EmbeddingCheckpoint":
        folder = Source.of(spec).fetch()
        config = read_config(folder, spec)
        pipeline = _read_pipeline(folder, config)
        tokenizer = read_tokenizer(folder, spec, pipeline.transformer)
        most = most_tokens(config, share)
        limits: dict[str | None, int]
        limits = {None: most if spec.max_context else min(most, tokenizer.model_max_length)}
        limits |= {
            role: min(most, n) for role, n in pipeline.transformer.max_tokens_by_role.items()
        }
        prompts = Prompts(
            pipeline.prompts, spec.prompts, pipeline.default_prompt_name, *_names(spec, folder)
        )
        text_config = config.get_text_config()
        layout = TextFormat(
            tokenizer, prompts, pipeline.include_prompt, limits, text_config.vocab_size
        )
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
            prompt_names=[name for name, text in self.format.prompts.by_name.items() if text],
        )


def _read_pipeline(folder: Path, config: Any) -> EmbedPipeline:
    """Without `modules.json`, an encoder's tokens are averaged and a decoder's last is taken."""
    if files := SentenceFiles.find(folder):
        pipeline = EmbedPipeline.read(files)
        pipeline.transformer.check_config(config)
        return pipeline
    is_decoder = architecture_of(config).endswith("ForCausalLM")
    is_causal = is_decoder and getattr(config, "is_causal", True)
    return EmbedPipeline(("lasttoken" if is_causal else "mean",))


def _names(spec: EmbeddingSpec, folder: Path) -> tuple[str, list[str]]:
    """The model's own name, and those of the models that its files say it was made from."""
    source = Source.of(spec)
    origins = (
        read_section(folder, "config.json").get("_name_or_path", str, ""),
        read_section(folder / ADAPTER_FOLDER, ADAPTER_CONFIG).get(
            "base_model_name_or_path", str, ""
        ),
    )
    return _model_name(str(source)), [_model_name(each) for each in origins]


def _model_name(location: str) -> str:
    """The end of a hub id or a path, or the repository of a snapshot in the hub's cache."""
    path = Path(location)
    is_snapshot = path.parent.name == "snapshots"
    return path.parents[1].name.rpartition("--")[2] if is_snapshot else path.name
