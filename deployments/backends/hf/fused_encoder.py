"""Describes a packed BERT-style encoder to the fused layers, which take sequences unpadded."""

from copy import deepcopy
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from deployments.executors.fused_layers import FusedLayers, Layer
from deployments.executors.packed_linear import pack_model
from deployments.executors.trial import TRIAL_TOKENS, KernelReport, is_exact, mismatch
from deployments.kernels.cpu.attention import Layout
from deployments.kernels.cpu.build import is_builtin
from deployments.protocol.specs import Share

_FAMILIES = ("bert", "roberta", "xlm_roberta", "camembert")

Ints = NDArray[np.int64]


@torch.no_grad()
def accelerate_encoder(model: Any, share: Share) -> "tuple[FusedEncoder | None, KernelReport]":
    """Packs the body of any model, and fuses it if it is BERT-style and passes a trial."""
    if not is_builtin(model, _FAMILIES):
        return None, pack_model(model.base_model, share)
    ids = torch.arange(TRIAL_TOKENS) + model.config.vocab_size // 2
    sequences = ids[:3], ids[3:]
    exact = is_exact(model)
    expected = [model.base_model(each[None].to(model.device))[0][0] for each in sequences]
    report = pack_model(model.base_model, share)
    if report.kernels == "plain" or not can_fuse(model):
        return None, report
    encoder = FusedEncoder(model)
    found = encoder.states(ids.numpy(), np.array([len(each) for each in sequences]))
    if fault := mismatch(found, torch.cat(expected), exact, "states"):
        return None, KernelReport.unfused(fault)
    return encoder, report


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


def _in_float32(head: nn.Module) -> nn.Module:
    """Scores in bfloat16 would often tie. Packed and quantised layers have no parameters."""
    if all(each.dtype is torch.float32 for each in head.parameters()):
        return head
    head = deepcopy(head)  # the model's own forward pass must still run
    for parameter in head.parameters():
        parameter.data = parameter.data.float()
    return head


class FusedEncoder:
    def __init__(self, model: Any) -> None:
        self._model, config = model, model.config
        heads, epsilon = config.num_attention_heads, config.layer_norm_eps
        self._layers = FusedLayers(_layers(model), heads, "gelu", epsilon, norm_first=False)
        head = getattr(model.base_model, "pooler", None), getattr(model, "classifier", None)
        self._head = [_in_float32(each) for each in head if each is not None]

    @torch.inference_mode()
    def states(
        self, ids: Ints, lengths: Ints, type_ids: Ints | None = None, first_only: bool = False
    ) -> Tensor:
        """float32 [tokens, width] for sequences laid end to end, or each one's first row only."""
        starts = lengths.cumsum() - lengths
        types = np.zeros_like(ids) if type_ids is None else type_ids
        inputs = ids, types, self._positions(ids, np.repeat(starts, lengths))
        x = self._model.base_model.embeddings(*(torch.from_numpy(each)[None] for each in inputs))
        rows = np.arange(len(ids))
        layout = Layout(((len(each), each) for each in np.split(rows, starts[1:])), causal=False)
        wanted = torch.from_numpy(starts if first_only else rows)
        return self._layers.encode(x[0].float(), layout, wanted)

    @torch.inference_mode()
    def logits(self, ids: Ints, lengths: Ints, type_ids: Ints | None = None) -> Tensor:
        """A classifier's [sequences, labels]."""
        x = self.states(ids, lengths, type_ids, first_only=True)[:, None]
        for module in self._head:
            x = module(x)
        return x

    def _positions(self, ids: Ints, starts: Ints) -> Ints:
        """`starts` has the row at which each token's sequence starts."""
        if self._model.config.model_type == "bert":
            return np.arange(len(ids)) - starts
        # RoBERTa counts on from the id of its padding token, and skips that token in a text.
        pad_id = self._model.config.pad_token_id
        counts = ids != pad_id
        totals = counts.cumsum()
        return (totals - (totals - counts)[starts]) * counts + pad_id
