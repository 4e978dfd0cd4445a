"""Which kind of model a checkpoint is, by its config and its sentence-transformers files."""

from deployments.errors import LoadError
from deployments.files.transformers_catalog import has_head
from deployments.protocol.kinds import KINDS
from deployments.protocol.specs import BaseSpec, ClassifierSpec, Kind, ModelSpec, RerankerSpec
from deployments.scoring.family import family_of, family_refusal, is_classifier
from deployments.scoring.labels import labels_refusal
from deployments.sizing.model_shape import ModelShape, read_shape

_LANGUAGE_HEADS = ("ForCausalLM", "LMHeadModel", "ForConditionalGeneration")
_OTHER_HEADS = ("ForTokenClassification", "ForQuestionAnswering", "ForMultipleChoice", "ForCTC")
_WHISPER_CLASSES = ("", "WhisperForConditionalGeneration")
_GGUF_RANK_POOLING = 4
_NOUNS: dict[Kind, str] = {
    "chat": "a text generator",
    "gpt": "a text generator",
    "reranker": "a reranker",
    "embedding": "an embedding model",
    "classifier": "a classifier",
    "transcription": "a speech recogniser",
}


def read_kind(source: str) -> Kind:
    """The kind to serve a source as. Raises LoadError if it cannot be read, or no kind suits it."""
    if source.startswith("builtin:"):
        return "action"
    shape = read_shape(BaseSpec(source=source))
    if (kind := kind_of(shape)) is None:
        raise LoadError(_no_kind(source, shape))
    # Only its name tells a Qwen3 reranker from the chat model that it was tuned from.
    is_named_reranker = "rerank" in source.rstrip("/").rpartition("/")[2].lower()
    if is_named_reranker and shape.model_type.startswith("qwen3"):
        return "reranker"
    if kind == "reranker" and is_classifier(shape.architecture):
        # A decoder whose labels have no names, such as a reward model, has no layout for a pair.
        spec = RerankerSpec(source=source)
        if family_refusal(spec, shape.model_type, shape.architecture, spec.dtype):
            return "classifier"
    return kind


def kind_of(shape: ModelShape) -> Kind | None:
    """None for a model that no kind serves, such as T5 or a tagger."""
    config, architecture = shape.config, shape.architecture
    if shape.format == "gguf":
        if config.get("pooling_type") == _GGUF_RANK_POOLING:
            return "reranker"
        return (
            "embedding" if config.get("pooling_type") or config.get("causal") is False else "chat"
        )
    if is_classifier(architecture):
        return "classifier" if labels_refusal("", config) else "reranker"
    if shape.model_type == "whisper":
        return "transcription" if architecture in _WHISPER_CLASSES else None
    if shape.sentence.is_cross_encoder:
        return "reranker"
    if "Pooling" in shape.sentence.modules:
        return "embedding"
    if config.get("is_encoder_decoder"):
        return "reranker" if shape.model_type == "t5gemma2" else None
    if architecture.endswith(_OTHER_HEADS):
        return None
    if has_head(shape.model_type, "MASKED_LM") and not architecture.endswith(_LANGUAGE_HEADS):
        return "embedding"
    return "gpt" if shape.is_bare_gpt or shape.model_type == "gpt2" else "chat"


def kind_refusal(spec: ModelSpec, shape: ModelShape) -> str | None:
    """Why the model cannot be of the spec's kind, with the kind that it is."""
    found = kind_of(shape)
    if found is None:
        # Remote code can give any checkpoint another head.
        return None if _runs_own_code(spec, shape) else _no_kind(spec.source, shape)
    wrong = f"{spec.source} is {_NOUNS[found]}, so it cannot be `kind: {spec.kind}`. "
    wrong += f"Set `kind: {found}`"
    is_same_task = KINDS[found].spec.task == spec.task
    if isinstance(spec, ClassifierSpec):
        return None if is_classifier(shape.architecture) or _runs_own_code(spec, shape) else wrong
    if found == "classifier":
        if _runs_own_code(spec, shape):
            return None
        return labels_refusal(spec.source, shape.config) if spec.kind == "reranker" else wrong
    if isinstance(spec, RerankerSpec) and found != "transcription":
        is_certain = shape.architecture or shape.sentence.modules
        if found == "embedding" and is_certain and not _runs_own_code(spec, shape):
            return wrong
        if reason := family_refusal(spec, shape.model_type, shape.architecture, spec.dtype):
            return reason if is_same_task else f"{reason}. Otherwise, set `kind: {found}`"
        needs_classifier = family_of(spec, shape.model_type) == "cross_encoder"
        has_other_head = shape.architecture.endswith(_LANGUAGE_HEADS)
        return wrong if needs_classifier and has_other_head and not is_same_task else None
    return None if is_same_task else wrong


def _runs_own_code(spec: ModelSpec, shape: ModelShape) -> bool:
    return spec.trust_remote_code and "auto_map" in shape.config


def _no_kind(source: str, shape: ModelShape) -> str:
    return (
        f"{source} is a {shape.architecture or shape.model_type} model, which no kind serves: "
        "it is not a decoder-only text generator, a reranker, an embedding model, a text "
        "classifier or Whisper"
    )
