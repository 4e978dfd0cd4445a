"""Reads a GGUF file's metadata and tensor names as a config, for its family to describe.

A key or a tensor that the description would not apply leaves the file to llama.cpp.
"""

import re
from collections.abc import Mapping
from typing import Any

from deployments.files.tensor_headers import TensorInfo, has_shape
from deployments.models.description import Description, Inexact, require, stored_shapes
from deployments.models.family import Family, GgufForm
from deployments.models.formats import GGUF_FORMATS
from deployments.models.gguf_keys import check_all_read, usual_config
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
    "post_attention_norm": "post_attention_layernorm",
    "ffn_gate": "mlp.gate_proj",
    "ffn_up": "mlp.up_proj",
    "ffn_down": "mlp.down_proj",
    "ffn_gate_inp": "mlp.gate",
    "ffn_gate_exps": "mlp.experts.gate_proj",
    "ffn_up_exps": "mlp.experts.up_proj",
    "ffn_gate_up_exps": "mlp.experts.gate_up_proj",
    "ffn_down_exps": "mlp.experts.down_proj",
}
_TENSOR = re.compile(r"(?:blk\.(\d+)\.)?(.*?)(\.weight|\.bias|\.scale|)", re.DOTALL)
_ROTATED = "prism.hadamard."  # such weights are for inputs that were transformed first


def describe_gguf(
    metadata: Mapping[str, Any], tensors: Mapping[str, TensorInfo]
) -> tuple[Description, dict[str, str]]:
    """With each tensor's name in the file, by its name in the description. Raises Inexact."""
    architecture = metadata.get("general.architecture")
    family, form = _family(architecture)
    require(not any(key.startswith(_ROTATED) for key in metadata), "its weights are rotated")
    prefix = f"{architecture}."
    keys = {key.removeprefix(prefix): v for key, v in metadata.items() if key.startswith(prefix)}
    names = {_own_name(name, form): name for name in tensors}
    require(len(names) == len(tensors), "two of its tensors have one role")
    with reading_values():
        config = {"model_type": family.model_types[0], **usual_config(keys, tensors)}
        config["vocab_size"] = len(metadata["tokenizer.ggml.tokens"])
        drafting = range(config["num_hidden_layers"], metadata[f"{prefix}block_count"])
        if form.config:
            form.config(keys, config)
    check_all_read(keys)
    description = describe(config, names, "gguf").with_head("lm")
    unused = (*description.unused, *(f"{form.layers}.{i}." for i in drafting))
    used = {own: tensors[name] for own, name in names.items() if not own.startswith(unused)}
    _check_tensors(stored_shapes(description), used, names)
    return description, names


def _family(architecture: object) -> tuple[Family, GgufForm]:
    for family in all_families():
        if family.gguf and family.gguf.architecture == architecture:
            return family, family.gguf
    raise Inexact(f"Fleetserve has no description of {architecture}")


def _own_name(name: str, form: GgufForm) -> str:
    match = _TENSOR.fullmatch(name)
    assert match
    layer, role, suffix = match.groups("")
    own = form.names.get(role + suffix) or form.names.get(role, _NAMES.get(role, role)) + suffix
    return f"{form.layers}.{layer}.{own}" if layer else own


def _check_tensors(
    wanted: Mapping[str, tuple[int, ...]], found: Mapping[str, TensorInfo], names: Mapping[str, str]
) -> None:
    for own in found:
        require(own in wanted, f"it has {names[own]}")
    for own in wanted:
        require(own in found, f"it has no tensor for {own}")
        name, info = names[own], found[own]
        require(info.dtype in GGUF_FORMATS, f"its {name} is {info.dtype}")
        has = f"its {name} has the shape {info.shape}"
        require(has_shape(info.shape, wanted[own]), f"{has}, not {wanted[own]}")
        row, block = (info.shape or (1,))[-1], GGUF_FORMATS[info.dtype].weights
        require(not row % block, f"{has}, which {info.dtype} cannot hold")
