"""Adapters in a step: which rows have which, and their low-rank products in torch."""

from bisect import bisect_left
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from deployments.adapters.lora import Factors
from deployments.engine.interfaces import Chunk
from deployments.models.description import Matrix


@dataclass(eq=False)
class AdapterWeights:
    factors: dict[Matrix, tuple[Tensor, Tensor]]  # scaled A, and B, of those that torch multiplies


class Segment(NamedTuple):
    rows: slice
    adapter: AdapterWeights


def torch_factors(
    factors: Iterable[Factors], dtype: torch.dtype, device: str
) -> dict[Matrix, tuple[Tensor, Tensor]]:
    def moved(values: np.ndarray) -> Tensor:
        return torch.from_numpy(np.array(values, order="C")).to(device, dtype)

    return {each.matrix: (moved(each.a * each.scale), moved(each.b)) for each in factors}


def adapter_segments(chunks: Sequence[Chunk]) -> list[Segment]:
    """For chunks that lie end to end."""
    ends = accumulate(len(chunk.tokens) for chunk in chunks)
    return [
        Segment(slice(end - len(chunk.tokens), end), chunk.input.adapter)
        for chunk, end in zip(chunks, ends, strict=True)
        if chunk.input and isinstance(chunk.input.adapter, AdapterWeights)
    ]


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
