"""Attention through the Triton kernel, which reads the pool in place by cell tables."""

from collections.abc import Iterable
from dataclasses import dataclass
from functools import cache

import torch
from torch import Tensor

from deployments.kernels.cuda.paged_attention import paged_attention
from deployments.torch_runtime.attention import AttentionOptions, BatchSequence

Span = tuple[int, int, int, int]
"""The first row, the count of tokens, the row of the cell tables, and the first position."""

_PROGRAMS_PER_MULTIPROCESSOR = 4
_INTERPRETER_PROGRAMS = 2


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
    span_tokens: int

    def attend(
        self, query: Tensor, keys: Tensor, values: Tensor, options: AttentionOptions
    ) -> Tensor:
        plan = self.spans, self.tables, self.span_tokens, _wanted_programs(query.device)
        return paged_attention(query, keys, values, *plan, **vars(options))


@cache
def _wanted_programs(device: torch.device) -> int:
    if device.type != "cuda":
        return _INTERPRETER_PROGRAMS
    multiprocessors = torch.cuda.get_device_properties(device).multi_processor_count
    return _PROGRAMS_PER_MULTIPROCESSOR * multiprocessors
