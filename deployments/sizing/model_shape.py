"""Reads a model's shape from its config and its weight files' headers, without any weights."""

import json
import re
from collections import Counter
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Literal

from deployments.errors import LoadError
from deployments.files.gguf_types import check_numbers, exact_context_length, longrope_length
from deployments.files.model_config import (
    TOWER,
    Config,
    context_limit,
    count_layers,
    kv_elements_by_layer,
    layer_kinds,
    number,
    state_elements,
    text_config,
)
from deployments.files.names import MODULES_FILE
from deployments.files.quantized_config import with_side_file
from deployments.files.sources import Source
from deployments.files.tensor_headers import Header, TensorInfo, read_header
from deployments.files.transformers_catalog import config_defaults
from deployments.models.description import Description, Inexact
from deployments.models.gguf import describe_gguf
from deployments.models.registry import describe
from deployments.protocol.specs import BaseSpec, Dtype, EmbeddingSpec, GenerativeSpec, RerankerSpec
from deployments.scoring.family import family_of
from deployments.sizing.model_sampling import model_defaults
from deployments.sizing.sentence_shape import SentenceShape, read_sentence_shape
from deployments.sizing.tower_shape import TOWER_TENSOR, TowerShape, read_tower_shape

WeightFormat = Literal["safetensors", "pickle", "gguf", "onnx"]

_FORMATS: dict[str, WeightFormat] = {"safetensors": "safetensors", "gguf": "gguf", "onnx": "onnx"}
_DTYPES: dict[str, Dtype] = {"F32": "float32", "F16": "float16", "BF16": "bfloat16"}
_NOT_WEIGHTS = re.compile(r"\.(attn\.bias|masked_bias|position_ids|inv_freq)$")
_EMBEDDING = re.compile(r"embed|wte|wpe|token_embd")
_TOKEN_EMBEDDING = re.compile(r"embed|wte|shared")
_GGUF_KEYS = {
    "num_hidden_layers": "block_count",
    "hidden_size": "embedding_length",
    "intermediate_size": "feed_forward_length",
    "num_attention_heads": "attention.head_count",
    "num_key_value_heads": "attention.head_count_kv",
    "head_dim": "attention.key_length",
    "v_head_dim": "attention.value_length",
    "state_size": "ssm.state_size",
    "mamba_d_ssm": "ssm.inner_size",
    "full_attention_interval": "full_attention_interval",
    "pooling_type": "pooling_type",
    "causal": "attention.causal",
}


@dataclass(frozen=True)
class ModelShape:
    """What a model's memory depends on."""

    format: WeightFormat
    model_type: str
    architecture: str  # the transformers class, if the config names one
    is_bare_gpt: bool  # an OpenLLM or nanoGPT checkpoint, which transformers cannot load
    dtype: Dtype  # of the checkpoint's weights that are not quantised
    quant_method: str | None  # of a checkpoint that is quantised already, such as gptq or q8_0
    parameters: int  # a tied head counts once
    embedding_parameters: int  # in look-up tables, which torch and ONNX do not quantise
    tied_head_parameters: int  # 0 unless the head is the embedding
    own_head_parameters: int  # 0 if it is, or if the model is a classifier
    expert_parameters: int  # in mixture-of-experts layers
    stored_bytes: int
    context_limit: int
    vocab_size: int
    hidden_size: int
    intermediate_size: int
    layers: int
    heads: int
    kv_heads: int
    kv_elements_per_token: int  # keys and values of all layers
    state_elements: int  # the recurrent state of one sequence
    config: Config = field(default_factory=dict, compare=False, repr=False)  # see `text_config`
    whole_config: Config = field(default_factory=dict, compare=False, repr=False)  # as in its file
    description: Description | None = field(default=None, compare=False, repr=False)
    undescribed: str | None = None  # why there is none
    gguf_names: Mapping[str, str] = field(default_factory=dict, compare=False, repr=False)
    is_adapter: bool = False  # a PEFT adapter; all else here describes its base model
    sentence: SentenceShape = field(default_factory=SentenceShape)
    tower: TowerShape | None = None  # its vision tower

    @property
    def sentence_limit(self) -> int | None:
        return self.sentence.max_tokens

    @property
    def is_multimodal(self) -> bool:
        """If so, the sizes here leave out its vision and audio towers."""
        return bool(self.config.get("vision_config") or self.config.get("audio_config"))


def read_shape(spec: BaseSpec) -> ModelShape:
    """Raises LoadError if the files cannot be found or understood."""
    source = Source.of(spec)
    sizes = source.list_files()
    base = source.base(sizes)
    base_sizes = base.list_files() if base else sizes
    shape = replace(_read_model(base or source, base_sizes), is_adapter=base is not None)
    if base and shape.tower and _adapts_tower(source, sizes):
        shape = replace(shape, tower=TowerShape(undescribed="its adapter changes its vision tower"))
    if isinstance(spec, GenerativeSpec) and shape.format != "gguf":
        model_defaults(spec)  # which refuses a generation_config.json that cannot be applied
    if base and MODULES_FILE not in sizes:  # an adapter's own modules replace its base model's
        source, sizes = base, base_sizes
    if shape.format == "gguf" or MODULES_FILE not in sizes:
        return shape
    shape = replace(shape, sentence=read_sentence_shape(source, sizes))
    if shape.sentence.refusal and _runs_modules(spec, shape):
        raise LoadError(f"{source}: {shape.sentence.refusal}")
    return shape


