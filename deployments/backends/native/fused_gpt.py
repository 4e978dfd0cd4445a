"""Describes the packed native GPT to the fused layers."""

from copy import deepcopy

from torch import Tensor

from deployments.backends.native.gpt import Block, Gpt
from deployments.executors.batch import Batch
from deployments.executors.fused_layers import Activation, FusedLayers, Layer
from deployments.executors.packed_linear import pack_model, why_plain
from deployments.executors.runner import Forward
from deployments.executors.trial import TRIAL_TOKENS, KernelReport, Trial
from deployments.protocol.specs import Share


def accelerate_gpt(model: Gpt, share: Share, exact: bool) -> tuple[Forward, KernelReport]:
    """The fastest function that passes the trial. `exact` is float32, not quantised."""
    if reason := why_plain(share):
        return model, KernelReport("plain", reason)
    if model.config.block_size < TRIAL_TOKENS:
        return model, KernelReport("plain", "its context is too short for their trial")
    trial = Trial.of_forward(model, model.config.vocab_size, exact)
    report = pack_model(model, share)
    if report.kernels == "plain" or not can_fuse(model):
        return model, report
    return trial.choose(FusedGpt(model), model)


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
        self._layers = FusedLayers(
            _layers(model),
            config.n_head,
            activation,
            config.norm_eps,
            cache_dtype=model.wte.weight.dtype,
        )
        self._norm = deepcopy(model.ln_f).float()

    def __call__(self, batch: Batch) -> Tensor:
        model = self._model
        x = model.wte(batch.token_ids).float() + model.wpe(batch.positions)
        return model.lm_head(self._norm(self._layers.decode(x, batch)))
