"""Where a call's time went on its replica. The parts of the replica that make it wait say so."""

from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any, NamedTuple


@dataclass
class Stopwatch:
    wake_s: float = 0.0  # while the replica woke from sleep
    queue_s: float = 0.0  # behind other requests' batches
    compute_s: float = 0.0  # the rest
    decode_s: float = 0.0  # the part of that in which a transcript was written


class Timed(NamedTuple):
    """The answer to any call but one that generates, whose deltas carry their own times."""

    result: Any
    stopwatch: Stopwatch


STOPWATCH: ContextVar[Stopwatch] = ContextVar("stopwatch")


def current_stopwatch() -> Stopwatch:
    """Outside a timed call, one that nobody reads."""
    return STOPWATCH.get(None) or Stopwatch()
