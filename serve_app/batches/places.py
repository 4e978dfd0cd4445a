"""Which batch starts a line next: enough run to keep each replica full, and no more.

A free place goes to the client that holds the fewest, and then to its batch that holds the fewest.
A client's lines leave its live requests all of its `max_concurrency`, and half of its tokens.
"""

import asyncio
import itertools
from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import dataclass

from serve_app.routing.clients import Client
from serve_app.routing.model_table import Fleet
from serve_app.routing.reservation import REPLY_TOKENS

_QUEUE_BYTES = 64 * 2**20  # of the lines that run in one queue
_BYTES_PER_TOKEN = 4
_PLACES_WITHOUT_MODEL = 4  # such lines are refused at once


def queue_for(deployments: Iterable[str]) -> str:
    return " ".join(sorted(deployments))


def capacity_of(fleet: Fleet, queue: str) -> int:
    """A line for each of the replicas' places, and one that waits to take over from it."""
    capacity = 0
    for name in queue.split():
        if model := fleet.models.get(name):
            capacity += model.places + min(model.places, model.spec.max_queue)
    return capacity or _PLACES_WITHOUT_MODEL


@dataclass(frozen=True, eq=False)
class Claim:
    """One line's claim to a place."""

    queue: str  # lines in the same one go to the same replicas
    client: Client
    batch_id: str
    size_bytes: int


class Places:
    def __init__(self, capacity_of: Callable[[str], int]) -> None:
        self._capacity_of = capacity_of
        self._waiting: dict[Claim, asyncio.Future[None]] = {}
        self._by_queue: Counter[str] = Counter()
        self._bytes_by_queue: Counter[str] = Counter()
        self._by_client: Counter[Client] = Counter()
        self._by_queue_and_client: Counter[tuple[str, Client]] = Counter()
        self._by_batch: Counter[str] = Counter()
        self._turns = itertools.count(1)
        self._last_turn: Counter[Client] = Counter()

    async def take(self, claim: Claim) -> None:
        granted = self._waiting[claim] = asyncio.get_running_loop().create_future()
        self.grant()
        try:
            await granted
        except asyncio.CancelledError:
            if self._waiting.pop(claim, None) is None:
                self.release(claim)
            raise

    def release(self, claim: Claim) -> None:
        self._count(claim, -1)
        self.grant()

    def grant(self) -> None:
        """Also to be called now and then: replicas and live requests come and go unannounced."""
        while ready := [c for c, f in self._waiting.items() if not f.done() and self._fits(c)]:
            claim = min(ready, key=self._rank)  # of equals, the one that has waited longest
            self._count(claim, 1)
            self._last_turn[claim.client] = next(self._turns)
            self._waiting.pop(claim).set_result(None)

    def _rank(self, claim: Claim) -> tuple[int, int, int]:
        held = self._by_queue_and_client[claim.queue, claim.client]
        return held, self._last_turn[claim.client], self._by_batch[claim.batch_id]

    def _fits(self, claim: Claim) -> bool:
        has_room = (
            self._by_queue[claim.queue] < self._capacity_of(claim.queue)
            and self._bytes_by_queue[claim.queue] < _QUEUE_BYTES
        )
        # Another client's lines may wait for hours, as for an adapter that does not load.
        is_first = not self._by_queue_and_client[claim.queue, claim.client]
        return (has_room or is_first) and self._is_within_limits(claim)

    def _is_within_limits(self, claim: Claim) -> bool:
        client, lines = claim.client, self._by_client[claim.client] + 1
        if (most := client.limits.max_concurrency) and client.in_flight + lines > most:
            return False
        if not (rate := client.tokens.per_minute):
            return True
        # Lines that have only just started hold no tokens yet, so each is counted here too.
        tokens = min(claim.size_bytes // _BYTES_PER_TOKEN + REPLY_TOKENS, rate // 4)
        return client.tokens.room - lines * tokens >= rate / 2

    def _count(self, claim: Claim, step: int) -> None:
        self._by_queue[claim.queue] += step
        self._bytes_by_queue[claim.queue] += step * claim.size_bytes
        self._by_client[claim.client] += step
        self._by_queue_and_client[claim.queue, claim.client] += step
        self._by_batch[claim.batch_id] += step
        if not self._by_batch[claim.batch_id]:
            del self._by_batch[claim.batch_id]
