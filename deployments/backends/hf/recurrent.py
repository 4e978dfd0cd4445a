"""Batches the recurrent layers of hybrid models: short convolutions, gated delta nets and Mamba.

The model sees a step as one flat run of tokens. Each recurrent layer's mixer is wrapped so that it
sees real sequences: all decodes as one batch, and each prefill chunk alone. The mixer's own code
does the arithmetic, on states that it reaches through transformers' cache interface.
"""

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor, nn

from deployments.backends.hf.unbatched_runner import cache_argument
from deployments.executors.attention import BatchSequence
from deployments.executors.batch import Batch
from deployments.executors.runner import Forward


class _States:
    """One mixer's states, [sequences, ...], in the place of a transformers Cache.

    A new sequence has zeros. Only the pass that learns the states' shapes finds none.
    """

    def __init__(self, conv: dict[int, Tensor], recurrent: dict[int, Tensor]) -> None:
        self.conv_states, self.recurrent_states = conv, recurrent

    def map(self, function: Callable[[Tensor], Tensor]) -> "_States":
        kinds = self.conv_states, self.recurrent_states
        return _States(*({index: function(x) for index, x in kind.items()} for kind in kinds))

    def tensors(self) -> list[Tensor]:
        return [*self.conv_states.values(), *self.recurrent_states.values()]

    def get_conv_state(self, layer_idx: int, state_idx: int = 0) -> Tensor | None:
        return self.conv_states.get(state_idx)

    def get_recurrent_state(self, layer_idx: int, state_idx: int = 0) -> Tensor | None:
        return self.recurrent_states.get(state_idx)

    def update_conv_state(
        self, new: Tensor, layer_idx: int, state_idx: int = 0, *, conv_kernel_size: int
    ) -> Tensor:
        if state_idx not in self.conv_states:
            self.conv_states[state_idx] = new.new_zeros(*new.shape[:-1], conv_kernel_size)
        window = torch.cat([self.conv_states[state_idx], new], dim=-1)
        self.conv_states[state_idx].copy_(window[..., -conv_kernel_size:])
        return window

    def update_recurrent_state(self, new: Tensor, layer_idx: int, state_idx: int = 0) -> Tensor:
        return self.recurrent_states.setdefault(state_idx, new).copy_(new)

    def is_recording_past(self, layer_idx: int) -> bool:
        return False

    def get_recurrent_states_to_keep(self, layer_idx: int) -> int:
        return 0

    def increase_count(self, layer_idx: int, state_idx: int) -> None:
        """The engine counts the tokens."""

    # Before transformers 5.21 there are no getters, and mixers read `cache.layers[index]`.
    record_past = False

    @property
    def layers(self) -> Self:
        return self

    def __getitem__(self, layer_idx: int) -> Self:
        return self

    def has_previous_state(self, *_: object, **__: object) -> bool:
        return bool(self.conv_states)


@dataclass
class _Step:
    """The sequences of the running step. Not every model passes arguments on to its mixers."""

    singles: Sequence[BatchSequence]  # those that run alone
    decode_rows: Tensor
    decode_slots: Tensor

    def set(self, sequences: Sequence[BatchSequence], device: torch.device) -> None:
        decodes = [each for each in sequences if each.num_tokens == 1]
        if len(decodes) == 1:  # alone, it is cheaper to update its states in place
            decodes = []
        self.singles = [each for each in sequences if each.num_tokens > 1 or not decodes]
        indexes = [[each.rows.start for each in decodes], [each.slot for each in decodes]]
        self.decode_rows, self.decode_slots = torch.tensor(indexes, dtype=torch.int64).to(device)


class _BatchedMixer:
    """Stands in for a mixer's `forward`, and keeps its states for every slot."""

    def __init__(self, mixer: nn.Module, slots: int, step: _Step) -> None:
        self._forward, self._slots, self._step = mixer.forward, slots, step
        self._cache_name = cache_argument(mixer)
        self._scans_from_state = True
        self.states: _States | None = None  # allocated on first use

    def __call__(self, hidden_states: Tensor, *_: object, **__: object) -> Tensor:
        x, step = hidden_states[0], self._step  # [tokens, width]
        if self.states is None:
            self.states = self._allocate(x)
        out = torch.empty_like(x)
        if len(step.decode_rows):
            rows, slots = step.decode_rows.to(x.device), step.decode_slots.to(x.device)
            gathered = self.states.map(lambda state: state.index_select(0, slots))
            out[rows] = self._mix(x.index_select(0, rows)[:, None], gathered)[:, 0].to(out)
            for state, new in zip(self.states.tensors(), gathered.tensors(), strict=True):
                state.index_copy_(0, slots, new)
        for sequence in step.singles:
            out[sequence.rows] = self._continue(sequence, x[None, sequence.rows], self.states)[0]
        return out[None]

    def _continue(self, sequence: BatchSequence, x: Tensor, states: _States) -> Tensor:
        own = states.map(lambda state: state[sequence.slot : sequence.slot + 1])
        if self._scans_from_state or sequence.start == 0:
            return self._mix(x, own)
        return torch.cat([self._mix(token, own) for token in x.split(1, dim=1)], dim=1)

    def _mix(self, x: Tensor, states: _States) -> Tensor:
        return self._forward(x, **{self._cache_name: states})

    def _allocate(self, x: Tensor) -> _States:
        """Learns the states' shapes, and whether a run of tokens starts from the state.

        Mamba-1's scan starts from zeros whatever the cache holds, so a NaN there goes unread.
        """
        probe, states = x.new_zeros(1, 2, x.shape[1]), _States({}, {})
        self._mix(probe, states)
        if not states.conv_states:
            raise NotImplementedError("its recurrent layers keep their states outside the cache")
        if states.recurrent_states:
            for state in states.recurrent_states.values():
                state.fill_(torch.nan)
            self._scans_from_state = bool(self._mix(probe, states).isnan().any())
        return states.map(lambda state: state.new_zeros(self._slots, *state.shape[1:]))


def recurrent_mixers(model: nn.Module) -> list[nn.Module]:
    """The modules that convolve over tokens, and take a cache for what came before."""
    return [
        module
        for module in model.modules()
        if hasattr(module, "layer_idx")
        and any(isinstance(child, nn.Conv1d) for child in module.children())
        and cache_argument(module)
    ]


class RecurrentLayers:
    """A model's function over a Batch, with one recurrent state for each slot."""

    def __init__(
        self, forward: Forward, mixers: Sequence[nn.Module], slots: int, undo: ExitStack
    ) -> None:
        """It takes the mixers over until `undo` is closed."""
        self._forward = forward
        self._step = _Step((), torch.empty(0), torch.empty(0))
        self._mixers = [_BatchedMixer(mixer, slots, self._step) for mixer in mixers]
        for mixer, batched in zip(mixers, self._mixers, strict=True):
            undo.callback(setattr, mixer, "forward", mixer.forward)
            mixer.forward = batched

    def __call__(self, batch: Batch) -> Tensor:
        self._step.set(batch.sequences, batch.token_ids.device)
        for sequence in batch.sequences:
            if sequence.start == 0:
                for state in self._states():
                    state[sequence.slot] = 0
        return self._forward(batch)

    @torch.inference_mode()
    def copy(self, source: int, target: int) -> None:
        for state in self._states():
            state[target] = state[source]

    def release(self) -> None:
        for mixer in self._mixers:
            mixer.states = None

    def _states(self) -> list[Tensor]:
        return [
            x for mixer in self._mixers if mixer.states is not None for x in mixer.states.tensors()
        ]
