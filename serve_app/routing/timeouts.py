"""Fails a model's calls that pass their deadline, wait too long for a start, or hear nothing.

A background call has only its own deadline, since it may rightly wait for ever.
"""

import asyncio
import time
from collections.abc import Callable

from deployments.errors import DeadlineExceeded, Unavailable
from serve_app.routing.call import Call

_MAX_SILENCE_S = 1800  # outlasts any queue and any step; only a backstop against a hang


class Timeouts:
    """One timer for each open call. A token does not reset it: it counts them when it fires."""

    def __init__(self, model: str, has_replicas: Callable[[], bool]) -> None:
        self.start_wait_s = float(_MAX_SILENCE_S)
        self._model = model
        self._has_replicas = has_replicas
        self._timers: dict[Call, asyncio.TimerHandle] = {}

    @property
    def calls(self) -> list[Call]:
        return list(self._timers)

    def start(self, call: Call, deadline: float | None) -> None:
        self._check(call, deadline, time.monotonic(), answers=0)

    def stop(self, call: Call) -> None:
        self._timers.pop(call).cancel()

    def _check(self, call: Call, deadline: float | None, heard_s: float, answers: int) -> None:
        """Fail the call if it has timed out, and set the timer for when it next could."""
        now_s = time.monotonic()
        if call.answers > answers or call.background:
            heard_s = now_s
        is_starting = not (self._has_replicas() or call.replica or call.answers)
        if deadline and time.time() >= deadline:
            call.fail(DeadlineExceeded("the deadline passed before the answer was ready"))
        elif is_starting and now_s - heard_s >= self.start_wait_s:
            waited = f"{self.start_wait_s:g} s"
            call.fail(Unavailable(f"model '{self._model}' is still starting after {waited}"))
        elif not is_starting and now_s - heard_s >= max(_MAX_SILENCE_S, 2 * self.start_wait_s):
            call.fail(Unavailable(f"model '{self._model}' was silent for {now_s - heard_s:.0f} s"))
        delay_s = max(1, heard_s + self.start_wait_s - now_s)
        if deadline and (left_s := deadline - time.time()) > 0:
            delay_s = min(delay_s, left_s + 0.001)
        self._timers[call] = asyncio.get_running_loop().call_later(
            delay_s, self._check, call, deadline, heard_s, call.answers
        )
