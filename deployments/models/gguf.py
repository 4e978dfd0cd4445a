"""Reads a GGUF file's metadata and tensor names as a config, for its family to describe.

A key or a tensor that the description would not apply leaves the file to llama.cpp.
"""

import re
from collections.abc import Mapping
from typing import Any

from deployments.files.tensor_headers import TensorInfo, has_shape
from deployments.models.description import Description, Inexact, require, stored_shapes
from deployments.models.family import Family, GgufForm, Metadata
from deployments.models.formats import GGUF_FORMATS
from deployments.models.registry import all_families, describe, reading_values

_NAMES = {
    "token_embd": "embed_tokens",
    "output_norm": "norm",
    "output": "lm_head",
    "attn_norm": "input_layernorm",
    "attn_q": "self_attn.q_proj",
    "attn_k": "self_attn.k_proj",
    "attn_v": "self_attn.v_proj",
    "attn_output": "self_attn.o_proj",
    "attn_q_norm": "self_attn.q_norm",
    "attn_k_norm": "self_attn.k_norm",
    "ffn_norm": "post_attention_layernorm",
    "ffn_gate": "mlp.gate_proj",
    "ffn_up": "mlp.up_proj",
    "ffn_down": "mlp.down_proj",
    "ffn_gate_inp": "mlp.gate",
    "ffn_gate_exps": "mlp.experts.gate_proj",
    "ffn_up_exps": "mlp.experts.up_proj",
    "ffn_down_exps": "mlp.experts.down_proj",
}
_KEYS = {
    "block_count": "num_hidden_layers",
    "context_length": "max_position_embeddings",
    "embedding_length": "hidden_size",
    "feed_forward_length": "intermediate_size",
    "attention.head_count": "num_attention_heads",
    "attention.layer_norm_rms_epsilon": "rms_norm_eps",
}
_NOT_COMPUTED = {"vocab_size", "rope.scaling.original_context_length", "rope.scaling.finetuned"}
_TENSOR = re.compile(r"(?:blk\.(\d+)\.)?(\w+)(\.\w+)?")


def describe_gguf(
    metadata: Mapping[str, Any], tensors: Mapping[str, TensorInfo]
) -> tuple[Description, dict[str, str]]:
    """With each tensor's name in the file, by its name in the description. Raises Inexact."""
    architecture = metadata.get("general.architecture")
    family, form = _family(architecture)
    prefix = f"{architecture}."
    keys = {key.removeprefix(prefix): v for key, v in metadata.items() if key.startswith(prefix)}
    names = {_own_name(name, form): name for name in tensors}
    require(len(names) == len(tensors), "two of its tensors have one role")
    with reading_values():
        config = {"model_type": family.model_types[0], **_usual_config(keys)}
        config["vocab_size"] = len(metadata["tokenizer.ggml.tokens"])
        if form.config:
            form.config(keys, config)
        _check_head_sizes(keys, config)
    if unread := sorted(keys.keys() - _NOT_COMPUTED):
        raise Inexact(f"it sets {unread[0]}")
    description = describe(config, names, "gguf").with_head("lm")
    used = {own: tensors[n] for own, n in names.items() if not own.startswith(description.unused)}
    _check_tensors(stored_shapes(description), used, names)
    return description, names


def _family(architecture: object) -> tuple[Family, GgufForm]:
    for family in all_families():
        if family.gguf and family.gguf.architecture == architecture:
            return family, family.gguf
    raise Inexact(f"Fleetserve has no description of {architecture}")


def _own_name(name: str, form: GgufForm) -> str:
    if not (match := _TENSOR.fullmatch(name)):
        return name
    layer, role, suffix = match.groups("")
    own = form.names.get(role + suffix) or {**_NAMES, **form.names}.get(role, role) + suffix
    return f"layers.{layer}.{own}" if layer else own


def _usual_config(keys: Metadata) -> dict[str, Any]:
    config = {own: keys.pop(key) for key, own in _KEYS.items() if key in keys}
    heads, width = config["num_attention_heads"], config["hidden_size"]
    config["num_key_value_heads"] = keys.pop("attention.head_count_kv", heads)
    config["head_dim"] = keys.pop("attention.key_length", None) or width // heads
    rope = {"rope_type": "default", "rope_theta": keys.pop("rope.freq_base", 1e4)}
    scaling = keys.pop("rope.scaling.type", "linear")
    factor = keys.pop("rope.scaling.factor", 1) or 1
    require(scaling in ("none", "linear"), f"its RoPE scaling is {scaling}")
    if scaling == "linear" and factor != 1:
        rope |= {"rope_type": "linear", "factor": factor}
    return config | {"rope_parameters": rope, "tie_word_embeddings": True}


def _check_head_sizes(keys: Metadata, config: Mapping[str, Any]) -> None:
    for key in ("attention.value_length", "rope.dimension_count"):
        size = config["head_dim"]
        require(keys.pop(key, size) == size, f"its {key} is not the size of a head")


def _check_tensors(
    wanted: Mapping[str, tuple[int, ...]], found: Mapping[str, TensorInfo], names: Mapping[str, str]
) -> None:
    for own in sorted(wanted.keys() | found.keys()):
        require(own in found, f"it has no tensor for {own}")
        require(own in wanted, f"it has {names[own]}")
        name, info = names[own], found[own]
        require(info.dtype in GGUF_FORMATS, f"its {name} is {info.dtype}")
        fits = (
            has_shape(info.shape, wanted[own])
            and not info.shape[-1] % GGUF_FORMATS[info.dtype].weights
        )
        require(fits, f"its {name} has the shape {info.shape}, not {wanted[own]}")
