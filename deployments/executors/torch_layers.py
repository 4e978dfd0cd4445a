"""The parts of a description as torch modules, for any device. Activations are [rows, width].

On a GPU, `fusion` gives some of them a `kernel` that does the same in one launch.
"""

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
    rotations: dict[int, Tensor]  # by the id of a Rotary: [rows, 2, pairs]
    per_layer_inputs: Tensor | None
    adapters: Sequence[Segment] = ()


class Projection(nn.Module):
    """Some matrices that read the same input, as one layer. Their outputs lie side by side."""

    def __init__(self, merged: nn.Module, matrices: Sequence[d.Matrix], first_index: int) -> None:
        """`first_index` is the first one's place in an adapter's directory."""
        super().__init__()
        self.merged, self.matrices, self.first_index = merged, matrices, first_index
        self.sizes = [each.outputs for each in matrices]

    def forward(self, x: Tensor, context: Context) -> Tensor:
        y: Tensor = self.merged(x)
        if add_low_rank := context.batch.add_low_rank:
            add_low_rank(y, x, self.first_index, self.sizes)
        elif context.adapters:
            self.add_updates(y, x, context.adapters)
        return y

    def add_updates(self, y: Tensor, x: Tensor, segments: Sequence[Segment]) -> None:
        for matrix, own in zip(self.matrices, y.split(self.sizes, dim=1), strict=True):
            add_updates(own, x, matrix, segments)


Linear = Callable[..., Projection]


class TorchNorm(nn.Module):
    kernel: Callable[..., tuple[Tensor, Tensor]] | None = None
    gain: Tensor
    bias: Tensor | None

    def __init__(
        self, norm: d.Norm, checkpoint: Checkpoint, dtype: torch.dtype | None = None
    ) -> None:
        """It computes in `dtype`, unless 16 bits would lose most of an offset weight."""
        super().__init__()
        self.norm, dtype = norm, dtype if dtype and not norm.offset else torch.float32
        self.register_buffer("gain", checkpoint.gain(norm).to(dtype))
        self.register_buffer("bias", checkpoint.vector(norm.bias).to(dtype) if norm.bias else None)

    def forward(self, x: Tensor) -> Tensor:
        if self.kernel:
            return add_and_norm(x, None, self)[1]
        own, shape, epsilon = x.to(self.gain.dtype), self.gain.shape, self.norm.epsilon
        if self.norm.centred:
            return F.layer_norm(own, shape, self.gain, self.bias, epsilon).to(x.dtype)
        return F.rms_norm(own, shape, self.gain, epsilon).to(x.dtype)


def add_and_norm(x: Tensor, addend: Tensor | None, module: nn.Module) -> tuple[Tensor, Tensor]:
    """The sum, and what a `norm_module` makes of it."""
    if isinstance(module, TorchNorm) and module.kernel:
        norm = module.norm
        return module.kernel(x, addend, module.gain, module.bias, norm.epsilon, norm.centred)
    total = x if addend is None else x + addend
    return total, module(total)


def norm_module(norm: d.Norm | None, checkpoint: Checkpoint) -> nn.Module:
    return TorchNorm(norm, checkpoint, checkpoint.dtype) if norm else nn.Identity()


def bias_by_distance(bias: d.PositionBias, checkpoint: Checkpoint) -> Tensor:
    """[heads, 2 × reach]"""
    return checkpoint.vector(bias.table)[list(bias.buckets)].T.contiguous()


