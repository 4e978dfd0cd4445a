"""The decoder's attention to the audio, which keeps no keys or values.

q·(Wk e) is (Wkᵀ q)·e, and Σ p (Wv e) is Wv Σ p e. So every head of every layer can read the
encoder's states e themselves. Those are small enough to stay in a CPU's cache, where keys and
values for each layer would take 12 (whisper-base) to 64 (large) times the memory.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from deployments.executors.packed_linear import PackedLinear, new_packer
from deployments.executors.weights import Weights
from deployments.protocol.speech import ENCODER_POSITIONS


class AudioStates:
    """The encoder's states of the window in each slot, on any device."""

    def __init__(self, slots: int, width: int, like: Tensor) -> None:
        self.states = like.new_empty(slots, ENCODER_POSITIONS, width)

    def put(self, slot: int, states: Tensor) -> None:
        self.states[slot] = states

    def move(self, source: int, target: int) -> None:
        self.states[target] = self.states[source]

    def scores(self, slots: slice, queries: Tensor) -> Tensor:
        """From [slots, rows, width] to [slots, rows, positions]."""
        return queries @ self.states[slots].transpose(1, 2)

    def mix(self, slots: slice, weights: Tensor) -> Tensor:
        """From [slots, rows, positions] to [slots, rows, width]."""
        return weights @ self.states[slots]

    def clear(self) -> None:
        """No slot is in use any more."""


class PackedAudioStates(AudioStates):
    """As the weights of two linear layers of the C kernels, which are faster on so few rows."""

    def __init__(self, like: Tensor) -> None:
        super().__init__(0, 0, like)
        self._layers: dict[int, tuple[PackedLinear, PackedLinear]] = {}

    def put(self, slot: int, states: Tensor) -> None:
        packer = new_packer(states.dtype)
        self._layers[slot] = (
            packer.pack(Weights.of_floats(states)),
            packer.pack(Weights.of_floats(states.T)),
        )

    def move(self, source: int, target: int) -> None:
        self._layers[target] = self._layers.pop(source)

    def scores(self, slots: slice, queries: Tensor) -> Tensor:
        return self._multiply(0, slots, queries)

    def mix(self, slots: slice, weights: Tensor) -> Tensor:
        return self._multiply(1, slots, weights)

    def clear(self) -> None:
        self._layers.clear()

    def _multiply(self, which: int, slots: slice, x: Tensor) -> Tensor:
        by_slot = enumerate(x.unbind(), slots.start)
        return torch.stack([self._layers[slot][which].forward(rows) for slot, rows in by_slot])


class CrossAttention(nn.Module):
    """Takes the place of a layer's WhisperAttention, while its weights are still floats."""

    key: Tensor
    value: Tensor
    value_bias: Tensor

    def __init__(self, original: Any) -> None:
        super().__init__()
        self.q_proj, self.out_proj = original.q_proj, original.out_proj
        self._by_head = by_head = original.num_heads, original.head_dim
        self.register_buffer("key", original.k_proj.weight.unflatten(0, by_head) * original.scaling)
        self.register_buffer("value", original.v_proj.weight.unflatten(0, by_head).mT.contiguous())
        self.register_buffer("value_bias", original.v_proj.bias.clone())

    def forward(
        self, x: Tensor, audio: AudioStates, slots: slice, observe: Callable[[Tensor], None] | None
    ) -> Tensor:
        """x is [slots, tokens, width]. `observe` gets [slots, tokens, heads, positions] scores."""
        (count, tokens, width), heads = x.shape, self._by_head[0]
        queries = self.q_proj.forward(x).view(-1, *self._by_head).transpose(0, 1)
        wide = torch.bmm(queries, self.key).transpose(0, 1).reshape(count, -1, width)
        scores = audio.scores(slots, wide)
        if observe:
            observe(scores.unflatten(1, (tokens, heads)))
        mixed = audio.mix(slots, scores.softmax(-1)).view(-1, heads, width).transpose(0, 1)
        values = torch.bmm(mixed, self.value).transpose(0, 1).reshape(x.shape)
        return self.out_proj.forward(values.add_(self.value_bias))
