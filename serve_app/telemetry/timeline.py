"""Where a request's time went: a record of each of its calls to a replica, and their phases.

Replicas report durations only, which are laid out on the ingress's clock. So nodes' clocks need not
agree.
"""

import math
import time
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Literal, get_args

from deployments.protocol.messages import Delta
from deployments.protocol.stopwatch import Timed

Phase = Literal["queue", "wake", "prefill", "decode"]
PHASES: tuple[Phase, ...] = get_args(Phase)  # each is further than the one before
Interval = tuple[float, float]  # by `time.monotonic`


@dataclass(slots=True)
class CallRecord:
    """It holds no text of the request or of the reply."""

    operation: str
    model: str
    is_cold_start: bool = False  # the model had no replica, so all the waiting was for one to load
    started_s: float = field(default_factory=time.monotonic)
    ended_s: float | None = None
    replica: str | None = None
    error: str | None = None  # the name of its type
    finish_reason: str | None = None
    prompt_tokens: int = 0
    cached_tokens: int = 0
    generated_tokens: int = 0
    _answered_s: float = 0.0
    _wake_s: float = 0.0
    _compute_s: float = 0.0  # up to `_answered_s`
    _decode_s: float = 0.0  # the end of that

    def saw(self, answer: Delta | Timed) -> None:
        self._answered_s = time.monotonic()
        if isinstance(answer, Timed):
            watch = answer.stopwatch
            self._wake_s, self._decode_s = watch.wake_s, watch.decode_s
            self._compute_s = watch.compute_s
            return
        if answer.opening:
            self._wake_s = answer.opening.wake_s
        self._compute_s, self._decode_s = answer.compute_s, answer.decode_s
        self.prompt_tokens, self.cached_tokens = answer.prompt_tokens, answer.cached_tokens
        self.generated_tokens, self.finish_reason = answer.completion_tokens, answer.finish_reason

    def end(self, replica: str | None) -> None:
        self.replica, self.ended_s = replica, self.ended_s or time.monotonic()

    def phases(self) -> dict[Phase, Interval]:
        """Those that it went through, in order. All before the model's own work is waiting."""
        started_s = self.started_s
        last_s = self._answered_s if self._compute_s else self.ended_s or time.monotonic()
        working_s = max(started_s, last_s - self._compute_s)
        decoding_s = max(working_s, last_s - self._decode_s)
        awake_s = working_s if self.is_cold_start else min(working_s, started_s + self._wake_s)
        phases: dict[Phase, Interval] = {
            "wake": (started_s, awake_s),
            "queue": (awake_s, working_s),
            "prefill": (working_s, decoding_s),
            "decode": (decoding_s, last_s),
        }
        return {phase: (start, end) for phase, (start, end) in phases.items() if end > start}


def seconds_by_phase(calls: Sequence[CallRecord]) -> dict[Phase, float]:
    """Calls may overlap. Each moment counts once, for the furthest phase that any call was in."""
    phases = [call.phases() for call in calls]
    intervals: list[Interval] = []
    seconds: dict[Phase, float] = {}
    for phase in reversed(PHASES):
        intervals += [each[phase] for each in phases if phase in each]
        seconds[phase] = max(0, _union_s(intervals) - sum(seconds.values()))
    return seconds


def _union_s(intervals: Iterable[Interval]) -> float:
    total_s, reached_s = 0.0, -math.inf
    for start_s, end_s in sorted(intervals):
        total_s += max(0, end_s - max(start_s, reached_s))
        reached_s = max(reached_s, end_s)
    return total_s
