"""A replica's cycle of waking, serving and sleeping. It needs no Ray, and knows no backend.

A request holds the replica awake. One that arrives while it is asleep, or while it is making way
for another replica, waits here for its next wake, so no request is lost. A background call keeps it
from sleeping only until another replica needs the room, and is then handed back to the ingress.
"""

import asyncio
import logging
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager, suppress
from contextvars import ContextVar

from deployments.errors import Unavailable, Yielded
from deployments.sleep.ledger import State
from deployments.sleep.ledger_file import SLOWEST_POST_S, LedgerFile, Phase

logger = logging.getLogger(__name__)

Action = Callable[[], Awaitable[None]]

_POLL_S: dict[Phase, float] = {"waiting": 0.02, "awake": 0.1}  # how soon the ledger is obeyed
_BACKGROUND_WAIT_S = 5.0  # for a wake. Then the call goes back, since another replica may be awake

IN_BACKGROUND: ContextVar[bool] = ContextVar("in_background", default=False)
"""Whether this task serves a background call."""


class SleepCycle:
    def __init__(self, sleep: Action, wake: Action, ledger: LedgerFile | None = None) -> None:
        self.sleep_after_s: float | None = None
        self.priority = 0
        self.phase: Phase = "waiting"
        self.wake_s: float | None = None  # what its latest wake took
        self._sleep, self._wake, self._ledger = sleep, wake, ledger
        self._serving = 0
        self._is_open = False
        self._queue: list[asyncio.Future[None]] = []
        self._idle_since_s = self._live_ended_s = time.monotonic()
        self._live = 0  # requests, served or waiting
        self._live_serving = 0
        self._background: set[asyncio.Timeout] = set()  # of each such call; expiring one ends it
        self._changed = asyncio.Event()
        self._task: asyncio.Task[None] | None = None

    @property
    def waiting(self) -> int:
        """Live requests that wait for a wake."""
        return self._live - self._live_serving

    @property
    def has_background(self) -> bool:
        return bool(self._background)

    @property
    def has_room(self) -> bool:
        """If not, a wake would have to wait for a busy replica's turn to end."""
        return self._ledger is None or self._ledger.has_room

    async def start(self, load: Action) -> None:
        """Run the first load, once there is room for it."""
        await self._wait_for_room()
        await self._posting("waking", load())
        self._open()
        self._live_ended_s = self._idle_since_s
        self._task = asyncio.create_task(self._run())

    def configure(self, sleep_after_s: float | None, priority: int) -> None:
        self.sleep_after_s, self.priority = sleep_after_s, priority
        self._changed.set()

    def check_health(self) -> None:
        if self._task and self._task.done():
            self._task.result()

    @asynccontextmanager
    async def awake(self) -> AsyncIterator[None]:
        """For one request. Within `background` there is nothing more to do."""
        if IN_BACKGROUND.get():
            yield
            return
        self._live += 1
        try:
            await self._enter()
            self._live_serving += 1
            try:
                yield
            finally:
                self._live_serving -= 1
                self._leave()
        finally:
            self._live -= 1
            self._live_ended_s = time.monotonic()

    @asynccontextmanager
    async def background(self, places: int) -> AsyncIterator[None]:
        """`awake` for a background call, of which it holds `places`. It may end in Yielded."""
        if len(self._background) >= places:
            raise Yielded("the replica has no place for more background work")
        token = IN_BACKGROUND.set(True)
        timeout = asyncio.timeout(None if self._is_open else _BACKGROUND_WAIT_S)
        try:
            async with timeout:
                self._background.add(timeout)
                await self._enter()
                try:
                    if not timeout.expired():
                        timeout.reschedule(None if self._is_open else 0)
                    yield
                finally:
                    self._leave()
        except TimeoutError:
            if not timeout.expired():
                raise
            raise Yielded("the replica's memory is wanted for live requests") from None
        finally:
            self._background.discard(timeout)
            IN_BACKGROUND.reset(token)

    async def _enter(self) -> None:
        """`_open` counts one that waits as serving, so that no sleep comes before its work."""
        if self._is_open:
            self._serving += 1
            return
        self.check_health()
        self._queue.append(turn := asyncio.get_running_loop().create_future())
        self._changed.set()
        try:
            await turn
        except asyncio.CancelledError:
            if turn in self._queue:
                self._queue.remove(turn)
            elif not turn.cancelled() and not turn.exception():
                self._leave()
            raise

    def _leave(self) -> None:
        self._serving -= 1
        if not self._serving:
            self._idle_since_s = time.monotonic()
            if self.sleep_after_s is not None or not self._is_open:
                self._changed.set()

    async def _run(self) -> None:
        try:
            while True:
                await self._serve()
                await self._posting("awake", self._sleep())
                await self._stay_asleep()
                started_s = time.monotonic()
                await self._posting("waking", self._wake())
                self.wake_s = time.monotonic() - started_s
                self._open()
        except Exception:
            # Its requests stay queued. The health check ends the process, and they move.
            logger.exception("The replica failed to sleep or to wake")
            raise

    async def _serve(self) -> None:
        """Returns when it has no running request, and is to sleep."""
        while await self._post("awake") != "yielding":
            left_s = None
            if self.sleep_after_s is not None and not self._serving:
                left_s = self._idle_since_s + self.sleep_after_s - time.monotonic()
                if left_s <= 0:
                    break
            await self._pause(left_s)
        self._is_open = False
        for timeout in self._background:
            if not timeout.expired():
                timeout.reschedule(0)
        while self._serving:
            await self._pause()
            await self._post("awake")

    async def _stay_asleep(self) -> None:
        """Returns when it has the room to wake."""
        while True:
            await self._post("asleep")
            if not self._queue and self.sleep_after_s is not None:
                await self._pause()
                continue
            try:
                return await self._wait_for_room()
            except Unavailable as error:
                for turn in self._take_queue():
                    turn.set_exception(error)
                await self._pause()

    async def _wait_for_room(self) -> None:
        while await self._post("waiting") == "waiting":
            await self._pause()

    def _open(self) -> None:
        self.phase, self._is_open = "awake", True
        self._idle_since_s = time.monotonic()
        for turn in self._take_queue():
            self._serving += 1
            turn.set_result(None)

    def _take_queue(self) -> list[asyncio.Future[None]]:
        queue, self._queue = self._queue, []
        return [turn for turn in queue if not turn.done()]

    async def _post(self, phase: Phase) -> State:
        self.phase = phase
        if self._ledger is None:
            return "awake"
        idle_since_s = None if self._live else self._live_ended_s
        is_background = bool(self._task) and self.sleep_after_s is not None and not self._live
        arguments = phase, self.priority, idle_since_s, self.wake_s or 0.0, is_background
        return await asyncio.to_thread(self._ledger.post, *arguments)

    async def _posting(self, phase: Phase, work: Awaitable[None]) -> None:
        task = asyncio.ensure_future(work)
        while not task.done():
            await self._post(phase)
            await asyncio.wait([task], timeout=SLOWEST_POST_S)
        task.result()

    async def _pause(self, most_s: float | None = None) -> None:
        """Until something changes, or it is time to read the ledger."""
        if self._ledger:
            is_involved = self.sleep_after_s is not None or self.phase == "waiting"
            poll_s = _POLL_S.get(self.phase, SLOWEST_POST_S) if is_involved else SLOWEST_POST_S
            most_s = min(poll_s, most_s or poll_s)
        with suppress(TimeoutError):
            async with asyncio.timeout(most_s):
                await self._changed.wait()
        self._changed.clear()
