"""Picks the next token of every row of a step's logits, on the device that holds them.

Penalties, grammar masks, sampling and logprobs are batched over the rows, drafts included. A step
uploads one buffer and reads one tensor back, and only that read waits for a GPU. A draw depends on
the seed and the position alone, so neither batch-mates nor a resume change it.
"""

import hashlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from deployments.engine.distribution import (
    Filters,
    NucleusSearch,
    find_nucleus,
    largest,
    most_likely,
    sample_rows,
)
from deployments.engine.penalties import Adjustment
from deployments.protocol.messages import Sampling

GREEDY_BELOW = 1e-5  # a temperature
_GREEDY = Sampling(temperature=0)
_BITS = np.unpackbits(np.arange(256, dtype=np.uint8)[:, None], axis=1, bitorder="little")
_MASK_TABLE = np.where(_BITS, 0, -np.inf).astype(np.float32)  # what a byte adds to its 8 logits
_ALIGNMENT_BYTES = 8

Arrays = dict[str, NDArray[Any]]


@dataclass(slots=True)
class Row:
    index: int  # in the logits
    sampling: Sampling = _GREEDY
    draw: float = 0.0
    adjustment: Adjustment | None = None
    mask: bytes | None = None  # a bit for each token, set if it is allowed
    top: int | None = None  # report the token's logprob, and this many alternatives
    known: int | None = None  # the token, if it is the prompt's and need not be picked

    @property
    def is_greedy(self) -> bool:
        return self.sampling.temperature < GREEDY_BELOW


@dataclass(slots=True)
class Pick:
    token: int  # -1 if the row's logits are not numbers
    logprob: float | None = None  # the model's own, before any adjustment
    top: Sequence[tuple[int, float]] = ()


def draw(seed: int, position: int) -> float:
    """A number in [0, 1) that float32 holds exactly."""
    digest = hashlib.blake2b(f"{seed}:{position}".encode(), digest_size=3).digest()
    return int.from_bytes(digest) / 2**24


class Picks:
    """A pick for each of the rows, which are in order. A GPU may still be making them."""

    def __init__(
        self, logits: Tensor, rows: Sequence[Row], search: NucleusSearch = find_nucleus
    ) -> None:
        """Overwrites the logits, [any rows, vocab]."""
        self._rows = rows
        self._reported = [i for i, row in enumerate(rows) if row.top is not None]
        self._width = min(max((row.top or 0 for row in rows), default=0), logits.shape[1])
        self._result = logits.new_empty(0)
        if rows:
            self._result = pick_on_device(logits, rows, self._reported, self._width, search)
        self._download = start_download(self._result)

    def tokens(self) -> Tensor:
        """On the device, for the next forward pass. That of a broken row is any valid token."""
        return self._result[: len(self._rows)].long().clamp(min=0)

    def read(self) -> list[Pick]:
        """Waits for these picks, and for nothing that was queued after them."""
        values, count, width = self._download().tolist(), len(self._rows), self._width
        picks = [Pick(int(token)) for token in values[:count]]
        for i, at in zip(self._reported, range(count, len(values), 1 + 2 * width), strict=True):
            ids = map(int, values[at + 1 + width : at + 1 + 2 * width])
            best = list(zip(ids, values[at + 1 : at + 1 + width], strict=True))
            picks[i].logprob, picks[i].top = values[at], best[: self._rows[i].top]
        return picks


def start_download(result: Tensor) -> Callable[[], Tensor]:
    """Queues its copy to the host. The function waits for that copy, and returns it."""
    if not result.is_cuda:
        return lambda: result
    host = result.to("cpu", non_blocking=True)  # which torch pins
    copied = torch.cuda.current_stream(result.device).record_event()

    def finish() -> Tensor:
        copied.synchronize()
        return host

    return finish


