"""Reads a model's shape from its config and its weight files' headers, without any weights."""

import json
import re
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, Literal

from deployments.budgets import OFFSET_POSITIONS
from deployments.errors import LoadError
from deployments.sizing.tensor_headers import Header, TensorInfo, read_header
from deployments.sources import Source
from deployments.specs import BaseSpec, Dtype

WeightFormat = Literal["safetensors", "pickle", "gguf", "onnx"]
Config = Mapping[str, Any]

_FORMATS: dict[str, WeightFormat] = {"safetensors": "safetensors", "gguf": "gguf", "onnx": "onnx"}
_DTYPES: dict[str, Dtype] = {"F32": "float32", "F16": "float16", "BF16": "bfloat16"}
_NOT_WEIGHTS = re.compile(r"\.(attn\.bias|masked_bias|position_ids|inv_freq)$")
_EMBEDDING = re.compile(r"embed|wte|wpe|token_embd")
_TOKEN_EMBEDDING = re.compile(r"embed|wte|shared")
_RECURRENT_LAYER = re.compile(r"conv|mamba|linear|recurrent|^M$")
_NO_CONTEXT_LIMIT = 32768  # for recurrent and ALiBi models, which state none
_GGUF_KEYS = {
    "num_hidden_layers": "block_count",
    "hidden_size": "embedding_length",
    "intermediate_size": "feed_forward_length",
    "max_position_embeddings": "context_length",
    "num_attention_heads": "attention.head_count",
    "num_key_value_heads": "attention.head_count_kv",
    "head_dim": "attention.key_length",
    "v_head_dim": "attention.value_length",
    "state_size": "ssm.state_size",
    "full_attention_interval": "full_attention_interval",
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


def read_shape(spec: BaseSpec) -> ModelShape:
    """Raises LoadError if the files cannot be found or understood."""
    source = Source.of(spec)
    sizes = source.list_files()
    names = source.weight_files(sizes)
    weight_format = _FORMATS.get(names[0].rpartition(".")[2], "pickle")
    if weight_format == "gguf" and (
        split := re.fullmatch(r"(.+-)00001(-of-(\d+)\.gguf)", names[0])
    ):
        names = [f"{split[1]}{part + 1:05}{split[2]}" for part in range(int(split[3]))]
    headers = [] if weight_format == "onnx" else _read_headers(source, names)
    tensors = {name: info for header in headers for name, info in header.tensors.items()}

    try:
        if weight_format == "gguf":
            config = _gguf_config(headers[0])
        elif "config.json" not in sizes and headers and headers[0].metadata:
            config = headers[0].metadata  # nanoGPT keeps its settings in the checkpoint
        else:
            config = json.loads(source.fetch_file("config.json").read_bytes())
        shape = from_config(config, weight_format)
    except (ValueError, TypeError, LookupError, AttributeError, ZeroDivisionError) as error:
        described_in = names[0] if weight_format == "gguf" else "config.json"
        raise LoadError(f"{described_in} in {source} describes no model: {error}") from error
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
    config = _text_config(whole)
    hidden = _number(config, "hidden_size", "n_embd", "d_model", "dim", "n_embed")
    layers = _number(config, "num_hidden_layers", "n_layer", "num_layers", "n_layers")
    vocab = _number(config, "vocab_size")
    heads = _number(config, "num_attention_heads", "n_head", "num_heads", "n_heads", default=0)
    kv_heads = _number(config, "num_key_value_heads", "num_kv_heads", default=heads)
    if config.get("multi_query") and not config.get("new_decoder_architecture"):
        kv_heads = 1
    key_dim = _number(config, "head_dim", "d_kv", default=hidden // max(heads, 1))
    if config.get("qk_nope_head_dim"):
        key_dim = config["qk_nope_head_dim"] + config["qk_rope_head_dim"]
    value_dim = _number(config, "v_head_dim", default=key_dim)
    inner = _number(config, "intermediate_size", "n_inner", "ffn_dim", "d_ff", default=4 * hidden)
    attention_layers, recurrent_layers = _count_layers(config, layers) if heads else (0, layers)

    architecture = (whole.get("architectures") or [""])[0]
    is_classifier = architecture.endswith("Classification")
    is_tied = config.get("tie_word_embeddings", True) and not is_classifier
    is_gated = any(key in config for key in ("rms_norm_eps", "rope_theta", "rope_parameters"))
    context_limit = _context_limit(config)
    experts = _number(config, "num_local_experts", "num_experts", "n_routed_experts", default=1)
    expert_inner = _number(config, "moe_intermediate_size", default=inner) if experts > 1 else inner
    mixer = hidden * (heads + kv_heads) * (key_dim + value_dim)
    feed_forward = (3 if is_gated else 2) * hidden * expert_inner * experts
    embedding = (vocab + (0 if is_gated else context_limit)) * hidden
    own_head = 0 if is_tied or is_classifier else vocab * hidden
    stacks = 2 if whole.get("is_encoder_decoder") else 1
    parameters = embedding + stacks * layers * (mixer + feed_forward) + own_head

    named_dtype = config.get("dtype") or config.get("torch_dtype")
    dtype: Dtype = next((d for d in _DTYPES.values() if d == named_dtype), "float32")
    quantization = config.get("quantization_config") or {}
    width = 4 if dtype == "float32" else 2
    floats = embedding + own_head
    layer_width = (quantization.get("bits", 8) + 0.25) / 8 if quantization else width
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
        context_limit=context_limit,
        vocab_size=vocab,
        hidden_size=hidden,
        intermediate_size=inner,
        layers=layers,
        heads=heads,
        kv_heads=kv_heads,
        kv_elements_per_token=attention_layers * kv_heads * (key_dim + value_dim),
        state_elements=recurrent_layers * _state_elements(config, hidden),
    )


def _text_config(config: Config) -> Config:
    """Multimodal, encoder-decoder and OpenLLM configs nest the language model's settings."""
    for key in ("text_config", "llm_config", "decoder", "model_config"):
        if isinstance(inner := config.get(key), dict):
            return {**config, **{k: v for k, v in _text_config(inner).items() if v is not None}}
    return config


def _number(config: Config, *keys: str, default: int | None = None) -> int:
    """The first of `keys` that is set; the largest value, where each layer has its own."""
    for key in keys:
        if value := config.get(key):
            return int(max(value) if isinstance(value, list) else value)
    if default is None:
        raise ValueError(f"it has no {keys[0]}")
    return default


def _context_limit(config: Config) -> int:
    keys = ("max_position_embeddings", "n_positions", "block_size", "max_seq_len", "seq_length")
    limit = _number(config, *keys, default=_NO_CONTEXT_LIMIT)
    if config.get("model_type") in OFFSET_POSITIONS:
        return limit - _number(config, "pad_token_id", default=1) - 1
    rope = config.get("rope_scaling") or config.get("rope_parameters") or {}
    if rope.get("rope_type", rope.get("type")) == "yarn":
        original = rope.get("original_max_position_embeddings", limit)
        return max(limit, int(original * (rope.get("factor") or 1)))
    return limit


def _count_layers(config: Config, layers: int) -> tuple[int, int]:
    """How many layers attend, and how many keep a recurrent state. Hybrids say so in many ways."""
    attending = layers
    if kinds := (
        config.get("layer_types")
        or config.get("layers_block_type")
        or config.get("hybrid_override_pattern")
    ):
        recurrent = sum(bool(_RECURRENT_LAYER.search(kind)) for kind in kinds)
        return layers - recurrent, recurrent + list(kinds).count("hybrid")
    if isinstance(kv_heads := config.get("num_key_value_heads"), list):
        attending = sum(map(bool, kv_heads))
    elif indexes := config.get("full_attn_idxs") or config.get("attn_layer_indices"):
        attending = len(indexes)
    elif period := config.get("attn_layer_period") or config.get("full_attention_interval"):
        attending = -(-layers // period)
    elif config.get("mamba_d_state"):
        return layers, layers  # both, side by side in each layer
    return attending, layers - attending


def _state_elements(config: Config, hidden: int) -> int:
    """One recurrent layer's state: its convolution's window, and a matrix if it has one."""
    if heads := config.get("linear_num_value_heads"):
        return heads * config["linear_value_head_dim"] * (config["linear_key_head_dim"] + 12)
    state = _number(config, "state_size", "mamba_d_state", "ssm_state_size", default=0)
    window = _number(config, "conv_L_cache", "conv_kernel", "mamba_d_conv", default=4)
    expand = _number(config, "expand", "mamba_expand", default=2 if state else 1)
    return hidden * expand * (state + window)


def _gguf_config(header: Header) -> Config:
    model_type = header.metadata["general.architecture"]
    return {
        key: header.metadata.get(f"{model_type}.{name}") for key, name in _GGUF_KEYS.items()
    } | {
        "model_type": model_type,
        "vocab_size": len(header.metadata["tokenizer.ggml.tokens"]),
        "tie_word_embeddings": "output.weight" not in header.tensors,
    }


def _with_tensors(shape: ModelShape, tensors: Mapping[str, TensorInfo]) -> ModelShape:
    """Replace the config's estimates by what the files hold."""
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
    if shape.quant_method:
        return shape  # several weights are packed into each element
    embedding = sum(tensor.elements for name, tensor in weights.items() if _EMBEDDING.search(name))
    return replace(
        shape,
        quant_method=dtypes[0].lower() if shape.format == "gguf" else None,
        parameters=sum(tensor.elements for tensor in weights.values()),
        embedding_parameters=max(embedding, shape.tied_head_parameters),
    )
