"""What a model sees of one step: its chunks laid end to end, as one flat run of tokens.

The model calls `Batch.attend` in each layer, which stores the new keys and values and lets each
token read its own sequence.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from torch import Tensor

from deployments.engine.interfaces import Chunk
from deployments.executors.attention import Attention, AttentionOptions, BatchSequence
from deployments.executors.attention.cpu import CpuAttention
from deployments.executors.kv_pool import Cells, KvPool
from deployments.kernels.cpu.attention import Layout


@dataclass
class Batch:
    pool: KvPool
    attention: Attention
    sequences: Sequence[BatchSequence]
    token_ids: Tensor  # [tokens]
    positions: Tensor  # [tokens]
    new_cells: Tensor  # [tokens]: where each token's key and value go
    logit_rows: Tensor  # the tokens whose logits are wanted

    def attend(
        self,
        layer: int,
        query: Tensor,  # [tokens, heads, head size]
        key: Tensor,  # [tokens, kv heads, head size]
        value: Tensor,  # [tokens, kv heads, value size]
        scale: float | None = None,
        window: int | None = None,
        *,
        chunk: int | None = None,
        softcap: float | None = None,
        sinks: Tensor | None = None,
    ) -> Tensor:  # [tokens, heads, value size]
        """AttentionOptions describes the options."""
        keys, values = self.pool.layer(layer, key, value)
        new_cells = self.new_cells.to(key.device)  # a model may span several GPUs
        keys.index_copy_(0, new_cells, key.to(keys.dtype))
        values.index_copy_(0, new_cells, value.to(values.dtype))
        options = AttentionOptions(scale, window, chunk, softcap, sinks)
        return self.attention.attend(query, keys, values, options)

    @property
    def layout(self) -> Layout:
        """For the fused CPU layers, which store and attend in C."""
        if not isinstance(self.attention, CpuAttention):
            raise TypeError("fused layers need a runner on the CPU with `kernels: auto`")
        return self.attention.layout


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
        sequences.append(BatchSequence(chunk.slot, chunk.start, rows, cells))
        token_ids += chunk.tokens
        positions += range(chunk.start, len(cells))
        logit_rows += range(rows.stop - chunk.num_logits, rows.stop)
    return sequences, StepIndexes(
        np.array(token_ids, np.int64),
        np.array(positions, np.int64),
        np.concatenate([each.cells[each.start :] for each in sequences]),
        np.array(logit_rows, np.int64),
    )
