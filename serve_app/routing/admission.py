"""Bounds one model's queue in the ingress, fairly among its clients."""

from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager

from deployments.errors import Overloaded, Unavailable


class Admission:
    """Live and background requests have a queue each, so that neither can fill the other's."""

    def __init__(self, model: str) -> None:
        self.refusal: str | None = None  # why nothing more is admitted
        self._model = model
        self._held = {False: Counter[str](), True: Counter[str]()}  # by `background`, and client

    @property
    def in_flight(self) -> int:
        return self.count(background=False) + self.count(background=True)

    @property
    def in_flight_by_client(self) -> Counter[str]:
        return self._held[False] + self._held[True]

    def count(self, background: bool) -> int:
        return self._held[background].total()

    @contextmanager
    def admitted(
        self, client: str, count: int, capacity: int, background: bool = False
    ) -> Iterator[None]:
        """Holds `count` places. In a full queue, a client may still take its equal part of it."""
        if self.refusal:
            raise Unavailable(self.refusal)
        held = self._held[background]
        if held.total() + count > capacity:
            clients = len(held) + (not held[client])
            if held[client] + count > max(1, capacity // clients):
                queue = "background queue" if background else "queue"
                raise Overloaded(f"the {queue} of model '{self._model}' is full")
        held[client] += count
        try:
            yield
        finally:
            held -= Counter({client: count})
