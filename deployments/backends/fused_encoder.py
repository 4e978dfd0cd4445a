"""Runs a packed BERT-style classifier through encoder.c, which computes nothing for padding."""

import ctypes
from collections.abc import Mapping
from ctypes import c_float, c_int, c_int64, c_void_p
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from deployments.backends.cpu_kernels import is_builtin, load_kernels
from deployments.backends.packing import PackedLinear

_FAMILIES = ("bert", "roberta", "xlm_roberta", "camembert")
_SPAN = 16  # as in encoder.c


class _Layer(ctypes.Structure):
    _fields_ = (
        ("linears", c_void_p * 6),
        ("norms", c_void_p * 4),
        ("head_size", c_int64),
        ("epsilon", c_float),
    )


def _linears(layer: Any) -> list[Any]:
    heads = layer.attention.self
    rest = layer.attention.output, layer.intermediate, layer.output
    return [heads.query, heads.key, heads.value, *(each.dense for each in rest)]


def _describe(layer: Any) -> _Layer:
    norms = layer.attention.output.LayerNorm, layer.output.LayerNorm
    return _Layer(
        tuple(linear.address for linear in _linears(layer)),
        tuple(each.data_ptr() for norm in norms for each in (norm.weight, norm.bias)),
        layer.attention.self.attention_head_size,
        norms[0].eps,
    )


def can_fuse(model: Any) -> bool:
    if not is_builtin(model, _FAMILIES):
        return False
    config, layers = model.config, model.base_model.encoder.layer
    return (
        (config.hidden_act, config.is_decoder) == ("gelu", False)
        and layers[0].attention.self.attention_head_size % _SPAN == 0
        and all(type(linear) is PackedLinear for layer in layers for linear in _linears(layer))
    )


class FusedEncoder:
    def __init__(self, model: Any) -> None:
        kernels = load_kernels()
        assert kernels and can_fuse(model)
        self._model = model
        self._layers = [_describe(layer) for layer in model.base_model.encoder.layer]
        self._attend, self._feed = kernels.self_attention, kernels.feed_forward
        self._attend.argtypes = (*[c_void_p] * 7, c_int64, c_int)
        self._feed.argtypes = (*[c_void_p] * 5, c_int64, c_int)

    def __call__(self, inputs: Mapping[str, Tensor]) -> Tensor:
        """The logits, for the inputs of the model's own forward pass."""
        body, mask = self._model.base_model, inputs["attention_mask"]
        x = body.embeddings(inputs["input_ids"], inputs.get("token_type_ids"))[mask.bool()]
        starts, threads = pad(mask.sum(dim=1).cumsum(dim=0), (1, 0)), torch.get_num_threads()
        query, key, value, attended = x.new_empty(4, *x.shape)
        up = x.new_empty(len(x), self._model.config.intermediate_size)
        for layer in self._layers:
            tensors = [each.data_ptr() for each in (x, query, key, value, attended, starts)]
            if self._attend(ctypes.byref(layer), *tensors, len(mask), threads):
                raise MemoryError("no room for the attention weights")
            if layer is self._layers[-1]:  # the head reads only each sequence's first token
                x, attended = x[starts[:-1]], attended[starts[:-1]]
            tensors = [each.data_ptr() for each in (x, query, attended, up)]
            self._feed(ctypes.byref(layer), *tensors, len(x), threads)
        states = x[:, None]
        return self._model.classifier(body.pooler(states) if body.pooler else states)