def _adapts_tower(source: Source, sizes: Mapping[str, int]) -> bool:
    headers = (read_header(source, name) for name in source.weight_files(sizes))
    return any(TOWER.search(name) for header in headers for name in header.tensors)


def _runs_modules(spec: BaseSpec, shape: ModelShape) -> bool:
    """If not, the files are of another kind than the spec's, or KaLM's own code."""
    if shape.sentence.is_cross_encoder:
        return isinstance(spec, RerankerSpec) and family_of(spec, shape.model_type) != "kalm"
    return isinstance(spec, EmbeddingSpec)


def _read_model(source: Source, sizes: Mapping[str, int]) -> ModelShape:
    names = source.weight_files(sizes)
    weight_format = _FORMATS.get(names[0].rpartition(".")[2], "pickle")
    headers = [] if weight_format == "onnx" else _read_headers(source, names)
    tensors = {name: info for header in headers for name, info in header.tensors.items()}

    try:
        if weight_format == "gguf":
            config = _gguf_config(headers[0], tensors)
        elif "config.json" not in sizes and headers and headers[0].metadata:
            config = headers[0].metadata  # nanoGPT keeps its settings in the checkpoint
        else:
            config = json.loads(source.fetch_file("config.json").read_bytes())
            config = with_side_file(config, source, tensors)
        shape = from_config(config, weight_format)
    except (ValueError, TypeError, LookupError, AttributeError, ArithmeticError) as error:
        described_in = names[0] if weight_format == "gguf" else "config.json"
        raise LoadError(f"{described_in} in {source} describes no model: {error}") from error
    if weight_format == "gguf":
        shape = _with_gguf_description(shape, headers[0].metadata, tensors)
        if any("mmproj" in name.lower() for name in sizes):
            shape = replace(shape, tower=TowerShape(undescribed="Fleetserve reads no mmproj file"))
    else:
        shape = replace(shape, tower=read_tower_shape(source, sizes, config, tensors))
    if tensors:
        return _with_tensors(shape, tensors)
    if weight_format != "onnx":
        return shape
    file_bytes = sum(size for name, size in sizes.items() if name.startswith(names[0]))
    return replace(shape, stored_bytes=file_bytes or shape.stored_bytes)


def _read_headers(source: Source, names: list[str]) -> list[Header]:
    try:
        return [read_header(source, name) for name in names]
    except LoadError as error:
        if error.transient and not names[0].endswith(".gguf"):
            return []  # the hub's file storage is slow or down; the config gives a close estimate
        raise


