"""What a model sees of one step: its chunks laid end to end, as one flat run of tokens.

The model calls `Batch.attend` in each layer, which stores the new keys and values and lets each
token read its own sequence.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import KW_ONLY, dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from deployments.engine.interfaces import Chunk
from deployments.engine.interrupt import check_interrupt
from deployments.engine.sequence_input import Embedded
from deployments.executors.attention import Attention, AttentionOptions, BatchSequence
from deployments.executors.attention.plain import PlainAttention
from deployments.executors.kv_pool import Cells, KvPool, new_layer
from deployments.executors.low_rank import Segment, adapter_segments


@dataclass
class Batch:
    pool: KvPool | None  # None if the sequences are whole, and nothing is kept of them
    attention: Attention
    sequences: Sequence[BatchSequence]
    token_ids: Tensor  # [tokens]
    positions: Tensor  # [tokens]: for RoPE. After an image, they may lag behind those of the KV
    new_cells: Tensor  # [tokens]: where each token's key and value go
    logit_rows: Tensor  # the tokens whose logits are wanted
    _: KW_ONLY
    segment_ids: Tensor | None = None  # [tokens]; None is all zeros
    embedded: Sequence[tuple[int, Tensor]] = ()  # from these rows on, in place of the tokens' own
    deepstack: Tensor | None = None  # [layers, tokens, width]: added to the first layers' outputs
    grid_offsets: Tensor | None = None  # [tokens, 3]: M-RoPE adds these to the positions
    adapters: Sequence[Segment] = ()
    head_adapters: Sequence[Segment] = ()  # the same, among the rows of the logits
    # In place of both: a kernel that knows each row's adapter. See `gathered_low_rank`.
    add_low_rank: Callable[[Tensor, Tensor, int, Sequence[int]], None] | None = None

    def attend(
        self,
        layer: int,
        query: Tensor,  # [tokens, heads, head size]
        key: Tensor | None,  # [tokens, kv heads, head size]; None if the layer has them already
        value: Tensor | None,  # [tokens, kv heads, value size]
        scale: float | None = None,
        window: int | None = None,
        **options: Any,
    ) -> Tensor:  # [tokens, heads, value size]
        """AttentionOptions describes the options."""
        if query.is_cpu:
            check_interrupt()
        if key is None or value is None:
            keys, values = self.pool.stored(layer) if self.pool else self._own_cells[layer]
        elif self.pool is None:
            keys, values = self._own_cells[layer] = key, value
        else:
            keys, values = self.pool.layer(layer, key, value)
            new_cells = self.new_cells.to(key.device)  # a model may span several GPUs
            keys.index_copy_(0, new_cells, key.to(keys.dtype))
            values.index_copy_(0, new_cells, value.to(values.dtype))
        return self.attention.attend(
            query, keys, values, AttentionOptions(scale, window, **options)
        )

    def layer(self, index: int, like: Tensor) -> tuple[Tensor, Tensor]:
        """For a caller that writes the keys and values to `new_cells` itself, before `attend`."""
        if self.pool:
            return self.pool.layer(index, like, like)
        self._own_cells[index] = new_layer(len(self.token_ids), like, like)
        return self._own_cells[index]

    def discard(self, layer: int) -> None:
        """No later layer reads this one's keys. Without a pool, that frees them."""
        self._own_cells.pop(layer, None)

    @cached_property
    def _own_cells(self) -> dict[int, tuple[Tensor, Tensor]]:
        return {}


def whole_batch(
    token_ids: Cells,
    lengths: Cells,
    wanted: Cells | None = None,
    segment_ids: Cells | None = None,
    padding_id: int | None = None,
) -> Batch:
    """Whole sequences on the CPU, end to end. By default every row is wanted.

    With `padding_id`, positions count on from it and skip that token, as RoBERTa's do.
    """
    rows, starts = np.arange(len(token_ids)), lengths.cumsum() - lengths
    sequences = [
        BatchSequence(slot, 0, slice(start, start + length), rows[start : start + length])
        for slot, (start, length) in enumerate(zip(starts.tolist(), lengths.tolist(), strict=True))
    ]
    positions = rows - (firsts := np.repeat(starts, lengths))
    if padding_id is not None:
        totals = (counted := token_ids != padding_id).cumsum()
        positions = (totals - (totals - counted)[firsts]) * counted + padding_id
    tensors = map(
        torch.from_numpy, (token_ids, positions, rows, rows if wanted is None else wanted)
    )
    segments = None if segment_ids is None else torch.from_numpy(segment_ids)
    return Batch(None, PlainAttention(sequences), sequences, *tensors, segment_ids=segments)


