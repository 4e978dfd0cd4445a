"""One attempt at a request on one replica: a Serve call, and the inbox that its answers arrive in.

Nothing here runs for each token but `put` and `take`. Timers are set once for a call.
"""

import asyncio
import secrets
from collections.abc import Callable
from contextlib import AbstractAsyncContextManager, nullcontext
from typing import Any, ClassVar

from ray.exceptions import ActorUnavailableError, RayActorError, RayTaskError
from ray.serve.exceptions import (
    DeploymentUnavailableError,
    ReplicaUnavailableError,
    RequestCancelledError,
)

from deployments.errors import Unavailable, Yielded
from deployments.protocol.messages import Delta
from serve_app.telemetry.timeline import CallRecord

_LOSSES = (RayActorError, ActorUnavailableError, ReplicaUnavailableError, ConnectionError)
_LAST_DELTA_WAIT_S = 20  # once the call has returned; the delta was sent before that


class ReplicaLost(Exception):
    """The call's replica has died or is frozen."""


class Call:
    """`id` goes with the call as Serve's session id, by which the replica router finds this."""

    _open: ClassVar[dict[str, "Call"]] = {}
    _tasks: ClassVar[set[asyncio.Task[None]]] = set()

    def __init__(self, model: str, client: str, record: CallRecord, prefix: bytes = b"") -> None:
        self.id = secrets.token_hex(8)
        self.client = client
        self.record = record
        self.prefix = prefix  # calls with the same one prefer the same replica
        self.version: str | None = None  # of the replica that a resumed stream started on
        self.adapter: str | None = None  # its name
        self.adapter_digest: str | None = None  # of the weights that a resumed stream started on
        self.is_cold = False  # its adapter has not answered lately
        self.pack_to = 0  # if set, a replica gets this many calls before the next gets any
        self.background = False
        self.places = 0  # that a replica has for calls of its kind
        self.is_movable = False  # background work of which the client has seen nothing yet
        self.turn: Callable[[], AbstractAsyncContextManager[None]] = nullcontext  # held as it runs
        self.replica: str | None = None  # set by the replica router
        self.can_leave: Callable[[], bool] = lambda: False  # for another model of its route
        self.was_isolated = False  # when it failed
        self.answers = 0
        self.on_answer: Callable[[Any], None] | None = None  # as each arrives, read or not
        self._model = model
        self._loop = asyncio.get_running_loop()
        self._inbox: list[Any] = []
        self._error: Exception | None = None
        self._reader: asyncio.Future[None] | None = None
        self._finished = False
        self._isolation: asyncio.Lock | None = None
        self._response: Any = None
        self._task: asyncio.Task[None] | None = None
        self._open[self.id] = self

    @classmethod
    def find(cls, call_id: str) -> "Call | None":
        """None once its replica has nothing more to do for it."""
        return cls._open.get(call_id)

    @classmethod
    def receive(cls, call_id: str, delta: Delta) -> None:
        if call := cls._open.get(call_id):
            if delta.token_ids:
                call._end_isolation()
            call._put(delta, is_last=delta.finish_reason is not None)

    def start(
        self, send: Callable[[], Any], streamed: bool, isolation: asyncio.Lock | None
    ) -> None:
        """`send` makes the Serve call. `isolation` is held from then until the first token."""
        if self._error:
            return
        self._task = asyncio.create_task(self._run(send, streamed, isolation))
        self._tasks.add(self._task)
        self._task.add_done_callback(self._tasks.discard)

    async def take(self, whole: bool = False) -> list[Any]:
        """All that has arrived since the last time. With `whole`, wait for the last of it."""
        while not (self._finished if whole else self._inbox):
            if self._error:
                raise self._error
            self._reader = self._loop.create_future()
            await self._reader
        items, self._inbox = self._inbox, []
        return items

    def fail(self, error: Exception) -> None:
        if self.id in self._open:
            self._error, self.was_isolated = error, self._isolation is not None
            self.close()
            self._wake()

    def lose_replica(self) -> None:
        """May be called from any thread."""
        self._loop.call_soon_threadsafe(self.fail, ReplicaLost())

    def give_way(self) -> None:
        """Its replica is stopping, and should not wait for it. May be called from any thread."""
        self._loop.call_soon_threadsafe(self.fail, Yielded("its replica is stopping"))

    def close(self) -> None:
        """Stop the replica's work, if there is any left."""
        self._end_isolation()
        self.record.end(self.replica)
        if self._open.pop(self.id, None) and not self._finished and self._task:
            if self._response is None:
                self._task.cancel()
            elif self._task is not asyncio.current_task():
                self._response.cancel()
                # Later, since Serve cannot cancel a call that the task has yet to hear was routed.
                self._loop.call_soon(self._task.cancel)

    async def _run(
        self, send: Callable[[], Any], streamed: bool, isolation: asyncio.Lock | None
    ) -> None:
        try:
            async with self.turn():
                if isolation:
                    await isolation.acquire()
                    self._isolation = isolation
                self._response = send()
                result = await self._response
            if streamed:
                if not self._finished:
                    self._loop.call_later(_LAST_DELTA_WAIT_S, _lose, self.id)
            elif self.id in self._open:
                self._put(result, is_last=True)
        except (asyncio.CancelledError, RequestCancelledError):
            self.fail(Unavailable("the request was cancelled"))
        except DeploymentUnavailableError:
            self.fail(Unavailable(f"model '{self._model}' could not be loaded"))
        except Exception as error:
            cause: Any = error.cause if isinstance(error, RayTaskError) else error
            self.fail(ReplicaLost() if isinstance(cause, _LOSSES) else cause)

    def _put(self, item: Any, is_last: bool) -> None:
        self._inbox.append(item)
        self.answers += 1
        self.record.saw(item)
        if self.on_answer:
            self.on_answer(item)
        if is_last:
            self._finished = True
            self.close()
        self._wake()

    def _wake(self) -> None:
        if self._reader and not self._reader.done():
            self._reader.set_result(None)

    def _end_isolation(self) -> None:
        if self._isolation:
            self._isolation.release()
            self._isolation = None


def _lose(call_id: str) -> None:
    if call := Call.find(call_id):
        call.fail(ReplicaLost())
