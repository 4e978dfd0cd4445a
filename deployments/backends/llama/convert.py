"""Converts a Llama or Qwen2 family model from safetensors to GGUF.

A model that llama.cpp would compute differently is refused with the cause. One tensor is in
memory at a time, and the output appears whole or not at all.
"""

import json
import math
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import gguf
import numpy as np
import torch
from gguf import GGMLQuantizationType as GgmlType
from safetensors import SafetensorError, safe_open

from deployments.backends.llama.descriptor import ARCHITECTURES
from deployments.backends.llama.vocabulary import add_vocabulary
from deployments.errors import LoadError
from deployments.files.artifacts import cached_artifact, flush_to_disk
from deployments.files.downloads import Progress
from deployments.files.sources import Source
from deployments.files.stored_tensors import StoredTensors, refuse_adapter_beside
from deployments.files.transformers_catalog import config_defaults
from deployments.sizing.model_sampling import GGUF_KEY, settings_to_convert

TYPES = ("f32", "f16", "bf16", "q8_0", "q5_1", "q5_0", "q4_1", "q4_0")
_FORMAT_VERSION = 1  # raise it when the same input gives a different file
_ROWS_AT_ONCE = 4096


@dataclass(frozen=True)
class _Weight:
    source_name: str
    name: str
    shape: tuple[int, ...]
    rotary_heads: int = 0  # if set, the rows of each head are reordered


def cached_conversion(source: Source, quantization: str) -> Path:
    """The source as a GGUF file, converted on first use."""

    def build(folder: Path) -> None:
        convert(source, folder / "model.gguf", quantization)

    _read_tensors(source)
    settings = {"quantization": quantization}
    return cached_artifact(source, "gguf", _FORMAT_VERSION, settings, build) / "model.gguf"


def convert(source: Source, out: Path, quantization: str, progress: Progress | None = None) -> None:
    """Write `source` to `out` with weights of one of TYPES. Raises LoadError."""
    if quantization.lower() not in TYPES:
        raise LoadError(f"'{quantization}' is not one of the GGUF types {', '.join(TYPES)}")
    try:
        names = source.weight_files(source.list_files())
        if not names[0].endswith(".safetensors"):
            raise ValueError(f"its weights are in {names[0]}, and only safetensors convert")
        config = _read_config(source.fetch_file("config.json"))  # refuse before the download
        if out.is_dir():
            raise ValueError(f"{out} is a folder. Name the file to write")
        source.fetch(progress)
        stored = _read_tensors(source)
        out.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix=f".{out.name}.", dir=out.parent) as scratch:
            partial = Path(scratch) / out.name
            _write(partial, config, stored, GgmlType[quantization.upper()])
            flush_to_disk(partial)
            partial.replace(out)
    except (ValueError, OSError) as error:
        raise LoadError(f"cannot convert {source} to GGUF: {error}") from error


def _read_tensors(source: Source) -> StoredTensors:
    """Fetches them. Refuses what a GGUF file would not show, without importing transformers."""
    source.fetch()
    refuse_adapter_beside(source)
    stated, stored = source.read_json("config.json"), StoredTensors.read(source)
    stated = {**config_defaults(stated.get("model_type") or ""), **stated}
    if stated.get("is_causal") is False or stated.get("per_layer_config"):
        key = "per_layer_config" if stated.get("per_layer_config") else "is_causal"
        raise LoadError(
            f"config.json in {source} sets {key}, which llama.cpp would ignore. "
            "Use `backend: transformers`"
        )
    stored.check_floats()
    stored.check_tied_head(stated.get("tie_word_embeddings", False))
    return stored


