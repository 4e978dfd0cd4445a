"""What both executors do around a description's blocks: the embedding, the angles and the head."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable

import torch
from torch import Tensor, nn

from deployments.adapters.lora import Lora
from deployments.adapters.modules import head_of
from deployments.executors.batch import Batch
from deployments.executors.checkpoint import Checkpoint
from deployments.executors.low_rank import AdapterWeights, add_embedding_updates, add_updates
from deployments.executors.packed_linear import held_by
from deployments.executors.states import StatePool
from deployments.executors.torch_layers import TorchNorm
from deployments.executors.weight_memory import Held
from deployments.models.description import Matrix, Rotary

Layer = Callable[..., Tensor]


class Executor(nn.Module, ABC):
    """A function from a Batch to the logits of its `logit_rows`."""

    def __init__(self, checkpoint: Checkpoint, dtype: torch.dtype, device: str, slots: int) -> None:
        """`dtype` is that of activations. `slots` is how many recurrent states there are."""
        super().__init__()
        self.description = description = checkpoint.description
        self.states = StatePool(slots, device)
        self.dtype, self.device = dtype, device
        self.parts = nn.ModuleList()  # every module here, so that its weights can be listed
        self.rotaries = list(dict.fromkeys(description.rotaries))
        self._angles = [self._own(Angles(each, checkpoint)) for each in self.rotaries]
        embedding, inputs = description.embedding, description.per_layer_inputs
        self._head = description.lm_head and self._linear(checkpoint, description.lm_head)
        self._tokens = self._table(checkpoint, embedding.tokens)
        self._positions = embedding.positions and self._table(checkpoint, embedding.positions)
        self._segments = embedding.segments and self._table(checkpoint, embedding.segments)
        self._embedding_norm = embedding.norm and self._own(TorchNorm(embedding.norm, checkpoint))
        self._per_layer = inputs and (
            self._table(checkpoint, inputs.table),
            self._linear(checkpoint, inputs.projection),
            self._own(TorchNorm(inputs.norm, checkpoint)),
        )

    def forward(self, batch: Batch) -> Tensor:
        assert self._head
        logits = self._head(hidden := self.hidden(batch))
        if batch.head_adapters:
            add_updates(logits, hidden, head_of(self.description), batch.head_adapters)
        if cap := self.description.logit_softcap:
            return logits.div_(cap).tanh_().mul_(cap)
        return logits

    def hidden(self, batch: Batch) -> Tensor:
        """The states of the wanted rows, after the last norm."""
        x = self._embed(batch)
        rotations = [each(batch.positions, batch.grid_offsets) for each in self._angles]
        return self._run_blocks(x, batch, rotations, self._per_layer_inputs(x, batch))

    @torch.inference_mode()
    def use_long_factors(self, is_long: bool) -> None:
        """LongRoPE's, for the steps from now on. In place, so that it holds for CUDA graphs too."""
        for angles in (each for each in self.parts if isinstance(each, Angles)):
            angles.frequencies.copy_(angles.short_and_long[int(is_long)])

    def held(self) -> Iterable[Held]:
        return held_by(self)

    def adapter_bytes(self, lora: Lora) -> int:
        return sum(r * (m.inputs + m.outputs) for m, r in lora.ranks()) * self.dtype.itemsize

    @abstractmethod
    def load_adapter(self, lora: Lora) -> AdapterWeights:
        """Any thread may call it, while a step runs."""

    @abstractmethod
    def _linear(self, checkpoint: Checkpoint, matrix: Matrix) -> Layer: ...

    @abstractmethod
    def _table(self, checkpoint: Checkpoint, matrix: Matrix) -> Layer:
        """From ids to a new tensor of their rows."""

    @abstractmethod
    def _run_blocks(
        self, x: Tensor, batch: Batch, rotations: list[Tensor], per_layer: Tensor | None
    ) -> Tensor:
        """It may overwrite x. `rotations` has one for each of `self.rotaries`."""

    def _own(self, module: nn.Module) -> Layer:
        self.parts.append(module.to(self.device))
        return module.forward

    def _embed(self, batch: Batch) -> Tensor:
        x = self._tokens(batch.token_ids).to(self.dtype)
        add_embedding_updates(x, batch.token_ids, self.description.embedding.tokens, batch.adapters)
        if (scale := self.description.embedding.scale) != 1:
            x *= scale
        for row, vectors in batch.embedded:
            x[row : row + len(vectors)] = vectors
        if self._segments:
            ids = batch.segment_ids
            x += self._segments(batch.token_ids.new_zeros(1) if ids is None else ids)
        if self._positions:
            x += self._positions(batch.positions)
        return self._embedding_norm(x) if self._embedding_norm else x

    def _per_layer_inputs(self, x: Tensor, batch: Batch) -> Tensor | None:
        """[layers, rows, size]"""
        if not self._per_layer or not (inputs := self.description.per_layer_inputs):
            return None
        (table, projection, norm), by_layer = self._per_layer, (-1, inputs.norm.size)
        projected = add_updates(projection(x), x, inputs.projection, batch.adapters)
        projected = norm((projected * x.shape[1] ** -0.5).unflatten(1, by_layer))
        own = table(batch.token_ids).to(x.dtype).unflatten(1, by_layer) * inputs.norm.size**0.5
        return ((projected + own) * 0.5**0.5).transpose(0, 1).contiguous()


class Angles(nn.Module):
    """From positions to float32 [rows, 2, pairs]: the cosines, then the sines."""

    frequencies: Tensor
    short_and_long: Tensor
    axes: Tensor

    def __init__(self, rotary: Rotary, checkpoint: Checkpoint) -> None:
        super().__init__()
        self._scale, self._growth = rotary.scale, rotary.growth
        short_and_long = [
            torch.tensor(each.frequencies)
            / (checkpoint.vector(each.divisors) if each.divisors else 1)
            for each in (rotary, rotary.long or rotary)
        ]
        self.register_buffer("frequencies", short_and_long[0])
        self.register_buffer("short_and_long", torch.stack(short_and_long))
        self.register_buffer("axes", torch.tensor(rotary.axes, dtype=torch.int64))

    def forward(self, positions: Tensor, grid_offsets: Tensor | None = None) -> Tensor:
        by_pair = positions[:, None]
        if grid_offsets is not None:
            by_pair = by_pair + grid_offsets[:, self.axes]
        angles = by_pair * self.frequencies
        both = torch.stack([angles.cos(), angles.sin()], dim=1)
        if self._growth:
            rate, period = self._growth
            both *= 1 + rate * (positions // period).log1p()[:, None, None]
        return both if self._scale == 1 else both.mul_(self._scale)
