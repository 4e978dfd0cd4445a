"""Describes a packed BERT-style classifier to the fused layers, which never see its padding."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from torch import Tensor

from deployments.kernels.cpu.attention import Layout
from deployments.kernels.cpu.build import is_builtin
from deployments.torch_runtime.fused_layers import FusedLayers, Layer

_FAMILIES = ("bert", "roberta", "xlm_roberta", "camembert")


def _layers(model: Any) -> list[Layer]:
    return [
        Layer(
            projections=[getattr(layer.attention.self, x) for x in ("query", "key", "value")],
            output=layer.attention.output.dense,
            up=layer.intermediate.dense,
            down=layer.output.dense,
            attention_norm=layer.attention.output.LayerNorm,
            mlp_norm=layer.output.LayerNorm,
        )
        for layer in model.base_model.encoder.layer
    ]


def can_fuse(model: Any) -> bool:
    return (
        is_builtin(model, _FAMILIES)
        and (model.config.hidden_act, model.config.is_decoder) == ("gelu", False)
        and all(layer.is_packed for layer in _layers(model))
    )


class FusedEncoder:
    def __init__(self, model: Any) -> None:
        self._model, config = model, model.config
        heads, epsilon = config.num_attention_heads, config.layer_norm_eps
        self._layers = FusedLayers(_layers(model), heads, "gelu", epsilon, norm_first=False)

    def __call__(self, inputs: Mapping[str, Tensor]) -> Tensor:
        """The logits, for the inputs of the model's own forward pass."""
        body, mask = self._model.base_model, inputs["attention_mask"]
        x = body.embeddings(inputs["input_ids"], inputs.get("token_type_ids"))[mask.bool()]
        lengths = mask.sum(dim=1)
        starts = lengths.cumsum(dim=0) - lengths  # the head reads only each sequence's first token
        rows = np.split(np.arange(len(x)), starts[1:].tolist())
        layout = Layout(((len(each), each) for each in rows), causal=False)
        states = self._layers.encode(x, layout, starts)[:, None]
        return self._model.classifier(body.pooler(states) if body.pooler else states)
