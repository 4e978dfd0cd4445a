"""Decides which waiting inputs make the next batch. It sees lengths only, and has no thread.

Clients get equal numbers of tokens, by start-time fair queueing. One client's requests go in the
order in which they would finish if all shared the model equally. So a small request overtakes a
large one, requests of one size go first come, first served, and none starves.
The first request's longest input sets the batch's width; inputs of any request fill it up.
"""

import math
from bisect import bisect_right, insort
from collections import Counter, defaultdict
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field, replace
from typing import Generic, TypeVar

Request = TypeVar("Request", bound=Hashable)


@dataclass(frozen=True)
class BatchLimits:
    tokens: int  # padding included; one input that is longer runs alone
    rows: int
    padding_tokens: int | None  # more costs more than a batch of its own; None: nothing is padded

    def unpadded(self) -> "BatchLimits":
        """For a model that joins a batch's rows end to end, so that any lengths can mix."""
        return replace(self, padding_tokens=None)


BATCH_LIMITS = {
    # A CPU is at full speed by this size, and a newcomer waits for the batch that is running.
    "cpu": BatchLimits(tokens=512, rows=32, padding_tokens=32),
    "cuda": BatchLimits(tokens=16384, rows=256, padding_tokens=2048),
}


@dataclass
class _Client:
    """Simulates equal sharing among its own requests (processor sharing)."""

    served_tokens: int = 0  # its virtual time among the clients
    clock: float = 0.0  # the tokens that each of its requests would have had by now
    finishes: list[float] = field(default_factory=list)  # of those that would still be running

    def advance(self, tokens: int) -> None:
        self.served_tokens += tokens
        left = float(tokens)
        while self.finishes:
            sharers = len(self.finishes)
            needed = (self.finishes[0] - self.clock) * sharers
            if needed > left:
                self.clock += left / sharers
                return
            left -= needed
            self.clock = self.finishes.pop(0)


@dataclass
class _Waiting:
    client: str
    finish: float  # on its client's clock
    inputs: list[tuple[int, int]]  # length and index, shortest first


class FairSchedule(Generic[Request]):
    def __init__(self, limits: BatchLimits) -> None:
        self._limits = limits
        self._waiting: dict[Request, _Waiting] = {}
        self._clients: defaultdict[str, _Client] = defaultdict(_Client)
        self._virtual_time = 0  # `served_tokens` of the client that led the latest batch

    def __len__(self) -> int:
        return len(self._waiting)

    def add(self, request: Request, lengths: Sequence[int], client: str = "") -> None:
        state = self._clients[client]
        state.served_tokens = max(state.served_tokens, self._virtual_time)  # idling earns nothing
        finish = state.clock + sum(lengths)
        inputs = sorted((length, index) for index, length in enumerate(lengths))
        self._waiting[request] = _Waiting(client, finish, inputs)
        insort(state.finishes, finish)

    def put_back(self, request: Request, index: int, length: int, client: str = "") -> None:
        """An input that was taken, and did not run. Its request waits again."""
        clock = self._clients[client].clock
        waiting = self._waiting.setdefault(request, _Waiting(client, clock, []))
        insort(waiting.inputs, (length, index))

    def drop(self, request: Request) -> bool:
        """Forget a request's waiting inputs. Returns whether it had any."""
        waiting = self._waiting.pop(request, None)
        if waiting and waiting.finish in (finishes := self._clients[waiting.client].finishes):
            finishes.remove(waiting.finish)
        return waiting is not None

    def requests(self) -> list[Request]:
        """Those with waiting inputs, the next to be served first."""

        def turn(request: Request) -> tuple[int, float]:
            waiting = self._waiting[request]
            return self._clients[waiting.client].served_tokens, waiting.finish

        return sorted(self._waiting, key=turn)

    def next_batch(self, most_tokens: float = math.inf) -> list[tuple[Request, int]]:
        """Take inputs, as their request and their index in it. Something must be waiting."""
        requests = self.requests()
        first = self._waiting[requests[0]]
        self._virtual_time = self._clients[first.client].served_tokens
        limits = replace(self._limits, tokens=int(min(self._limits.tokens, most_tokens)))
        room = _Room(limits, width=first.inputs[-1][0])
        batch: list[tuple[Request, int]] = []
        tokens = Counter[str]()
        for request in requests:
            waiting = self._waiting[request]
            while taken := room.take(waiting.inputs):
                tokens[waiting.client] += taken[0]
                batch.append((request, taken[1]))
            if not waiting.inputs:
                del self._waiting[request]
        for client, count in tokens.items():
            self._clients[client].advance(count)
        return batch


class _Room:
    """What is left of one batch."""

    def __init__(self, limits: BatchLimits, width: int) -> None:
        self._width = width
        self._rows = limits.rows
        self._tokens = max(limits.tokens, width)
        self._padding_tokens = limits.padding_tokens

    def take(self, inputs: list[tuple[int, int]]) -> tuple[int, int] | None:
        """Remove the longest of `inputs` that fits, and return it."""
        longest = self._tokens if self._padding_tokens is None else self._width
        at = bisect_right(inputs, longest, key=lambda each: each[0]) - 1
        if at < 0 or not self._rows:
            return None
        cost = inputs[at][0]
        if self._padding_tokens is not None:
            padding, cost = self._width - cost, self._width
            if padding > self._padding_tokens or cost > self._tokens:
                return None
            self._padding_tokens -= padding
        self._rows -= 1
        self._tokens -= cost
        return inputs.pop(at)