def from_config(whole: Config, weight_format: WeightFormat = "safetensors") -> ModelShape:
    """The shape that a config describes, with a parameter count that assumes the usual layers."""
    config = text_config(whole)
    hidden = number(config, "hidden_size", "n_embd", "d_model", "dim", "n_embed")
    listed = len(layer_kinds(config)) or None
    layer_keys = "num_hidden_layers", "n_layer", "num_layers", "n_layers", "encoder_layers"
    layers = number(config, *layer_keys, default=listed)
    vocab = number(config, "vocab_size")
    head_keys = "num_attention_heads", "n_head", "num_heads", "n_heads", "encoder_attention_heads"
    heads = number(config, *head_keys, default=0)
    kv_heads = number(config, "num_key_value_heads", "num_kv_heads", default=heads)
    if config.get("multi_query") and not config.get("new_decoder_architecture"):
        kv_heads = 1
    key_dim = number(config, "head_dim", "d_kv", default=hidden // max(heads, 1))
    if config.get("qk_nope_head_dim"):
        key_dim = config["qk_nope_head_dim"] + config["qk_rope_head_dim"]
    value_dim = number(config, "v_head_dim", default=key_dim)
    inner_keys = "intermediate_size", "n_inner", "ffn_dim", "d_ff", "encoder_ffn_dim", "hidden_dim"
    inner = number(config, *inner_keys, default=4 * hidden)
    attention_layers, recurrent_layers = count_layers(config, layers) if heads else (0, layers)

    architecture = (whole.get("architectures") or [""])[0]
    is_classifier = architecture.endswith("Classification")
    usually_tied = config_defaults(config.get("model_type") or "").get("tie_word_embeddings", True)
    is_tied = config.get("tie_word_embeddings", usually_tied) and not is_classifier
    is_gated = any(key in config for key in ("rms_norm_eps", "rope_theta", "rope_parameters"))
    positions = context_limit(config)
    experts = number(config, "num_local_experts", "num_experts", "n_routed_experts", default=1)
    expert_inner = number(config, "moe_intermediate_size", default=inner) if experts > 1 else inner
    mixer = hidden * (heads + kv_heads) * (key_dim + value_dim)
    feed_forward = (3 if is_gated else 2) * hidden * expert_inner * experts
    embedding = (vocab + (0 if is_gated else positions)) * hidden
    own_head = 0 if is_tied or is_classifier else vocab * hidden
    stacks = 2 if whole.get("is_encoder_decoder") else 1
    parameters = embedding + stacks * layers * (mixer + feed_forward) + own_head

    named_dtype = config.get("dtype") or config.get("torch_dtype")
    dtype: Dtype = next((d for d in _DTYPES.values() if d == named_dtype), "float32")
    quantization = config.get("quantization_config") or {}
    width = 4 if dtype == "float32" else 2
    floats = embedding + own_head
    layer_width = (number(quantization, "bits", default=8) + 0.25) / 8 if quantization else width
    description = undescribed = None
    try:
        description = None if weight_format == "gguf" else describe(whole)
    except Inexact as reason:
        undescribed = str(reason)
    return ModelShape(
        format=weight_format,
        model_type=whole.get("model_type") or "",
        architecture=architecture,
        is_bare_gpt="block_size" in config and "n_embd" in config and "n_positions" not in config,
        dtype=dtype,
        quant_method=str(quantization.get("quant_method")).lower() if quantization else None,
        parameters=parameters,
        embedding_parameters=embedding,
        tied_head_parameters=vocab * hidden if is_tied else 0,
        own_head_parameters=own_head,
        expert_parameters=layers * feed_forward if experts > 1 else 0,
        stored_bytes=int(floats * width + (parameters - floats) * layer_width),
        context_limit=positions,
        vocab_size=vocab,
        hidden_size=hidden,
        intermediate_size=inner,
        layers=layers,
        heads=heads,
        kv_heads=kv_heads,
        kv_elements_per_token=kv_elements_by_layer(config, kv_heads, key_dim)
        or attention_layers * kv_heads * (key_dim + value_dim),
        state_elements=recurrent_layers * state_elements(config, hidden),
        config=config,
        whole_config=whole,
        description=description,
        undescribed=undescribed,
    )


def _with_gguf_description(
    shape: ModelShape, metadata: Mapping[str, Any], tensors: Mapping[str, TensorInfo]
) -> ModelShape:
    try:
        description, names = describe_gguf(metadata, tensors)
    except Inexact as reason:
        return replace(shape, undescribed=str(reason))
    return replace(shape, description=description, gguf_names=names)


def _gguf_config(header: Header, tensors: Collection[str]) -> Config:
    check_numbers(header.metadata)
    model_type = header.metadata["general.architecture"]
    return {
        key: header.metadata.get(f"{model_type}.{name}") for key, name in _GGUF_KEYS.items()
    } | {
        "model_type": model_type,
        "vocab_size": len(header.metadata["tokenizer.ggml.tokens"]),
        "tie_word_embeddings": "output.weight" not in tensors,
        "max_position_embeddings": exact_context_length(header.metadata),
        "longrope_length": longrope_length(header.metadata, tensors),
    }


def _without_towers(
    shape: ModelShape, tensors: Mapping[str, TensorInfo]
) -> tuple[ModelShape, Mapping[str, TensorInfo]]:
    """The outer and inner configs may disagree on whether the head is tied, so the files decide."""
    head = shape.vocab_size * shape.hidden_size
    own = head if any(name.endswith("lm_head.weight") for name in tensors) else 0
    kept = {name: tensor for name, tensor in tensors.items() if not TOWER_TENSOR.match(name)}
    return replace(shape, own_head_parameters=own, tied_head_parameters=head - own), kept


def _with_tensors(shape: ModelShape, tensors: Mapping[str, TensorInfo]) -> ModelShape:
    """Replace the config's estimates by what the files hold."""
    if shape.is_multimodal:
        shape, tensors = _without_towers(shape, tensors)
    repeats_head = shape.tied_head_parameters and any(map(_TOKEN_EMBEDDING.search, tensors))
    weights = {
        name: tensor
        for name, tensor in tensors.items()
        if not _NOT_WEIGHTS.search(name) and not (repeats_head and name.endswith("lm_head.weight"))
    }
    elements: Counter[str] = Counter()
    for tensor in weights.values():
        elements[tensor.dtype] += tensor.elements
    dtypes = [name for name, _ in elements.most_common()]
    shape = replace(
        shape,
        dtype=next((_DTYPES[name] for name in dtypes if name in _DTYPES), shape.dtype),
        stored_bytes=sum(tensor.size_bytes for tensor in weights.values()),
    )
    if shape.quant_method and shape.quant_method != "fp8":
        return shape  # several weights are packed into each element
    embedding = sum(tensor.elements for name, tensor in weights.items() if _EMBEDDING.search(name))
    return replace(
        shape,
        quant_method=dtypes[0].lower() if shape.format == "gguf" else shape.quant_method,
        parameters=sum(tensor.elements for tensor in weights.values()),
        embedding_parameters=max(embedding, shape.tied_head_parameters),
    )
