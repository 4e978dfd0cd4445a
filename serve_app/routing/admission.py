"""Bounds one model's queue in the ingress, fairly among its clients."""

from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager

from deployments.errors import Overloaded, Unavailable


class Admission:
    def __init__(self, model: str) -> None:
        self.in_flight = 0
        self.in_flight_by_client: Counter[str] = Counter()
        self.refusal: str | None = None  # why nothing more is admitted
        self._model = model

    @contextmanager
    def admitted(self, client: str, count: int, capacity: int) -> Iterator[None]:
        """Holds `count` places. In a full queue, a client may still take its equal part of it."""
        if self.refusal:
            raise Unavailable(self.refusal)
        if self.in_flight + count > capacity:
            held = self.in_flight_by_client[client]
            clients = len(self.in_flight_by_client) + (not held)
            if held + count > max(1, capacity // clients):
                raise Overloaded(f"the queue of model '{self._model}' is full")
        self.in_flight += count
        self.in_flight_by_client[client] += count
        try:
            yield
        finally:
            self.in_flight -= count
            self.in_flight_by_client -= Counter({client: count})
