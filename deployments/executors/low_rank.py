"""Adapters in a step: which rows have which, and their low-rank products in torch."""

from bisect import bisect_left
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from itertools import accumulate
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from deployments.adapters.lora import Factors
from deployments.engine.interfaces import Chunk
from deployments.executors.kv_pool import Cells
from deployments.models.description import Matrix
from deployments.protocol.budgets import ADAPTER_SPAN_ROWS, MOST_GATHERED_RANK


@dataclass(eq=False)
class AdapterWeights:
    factors: dict[Matrix, tuple[Tensor, Tensor]]  # scaled A, and B, of those that torch multiplies
    # What the GPU's kernel reads: [matrices, 3]. None if it cannot compute all of this adapter.
    directory: Tensor | None = field(default=None, kw_only=True)


class Segment(NamedTuple):
    rows: slice
    adapter: AdapterWeights


def torch_factors(
    factors: Iterable[Factors], dtype: torch.dtype, device: str
) -> dict[Matrix, tuple[Tensor, Tensor]]:
    """In memory, both factors have the rank as their first axis."""

    def moved(values: np.ndarray) -> Tensor:
        return torch.from_numpy(np.array(values, order="C")).to(device, dtype)

    return {each.matrix: (moved(each.a * each.scale), moved(each.b.T).T) for each in factors}


def directory_of(
    factors: dict[Matrix, tuple[Tensor, Tensor]], matrices: Sequence[Matrix], device: str
) -> Tensor | None:
    """For each of these matrices, the addresses of its factors and their rank."""
    entries = {m: (a.data_ptr(), b.data_ptr(), len(a)) for m, (a, b) in factors.items()}
    if entries.keys() - matrices or any(r > MOST_GATHERED_RANK for *_, r in entries.values()):
        return None
    return torch.tensor([entries.get(each, (0, 0, 0)) for each in matrices], device=device)


def adapter_segments(chunks: Sequence[Chunk], rows: Sequence[int]) -> list[Segment]:
    """For chunks that lie end to end, with so many rows each."""
    return [
        Segment(slice(end - count, end), chunk.input.adapter)
        for chunk, count, end in zip(chunks, rows, accumulate(rows), strict=True)
        if count and chunk.input and isinstance(chunk.input.adapter, AdapterWeights)
    ]


def adapter_spans(segments: Sequence[Segment]) -> Cells:
    """[spans, 3], as the GPU's kernel takes them, for those that have a directory."""
    spans = [
        (row, min(ADAPTER_SPAN_ROWS, rows.stop - row), adapter.directory.data_ptr())
        for rows, adapter in joined(segments)
        if adapter.directory is not None
        for row in range(rows.start, rows.stop, ADAPTER_SPAN_ROWS)
    ]
    return np.array(spans, np.int64).reshape(-1, 3)


def joined(segments: Sequence[Segment]) -> list[Segment]:
    """Neighbours with the same adapter become one."""
    found: list[Segment] = []
    for rows, adapter in segments:
        if found and found[-1].adapter is adapter and found[-1].rows.stop == rows.start:
            rows = slice(found.pop().rows.start, rows.stop)
        found.append(Segment(rows, adapter))
    return found


def among(segments: Sequence[Segment], picked: Tensor) -> list[Segment]:
    """The segments of a tensor that has only these rows, which ascend."""
    rows = picked.tolist() if segments else []
    cuts = (
        slice(bisect_left(rows, s.rows.start), bisect_left(rows, s.rows.stop)) for s in segments
    )
    return [
        Segment(cut, each.adapter)
        for cut, each in zip(cuts, segments, strict=True)
        if cut.start < cut.stop
    ]


def add_updates(y: Tensor, x: Tensor, matrix: Matrix, segments: Sequence[Segment]) -> Tensor:
    """y is the matrix's own product with x, and is changed in place."""
    for rows, adapter in segments:
        if factors := adapter.factors.get(matrix):
            y[rows] += x[rows] @ factors[0].T @ factors[1].T
    return y


def add_embedding_updates(
    x: Tensor, ids: Tensor, table: Matrix, segments: Sequence[Segment]
) -> None:
    for rows, adapter in segments:
        if factors := adapter.factors.get(table):
            x[rows] += factors[0][:, ids[rows]].T @ factors[1].T
