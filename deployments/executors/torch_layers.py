"""The parts of a description as torch modules, for any device. Activations are [rows, width]."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from deployments.executors.batch import Batch
from deployments.executors.checkpoint import Checkpoint
from deployments.executors.low_rank import Segment, add_updates, among
from deployments.executors.states import StatePool
from deployments.models import description as d

ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "silu": F.silu,
    "gelu": F.gelu,
    "gelu_tanh": partial(F.gelu, approximate="tanh"),
    "clamped_silu": lambda x: (x := x.clamp(max=7)) * torch.sigmoid(1.702 * x),
    "tanh": torch.tanh,
    "relu": F.relu,
}


@dataclass(frozen=True)
class Context:
    """What a step gives its layers besides their input."""

    batch: Batch
    states: StatePool
    rotations: dict[int, tuple[Tensor, Tensor]]  # by the id of a Rotary: [rows, 1, pairs] twice
    per_layer_inputs: Tensor | None
    adapters: Sequence[Segment] = ()


class Projection(nn.Module):
    """Some matrices that read the same input, as one layer. Their outputs lie side by side."""

    def __init__(self, merged: nn.Module, matrices: Sequence[d.Matrix]) -> None:
        super().__init__()
        self.merged, self._matrices = merged, matrices

    def forward(self, x: Tensor, context: Context) -> Tensor:
        y: Tensor = self.merged(x)
        start = 0
        for matrix in self._matrices if context.adapters else ():
            add_updates(
                y[:, start : (start := start + matrix.outputs)], x, matrix, context.adapters
            )
        return y


Linear = Callable[..., Projection]


class TorchNorm(nn.Module):
    gain: Tensor
    bias: Tensor | None

    def __init__(
        self, norm: d.Norm, checkpoint: Checkpoint, dtype: torch.dtype | None = None
    ) -> None:
        """It computes in `dtype`, unless 16 bits would lose most of an offset weight."""
        super().__init__()
        self._norm, dtype = norm, dtype if dtype and not norm.offset else torch.float32
        self.register_buffer("gain", checkpoint.gain(norm).to(dtype))
        self.register_buffer("bias", checkpoint.vector(norm.bias).to(dtype) if norm.bias else None)

    def forward(self, x: Tensor) -> Tensor:
        own, shape, epsilon = x.to(self.gain.dtype), self.gain.shape, self._norm.epsilon
        if self._norm.centred:
            return F.layer_norm(own, shape, self.gain, self.bias, epsilon).to(x.dtype)
        return F.rms_norm(own, shape, self.gain, epsilon).to(x.dtype)


def norm_module(norm: d.Norm | None, checkpoint: Checkpoint) -> nn.Module:
    return TorchNorm(norm, checkpoint, checkpoint.dtype) if norm else nn.Identity()


def bias_by_distance(bias: d.PositionBias, checkpoint: Checkpoint) -> Tensor:
    """[heads, 2 × reach]"""
    return checkpoint.vector(bias.table)[list(bias.buckets)].T


class TorchAttention(nn.Module):
    sinks: Tensor | None
    bias: Tensor | None

    def __init__(self, a: d.Attention, checkpoint: Checkpoint, linear: Linear) -> None:
        super().__init__()
        self._a, self._causal = a, checkpoint.description.causal
        projections = [each for each in (a.query, a.key, a.value) if each]
        self._sizes = [each.outputs for each in projections]
        self.qkv, self.output = linear(*projections), linear(a.output)
        norms = (norm_module(each, checkpoint) for each in (a.query_norm, a.key_norm, a.value_norm))
        self.query_norm, self.key_norm, self.value_norm = norms
        self.register_buffer("sinks", checkpoint.optional(a.sinks))
        self.register_buffer(
            "bias", bias_by_distance(a.position_bias, checkpoint) if a.position_bias else None
        )

    def forward(self, x: Tensor, context: Context) -> Tensor:
        a = self._a
        query, *key_value = self.qkv(x, context).split(self._sizes, dim=1)
        query = query.unflatten(1, (a.heads, -1))  # [rows, heads, size], and the gates
        gate, query = query[..., a.size :], self.query_norm(query[..., : a.size])
        query = _rotated(query, a.query_rotary or a.rotary, context)
        key = value = None
        if heads := [each.unflatten(1, (a.kv_heads, -1)) for each in key_value]:
            key = _rotated(self.key_norm(heads[0]), a.rotary, context)
            value = self.value_norm(heads[-1])
        options = {
            "softcap": a.softcap,
            "sinks": self.sinks,
            "causal": self._causal,
            "bias": self.bias,
        }
        out = context.batch.attend(a.cache, query, key, value, a.scale, a.window, **options)
        return self.output((out * gate.sigmoid() if a.gated else out).flatten(1), context)


def _rotated(x: Tensor, rotary: d.Rotary | None, context: Context) -> Tensor:
    return rotate(x, *context.rotations[id(rotary)], rotary.interleaved) if rotary else x


def rotate(x: Tensor, cos: Tensor, sin: Tensor, interleaved: bool = False) -> Tensor:
    """Interleaved pairs come out as halves. That holds for queries and keys alike."""
    turned, rest = x[..., : 2 * cos.shape[-1]], x[..., 2 * cos.shape[-1] :]
    a, b = (turned[..., ::2], turned[..., 1::2]) if interleaved else turned.chunk(2, -1)
    return torch.cat([(a * cos).addcmul_(b, sin, value=-1), (b * cos).addcmul_(a, sin), rest], -1)


class TorchMlp(nn.Module):
    def __init__(self, mlp: d.Mlp, checkpoint: Checkpoint, linear: Linear) -> None:
        super().__init__()
        self._mlp = mlp
        self.gate_up, self.down = linear(*filter(None, (mlp.gate, mlp.up))), linear(mlp.down)
        self.output_gate = mlp.output_gate and linear(mlp.output_gate)

    def forward(self, x: Tensor, context: Context) -> Tensor:
        mlp = self._mlp
        gate, *up = self.gate_up(x, context).split(mlp.gate.outputs, dim=1)
        inner = ACTIVATIONS[mlp.activation](gate)
        if up:
            inner *= up[0].clamp(-7, 7) + 1 if mlp.activation == "clamped_silu" else up[0]
        if mlp.per_layer_input is not None and context.per_layer_inputs is not None:
            inner *= context.per_layer_inputs[mlp.per_layer_input]
        out: Tensor = self.down(inner, context)
        return out * self.output_gate(x, context).sigmoid() if self.output_gate else out


class TorchExperts(nn.Module):
    gains: Tensor | None

    def __init__(self, experts: d.Experts, checkpoint: Checkpoint, linear: Linear) -> None:
        super().__init__()
        self._experts = experts
        self.router = linear(experts.router)
        self.router_norm = experts.router_norm and norm_module(experts.router_norm, checkpoint)
        self.mlps = nn.ModuleList(TorchMlp(each, checkpoint, linear) for each in experts.mlps)
        self.register_buffer("gains", checkpoint.optional(experts.gains))

    def forward(self, x: Tensor, context: Context, residual: Tensor) -> Tensor:
        logits = self.router(self.router_norm(residual) if self.router_norm else x, context)
        weights, chosen = logits.float().softmax(-1).topk(self._experts.top_k)  # [rows, top_k]
        if self._experts.renormalizes:
            weights /= weights.sum(-1, keepdim=True)
        if self.gains is not None:
            weights *= self.gains[chosen]
        order = chosen.flatten().argsort(stable=True)
        groups = (order // self._experts.top_k).split(chosen.flatten().bincount().tolist())
        results = [
            mlp(x[rows], replace(context, adapters=among(context.adapters, rows)))
            for mlp, rows in zip(self.mlps, groups, strict=False)
            if len(rows)
        ]
        by_choice = torch.cat(results)[order.argsort()].unflatten(0, chosen.shape)
        return (by_choice * weights[..., None]).sum(1).to(x.dtype)
