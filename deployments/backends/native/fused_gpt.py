"""Describes the packed native GPT to the fused layers."""

from torch import Tensor

from deployments.backends.native.gpt import Block, Gpt
from deployments.torch_runtime.fused_layers import Activation, FusedLayers, Layer
from deployments.torch_runtime.paged_kv import Batch


def _layers(model: Gpt) -> list[Layer]:
    return [
        Layer(
            projections=[block.attn.c_attn],
            output=block.attn.c_proj,
            up=block.mlp.c_fc,
            down=block.mlp.c_proj,
            attention_norm=block.ln_1,
            mlp_norm=block.ln_2,
        )
        for block in model.h
        if isinstance(block, Block)
    ]


def can_fuse(model: Gpt) -> bool:
    return all(layer.is_packed for layer in _layers(model))


class FusedGpt:
    def __init__(self, model: Gpt) -> None:
        self._model, config = model, model.config
        activation: Activation = "gelu_tanh" if config.gelu_approximation == "tanh" else "gelu"
        self._layers = FusedLayers(_layers(model), config.n_head, activation, config.norm_eps)

    def __call__(self, batch: Batch) -> Tensor:
        model = self._model
        x = model.wte(batch.token_ids) + model.wpe(batch.positions)
        return model.lm_head(model.ln_f(self._layers.decode(x, batch)))