def pick_on_device(
    logits: Tensor,
    rows: Sequence[Row],
    reported: list[int],
    width: int,
    search: NucleusSearch = find_nucleus,
) -> Tensor:
    """The tokens; then for each reported row its logprob, the `width` best, and their ids."""
    vocab = logits.shape[1]
    sampled = [i for i, row in enumerate(rows) if not row.is_greedy]
    filters = Filters([rows[i].sampling for i in sampled], vocab)
    arrays = _penalty_arrays(rows, vocab) | _mask_arrays(rows, vocab)
    if len(rows) < len(logits):
        arrays["rows"] = np.array([row.index for row in rows])
    if sampled:
        arrays["sampled"] = np.array(sampled)
        arrays["settings"] = filters.table([rows[i].draw for i in sampled])
    if reported:
        arrays["reported"] = np.array(reported)
        arrays["known"] = np.array([-1 if row.known is None else row.known for row in rows])
    given = _upload(arrays, logits.device)

    logits = logits.index_select(0, given["rows"]) if "rows" in given else logits.contiguous()
    if reported:
        logprobs = _select(logits, given["reported"]).log_softmax(dim=-1)
    _adjust(logits, given)
    peaks, tokens = most_likely(logits)
    if sampled:
        index = given["sampled"]
        chosen = _select(logits, index), peaks[index]
        drawn = sample_rows(*chosen, given["settings"], filters, search)
        tokens.index_copy_(0, index, drawn)
    if not reported:
        return tokens.where(peaks.isfinite(), -1)
    tokens = tokens.where(given["known"] < 0, given["known"])
    own = logprobs.gather(1, tokens[given["reported"], None])
    report = torch.cat([own, *largest(logprobs, width)], dim=1)  # float32 holds any token id
    return torch.cat([tokens.where(peaks.isfinite(), -1), report.flatten()])


def _select(logits: Tensor, index: Tensor) -> Tensor:
    return logits if len(index) == len(logits) else logits.index_select(0, index)


def _penalty_arrays(rows: Sequence[Row], vocab: int) -> Arrays:
    """Indexes are into the flattened logits."""
    adjusted = [(i, row.adjustment) for i, row in enumerate(rows) if row.adjustment]
    if not adjusted:
        return {}
    penalties = np.array([rows[i].sampling.repetition_penalty for i, _ in adjusted], np.float32)
    return {
        "repeated": np.concatenate([each.repeated + i * vocab for i, each in adjusted]),
        "penalties": penalties.repeat([len(each.repeated) for _, each in adjusted]),
        "shifted": np.concatenate([each.shifted + i * vocab for i, each in adjusted]),
        "shifts": np.concatenate([each.shifts for _, each in adjusted]),
    }


def _mask_arrays(rows: Sequence[Row], vocab: int) -> Arrays:
    masks = {i: row.mask[: -(-vocab // 8)] for i, row in enumerate(rows) if row.mask}
    if not masks:
        return {}
    bits = np.frombuffer(b"".join(masks.values()), np.uint8).reshape(len(masks), -1)
    return {"masked": np.array(list(masks)), "mask_bits": bits, "mask_table": _MASK_TABLE}


def _adjust(logits: Tensor, given: dict[str, Tensor]) -> None:
    if "repeated" in given:
        flat, penalties = logits.view(-1), given["penalties"]
        seen = flat.index_select(0, given["repeated"])
        flat[given["repeated"]] = torch.where(seen > 0, seen / penalties, seen * penalties)
        flat.index_add_(0, given["shifted"], given["shifts"])
    if "masked" in given:
        additive = torch.nn.functional.embedding(given["mask_bits"].int(), given["mask_table"])
        logits.index_add_(0, given["masked"], additive.flatten(1)[:, : logits.shape[1]])


def _upload(arrays: Arrays, device: torch.device) -> dict[str, Tensor]:
    """All the arrays, through one buffer and one copy that does not wait for the device."""
    if not arrays:
        return {}
    sizes = [-(-each.nbytes // _ALIGNMENT_BYTES) * _ALIGNMENT_BYTES for each in arrays.values()]
    staging = torch.empty(sum(sizes), dtype=torch.uint8, pin_memory=device.type == "cuda")
    host, spans, start = staging.numpy(), {}, 0
    for (name, array), size in zip(arrays.items(), sizes, strict=True):
        spans[name] = slice(start, start + array.nbytes)
        host[spans[name]] = array.reshape(-1).view(np.uint8)
        start += size
    buffer = staging.to(device, non_blocking=True)
    return {
        name: buffer[spans[name]].view(getattr(torch, array.dtype.name)).view(array.shape)
        for name, array in arrays.items()
    }
