"""Attention through the Triton kernel, which reads the pool in place by cell tables."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cache
from itertools import takewhile
from typing import NamedTuple

import torch
from torch import Tensor

from deployments.executors.attention import AttentionOptions, BatchSequence
from deployments.kernels.cuda.paged_attention import (
    LONG_SPAN_TOKENS,
    SHORT_SPAN_TOKENS,
    paged_attention,
)

Span = tuple[int, int, int, int, int]
"""The first row, the count of tokens, the row of the cell tables, the first position, and the
horizon: all its tokens see the positions before that."""

_PROGRAMS_PER_MULTIPROCESSOR = 4
_INTERPRETER_PROGRAMS = 2
_SHORT_CHUNK_TOKENS = 16  # a decode with its draft


class Launches(NamedTuple):
    span_tokens: int = SHORT_SPAN_TOKENS
    decode_spans: int = 0  # the first spans, which are short and get a launch of their own
    decode_rows: int = 0  # theirs. The other spans count their rows from here


def plan_launches(placed: Sequence[tuple[BatchSequence, int]]) -> tuple[list[Span], Launches]:
    """A prefill has wide tiles, and so many that no keys are split. So decodes go apart from it.

    The scheduler puts decodes first.
    """
    decodes = list(takewhile(lambda each: each[0].num_tokens <= _SHORT_CHUNK_TOKENS, placed))
    short = plan_spans(decodes, SHORT_SPAN_TOKENS)
    if len(decodes) == len(placed):
        return short, Launches()
    rows = decodes[-1][0].rows.stop if decodes else 0
    long = plan_spans(placed[len(decodes) :], LONG_SPAN_TOKENS, rows)
    return short + long, Launches(LONG_SPAN_TOKENS, len(short), rows)


def plan_spans(
    placed: Iterable[tuple[BatchSequence, int]], span_tokens: int, first_row: int = 0
) -> list[Span]:
    """From each sequence and its row of the cell tables. Rows count from `first_row`."""
    spans = []
    for each, table_row in placed:
        shift = each.rows.start - first_row - each.start
        for start, stop, horizon in _runs(each):
            for at in range(start, stop, span_tokens):
                spans.append((at + shift, min(span_tokens, stop - at), table_row, at, horizon))
    return spans


def _runs(sequence: BatchSequence) -> Iterator[tuple[int, int, int]]:
    """The chunk's positions, in runs that have one horizon. Some may be empty."""
    start = sequence.start
    for run in sequence.both_ways:
        yield start, run.start, 0
        yield max(start, run.start), run.stop, run.stop
        start = run.stop
    yield start, len(sequence.cells), 0


@dataclass(frozen=True)
class TritonAttention:
    spans: Tensor  # [spans, 5]
    tables: Tensor
    launches: Launches

    def attend(
        self, query: Tensor, keys: Tensor, values: Tensor, options: AttentionOptions
    ) -> Tensor:
        def launch(query: Tensor, out: Tensor, spans: Tensor, span_tokens: int) -> None:
            plan = spans, self.tables, span_tokens, _wanted_programs(query.device)
            paged_attention(query, keys, values, out, *plan, **vars(options))

        out = query.new_empty(*query.shape[:2], values.shape[2])
        span_tokens, count, rows = self.launches
        if count:
            launch(query[:rows], out[:rows], self.spans[:count], SHORT_SPAN_TOKENS)
            launch(query[rows:], out[rows:], self.spans[count:], span_tokens)
        else:
            launch(query, out, self.spans, span_tokens)
        return out


@cache
def _wanted_programs(device: torch.device) -> int:
    if device.type != "cuda":
        return _INTERPRETER_PROGRAMS
    multiprocessors = torch.cuda.get_device_properties(device).multi_processor_count
    return _PROGRAMS_PER_MULTIPROCESSOR * multiprocessors
