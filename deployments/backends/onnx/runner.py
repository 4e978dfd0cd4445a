"""The Runner of an exported graph, whose inputs graph.py describes.

The pool stays on the session's device and is written in place. Forks share cells.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from deployments.backends.onnx.session import NUMPY_TYPES, ort, run_options
from deployments.engine.interfaces import Chunk, Runner
from deployments.executors.attention.plain import group_by_length
from deployments.executors.kv_pool import Cells, KvPool
from deployments.protocol.specs import Device


class OnnxRunner(Runner):
    rewinds = True
    shares_cells = True
    cache_slots = 256

    def __init__(self, session: Any, kv_tokens: int, device: Device) -> None:
        self.vocab_size: int = session.get_outputs()[0].shape[-1]
        self.interruptible = device == "cpu"
        self._session = session
        self._binding = session.io_binding()
        self._pool = KvPool(kv_tokens)
        self._layers = []  # the binding does not keep them alive
        self._masks = {}  # by input name: its window and type
        for each in session.get_inputs():
            kind, _, number = each.name.partition(".")
            dtype = NUMPY_TYPES[each.type]
            if kind == "mask":
                self._masks[each.name] = int(number), dtype
            elif kind == "pool":
                shape = kv_tokens, each.shape[1]
                layer = ort.OrtValue.ortvalue_from_shape_and_type(shape, dtype, device)
                self._binding.bind_ortvalue_input(each.name, layer)
                self._binding.bind_ortvalue_output(f"{each.name}.written", layer)
                self._layers.append(layer)

    def forward(self, chunks: Sequence[Chunk]) -> Tensor:
        inputs = self._inputs(chunks)
        for name, array in inputs.items():
            self._binding.bind_cpu_input(name, array)
        logits = torch.empty(len(inputs["logit_rows"]), self.vocab_size, dtype=torch.float32)
        self._binding.bind_output("logits", "cpu", 0, np.float32, logits.shape, _address(logits))
        with run_options() as options:
            self._session.run_with_iobinding(self._binding, options)
        return logits

    def fork(self, source: int, target: int, length: int) -> None:
        self._pool.fork(source, target, length)

    def truncate(self, slot: int, length: int) -> None:
        self._pool.truncate(slot, length)

    def free(self, slot: int) -> None:
        self._pool.truncate(slot, 0)

    def _inputs(self, chunks: Sequence[Chunk]) -> dict[str, NDArray[Any]]:
        tables = self._pool.write(chunks)
        spans = [np.arange(c.start, c.start + len(c.tokens)) for c in chunks]
        order: list[int] = []  # the chunks, with those of one group side by side
        groups, reads, ages = [], [], []
        rows = cells = scores = 0
        for members in group_by_length(chunks):
            order += members
            read = pad_cells([tables[i] for i in members])
            positions = np.stack([spans[i] for i in members])
            age = positions[:, None, :, None] - np.arange(read.shape[1])
            groups.append([
                *(rows, rows := rows + positions.size, *positions.shape, -1),
                *(cells, cells := cells + read.size, *read.shape),
                *(scores, scores := scores + age.size, *age.shape),
            ])  # fmt: skip
            reads.append(read.ravel())
            ages.append(age.ravel())
        ends = dict(zip(order, np.cumsum([len(spans[i]) for i in order]), strict=True))
        wanted = [np.arange(ends[i] - chunk.num_logits, ends[i]) for i, chunk in enumerate(chunks)]
        inputs = {
            "token_ids": np.array([token for i in order for token in chunks[i].tokens], np.int64),
            "positions": np.concatenate([spans[i] for i in order]),
            "logit_rows": np.concatenate(wanted),
            "new_cells": np.concatenate([tables[i][chunks[i].start :] for i in order])[:, None],
            "groups": np.array(groups, np.int64),
            "cells": np.concatenate(reads),
        }
        age = np.concatenate(ages)
        for name, (window, dtype) in self._masks.items():
            hidden = (age < 0) | (age >= window) if window else age < 0
            inputs[name] = np.where(hidden, dtype(-np.inf), dtype(0))
        return inputs


def pad_cells(tables: Sequence[Cells]) -> Cells:
    """[sequences, longest], padded with a cell that is known to hold numbers."""
    padded = np.empty((len(tables), max(map(len, tables))), np.int64)
    for row, table in zip(padded, tables, strict=True):
        row[: len(table)], row[len(table) :] = table, table[0]
    return padded


_NOWHERE = torch.empty(1)


def _address(tensor: Tensor) -> int:
    """A tensor of no rows has none, and ONNX Runtime insists on one."""
    return tensor.data_ptr() or _NOWHERE.data_ptr()
