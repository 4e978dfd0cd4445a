"""Runs a packed Llama-style transformers model through decoder.c, at two calls a layer.

The model's own forward pass makes about fifty small torch calls in each, which in a small model's
decode step take longer than its matrix products.
"""

import ctypes
from ctypes import c_float, c_int, c_int64, c_void_p
from typing import Any

import torch
from torch import Tensor

from deployments.backends.cpu_kernels import is_builtin, load_kernels
from deployments.backends.packing import PackedLinear
from deployments.backends.paged_kv import Batch

_FAMILIES = ("llama", "mistral", "qwen2", "qwen3")


class _Layer(ctypes.Structure):
    _fields_ = (
        ("linears", c_void_p * 7),
        ("norms", c_void_p * 4),
        ("head_size", c_int64),
        ("epsilon", c_float),
    )


def _linears(layer: Any) -> list[Any]:
    attention, mlp = layer.self_attn, layer.mlp
    projections = attention.q_proj, attention.k_proj, attention.v_proj, attention.o_proj
    return [*projections, mlp.gate_proj, mlp.up_proj, mlp.down_proj]


def _describe(layer: Any) -> _Layer:
    norms = [layer.input_layernorm, layer.post_attention_layernorm]
    norms += [getattr(layer.self_attn, name, None) for name in ("q_norm", "k_norm")]
    return _Layer(
        tuple(linear.address for linear in _linears(layer)),
        tuple(None if norm is None else norm.weight.data_ptr() for norm in norms),
        layer.self_attn.head_dim,
        layer.input_layernorm.variance_epsilon,
    )


def can_fuse(model: Any) -> bool:
    return (
        is_builtin(model, _FAMILIES)
        and model.config.hidden_act == "silu"
        and all(type(x) is PackedLinear for layer in model.model.layers for x in _linears(layer))
    )


class FusedDecoder:
    def __init__(self, model: Any) -> None:
        kernels = load_kernels()
        assert kernels and can_fuse(model)
        self._model = model
        self._layers = [_describe(layer) for layer in model.model.layers]
        window = model.config.sliding_window if model.config.model_type == "mistral" else None
        self._windows = [getattr(x.self_attn, "sliding_window", window) for x in model.model.layers]
        self._before, self._after = kernels.before_attention, kernels.after_attention
        self._before.argtypes = (*[c_void_p] * 8, c_int64, c_int)
        self._after.argtypes = (*[c_void_p] * 6, c_int64, c_int)

    def __call__(self, batch: Batch) -> Tensor:
        body, config, size = self._model.model, self._model.config, self._layers[0].head_size
        x = body.embed_tokens(batch.token_ids)  # [tokens, width]
        cos, sin = (each.contiguous() for each in body.rotary_emb(x, batch.positions[None]))
        spare, threads = torch.empty_like(x), torch.get_num_threads()
        query = x.new_empty(len(x), config.num_attention_heads, size)
        key, value = x.new_empty(2, len(x), config.num_key_value_heads, size)
        gate, up = x.new_empty(2, len(x), config.intermediate_size)
        before = [each.data_ptr() for each in (x, spare, cos, sin, query, key, value)]
        for index, (layer, window) in enumerate(zip(self._layers, self._windows, strict=True)):
            self._before(ctypes.byref(layer), *before, len(query), threads)
            attended = batch.attend(index, query, key, value, window=window).contiguous()
            if layer is self._layers[-1]:  # nothing reads the other rows any more
                x, attended = x[batch.logit_rows], attended[batch.logit_rows]
            after = [each.data_ptr() for each in (x, spare, attended, gate, up)]
            self._after(ctypes.byref(layer), *after, x.shape[0], threads)
        return self._model.lm_head(body.norm(x))
