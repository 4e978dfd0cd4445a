"""Describes a packed Llama-style transformers model to the fused layers."""

from typing import Any

from torch import Tensor

from deployments.executors.batch import Batch
from deployments.executors.fused_layers import FusedLayers, Layer
from deployments.executors.packed_linear import pack_model
from deployments.executors.runner import Forward
from deployments.executors.trial import KernelReport, Trial
from deployments.kernels.cpu.build import is_builtin
from deployments.protocol.specs import Share

_FAMILIES = ("llama", "mistral", "qwen2", "qwen3")


def accelerate_decoder(
    model: Any, forward: Forward, trial: Trial, share: Share
) -> tuple[Forward, KernelReport]:
    """Packs the model. Returns its fused layers if they pass the trial, or else `forward`."""
    calls_all_linears = is_builtin(model, _FAMILIES)
    report = pack_model(model, share, None if calls_all_linears else lambda: trial.run_on(forward))
    if report.kernels == "plain" or not can_fuse(model):
        return forward, report
    return trial.choose(FusedDecoder(model), forward)


def _layers(model: Any) -> list[Layer]:
    window = model.config.sliding_window if model.config.model_type == "mistral" else None
    return [
        Layer(
            projections=(layer.self_attn.q_proj, layer.self_attn.k_proj, layer.self_attn.v_proj),
            output=layer.self_attn.o_proj,
            gate=layer.mlp.gate_proj,
            up=layer.mlp.up_proj,
            down=layer.mlp.down_proj,
            attention_norm=layer.input_layernorm,
            mlp_norm=layer.post_attention_layernorm,
            query_norm=getattr(layer.self_attn, "q_norm", None),
            key_norm=getattr(layer.self_attn, "k_norm", None),
            window=getattr(layer.self_attn, "sliding_window", window),
        )
        for layer in model.model.layers
    ]


def can_fuse(model: Any) -> bool:
    return (
        is_builtin(model, _FAMILIES)
        and model.config.hidden_act == "silu"
        and all(layer.is_packed for layer in _layers(model))
    )


class FusedDecoder:
    def __init__(self, model: Any) -> None:
        self._model, config = model, model.config
        heads, epsilon = config.num_attention_heads, config.rms_norm_eps
        self._layers = FusedLayers(_layers(model), heads, "silu", epsilon, cache_dtype=model.dtype)

    def __call__(self, batch: Batch) -> Tensor:
        body = self._model.model
        x = body.embed_tokens(batch.token_ids).float()  # [tokens, width]
        rotation = [each.contiguous() for each in body.rotary_emb(x, batch.positions[None])]
        return self._model.lm_head(body.norm(self._layers.decode(x, batch, rotation)))
