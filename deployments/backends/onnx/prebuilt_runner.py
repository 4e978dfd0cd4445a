"""The Runner of a ready ONNX decoder, with the inputs that optimum and onnx-community give it.

Such a graph takes a padded batch and returns a new copy of its whole cache. So decoding sequences
run together, each prefill chunk runs alone, and only the new keys and values are kept.
"""

import logging
import re
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from deployments.backends.onnx.session import NUMPY_TYPES
from deployments.engine.interfaces import Chunk, Runner
from deployments.errors import LoadError
from deployments.executors.attention.plain import group_by_length
from deployments.executors.kv_pool import Cells, KvPool

logger = logging.getLogger(__name__)

_PAST = re.compile(r"past_key_values\.\d+\.(key|value)")
_REQUIRED = ("input_ids", "attention_mask")
_OPTIONAL = ("position_ids", "num_logits_to_keep")


class PrebuiltRunner(Runner):
    rewinds = True
    shares_cells = True
    cache_slots = 256

    def __init__(self, session: Any, config: Any, kv_tokens: int) -> None:
        """`config` is the model's, for the sizes that the file leaves open."""
        _check_signature(session)
        self._session = session
        self._pool = KvPool(kv_tokens)
        self._types = {each.name: NUMPY_TYPES[each.type] for each in session.get_inputs()}
        self._layers = {  # by input name: [cells, kv heads, head size]
            each.name: np.zeros((kv_tokens, *_cell_shape(each, config)), self._types[each.name])
            for each in session.get_inputs()
            if _PAST.fullmatch(each.name)
        }
        self.batches = False
        try:
            self.vocab_size = self.forward([Chunk(0, 0, [0], 1)]).shape[1]
            self.batches = "position_ids" in self._types and self._batching_is_harmless()
        except Exception as error:
            raise LoadError(f"the ONNX file failed its first step: {error}") from error
        self.free(0)
        self.free(1)
        if not self.batches:
            logger.warning("This ONNX file runs one sequence at a time: batching alters its logits")

    def forward(self, chunks: Sequence[Chunk]) -> Tensor:
        tables = self._pool.write(chunks)
        groups = group_by_length(chunks) if self.batches else [[i] for i in range(len(chunks))]
        rows: dict[int, NDArray[Any]] = {}
        for members in groups:
            logits = self._run([chunks[i] for i in members], [tables[i] for i in members])
            for i, own in zip(members, logits, strict=True):
                rows[i] = own[len(own) - chunks[i].num_logits :]
        return torch.from_numpy(np.concatenate([rows[i] for i in range(len(chunks))])).float()

    def fork(self, source: int, target: int, length: int) -> None:
        self._pool.fork(source, target, length)

    def free(self, slot: int) -> None:
        self._pool.truncate(slot, 0)

    def _run(self, chunks: Sequence[Chunk], tables: Sequence[Cells]) -> NDArray[Any]:
        """Chunks of one length, with their pasts padded on the left."""
        past = max(chunk.start for chunk in chunks)
        cells = np.empty((len(chunks), past + len(chunks[0].tokens)), np.int64)
        mask = np.zeros_like(cells)
        for row, table in enumerate(tables):
            cells[row] = np.pad(table, (cells.shape[1] - len(table), 0), "edge")
            mask[row, -len(table) :] = 1
        inputs = {
            "input_ids": [chunk.tokens for chunk in chunks],
            "attention_mask": mask,
            "position_ids": mask.cumsum(axis=1)[:, past:] - 1,
            "num_logits_to_keep": max(1, *(chunk.num_logits for chunk in chunks)),
            **{name: layer[cells[:, :past]].swapaxes(1, 2) for name, layer in self._layers.items()},
        }
        logits, *presents = self._session.run(
            ["logits", *map(_present, self._layers)],
            {name: np.asarray(inputs[name], kind, "C") for name, kind in self._types.items()},
        )
        for layer, present in zip(self._layers.values(), presents, strict=True):
            layer[cells[:, past:]] = present[:, :, past:].swapaxes(1, 2)
        return logits

    def _batching_is_harmless(self) -> bool:
        """Not so if the graph expects padding on the right, or has one scale for a whole batch."""
        tokens = [self.vocab_size // divisor for divisor in range(2, 9)]
        steps = [Chunk(0, 4, tokens[4:5], 1), Chunk(1, 1, tokens[6:], 1)]
        self.forward([Chunk(0, 0, tokens[:4], 0), Chunk(1, 0, tokens[5:6], 0)])
        alone = self.forward(steps)
        self.batches = True
        error = (self.forward(steps) - alone).norm() / alone.norm()
        return bool(error < (1e-2 if np.float16 in self._types.values() else 1e-4))


def _present(past: str) -> str:
    return past.replace("past_key_values", "present")


def _cell_shape(past: Any, config: Any) -> tuple[int, int]:
    _, heads, _, size = past.shape
    if not isinstance(heads, int):
        heads = getattr(config, "num_key_value_heads", config.num_attention_heads)
    if not isinstance(size, int):
        size = getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
    return heads, size


def _check_signature(session: Any) -> None:
    inputs = {each.name: each for each in session.get_inputs()}
    outputs = {each.name for each in session.get_outputs()}
    pasts = [name for name in inputs if _PAST.fullmatch(name)]
    faults = [
        *(
            f"takes an unknown input, {n}"
            for n in inputs
            if n not in (*_REQUIRED, *_OPTIONAL, *pasts)
        ),
        *(f"has no input {name}" for name in _REQUIRED if name not in inputs),
        *([] if pasts else ["has no KV cache (inputs named past_key_values.N.key and .value)"]),
        *(f"has no output {n}" for n in ("logits", *map(_present, pasts)) if n not in outputs),
        *(f"takes {n} as {i.type}" for n, i in inputs.items() if i.type not in NUMPY_TYPES),
        *(f"has no four axes in {name}" for name in pasts if len(inputs[name].shape) != 4),
    ]
    if faults:
        raise LoadError(
            f"the ONNX file {faults[0]}. Use a `text-generation-with-past` export, or give the "
            "model's safetensors as the source"
        )
