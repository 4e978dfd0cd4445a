"""The device's copy of the cell tables of the sequences that are running.

A sequence keeps its row from step to step, so a step sends only its new cells. A whole table is
sent when a sequence gets a row: after a fork, or when it resumes after its row was taken.
"""

from collections.abc import Sequence

import numpy as np
import torch

from deployments.executors.attention import BatchSequence
from deployments.executors.uploads import upload


class CellTables:
    def __init__(self, max_sequences: int, max_context: int, device: torch.device) -> None:
        self.padding_row = max_sequences  # for the rows that fill up a bucket
        self.tensor = torch.zeros(max_sequences + 1, max_context, dtype=torch.int32, device=device)
        self._free_rows = list(range(max_sequences))
        self._rows: dict[int, int] = {}  # by slot, least recently used first

    def place(self, sequences: Sequence[BatchSequence]) -> list[int]:
        """Each one's row, which is right up to its `start`. The caller writes the new cells."""
        max_context = self.tensor.shape[1]
        if len(sequences) > self.padding_row or max(len(s.cells) for s in sequences) > max_context:
            raise ValueError(f"a step holds {self.padding_row} sequences of {max_context} tokens")
        for each in sequences:  # first, so that no sequence of this step loses its row
            if each.slot in self._rows:
                self._rows[each.slot] = self._rows.pop(each.slot)
        for each in sequences:
            if each.slot not in self._rows:
                if not self._free_rows:
                    self.forget(next(iter(self._rows)))
                row = self._rows[each.slot] = self._free_rows.pop()
                if each.start:
                    upload(
                        each.cells[: each.start].astype(np.int32), self.tensor[row, : each.start]
                    )
        return [self._rows[each.slot] for each in sequences]

    def forget(self, slot: int) -> None:
        """Call when a slot's cells change outside a step."""
        if slot in self._rows:
            self._free_rows.append(self._rows.pop(slot))
