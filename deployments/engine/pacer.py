"""Decides how many tokens of background work the next step may hold, by timing earlier ones.

It needs no model of the device, so the engine, the batcher and vLLM's scheduler all use it. A step
is described by its `live_rows`: None if no live request is there, 0 if one has yet to get its first
token, and otherwise the rows that the live requests decode.
"""

import math
import time
from collections.abc import Callable

from deployments.engine.interrupt import Interrupt

LIVE_IS_ABOUT_S = 30.0  # after a live request, another is expected for this long

_SLACK = 0.12  # of a live step's time, that background tokens may add to it
_SHARED_STEPS = 7  # in a row, before a live step is timed alone again
_SMOOTHING = 0.25
_OPTIMISM = 0.99  # tokens that were too dear seem cheaper with each step, until one is tried again
_CEILING_RISE = 0.02  # rows for each step
_FIRST_TOKEN_SLACK = 0.2  # of the time to a live first token, that it may wait for a step to end
_HELD_STEPS, _LEAST_HELD_S = 50, 1.0  # held work gets a step after waiting as long as this many


class Pacer:
    """`live_arrived` and `hold` may be called from any thread, and the rest from one at a time."""

    def __init__(self, step_tokens: int, clock: Callable[[], float] = time.monotonic) -> None:
        self.interrupt = Interrupt()
        self._step_tokens, self._clock = step_tokens, clock
        self._riders = _Riders()
        self._live_s = -math.inf  # when a live request was last seen, here or on a neighbour
        self._first_token_s = 0.0
        self._is_held = False
        self._held_step_due_s = 0.0
        self._is_interruptible = False
        self._tokens = 1.0  # for a step with no live request, while one is expected
        self._fastest_s = 0.0  # what the smallest of those steps take

    @property
    def live_quiet_s(self) -> float:
        return self._clock() - self._live_s

    def live_arrived(self) -> None:
        """Call it once the request is where the next step will find it."""
        if self.live_quiet_s > LIVE_IS_ABOUT_S and not self._is_interruptible:
            self._tokens, self._fastest_s = 1.0, 0.0
        self._live_s = self._clock()
        self.interrupt.set()

    def hold(self, is_held: bool) -> bool:
        """While a neighbour has live requests. Returns whether this ends a hold."""
        was_held, self._is_held = self._is_held, is_held
        if is_held and not was_held:
            self._held_step_due_s = self._clock() + _LEAST_HELD_S
            self.live_arrived()
        return was_held and not is_held

    def renew_interrupt(self) -> Interrupt:
        """For the next step. Call it before looking for live requests, so that none is missed."""
        if self.interrupt.is_set:
            self.interrupt = Interrupt()
        return self.interrupt

    def allowance(self, live_rows: int | None) -> float:
        """Infinite when background work has the device to itself."""
        if live_rows is not None:
            return self._riders.allowance(live_rows)
        if self._is_held and self._clock() < self._held_step_due_s:
            return 0
        is_expected = self._is_held or self.live_quiet_s < LIVE_IS_ABOUT_S
        return int(self._tokens) if is_expected and self._tokens < self._step_tokens else math.inf

    def record_first_token(self, seconds: float) -> None:
        """How long a live request took, once it had the device."""
        self._live_s = self._clock()
        self._first_token_s = _smoothed(self._first_token_s or seconds, seconds)

    def record_live(self, live_rows: int, background_tokens: int, seconds: float) -> None:
        self._live_s = self._clock()
        self._riders.record(live_rows, background_tokens, seconds)

    def record_alone(self, tokens: int, seconds: float, is_interruptible: bool) -> None:
        """A step of background work alone. If it cannot be interrupted, it is kept short."""
        self._is_interruptible = is_interruptible
        self._held_step_due_s = self._clock() + max(_LEAST_HELD_S, _HELD_STEPS * seconds)
        if self._tokens < 2 or seconds < self._fastest_s:
            self._fastest_s = _smoothed(self._fastest_s or seconds, seconds)
        # The fastest is bound by memory, and a step of fewer tokens would gain nobody anything.
        most_s = max(_FIRST_TOKEN_SLACK * self._first_token_s, (1 + _SLACK) * self._fastest_s)
        if is_interruptible or seconds <= most_s:
            growth = 2.0 if is_interruptible else min(2.0, most_s / max(seconds, 1e-9))
            is_full = tokens >= int(self._tokens) or is_interruptible
            self._tokens = min(self._tokens * (growth if is_full else 1), self._step_tokens)
        else:
            self._tokens = max(1.0, min(tokens, self._tokens) * most_s / seconds)

    def record_interrupted(self, tokens: int) -> None:
        """Its work is lost, so the next is smaller: it may fit between two live requests."""
        self._is_interruptible, self._tokens = True, max(1.0, tokens / 2)


class _Riders:
    """The background tokens that fit into a step of live decodes, which is bound by memory.

    Their average cost sets how many there are. That misses where a device becomes bound by
    arithmetic, so slow steps also set a ceiling, which rises again slowly.
    """

    def __init__(self) -> None:
        self._live_rows = 0
        self._alone_s = 0.0  # what a step of those rows takes without riders
        self._token_s = 0.0  # what a rider adds, on average
        self._most_rows = math.inf  # live ones included
        self._quick_riders = 0  # in the latest shared step that was not slow
        self._slow_riders = math.inf  # in a slow step that no quick one has disproved
        self._shared_steps = 0  # in a row

    def allowance(self, live_rows: int) -> int:
        if not live_rows or live_rows != self._live_rows or self._shared_steps >= _SHARED_STEPS:
            return 0
        affordable = _SLACK * self._alone_s / self._token_s if self._token_s > 0 else math.inf
        return int(max(0, min(affordable, self._most_rows - live_rows, 2 * self._quick_riders + 1)))

    def record(self, live_rows: int, riders: int, seconds: float) -> None:
        self._most_rows += _CEILING_RISE
        if riders and live_rows == self._live_rows:
            self._record_shared(riders, max(0, seconds - self._alone_s))
        elif live_rows and not riders:
            # A step that was slow by chance must not make riders look cheap.
            before_s = self._alone_s if live_rows == self._live_rows else seconds
            self._live_rows, self._alone_s = live_rows, min(seconds, _smoothed(before_s, seconds))
            self._token_s *= _OPTIMISM
            self._shared_steps = 0

    def _record_shared(self, riders: int, added_s: float) -> None:
        self._token_s = _smoothed(self._token_s or added_s / riders, added_s / riders)
        self._shared_steps += 1
        if added_s <= 2 * _SLACK * self._alone_s:
            self._quick_riders = riders
            self._slow_riders = self._slow_riders if riders < self._slow_riders else math.inf
            return
        if self._slow_riders < math.inf:  # one slow step may be chance
            self._quick_riders = min(self._quick_riders, riders - 1)
            self._most_rows = self._live_rows + self._quick_riders
        self._slow_riders = riders


def _smoothed(average: float, value: float) -> float:
    return average + _SMOOTHING * (value - average)
