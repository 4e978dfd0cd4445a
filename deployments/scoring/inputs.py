"""What a model is given: tokenised inputs, and the arrays that a batch of them makes."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import chain

import numpy as np

from deployments.protocol.messages import PairScore


@dataclass(frozen=True)
class Encoded:
    """One row of a batch, already cut to fit."""

    ids: Sequence[int]
    second_segment: int | None = None  # where segment id 1 starts, if the model has segments
    encoder_ids: Sequence[int] = ()  # KaLM: the document, which `ids` then leaves out

    @property
    def tokens(self) -> int:
        return len(self.ids) + len(self.encoder_ids)


@dataclass(frozen=True)
class EncodedPair(Encoded):
    query_truncated: bool = False
    document_truncated: bool = False

    def scored(self, margin: float) -> PairScore:
        return PairScore(margin, self.tokens, self.query_truncated, self.document_truncated)


@dataclass(frozen=True)
class EncodedText(Encoded):
    pooled_from: int = 0  # the tokens before this are a prompt that pooling leaves out
    truncated: bool = False


def pad(batch: Sequence[Encoded], pad_id: int) -> dict[str, np.ndarray]:
    """int64 [rows, width] inputs under their transformers names, padded on the right."""
    lengths = np.array([[len(row.ids)] for row in batch])
    columns = np.arange(lengths.max())
    mask = columns < lengths
    ids = np.full(mask.shape, pad_id, dtype=np.int64)
    ids[mask] = np.fromiter(chain.from_iterable(row.ids for row in batch), np.int64)
    inputs = {"input_ids": ids, "attention_mask": mask.astype(np.int64)}
    if batch[0].second_segment is not None:
        starts = np.array([[row.second_segment] for row in batch])
        inputs["token_type_ids"] = (mask & (columns >= starts)).astype(np.int64)
    return inputs


def join(batch: Sequence[Encoded]) -> tuple[np.ndarray, np.ndarray, np.ndarray | None]:
    """The rows end to end, without padding: int64 token ids, lengths, and segment ids if any."""
    lengths = np.array([len(row.ids) for row in batch], np.int64)
    ids = np.fromiter(chain.from_iterable(row.ids for row in batch), np.int64)
    if batch[0].second_segment is None:
        return ids, lengths, None
    starts = lengths.cumsum() - lengths + [row.second_segment for row in batch]
    return ids, lengths, (np.arange(len(ids)) >= np.repeat(starts, lengths)).astype(np.int64)
