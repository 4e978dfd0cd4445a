"""The recurrent mixers as torch modules. Decodes run as one batch, and each prompt alone."""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from deployments.executors.checkpoint import Checkpoint
from deployments.executors.torch_layers import Context, Linear, TorchNorm
from deployments.executors.uploads import uploaded
from deployments.models import description as d

_CHUNK_TOKENS = 64  # of the delta rule, which solves a triangular system for each

Scan = Callable[[Tensor, Tensor], tuple[Tensor, Tensor]]
"""From [sequences, tokens, width] and their states to the results and the new states."""


def _scan(x: Tensor, context: Context, index: int, shape: tuple[int, ...], scan: Scan) -> Tensor:
    """Runs `scan` in float32 over a step's rows, on state `index` of the pool."""
    batch = context.batch
    parts: dict[int, Tensor] = {}  # by slot
    pool = context.states.tensor(index, *shape) if batch.pool else None
    decodes = [each for each in batch.sequences if each.num_tokens == 1 and each.start]
    prompts = [[each] for each in batch.sequences if each.num_tokens > 1 or not each.start]
    for group in filter(None, [decodes, *prompts]):
        slots, own = [each.slot for each in group], torch.stack([x[each.rows] for each in group])
        (places,) = uploaded([np.array(slots)], x.device)
        is_new = pool is None or not group[0].start
        state = x.new_zeros(1, *shape, dtype=torch.float32) if is_new else pool[places]  # type: ignore[index]
        out, state = scan(own.float(), state)
        if pool is not None:
            pool[places] = state
        parts |= dict(zip(slots, out, strict=True))
    return torch.cat([parts[each.slot] for each in batch.sequences]).to(x.dtype)


class _Convolution(nn.Module):
    weight: Tensor
    bias: Tensor | None

    def __init__(self, convolution: d.Convolution, state: int, checkpoint: Checkpoint) -> None:
        super().__init__()
        self._index, self._shape = 2 * state, (convolution.taps - 1, convolution.channels)
        self.register_buffer("weight", checkpoint.vector(convolution.weight))
        self.register_buffer("bias", checkpoint.optional(convolution.bias))

    def forward(self, x: Tensor, context: Context) -> Tensor:
        return _scan(x, context, self._index, self._shape, self._convolve)

    def _convolve(self, x: Tensor, earlier: Tensor) -> tuple[Tensor, Tensor]:
        both = torch.cat([earlier, x], dim=1)
        out = (both.unfold(1, self.weight.shape[1], 1) * self.weight).sum(-1)
        return out if self.bias is None else out + self.bias, both[:, x.shape[1] :]


class TorchShortConv(nn.Module):
    def __init__(self, mixer: d.ShortConv, checkpoint: Checkpoint, linear: Linear) -> None:
        super().__init__()
        self.input, self.output = linear(mixer.input), linear(mixer.output)
        self.convolution = _Convolution(mixer.convolution, mixer.state, checkpoint)

    def forward(self, x: Tensor, context: Context) -> Tensor:
        before, after, x = self.input(x, context).chunk(3, dim=1)
        out: Tensor = self.output(after * self.convolution(before * x, context), context)
        return out


class TorchDeltaNet(nn.Module):
    rate: Tensor
    decay_bias: Tensor

    def __init__(self, net: d.DeltaNet, checkpoint: Checkpoint, linear: Linear) -> None:
        super().__init__()
        self._net = net
        self.input, self.scalars = linear(net.qkv, net.gate), linear(net.beta, net.decay)
        self.convolution = _Convolution(net.convolution, net.state, checkpoint)
        self.norm, self.output = TorchNorm(net.norm, checkpoint), linear(net.output)
        rate = checkpoint.vector(net.decay_rate)
        self.register_buffer("rate", rate if net.tiled else -rate.exp())
        self.register_buffer("decay_bias", checkpoint.vector(net.decay_bias))

    def forward(self, x: Tensor, context: Context) -> Tensor:
        net = self._net
        qkv, gate = self.input(x, context).split([net.qkv.outputs, net.gate.outputs], dim=1)
        mixed = torch.cat([F.silu(self.convolution(qkv, context)), self.scalars(x, context)], dim=1)
        shape = net.value_heads, net.key_size, net.value_size
        heads = _scan(mixed, context, 2 * net.state + 1, shape, self._delta_rule)
        out: Tensor = self.output(self.norm(heads).flatten(1) * F.silu(gate), context)
        return out

    def _delta_rule(self, x: Tensor, state: Tensor) -> tuple[Tensor, Tensor]:
        net, heads = self._net, self._net.value_heads
        keys = net.key_heads * net.key_size
        query, key, value, beta, time = x.split([keys, keys, net.gate.outputs, heads, heads], -1)
        own = torch.arange(heads, device=x.device)
        key_head = own % net.key_heads if net.tiled else own // (heads // net.key_heads)
        query, key = (
            _unit(each.unflatten(2, (net.key_heads, -1)))[:, :, key_head] for each in (query, key)
        )
        log_decay = self.rate * F.softplus(time + self.decay_bias)
        inputs = query * net.key_size**-0.5, key, value.unflatten(2, (heads, -1))
        inputs += beta.sigmoid()[..., None], log_decay[..., None]  # type: ignore[assignment]
        outs = []
        for chunk in zip(
            *(each.transpose(1, 2).split(_CHUNK_TOKENS, 2) for each in inputs), strict=True
        ):
            out, state = _delta_chunk(state, *chunk)
            outs.append(out)
        return torch.cat(outs, dim=2).transpose(1, 2), state


def _unit(x: Tensor) -> Tensor:
    return x * (x.square().sum(-1, keepdim=True) + 1e-6).rsqrt()


def _delta_chunk(
    state: Tensor,  # [sequences, heads, key size, value size]
    query: Tensor,  # [sequences, heads, tokens, key size]
    key: Tensor,
    value: Tensor,
    beta: Tensor,  # [sequences, heads, tokens, 1]
    log_decay: Tensor,
) -> tuple[Tensor, Tensor]:
    """Each token decays the state and adds key ⊗ delta, where delta = beta (value - key · state).

    A delta depends on the earlier ones of its chunk, which makes a unit triangular system.
    """
    total = log_decay.cumsum(2)
    between = (total - total.mT).tril().exp().tril()  # the decay from token j to token i
    deltas = beta * (value - (key * total.exp()) @ state)
    if key.shape[2] > 1:
        system = beta * between * (key @ key.mT)
        deltas = torch.linalg.solve_triangular(system, deltas, upper=False, unitriangular=True)
    out = (query * total.exp()) @ state + (between * (query @ key.mT)) @ deltas
    last = total[:, :, -1:]
    return out, state * last.exp() + (key * (last - total).exp()).mT @ deltas
