"""Decides which waiting pairs make the next batch. It sees lengths only, and has no thread.

Requests go in the order in which they would finish if all shared the model equally. So a small
request overtakes a large one, requests of one size go first come, first served, and none starves.
The first request's longest pair sets the batch's width; pairs of any request fill it up.
"""

from bisect import bisect_right, insort
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from typing import Generic, TypeVar

Request = TypeVar("Request", bound=Hashable)


@dataclass(frozen=True)
class BatchLimits:
    tokens: int  # padding included; one pair that is longer runs alone
    pairs: int
    padding_tokens: int  # more than this costs more than a batch of its own would


BATCH_LIMITS = {
    # A CPU is at full speed by this size, and a newcomer waits for the batch that is running.
    "cpu": BatchLimits(tokens=512, pairs=32, padding_tokens=32),
    "cuda": BatchLimits(tokens=16384, pairs=256, padding_tokens=2048),
}


@dataclass
class _Waiting:
    finish: float  # on the fair clock
    pairs: list[tuple[int, int]]  # length and index, shortest first


class PairSchedule(Generic[Request]):
    def __init__(self, limits: BatchLimits) -> None:
        self._limits = limits
        self._waiting: dict[Request, _Waiting] = {}
        # Equal sharing is simulated: the tokens that each request would have had by now, and
        # the readings at which those that it would still be serving finish.
        self._clock = 0.0
        self._finishes: list[float] = []

    def __len__(self) -> int:
        return len(self._waiting)

    def add(self, request: Request, lengths: Sequence[int]) -> None:
        finish = self._clock + sum(lengths)
        pairs = sorted((length, index) for index, length in enumerate(lengths))
        self._waiting[request] = _Waiting(finish, pairs)
        insort(self._finishes, finish)

    def drop(self, request: Request) -> bool:
        """Forget a request's waiting pairs. Returns whether it had any."""
        waiting = self._waiting.pop(request, None)
        if waiting and waiting.finish in self._finishes:
            self._finishes.remove(waiting.finish)
        return waiting is not None

    def requests(self) -> list[Request]:
        """Those with waiting pairs, the next to be served first."""
        return sorted(self._waiting, key=lambda request: self._waiting[request].finish)

    def next_batch(self) -> list[tuple[Request, int]]:
        """Take pairs, as their request and their index in it. Something must be waiting."""
        requests = self.requests()
        width = self._waiting[requests[0]].pairs[-1][0]
        rows = max(1, min(self._limits.pairs, self._limits.tokens // width))
        batch: list[tuple[Request, int]] = []
        padding = 0
        for request in requests:
            pairs = self._waiting[request].pairs
            at = bisect_right(pairs, width, key=lambda pair: pair[0])
            while at and len(batch) < rows:
                at -= 1
                if padding + width - pairs[at][0] > self._limits.padding_tokens:
                    break
                length, index = pairs.pop(at)
                padding += width - length
                batch.append((request, index))
            if not pairs:
                del self._waiting[request]
        self._advance(len(batch) * width - padding)
        return batch

    def _advance(self, tokens: float) -> None:
        while self._finishes:
            sharers = len(self._finishes)
            needed = (self._finishes[0] - self._clock) * sharers
            if needed > tokens:
                self._clock += tokens / sharers
                return
            tokens -= needed
            self._clock = self._finishes.pop(0)
        if not self._waiting:
            self._clock = 0.0
