"""Whisper's decoder, over the weights of transformers' modules, for several windows at once.

Each window has a slot, with the keys and values of its audio and of its text. The slots in use
are always the first ones, so attention reads them in place.
"""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from deployments.protocol.speech import ENCODER_POSITIONS

Observer = Callable[[int, Tensor, Tensor], None]
"""Takes a layer's index, its queries and the audio's keys, as [slots, heads, rows, size]."""


class Decoder:
    def __init__(self, model: Any, slots: int) -> None:
        """`model` is a WhisperForConditionalGeneration."""
        self._modules, self.head, config = model.model.decoder, model.proj_out, model.config
        self.context: int = config.max_target_positions
        self._heads = heads = config.decoder_attention_heads
        like = self._modules.embed_positions.weight
        self.device = like.device

        def cache(positions: int) -> Tensor:
            shape = config.decoder_layers, 2, slots, heads, positions, config.d_model // heads
            return like.new_empty(shape)

        # A masked cell still counts if it is not a number.
        self._audio, self._text = cache(ENCODER_POSITIONS), cache(self.context).zero_()

    def held(self) -> Iterable[Tensor]:
        return self._audio, self._text

    def listen(self, slot: int, states: Tensor) -> None:
        """Gives a slot the encoder's states of its window."""
        for layer, (keys, values) in zip(self._modules.layers, self._audio, strict=True):
            keys[slot] = self._by_head(layer.encoder_attn.k_proj(states))
            values[slot] = self._by_head(layer.encoder_attn.v_proj(states))

    def move(self, source: int, target: int, tokens: int) -> None:
        self._audio[:, :, target] = self._audio[:, :, source]
        self._text[:, :, target, :, :tokens] = self._text[:, :, source, :, :tokens]

    def states(
        self,
        first_slot: int,
        tokens: Sequence[Sequence[int]],
        starts: Sequence[int],
        observe: Observer | None = None,
    ) -> Tensor:
        """[slots, tokens, width], for equally many tokens in each of some neighbouring slots."""
        modules, slots = self._modules, slice(first_slot, first_slot + len(tokens))
        ids = torch.tensor(tokens, device=self.device)
        seen = torch.arange(max(starts) + ids.shape[1], device=self.device)
        positions = torch.tensor(starts, device=self.device)[:, None] + seen[: ids.shape[1]]
        rows = torch.arange(slots.start, slots.stop, device=self.device)[:, None]
        mask = (seen <= positions[..., None])[:, None]
        x = modules.embed_tokens(ids) + modules.embed_positions.weight[positions]
        for index, layer in enumerate(modules.layers):
            own, (keys, values) = layer.self_attn, self._text[index]
            normed = layer.self_attn_layer_norm(x)
            keys[rows, :, positions] = own.k_proj(normed).unflatten(-1, (self._heads, -1))
            values[rows, :, positions] = own.v_proj(normed).unflatten(-1, (self._heads, -1))
            past = keys[slots, :, : len(seen)], values[slots, :, : len(seen)]
            x += own.out_proj(_attend(self._by_head(own.q_proj(normed)), *past, mask))

            cross, (keys, values) = layer.encoder_attn, self._audio[index, :, slots]
            queries = self._by_head(cross.q_proj(layer.encoder_attn_layer_norm(x)))
            if observe:
                observe(index, queries, keys)
            x += cross.out_proj(_attend(queries, keys, values))
            x += layer.fc2(layer.activation_fn(layer.fc1(layer.final_layer_norm(x))))
        return modules.layer_norm(x)

    def _by_head(self, x: Tensor) -> Tensor:
        """From [..., rows, width] to [..., heads, rows, size]."""
        return x.unflatten(-1, (self._heads, -1)).transpose(-2, -3)


def _attend(queries: Tensor, keys: Tensor, values: Tensor, mask: Tensor | None = None) -> Tensor:
    return F.scaled_dot_product_attention(queries, keys, values, mask).transpose(1, 2).flatten(2)