def _read_config(path: Path) -> Any:
    # Imported late: a replica whose conversion is cached never needs transformers.
    from transformers import AutoConfig, PreTrainedConfig

    model_type = PreTrainedConfig.get_config_dict(path)[0].get("model_type")
    if model_type not in ARCHITECTURES:
        raise ValueError(
            f"its architecture is '{model_type}', and only {', '.join(ARCHITECTURES)} convert. "
            "Use a ready .gguf file, or `backend: transformers`"
        )
    try:
        config = AutoConfig.from_pretrained(path, trust_remote_code=False)
    except Exception as error:  # its validators raise many types
        raise ValueError(f"config.json is invalid: {error}") from error
    if not getattr(config, "head_dim", None):
        config.head_dim = config.hidden_size // config.num_attention_heads
    rope = config.rope_parameters
    is_llama = ARCHITECTURES[model_type] == "llama"
    if rope["rope_type"] not in ("default", "linear", *["llama3"] * is_llama):
        raise ValueError(f"the rope type '{rope['rope_type']}' is not supported for {model_type}")
    if rope.get("partial_rotary_factor", 1) != 1:
        raise ValueError("partial_rotary_factor is not supported")
    if config.hidden_act != "silu":
        raise ValueError(f"the activation '{config.hidden_act}' is not supported")
    window = getattr(config, "sliding_window", None) or math.inf
    if window < config.max_position_embeddings:
        raise ValueError(f"llama.cpp would ignore its sliding window of {window} tokens")
    if getattr(config, "quantization_config", None):
        raise ValueError("it is quantised already. Convert the original weights")
    if model_type == "qwen3" and config.attention_bias:
        raise ValueError("attention_bias is not supported for qwen3")
    if model_type == "qwen2" and config.head_dim * config.num_attention_heads != config.hidden_size:
        raise ValueError("a head_dim of its own is not supported for qwen2")
    return config


def _write(path: Path, config: Any, tensors: StoredTensors, kind: GgmlType) -> None:
    weights = list(_weights(config))
    _check_tensors(weights, config, tensors)
    folder = tensors.source.fetch()
    types = [_type_of(weight, kind) for weight in weights]

    writer = gguf.GGUFWriter(path, ARCHITECTURES[config.model_type])
    prefix = "ALL" if kind == GgmlType.F32 else "MOSTLY"
    writer.add_file_type(gguf.LlamaFileType[f"{prefix}_{kind.name}"])
    writer.add_quantization_version(gguf.GGML_QUANT_VERSION)
    _add_hyperparameters(writer, config)
    add_vocabulary(writer, folder, config)
    writer.add_string(GGUF_KEY, json.dumps(settings_to_convert(tensors.source)))
    for weight, stored in zip(weights, types, strict=True):
        size_bytes = math.prod(gguf.quant_shape_to_byte_shape(weight.shape, stored))
        writer.add_tensor_info(weight.name, weight.shape, np.dtype("float32"), size_bytes, stored)
    if (divisors := _rope_divisors(config)) is not None:
        writer.add_tensor_info("rope_freqs.weight", divisors.shape, divisors.dtype, divisors.nbytes)
    try:
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_ti_data_to_file()
        for weight, stored in zip(weights, types, strict=True):
            shard = folder / tensors.files[weight.source_name]
            writer.write_tensor_data(_encode(weight, shard, stored))
        if divisors is not None:
            writer.write_tensor_data(divisors)
    finally:
        writer.close()


def _add_hyperparameters(writer: gguf.GGUFWriter, config: Any) -> None:
    writer.add_vocab_size(config.vocab_size)
    writer.add_context_length(config.max_position_embeddings)
    writer.add_block_count(config.num_hidden_layers)
    writer.add_embedding_length(config.hidden_size)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_key_length(config.head_dim)
    writer.add_value_length(config.head_dim)
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    writer.add_rope_dimension_count(config.head_dim)
    writer.add_rope_freq_base(config.rope_parameters["rope_theta"])
    if config.rope_parameters["rope_type"] == "linear":
        writer.add_rope_scaling_type(gguf.RopeScalingType.LINEAR)
        writer.add_rope_scaling_factor(config.rope_parameters["factor"])


def _rope_divisors(config: Any) -> np.ndarray | None:
    """Llama 3's scaling, which GGUF holds as a divisor for each rotary frequency."""
    if config.rope_parameters["rope_type"] != "llama3":
        return None
    from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

    scaled, _ = ROPE_INIT_FUNCTIONS["llama3"](config)
    exponents = torch.arange(0, config.head_dim, 2) / config.head_dim
    return (config.rope_parameters["rope_theta"] ** -exponents / scaled).numpy()