class TorchAttention(nn.Module):
    kernel: Callable[..., Tensor] | None = None
    sinks: Tensor | None
    bias: Tensor | None

    def __init__(self, a: d.Attention, checkpoint: Checkpoint, linear: Linear) -> None:
        super().__init__()
        self._a, self._causal = a, checkpoint.description.causal
        readers = [each for each in checkpoint.description.bodies(d.Attention) if not each.key]
        self._is_shared = any(each.cache == a.cache for each in readers)
        self.qkv, self.output = linear(*filter(None, (a.query, a.key, a.value))), linear(a.output)
        norms = (norm_module(each, checkpoint) for each in (a.query_norm, a.key_norm, a.value_norm))
        self.query_norm, self.key_norm, self.value_norm = norms
        self.register_buffer("sinks", checkpoint.optional(a.sinks))
        self.register_buffer(
            "bias", bias_by_distance(a.position_bias, checkpoint) if a.position_bias else None
        )

    def forward(self, x: Tensor, context: Context) -> Tensor:
        a, qkv = self._a, self.qkv(x, context)
        query, key, value = (self._stored_heads if self.kernel else self._heads)(qkv, context)
        options = {
            "softcap": a.softcap,
            "sinks": self.sinks,
            "causal": self._causal,
            "bias": self.bias,
        }
        out = context.batch.attend(a.cache, query, key, value, a.scale, a.window, **options)
        if not self._is_shared:
            context.batch.discard(a.cache)
        if a.gated:
            out = out * qkv[:, : a.query.outputs].unflatten(1, (a.heads, 2, -1))[:, :, 1].sigmoid()
        return self.output(out.flatten(1), context)

    def _heads(self, qkv: Tensor, context: Context) -> tuple[Tensor, Tensor | None, Tensor | None]:
        """The queries, keys and values, as [rows, heads, size]."""
        a = self._a
        query, *key_value = qkv.split(self.qkv.sizes, dim=1)
        query = self.query_norm(query.unflatten(1, (a.heads, -1))[..., : a.size])
        query = _rotated(query, a.query_rotary or a.rotary, context)
        if not (heads := [each.unflatten(1, (a.kv_heads, -1)) for each in key_value]):
            return query, None, None
        key = _rotated(self.key_norm(heads[0]), a.rotary, context)
        return query, key, self.value_norm(heads[-1])

    def _stored_heads(self, qkv: Tensor, context: Context) -> tuple[Tensor, None, None]:
        """The same, with the keys and values in their cells already."""
        assert self.kernel
        a, batch = self._a, context.batch
        norms = self.query_norm, self.key_norm, self.value_norm
        gains = [each.gain if isinstance(each, TorchNorm) else None for each in norms]
        angles = [context.rotations.get(id(r)) for r in (a.query_rotary or a.rotary, a.rotary)]
        layer = batch.layer(a.cache, qkv.new_empty(0, a.kv_heads, a.size)) if a.key else None
        return self.kernel(a, qkv, gains, angles, layer, batch.new_cells), None, None


def _rotated(x: Tensor, rotary: d.Rotary | None, context: Context) -> Tensor:
    if not rotary:
        return x
    cos, sin = context.rotations[id(rotary)].split(1, dim=1)
    return rotate(x, cos, sin, rotary.interleaved)


def rotate(x: Tensor, cos: Tensor, sin: Tensor, interleaved: bool = False) -> Tensor:
    """Interleaved pairs come out as halves. That holds for queries and keys alike."""
    turned, rest = x[..., : 2 * cos.shape[-1]], x[..., 2 * cos.shape[-1] :]
    a, b = (turned[..., ::2], turned[..., 1::2]) if interleaved else turned.chunk(2, -1)
    return torch.cat([(a * cos).addcmul_(b, sin, value=-1), (b * cos).addcmul_(a, sin), rest], -1)


class TorchMlp(nn.Module):
    kernel: Callable[[Tensor, d.Activation], Tensor] | None = None

    def __init__(self, mlp: d.Mlp, checkpoint: Checkpoint, linear: Linear) -> None:
        super().__init__()
        self._mlp = mlp
        self.gate_up, self.down = linear(*filter(None, (mlp.gate, mlp.up))), linear(mlp.down)
        self.output_gate = mlp.output_gate and linear(mlp.output_gate)

    def forward(self, x: Tensor, context: Context) -> Tensor:
        mlp = self._mlp
        gate_up = self.gate_up(x, context)
        if mlp.up:
            inner = (self.kernel or gated)(gate_up, mlp.activation)
        else:
            inner = ACTIVATIONS[mlp.activation](gate_up)
        if mlp.per_layer_input is not None and context.per_layer_inputs is not None:
            inner *= context.per_layer_inputs[mlp.per_layer_input]
        out: Tensor = self.down(inner, context)
        return out * self.output_gate(x, context).sigmoid() if self.output_gate else out


def gated(gate_up: Tensor, activation: d.Activation) -> Tensor:
    gate, up = gate_up.chunk(2, dim=1)
    factor = up.clamp(-7, 7) + 1 if activation == "clamped_silu" else up
    return ACTIVATIONS[activation](gate).mul_(factor)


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
