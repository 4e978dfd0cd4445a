"""Has vLLM give background requests only what live ones leave. It extends vLLM's scheduler.

vLLM's priorities order only its queue. A request that runs keeps its slot, its KV and its part of
every step, whoever waits.
"""

import os
import time
from collections import deque
from itertools import islice
from tempfile import NamedTemporaryFile
from typing import Any

from deployments.engine.pacer import Pacer

BACKGROUND_PRIORITY = 2**48  # added to a request's priority, of which the lowest runs first
HOLD_FILE_VARIABLE = "FLEETSERVE_VLLM_HOLD_FILE"

_HELD_PAUSE_S = 0.003  # vLLM asks again at once


class HoldFile:
    """The replica's end of `hold_background`: the file has a byte while the hold lasts."""

    def __init__(self) -> None:
        self._file = NamedTemporaryFile(prefix="fleetserve-hold-")  # noqa: SIM115
        self.path = self._file.name

    def set(self, is_held: bool) -> None:
        self._file.truncate(int(is_held))

    def close(self) -> None:
        self._file.close()


def scheduler(vllm_config: Any, **arguments: Any) -> Any:
    """vLLM's `scheduler_cls`. Which of its own to extend is known only here."""
    from vllm.v1.core.sched.async_scheduler import AsyncScheduler
    from vllm.v1.core.sched.scheduler import Scheduler

    base = AsyncScheduler if vllm_config.scheduler_config.async_scheduling else Scheduler
    return type("YieldingScheduler", (Yielding, base), {})(vllm_config=vllm_config, **arguments)


class Yielding:
    """Extends a Scheduler of vLLM's, whose attributes these are."""

    running: list[Any]
    waiting: Any
    requests: dict[str, Any]
    current_step: int
    max_num_scheduled_tokens: int
    max_num_active_reqs: int
    kv_cache_config: Any
    kv_cache_manager: Any
    _preempt_request: Any

    def __init__(self, **arguments: Any) -> None:
        super().__init__(**arguments)
        self._vllm: Any = super()
        self._step_tokens = self.max_num_scheduled_tokens
        self._pacer = Pacer(self._step_tokens)
        self._hold_file = os.open(os.environ[HOLD_FILE_VARIABLE], os.O_RDONLY)
        self._launched: deque[tuple[float, int | None, int]] = deque()  # start, live rows, tokens
        self._finished_s = 0.0

    def add_request(self, request: Any) -> None:
        self._vllm.add_request(request)
        if not _is_background(request):
            self._pacer.live_arrived()

    def schedule(self, *arguments: Any, **options: Any) -> Any:
        started_s, live_rows = time.monotonic(), self._live_rows()
        if any(map(_is_background, self.requests.values())):
            output = self._schedule_mixed(live_rows, arguments, options)
        else:
            output = self._vllm.schedule(*arguments, **options)
        if sizes := output.num_scheduled_tokens:
            tokens = sum(n for name, n in sizes.items() if _is_background(self.requests[name]))
            self._launched.append((started_s, live_rows, tokens))
        return output

    def update_from_output(self, scheduler_output: Any, model_output: Any) -> Any:
        if scheduler_output.num_scheduled_tokens:
            started_s, live_rows, tokens = self._launched.popleft()
            began_s, self._finished_s = max(started_s, self._finished_s), time.monotonic()
            seconds = self._finished_s - began_s
            if live_rows is None:
                self._pacer.record_alone(tokens, seconds, is_interruptible=False)
            else:
                self._pacer.record_live(live_rows, tokens, seconds)
            if live_rows == 0:
                self._pacer.record_first_token(seconds)
        return self._vllm.update_from_output(scheduler_output, model_output)

    def _live_rows(self) -> int | None:
        running = [each for each in self.running if not _is_background(each)]
        if self._live_waiting(1) or any(each.is_prefill_chunk for each in running):
            return 0
        return len(running) or None

    def _live_waiting(self, most: int) -> list[Any]:
        """The first in the queue."""
        return [each for each in islice(self.waiting, most) if not _is_background(each)]

    def _schedule_mixed(self, live_rows: int | None, arguments: Any, options: Any) -> Any:
        self.running.sort(key=_is_background)  # vLLM hands out a step's tokens in this order
        self._pacer.hold(os.fstat(self._hold_file).st_size > 0)
        if allowance := self._pacer.allowance(live_rows):
            self.max_num_scheduled_tokens = int(
                min(self._step_tokens, (live_rows or 0) + allowance)
            )
            output = self._vllm.schedule(*arguments, **options)
            self.max_num_scheduled_tokens = self._step_tokens
            return output
        if live_rows is None and not self._launched:
            time.sleep(_HELD_PAUSE_S)
        while self.running and _is_background(self.running[-1]) and self._live_lacks_room():
            self._preempt_request(self.running.pop(), time.monotonic())
        for request in filter(_is_background, self.running):
            request.next_decode_eligible_step = self.current_step + 2  # it sits out the next
        self.waiting.remove_requests(hidden := set(filter(_is_background, self.waiting)))
        output = self._vllm.schedule(*arguments, **options)
        for request in hidden:
            self.waiting.add_request(request)
        return output

    def _live_lacks_room(self) -> bool:
        """For the live requests that could start if no background one ran."""
        live_running = sum(not _is_background(each) for each in self.running)
        starting = self._live_waiting(self.max_num_active_reqs - live_running)
        sizes = [group.kv_cache_spec.block_size for group in self.kv_cache_config.kv_cache_groups]
        blocks = sum(each.num_tokens // size + 1 for each in starting for size in sizes)
        lacks_slots = len(self.running) + len(starting) > self.max_num_active_reqs
        return lacks_slots or blocks > self.kv_cache_manager.block_pool.get_num_free_blocks()


def _is_background(request: Any) -> bool:
    return bool(request.priority >= BACKGROUND_PRIORITY)