def _weights(config: Any) -> Iterator[_Weight]:
    """Every tensor that the config calls for."""
    width, inner, head = config.hidden_size, config.intermediate_size, config.head_dim
    heads, kv_heads = config.num_attention_heads, config.num_key_value_heads
    interleaves = ARCHITECTURES[config.model_type] == "llama"
    attention_bias = getattr(config, "attention_bias", False)
    qkv_bias = attention_bias or config.model_type == "qwen2"
    mlp_bias = getattr(config, "mlp_bias", False)
    modules = [
        ("input_layernorm", "attn_norm", (width,), False, 0),
        ("self_attn.q_proj", "attn_q", (heads * head, width), qkv_bias, heads * interleaves),
        ("self_attn.k_proj", "attn_k", (kv_heads * head, width), qkv_bias, kv_heads * interleaves),
        ("self_attn.v_proj", "attn_v", (kv_heads * head, width), qkv_bias, 0),
        ("self_attn.o_proj", "attn_output", (width, heads * head), attention_bias, 0),
        ("post_attention_layernorm", "ffn_norm", (width,), False, 0),
        ("mlp.gate_proj", "ffn_gate", (inner, width), mlp_bias, 0),
        ("mlp.up_proj", "ffn_up", (inner, width), mlp_bias, 0),
        ("mlp.down_proj", "ffn_down", (width, inner), mlp_bias, 0),
    ]
    if config.model_type == "qwen3":
        modules += [(f"self_attn.{x}_norm", f"attn_{x}_norm", (head,), False, 0) for x in "qk"]

    yield _Weight("model.embed_tokens.weight", "token_embd.weight", (config.vocab_size, width))
    for layer in range(config.num_hidden_layers):
        for module, name, shape, has_bias, rotary_heads in modules:
            old, new = f"model.layers.{layer}.{module}", f"blk.{layer}.{name}"
            yield _Weight(f"{old}.weight", f"{new}.weight", shape, rotary_heads)
            if has_bias:
                yield _Weight(f"{old}.bias", f"{new}.bias", shape[:1], rotary_heads)
    yield _Weight("model.norm.weight", "output_norm.weight", (width,))
    if not config.tie_word_embeddings:
        yield _Weight("lm_head.weight", "output.weight", (config.vocab_size, width))


def _check_tensors(weights: list[_Weight], config: Any, stored: StoredTensors) -> None:
    """The files must hold just what the config calls for."""
    shards = sorted({*stored.files.values()})
    for shard in shards:
        try:
            safe_open(stored.source.fetch_file(shard), "pt")  # it checks the file's length
        except SafetensorError as error:
            raise ValueError(f"{shard} is damaged: {error}") from error
    for weight in weights:
        name = weight.source_name
        if name not in stored.infos:
            raise ValueError(f"{name} is not in {', '.join(shards)}")
        if (shape := stored.infos[name].shape) != weight.shape:
            raise ValueError(f"{name} has the shape {shape}, and config.json says {weight.shape}")
    read = {"lm_head.weight", *(weight.source_name for weight in weights)}  # tied or not
    stored.check_unused(stored.infos.keys() - read, config.to_dict())


def _type_of(weight: _Weight, kind: GgmlType) -> GgmlType:
    if len(weight.shape) == 1:
        return GgmlType.F32  # llama.cpp needs norms and biases so
    block, _ = gguf.GGML_QUANT_SIZES[kind]
    if weight.shape[1] % block:
        raise ValueError(
            f"{kind.name.lower()} needs rows that are a multiple of {block} long, and those of "
            f"{weight.source_name} are {weight.shape[1]}. Use f16"
        )
    # An error in the head goes straight into the logits, so it keeps 8 bits.
    return GgmlType.Q8_0 if block > 1 and not weight.name.startswith("blk.") else kind


def _encode(weight: _Weight, shard: Path, kind: GgmlType) -> np.ndarray:
    with safe_open(shard, "pt") as file:
        tensor = file.get_tensor(weight.source_name)
    if weight.rotary_heads:
        # transformers rotates row i of a head with row i + half, and llama.cpp with row i + 1.
        tensor = tensor.unflatten(0, (weight.rotary_heads, 2, -1)).transpose(1, 2).flatten(0, 2)
    limit = np.finfo(np.float16 if kind == GgmlType.F16 else np.float32).max
    blocks = []
    for rows in tensor.split(_ROWS_AT_ONCE):
        values = rows.float().numpy()
        if not np.abs(values).max() <= limit:
            raise ValueError(f"{weight.source_name} has values that {kind.name} cannot hold")
        blocks.append(gguf.quantize(values, kind))
    return np.concatenate(blocks)
