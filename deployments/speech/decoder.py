"""Whisper's decoder, over the weights of transformers' modules, for several windows at once.

Each window has a slot, with its audio and the keys and values of its text. The slots in use are
always the first ones, so attention reads them in place.
"""

from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from deployments.speech.cross_attention import AudioStates, PackedAudioStates

Observer = Callable[[int, Tensor], None]
"""Takes a layer's index, and its scores of the audio as [slots, tokens, heads, positions]."""


class Decoder:
    def __init__(self, model: Any, slots: int, is_packed: bool) -> None:
        """`model` is a WhisperForConditionalGeneration whose layers have our CrossAttention."""
        self._modules, self.head, config = model.model.decoder, model.proj_out, model.config
        self.context: int = config.max_target_positions
        heads, like = config.decoder_attention_heads, self._modules.embed_positions.weight
        self.device = like.device
        self.audio = (
            PackedAudioStates(like) if is_packed else AudioStates(slots, config.d_model, like)
        )
        # Zeros, because a masked cell still counts if it is not a number.
        self._cache = like.new_zeros(
            config.decoder_layers, 2, slots, heads, self.context, config.d_model // heads
        )
        self._layers = [
            _Layer(*each) for each in zip(self._modules.layers, self._cache, strict=True)
        ]

    def held(self) -> Iterable[Tensor]:
        return self.audio.states, self._cache

    def move(self, source: int, target: int, tokens: int) -> None:
        self.audio.move(source, target)
        self._cache[:, :, target, :, :tokens] = self._cache[:, :, source, :, :tokens]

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
        cells = torch.arange(slots.start, slots.stop, device=self.device)[:, None], positions
        mask = (seen <= positions[..., None])[:, None]
        x = modules.embed_tokens(ids) + modules.embed_positions.weight[positions]
        for index, layer in enumerate(self._layers):
            x += layer.attend_to_text(x, slots, cells, mask)
            x += layer.cross(
                layer.cross_norm(x), self.audio, slots, observe and partial(observe, index)
            )
            x += layer.down(layer.activation(layer.up(layer.mlp_norm(x))))
        return modules.layer_norm(x)


class _Layer:
    """Plain functions: going through the modules would take a third of a small model's step."""

    def __init__(self, layer: Any, cache: Tensor) -> None:
        own, (self._keys, self._values) = layer.self_attn, cache
        self._norm, self._by_head = _norm(layer.self_attn_layer_norm), (own.num_heads, -1)
        self._qkv = own.q_proj.forward, own.k_proj.forward, own.v_proj.forward
        self._output = own.out_proj.forward
        self.cross_norm, self.cross = (
            _norm(layer.encoder_attn_layer_norm),
            layer.encoder_attn.forward,
        )
        self.mlp_norm, self.activation = _norm(layer.final_layer_norm), layer.activation_fn.forward
        self.up, self.down = layer.fc1.forward, layer.fc2.forward

    def attend_to_text(
        self, x: Tensor, slots: slice, cells: tuple[Tensor, Tensor], mask: Tensor
    ) -> Tensor:
        """`cells` has each token's slot and position."""
        normed, shape = self._norm(x), (*x.shape[:2], *self._by_head)
        queries, keys, values = (project(normed).view(shape) for project in self._qkv)
        self._keys[cells[0], :, cells[1]], self._values[cells[0], :, cells[1]] = keys, values
        seen = slots, slice(None), slice(mask.shape[-1])
        mixed = F.scaled_dot_product_attention(
            queries.transpose(1, 2), self._keys[seen], self._values[seen], mask
        )
        return self._output(mixed.transpose(1, 2).flatten(2))


def _norm(module: nn.LayerNorm) -> Callable[[Tensor], Tensor]:
    arguments = module.normalized_shape, module.weight, module.bias, module.eps
    return lambda x: torch.layer_norm(x, *arguments)
