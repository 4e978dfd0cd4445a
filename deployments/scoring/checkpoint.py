"""What every reranker backend reads before the weights: the family, its format and its limits."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any, get_args

from deployments.errors import LoadError
from deployments.files.sources import Source
from deployments.protocol.model_info import RerankerInfo
from deployments.protocol.specs import EncoderChunkSize, RerankerFamily, RerankerSpec, Share
from deployments.scoring.family import family_of, family_refusal, is_classifier, prompt_refusal
from deployments.scoring.formats import CrossEncoderFormat, KalmFormat, PairFormat, Qwen3Format
from deployments.scoring.labels import labels_refusal, lists_relevant_first
from deployments.scoring.model_files import (
    architecture_of,
    most_tokens,
    read_config,
    read_tokenizer,
)
from deployments.scoring.pair_template import render_probe
from deployments.scoring.pipeline import ScorePipeline, check_activation
from deployments.scoring.sentence_files import Section, SentenceFiles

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
        folder = Source.of(spec).fetch()
        config = read_config(folder, spec)
        if reason := family_refusal(spec, config.model_type, architecture_of(config), share.dtype):
            raise LoadError(reason)
        family = family_of(spec, config.model_type)
        has_labels = family == "cross_encoder" or is_classifier(architecture_of(config))
        if has_labels and (reason := labels_refusal(spec.source, config.to_dict())):
            raise LoadError(reason)
        pipeline = _read_pipeline(folder, config, family)
        tokenizer = read_tokenizer(folder, spec, pipeline.transformer)
        max_length = most_tokens(config, share)
        if spec.max_context is None and family != "kalm":
            max_length = min(max_length, tokenizer.model_max_length)
        layout = _FORMATS[family](tokenizer, spec, max_length, pipeline)
        _check_prompt(spec, layout, render_probe(tokenizer, pipeline))
        if isinstance(layout, CrossEncoderFormat):
            text_config = config.get_text_config()
            layout.choose_padding(
                getattr(text_config, "pad_token_id", None), text_config.vocab_size
            )
        return cls(folder, config, layout, spec, share)

    @property
    def sign(self) -> int:
        """-1 if the second of two labels, which a backend's margin favours, means irrelevant."""
        return -1 if self.is_classifier and lists_relevant_first(self.config.to_dict()) else 1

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


def _read_pipeline(folder: Path, config: Any, family: RerankerFamily) -> ScorePipeline:
    saved = Section("config.json", config.to_dict())  # where older versions kept the activation
    check_activation(saved.section("sentence_transformers"), "activation_fn")
    check_activation(saved, "sbert_ce_default_activation_function")
    files = SentenceFiles.find(folder)
    # An embedder's files, left in a model tuned from it, count for nothing in that library either.
    # KaLM's modules are its maker's code for what the family computes.
    if files is None or not files.is_cross_encoder or family == "kalm":
        return ScorePipeline()
    pipeline = ScorePipeline.read(files)
    pipeline.transformer.check_config(config)
    return pipeline


def _check_prompt(spec: RerankerSpec, layout: PairFormat, from_template: str | None) -> None:
    """A `family` in the config replaces a template that the family cannot follow."""
    is_followed = from_template is None or layout.follow(from_template)
    if spec.family != "auto":
        return
    if not is_followed:
        raise LoadError(
            f"sentence_bert_config.json in {spec.source} puts each pair through the model's chat "
            f"template (`modality_config.message`), which Fleetserve cannot apply. If the model "
            f"also works with that family's layout, set `family: {layout.family}`"
        )
    # The plan reads no tokenizer, and knows only the common decoders.
    if isinstance(layout, CrossEncoderFormat) and layout.joins_texts:
        raise LoadError(prompt_refusal(spec))
