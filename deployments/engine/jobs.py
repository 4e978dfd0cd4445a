"""The jobs that an engine's thread has taken on: how each leaves, and what its reader is told."""

import time
from collections.abc import Iterator

from deployments.engine.job_state import JobState
from deployments.engine.outbox import Outbox, wake_readers
from deployments.engine.scheduler import Scheduler
from deployments.engine.sequence import Sequence
from deployments.errors import DeadlineExceeded, EngineFailure, FleetError
from deployments.protocol.messages import Activity, Delta


class Jobs:
    def __init__(self, scheduler: Scheduler) -> None:
        self.scheduler = scheduler
        self.activity = Activity()  # any thread may read it
        self._states: dict[Sequence, JobState] = {}
        self._written: list[Outbox] = []  # since their readers were last woken
        self._aborted = 0

    def __len__(self) -> int:
        return len(self._states)

    def __iter__(self) -> Iterator[JobState]:
        return iter(list(self._states.values()))

    def __contains__(self, sequence: Sequence) -> bool:
        return sequence in self._states

    def __getitem__(self, sequence: Sequence) -> JobState:
        return self._states[sequence]

    def add(self, state: JobState) -> None:
        self._states[state.sequence] = state
        self.scheduler.add(state.sequence)

    def abort(self, state: JobState) -> None:
        if state.sequence in self:
            self._aborted += 1
            self.remove(state)

    def drop_expired(self) -> None:
        now = time.time()
        for state in self:
            if state.job.deadline is not None and now > state.job.deadline:
                self.remove(state, DeadlineExceeded("the deadline passed before the reply ended"))

    def remove(self, state: JobState, error: FleetError | None = None) -> None:
        del self._states[state.sequence]
        self.unschedule(state, keep_prefix=not isinstance(error, EngineFailure))
        if error:
            self.send(state, error)

    def unschedule(self, state: JobState, keep_prefix: bool = True) -> None:
        """It needs no further step, though its last token may be yet to be read."""
        if state.is_scheduled:
            state.is_scheduled = False
            self.scheduler.remove(state.sequence, keep_prefix)

    def send(self, state: JobState, item: Delta | FleetError) -> None:
        state.outbox.items.append(item)
        self._written.append(state.outbox)

    def wake_readers(self) -> None:
        wake_readers(self._written)
        self._written.clear()

    def publish_activity(self, batch_size: int) -> None:
        scheduler = self.scheduler
        live_waiting = scheduler.waiting.live + scheduler.images.live
        used_tokens = scheduler.running_tokens
        live_tokens = sum(len(each.tokens) for each in scheduler.running if not each.background)
        has_background = bool(scheduler.running) and scheduler.running[-1].background
        self.activity = Activity(
            running=len(scheduler.running),
            waiting=live_waiting,
            batch_size=batch_size,
            kv_used_tokens=used_tokens,
            kv_cached_tokens=scheduler.cached_tokens,
            aborted=self._aborted,
            preempted=scheduler.preempted,
            background_waiting=len(scheduler.waiting) + len(scheduler.images) - live_waiting,
            kv_background_tokens=max(0, used_tokens - live_tokens) if has_background else 0,
        )