def images_in(chunk: Chunk) -> list[Embedded]:
    """Those of which it has tokens."""
    if not chunk.input or not chunk.input.embedded:
        return []
    end = chunk.start + len(chunk.tokens)
    return [each for each in chunk.input.embedded if each.start < end and chunk.start < each.end]


def add_images(batch: Batch, chunks: Sequence[Chunk]) -> None:
    """Sets its `embedded`, `deepstack` and `grid_offsets`."""
    rows, embedded = len(batch.token_ids), []
    for image, vectors, row, own in _image_runs(batch, chunks):
        embedded.append((row, vectors[0, own]))
        placed = slice(row, row + own.stop - own.start)
        if len(vectors) > 1:
            if batch.deepstack is None:
                batch.deepstack = vectors.new_zeros(len(vectors) - 1, rows, vectors.shape[2])
            batch.deepstack[:, placed] = vectors[1:, own]
        if image.grid:
            if batch.grid_offsets is None:
                batch.grid_offsets = batch.positions.new_zeros(rows, 3)
            index = torch.arange(own.start, own.stop, device=batch.positions.device)
            columns = image.grid[1]
            batch.grid_offsets[placed, 1:] = torch.stack([index // columns, index % columns], 1)
    batch.embedded = embedded


def add_adapters(batch: Batch, chunks: Sequence[Chunk]) -> None:
    """Sets its `adapters` and `head_adapters`."""
    batch.adapters = adapter_segments(chunks, [len(chunk.tokens) for chunk in chunks])
    batch.head_adapters = adapter_segments(chunks, [chunk.num_logits for chunk in chunks])


def _image_runs(
    batch: Batch, chunks: Sequence[Chunk]
) -> Iterator[tuple[Embedded, Tensor, int, slice]]:
    """Each run's image and its vectors, its first row in the batch, and its part of the image."""
    for chunk, sequence in zip(chunks, batch.sequences, strict=True):
        for image in images_in(chunk):
            assert chunk.input
            vectors, passed = chunk.input.vectors[image.digest], 0
            for run in image.runs:
                first, end = max(run.start, chunk.start), min(run.stop, len(sequence.cells))
                if first < end:
                    own = slice(passed + first - run.start, passed + end - run.start)
                    yield image, vectors, sequence.rows.start + first - chunk.start, own
                passed += len(run)


class StepIndexes(NamedTuple):
    """A Batch's tensors, while they are still on the host."""

    token_ids: Cells
    positions: Cells
    new_cells: Cells
    logit_rows: Cells


def lay_out(pool: KvPool, chunks: Sequence[Chunk]) -> tuple[list[BatchSequence], StepIndexes]:
    """Allocate the chunks' cells, and put the chunks end to end."""
    sequences: list[BatchSequence] = []
    token_ids: list[int] = []
    positions: list[int] = []
    logit_rows: list[int] = []
    for chunk, cells in zip(chunks, pool.write(chunks), strict=True):
        rows = slice(len(token_ids), len(token_ids) + len(chunk.tokens))
        both_ways: tuple[range, ...] = ()
        if chunk.input and chunk.input.embedded:
            both_ways = tuple(each.runs[0] for each in images_in(chunk) if each.attends_both_ways)
            positions += chunk.input.positions(chunk.start, len(cells))
        else:
            positions += range(chunk.start, len(cells))
        sequences.append(BatchSequence(chunk.slot, chunk.start, rows, cells, both_ways))
        token_ids += chunk.tokens
        logit_rows += range(rows.stop - chunk.num_logits, rows.stop)
    return sequences, StepIndexes(
        np.array(token_ids, np.int64),
        np.array(positions, np.int64),
        np.concatenate([each.cells[each.start :] for each in sequences]),
        np.array(logit_rows, np.int64),
    )
