"""Attention through the Triton kernel, which reads the pool in place by cell tables."""

from collections.abc import Iterable, Sequence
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

Span = tuple[int, int, int, int]
"""The first row, the count of tokens, the row of the cell tables, and the first position."""

_KERNEL_OPTIONS = ("scale", "window", "chunk", "softcap", "sinks")
_PROGRAMS_PER_MULTIPROCESSOR = 4
_INTERPRETER_PROGRAMS = 2
_SHORT_CHUNK_TOKENS = 16  # a decode with its draft
_APART_CONTEXT = 2048  # from here, reading a decode's keys in one program outlasts another launch


class Launches(NamedTuple):
    span_tokens: int = SHORT_SPAN_TOKENS
    decode_spans: int = 0  # the first spans, which are short and get a launch of their own
    decode_rows: int = 0  # theirs. The other spans count their rows from here


def plan_launches(placed: Sequence[tuple[BatchSequence, int]]) -> tuple[list[Span], Launches]:
    """A prefill has so many spans that no keys are split, so long decodes go apart from it.

    The scheduler puts decodes first.
    """
    decodes = list(takewhile(lambda each: each[0].num_tokens <= _SHORT_CHUNK_TOKENS, placed))
    if len(decodes) == len(placed):
        return plan_spans(placed, SHORT_SPAN_TOKENS), Launches()
    if all(each.start < _APART_CONTEXT for each, _ in decodes):
        return plan_spans(placed, LONG_SPAN_TOKENS), Launches(LONG_SPAN_TOKENS)
    short, rows = plan_spans(decodes, SHORT_SPAN_TOKENS), decodes[-1][0].rows.stop
    long = plan_spans(placed[len(decodes) :], LONG_SPAN_TOKENS)
    spans = short + [(row - rows, count, table, start) for row, count, table, start in long]
    return spans, Launches(LONG_SPAN_TOKENS, len(short), rows)


def plan_spans(placed: Iterable[tuple[BatchSequence, int]], span_tokens: int) -> list[Span]:
    """From each sequence and its row of the cell tables."""
    return [
        (each.rows.start + at, min(span_tokens, each.num_tokens - at), table_row, each.start + at)
        for each, table_row in placed
        for at in range(0, each.num_tokens, span_tokens)
    ]


@dataclass(frozen=True)
class TritonAttention:
    spans: Tensor  # [spans, 4]
    tables: Tensor
    launches: Launches

    def attend(
        self, query: Tensor, keys: Tensor, values: Tensor, options: AttentionOptions
    ) -> Tensor:
        def launch(query: Tensor, spans: Tensor, span_tokens: int) -> Tensor:
            plan = spans, self.tables, span_tokens, _wanted_programs(query.device)
            own = {name: getattr(options, name) for name in _KERNEL_OPTIONS}
            return paged_attention(query, keys, values, *plan, **own)

        span_tokens, count, rows = self.launches
        if not count:
            return launch(query, self.spans, span_tokens)
        decodes = launch(query[:rows], self.spans[:count], SHORT_SPAN_TOKENS)
        return torch.cat([decodes, launch(query[rows:], self.spans[count:], span_tokens)])


@cache
def _wanted_programs(device: torch.device) -> int:
    if device.type != "cuda":
        return _INTERPRETER_PROGRAMS
    multiprocessors = torch.cuda.get_device_properties(device).multi_processor_count
    return _PROGRAMS_PER_MULTIPROCESSOR * multiprocessors
