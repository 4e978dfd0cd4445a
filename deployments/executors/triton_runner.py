"""The GPU's fast Runner: Triton attention in every step, and CUDA graphs for the small steps.

All of a step's indexes go to the device as one array, and nothing waits for the device. A step with
few rows is padded to a bucket, copied into that bucket's static buffer and replayed. A padding row
is a sequence of one token, in a cell that is kept for the purpose.
"""

import logging
from collections.abc import Sequence
from functools import partial
from typing import NamedTuple, NoReturn

import numpy as np
import torch
from torch import Tensor

from deployments.engine.interfaces import Chunk, fill_in_picks
from deployments.executors.attention import BatchSequence
from deployments.executors.attention.triton import (
    Launches,
    TritonAttention,
    plan_launches,
    plan_spans,
)
from deployments.executors.batch import Batch, add_adapters, add_images, images_in, lay_out
from deployments.executors.cell_tables import CellTables
from deployments.executors.cuda_graphs import GraphRecorder, Step, bucket_sizes
from deployments.executors.kv_pool import Cells
from deployments.executors.low_rank import adapter_segments, adapter_spans
from deployments.executors.runner import Forward, PagedRunner
from deployments.executors.uploads import upload, uploaded, views_like
from deployments.kernels.cuda.gathered_low_rank import add_low_rank
from deployments.kernels.cuda.paged_attention import SHORT_SPAN_TOKENS

logger = logging.getLogger(__name__)

_PADDING_SLOT = -1


class _Inputs(NamedTuple):
    """All that a step sends to the device."""

    spans: Cells  # attention's
    adapter_spans: Cells  # none unless the step runs the adapters' kernel
    entries: Cells  # where each row's cell goes in the flattened cell tables
    token_ids: Cells
    positions: Cells
    new_cells: Cells
    logit_rows: Cells


_TOKEN_IDS = _Inputs._fields.index("token_ids")


class _Graph(NamedTuple):
    padding: _Inputs  # a step of nothing else
    inputs: Tensor  # static, with the same arrays end to end
    token_ids: Tensor  # their part of it
    replay: Step


class TritonRunner(PagedRunner):
    gathers_adapters = False
    """Whether the model takes the adapters' kernel. If so, `capture` gives such steps graphs."""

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
        self.runs_ahead = self._device.type == "cuda"
        self._limits = max_concurrency, max_context
        self._graph_rows = 0
        self._graphs: dict[tuple[int, bool], _Graph] = {}  # by rows, and whether it has adapters
        self._logits: Tensor | None = None  # the static output of all graphs
        self._tables: CellTables | None = None
        self._recorder = GraphRecorder(self._device)
        self.restore()

    @torch.inference_mode()
    def forward(self, chunks: Sequence[Chunk]) -> Tensor:
        assert self._tables, "the runner has been released"
        sequences, indexes = lay_out(self.pool, chunks)
        placed = list(zip(sequences, self._tables.place(sequences), strict=True))
        rows, counts = len(indexes.token_ids), [len(chunk.tokens) for chunk in chunks]
        width = self._tables.tensor.shape[1]
        firsts = [table * width + each.start - each.rows.start for each, table in placed]
        entries = np.repeat(firsts, counts) + np.arange(rows)
        segments = adapter_segments(chunks, counts)
        needs_torch = any(not self.gathers_adapters or a.directory is None for _, a in segments)
        rest = adapter_spans([] if needs_torch else segments), entries, *indexes

        bucket = min((size for size, _ in self._graphs if size >= rows), default=None)
        if bucket and not needs_torch and not any(map(images_in, chunks)):
            graph = self._graphs[bucket, bool(segments)]
            step = _Inputs(np.array(plan_spans(placed, SHORT_SPAN_TOKENS)), *rest)
            upload(_padded(step, graph.padding), graph.inputs)
            fill_in_picks(graph.token_ids, chunks)
            graph.replay()
            assert self._logits is not None
            return self._logits[: len(indexes.logit_rows)].to(torch.float32, copy=True)
        spans, launches = plan_launches(placed)
        tensors = uploaded(_Inputs(np.array(spans), *rest), self._device)
        batch = self._batch(tensors, launches, sequences)
        fill_in_picks(batch.token_ids, chunks)
        add_images(batch, chunks)
        if needs_torch:
            add_adapters(batch, chunks)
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
        graphs: dict[tuple[int, bool], _Graph] = {}
        for size in reversed(bucket_sizes(max_rows)):  # smaller graphs reuse the largest's memory
            for has_adapters in (True, False) if self.gathers_adapters else (False,):
                padding = self._padding(size, has_adapters)
                inputs = torch.from_numpy(np.concatenate(padding, axis=None)).to(self._device)
                views = views_like(padding, inputs)
                step = partial(self._compute_static, views, size)
                if not graphs:
                    step()  # allocates the pool and the output, outside the graphs' memory
                token_ids, replay = views[_TOKEN_IDS], self._recorder.capture(step)
                graphs[size, has_adapters] = _Graph(padding, inputs, token_ids, replay)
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

    def _padding(self, size: int, has_adapters: bool) -> _Inputs:
        assert self._tables
        table_row, width = self._tables.padding_row, self._tables.tensor.shape[1]
        zeros = np.zeros(size, np.int64)
        return _Inputs(
            spans=np.array([(row, 1, table_row, 0, 0) for row in range(size)]),
            adapter_spans=np.zeros((size * has_adapters, 3), np.int64),
            entries=zeros + table_row * width,
            token_ids=zeros,
            positions=zeros,
            new_cells=zeros + self._padding_cell,
            logit_rows=zeros,
        )

    def _batch(
        self, inputs: Sequence[Tensor], launches: Launches, sequences: Sequence[BatchSequence]
    ) -> Batch:
        """From the arrays of `_Inputs`, on the device."""
        assert self._tables
        spans, adapters, entries, *indexes = inputs
        tables = self._tables.tensor
        batch = Batch(self.pool, TritonAttention(spans, tables, launches), sequences, *indexes)
        tables.view(-1).index_copy_(0, entries, batch.new_cells.int())
        if len(adapters):
            batch.add_low_rank = partial(add_low_rank, adapters)
        return batch

    def _compute_static(self, inputs: Sequence[Tensor], size: int) -> None:
        logits = self._model(self._batch(inputs, Launches(), _UnknownSequences()))
        if self._logits is None:
            self._logits = torch.empty_like(logits)
        self._logits[:size] = logits


def _padded(step: _Inputs, padding: _Inputs) -> Cells:
    padded = _Inputs(*(each.copy() for each in padding))
    for line, own in zip(padded, step, strict=True):
        line[: len(own)] = own
    padded.spans[len(step.spans) : len(step.entries), 1] = 0  # the step's spans have these rows
    return np.concatenate(padded, axis=None)


class _UnknownSequences(Sequence[BatchSequence]):
    """A replay runs no Python, so a model that reads `Batch.sequences` cannot have graphs."""

    def __len__(self) -> NoReturn:
        raise NotImplementedError("the model handles each sequence in Python")

    def __getitem__(self, index: object) -> NoReturn:
        self.__len__()
