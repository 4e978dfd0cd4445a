"""The GPU's fast Runner: Triton attention in every step, and CUDA graphs for the small steps.

All of a step's indexes go to the device as one array. A step with few rows is padded to a bucket,
copied into that bucket's static buffer and replayed. A padding row is a sequence of one token, in a
cell that is kept for the purpose.
"""

import logging
from collections.abc import Sequence
from functools import partial
from typing import NoReturn

import numpy as np
import torch
from torch import Tensor

from deployments.engine.interfaces import Chunk
from deployments.executors.attention import BatchSequence
from deployments.executors.attention.plain import PlainAttention
from deployments.executors.attention.triton import (
    Launches,
    Span,
    TritonAttention,
    plan_launches,
    plan_spans,
)
from deployments.executors.batch import Batch, StepIndexes, add_images, images_in, lay_out
from deployments.executors.cell_tables import CellTables, upload
from deployments.executors.cuda_graphs import GraphRecorder, Step, bucket_sizes
from deployments.executors.kv_pool import Cells
from deployments.executors.low_rank import adapter_segments
from deployments.executors.runner import Forward, PagedRunner
from deployments.kernels.cuda.paged_attention import SHORT_SPAN_TOKENS

logger = logging.getLogger(__name__)

_PADDING_SLOT = -1


class TritonRunner(PagedRunner):
    def __init__(
        self,
        model: Forward,
        vocab_size: int,
        kv_tokens: int,
        device: torch.device | str,
        max_concurrency: int,
        max_context: int,
    ) -> None:
        super().__init__(model, vocab_size, kv_tokens + 1, device)
        self._limits = max_concurrency, max_context
        self._graph_rows = 0
        self._graphs: dict[int, tuple[Tensor, Step]] = {}  # by rows: the static input, the replay
        self._logits: Tensor | None = None  # the static output of all graphs
        self._tables: CellTables | None = None
        self._recorder = GraphRecorder(self._device)
        self.restore()

    @torch.inference_mode()
    def forward(self, chunks: Sequence[Chunk]) -> Tensor:
        assert self._tables, "the runner has been released"
        sequences, indexes = lay_out(self.pool, chunks)
        table_rows = self._tables.place(sequences)
        rows, wanted = len(indexes.token_ids), len(indexes.logit_rows)
        bucket = min((size for size in self._graphs if size >= rows), default=None)
        placed = list(zip(sequences, table_rows, strict=True))
        width = self._tables.tensor.shape[1]
        firsts = [table * width + each.start - each.rows.start for each, table in placed]
        entries = np.repeat(firsts, [len(chunk.tokens) for chunk in chunks]) + np.arange(rows)
        adapters = adapter_segments(chunks)
        if bucket and not adapters and not any(map(images_in, chunks)):
            inputs, replay = self._graphs[bucket]
            spans = plan_spans(placed, SHORT_SPAN_TOKENS)
            upload(self._pack_padded(spans, entries, indexes, bucket), inputs)
            replay()
            assert self._logits is not None
            return self._logits[:wanted].to(torch.float32, copy=True)
        spans, launches = plan_launches(placed)
        packed = np.concatenate([np.ravel(spans), entries, *indexes])
        inputs = torch.empty(len(packed), dtype=torch.int64, device=self._device)
        upload(packed, inputs)
        batch = self._batch(inputs, len(spans), rows, launches, sequences)
        add_images(batch, chunks)
        batch.adapters = adapters
        if any(each.both_ways for each in sequences):  # the kernel is causal
            batch.attention = PlainAttention(sequences)
        return self._model(batch).float()

    def fork(self, source: int, target: int, length: int) -> None:
        super().fork(source, target, length)
        if self._tables:
            self._tables.forget(target)

    def free(self, slot: int) -> None:
        super().free(slot)
        if self._tables:
            self._tables.forget(slot)

    @torch.inference_mode()
    def capture(self, max_rows: int) -> None:
        """Give steps of up to this many rows a graph. If it raises, the runner has no graphs."""
        self._graphs, self._logits = {}, None
        self._recorder.start_pool()
        nothing = np.empty(0, np.int64)
        graphs: dict[int, tuple[Tensor, Step]] = {}
        for size in reversed(bucket_sizes(max_rows)):  # smaller graphs reuse the largest's memory
            packed = self._pack_padded([], nothing, StepIndexes(*[nothing] * 4), size)
            inputs = torch.from_numpy(packed).to(self._device)
            step = partial(self._compute_static, inputs, size)
            if not graphs:
                step()  # allocates the pool and the output, outside the graphs' memory
            graphs[size] = inputs, self._recorder.capture(step)
        self._graphs, self._graph_rows = graphs, max_rows

    def drop_graphs(self) -> None:
        self._graphs, self._graph_rows, self._logits = {}, 0, None

    def release(self) -> None:
        self._graphs, self._logits, self._tables = {}, None, None
        super().release()

    @torch.inference_mode()
    def restore(self) -> str | None:
        """Graphs hold the addresses of the weights and the pool, so they are captured again."""
        self._tables = CellTables(*self._limits, self._device)
        (cells,) = self.pool.write([Chunk(_PADDING_SLOT, 0, [0], 0)])
        self._padding_cell = int(cells[0])
        if self._graph_rows:
            try:
                self.capture(self._graph_rows)
            except torch.OutOfMemoryError as error:
                logger.warning("There is no room for CUDA graphs after the wake: %s", error)
                self._logits = None
                return "no CUDA graphs: there was no room for them at the latest wake"
        return None

    def _pack_padded(
        self, spans: Sequence[Span], entries: Cells, indexes: StepIndexes, size: int
    ) -> Cells:
        """The array that `_batch` reads, with `size` spans, rows and rows of logits.

        `entries` says where each row's cell goes in the flattened cell tables.
        """
        assert self._tables
        padding_row = self._tables.padding_row
        spans = [*spans, *((row, 1, padding_row, 0) for row in range(len(entries), size))]
        packed = np.zeros((9, size), np.int64)
        packed.ravel()[: 4 * len(spans)] = np.ravel(spans)
        packed[4], packed[7] = padding_row * self._tables.tensor.shape[1], self._padding_cell
        for line, part in zip(packed[4:], (entries, *indexes), strict=True):
            line[: len(part)] = part
        return packed.ravel()

    def _batch(
        self,
        inputs: Tensor,
        num_spans: int,
        rows: int,
        launches: Launches,
        sequences: Sequence[BatchSequence],
    ) -> Batch:
        assert self._tables
        sizes = [4 * num_spans, rows, rows, rows, rows]
        spans, entries, *indexes = inputs.split([*sizes, len(inputs) - sum(sizes)])
        _, _, new_cells, _ = indexes
        tables = self._tables.tensor
        tables.view(-1).index_copy_(0, entries, new_cells.int())
        attention = TritonAttention(spans.view(-1, 4), tables, launches)
        return Batch(self.pool, attention, sequences, *indexes)

    def _compute_static(self, inputs: Tensor, size: int) -> None:
        logits = self._model(self._batch(inputs, size, size, Launches(), _UnknownSequences()))
        if self._logits is None:
            self._logits = torch.empty_like(logits)
        self._logits[:size] = logits


class _UnknownSequences(Sequence[BatchSequence]):
    """A replay runs no Python, so a model that reads `Batch.sequences` cannot have graphs."""

    def __len__(self) -> NoReturn:
        raise NotImplementedError("the model handles each sequence in Python")

    def __getitem__(self, index: object) -> NoReturn:
        self.__len__()
