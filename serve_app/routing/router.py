"""The ingress's way to one model: admission, deadlines, and resuming on another replica."""

import asyncio
import hashlib
import logging
import time
from collections.abc import AsyncGenerator, AsyncIterator, Iterator, Sequence
from contextlib import aclosing, asynccontextmanager, contextmanager
from dataclasses import replace
from itertools import count
from typing import Any

from ray.exceptions import ActorUnavailableError, RayActorError, RayTaskError
from ray.serve.exceptions import DeploymentUnavailableError, ReplicaUnavailableError
from ray.serve.handle import DeploymentHandle

from deployments.errors import DeadlineExceeded, Overloaded, Unavailable
from deployments.protocol import (
    Conversation,
    Delta,
    EmbedRequest,
    GenerateRequest,
    PairScore,
    ScoreRequest,
    TextVector,
    merge,
)
from deployments.specs import ModelSpec
from serve_app.planning.plan import ModelPlan
from serve_app.telemetry.request_metrics import Meter

logger = logging.getLogger(__name__)

MAX_ATTEMPTS = 3  # so a request that kills its replica cannot kill them all
MAX_SILENCE_S = 1800  # outlasts a new node, a download and a load; only a backstop against a hang
_REPLICA_LOST = (RayActorError, ActorUnavailableError, ReplicaUnavailableError)


class Model:
    def __init__(
        self, name: str, spec: ModelSpec, plan: ModelPlan, handle: DeploymentHandle
    ) -> None:
        self.name = name
        self.spec = spec
        self.plan = plan
        self.meter = Meter(name)
        self.in_flight = 0
        self.replicas = 0  # running, as last seen
        self._handle = handle
        self._waits: set[asyncio.Timeout] = set()

    async def generate(
        self, requests: Sequence[GenerateRequest], deadline_ms: float | None = None
    ) -> AsyncGenerator[tuple[int, Delta], None]:
        """The deltas of all the replies, with each one's index. Closing the generator aborts them.

        Nothing is yielded until a replica has accepted every request that can run at once, so a
        refusal comes before any output.
        """
        deadline = self._deadline(deadline_ms)
        width = min(len(requests), self.plan.share.max_concurrency)
        with self._admitted(width):
            replies = [self._reply(replace(request, deadline=deadline)) for request in requests]
            async with aclosing(_interleave(replies, width)) as deltas:
                async for item in deltas:
                    yield item

    async def complete(
        self, requests: Sequence[GenerateRequest], deadline_ms: float | None = None
    ) -> list[Delta]:
        """Each whole reply as one delta."""
        parts: list[list[Delta]] = [[] for _ in requests]
        whole = [replace(request, stream=False) for request in requests]
        async for index, delta in self.generate(whole, deadline_ms):
            parts[index].append(delta)
        return [merge(deltas) for deltas in parts]

    async def score(
        self, request: ScoreRequest, deadline_ms: float | None = None
    ) -> list[PairScore]:
        request = replace(request, deadline=self._deadline(deadline_ms))
        with self._admitted(1), self.meter.timing() as timing:
            scores = await self._call("score", (request,), request.deadline)
            timing.scored(sum(score.tokens for score in scores))
            return scores

    async def embed(
        self, request: EmbedRequest, deadline_ms: float | None = None
    ) -> list[TextVector]:
        request = replace(request, deadline=self._deadline(deadline_ms))
        with self._admitted(1), self.meter.timing() as timing:
            vectors = await self._call("embed", (request,), request.deadline)
            timing.scored(sum(vector.tokens for vector in vectors))
            return vectors

    async def call(self, method: str, *args: Any) -> Any:
        """Any other method of a replica, such as `tokenize`."""
        with self._admitted(1):
            return await self._call(method, args, None)

    def give_up(self) -> None:
        """Fail the requests that wait. Ray would keep them for a replica that cannot start."""
        while self._waits:
            if not (wait := self._waits.pop()).expired():
                wait.reschedule(0)

    async def _call(self, method: str, args: tuple[Any, ...], deadline: float | None) -> Any:
        for attempt in count(1):
            response: Any = self._handle.options(method_name=method).remote(*args)
            try:
                async with self._waiting(deadline):
                    return await response
            except _REPLICA_LOST:
                self._count_loss(attempt)
            except (DeadlineExceeded, Unavailable, asyncio.CancelledError):
                response.cancel()
                raise

    async def _reply(self, request: GenerateRequest) -> AsyncGenerator[Delta, None]:
        """One unbroken reply. If its replica is lost, another goes on from the tokens so far."""
        handle = self._handle.options(method_name="generate", stream=True, **_affinity(request))
        sent_ids: list[int] = []
        last: Delta | None = None
        with self.meter.timing() as timing:
            for attempt in count(1):
                response: Any = handle.remote(replace(request, resume_ids=tuple(sent_ids)))
                try:
                    while not (last and last.finish_reason):
                        async with self._waiting(request.deadline):
                            delta = await anext(response)
                        if last and delta.opening:
                            delta = replace(delta, opening=None)
                        last = delta
                        sent_ids += delta.token_ids
                        timing.saw(delta)
                        yield delta
                    return
                except _REPLICA_LOST:
                    self._count_loss(attempt)
                finally:
                    if not (last and last.finish_reason):  # leaving the stream would not stop it
                        response.cancel()

    def _deadline(self, deadline_ms: float | None) -> float | None:
        deadline_ms = deadline_ms or self.spec.deadline_ms
        return None if deadline_ms is None else time.time() + deadline_ms / 1000

    @contextmanager
    def _admitted(self, width: int) -> Iterator[None]:
        running = self.plan.share.max_concurrency * max(1, self.replicas)
        if self.in_flight + width > running + self.spec.max_queue:
            self.meter.add("requests")
            self.meter.add("errors")
            raise Overloaded(f"the queue of model '{self.name}' is full")
        self.in_flight += width
        try:
            yield
        finally:
            self.in_flight -= width

    @asynccontextmanager
    async def _waiting(self, deadline: float | None) -> AsyncIterator[None]:
        """Bound one wait for a replica, and unwrap what it raises."""
        wait = asyncio.timeout(deadline - time.time() if deadline else MAX_SILENCE_S)
        try:
            async with wait:
                self._waits.add(wait)
                yield
        except RayTaskError as error:
            raise error.cause from None
        except (DeploymentUnavailableError, TimeoutError) as error:
            if isinstance(error, DeploymentUnavailableError) or wait not in self._waits:
                raise Unavailable(f"model '{self.name}' could not be loaded") from None
            if deadline:
                raise DeadlineExceeded("the deadline passed before the answer was ready") from None
            raise Unavailable(f"model '{self.name}' was silent for {MAX_SILENCE_S} s") from None
        finally:
            self._waits.discard(wait)

    def _count_loss(self, attempt: int) -> None:
        if attempt == MAX_ATTEMPTS:
            raise Unavailable(f"{attempt} replicas of '{self.name}' were lost on this request")
        logger.warning("Lost a replica of %s; the request moves to another", self.name)
        self.meter.add("resumes")


def _affinity(request: GenerateRequest) -> dict[str, Any]:
    """Every turn of a conversation has the same opening, so goes to the replica that cached it."""
    if not isinstance(request.prompt, Conversation):
        return {}
    opening = hashlib.blake2b(digest_size=8)
    for message in request.prompt.messages:
        opening.update(message["content"].encode())
        if message["role"] == "user":
            break
    return {"session_id": opening.hexdigest()}


async def _interleave(
    replies: Sequence[AsyncGenerator[Delta, None]], width: int
) -> AsyncGenerator[tuple[int, Delta], None]:
    """Read `width` replies at a time. The first error ends them all."""
    if len(replies) == 1:
        async with aclosing(replies[0]) as deltas:
            async for delta in deltas:
                yield 0, delta
        return

    items: asyncio.Queue[tuple[int, Delta] | Exception] = asyncio.Queue(width)
    todo = iter(enumerate(replies))

    async def read() -> None:
        try:
            for index, reply in todo:
                async with aclosing(reply) as deltas:
                    async for delta in deltas:
                        await items.put((index, delta))
        except Exception as error:
            await items.put(error)

    readers = [asyncio.create_task(read()) for _ in range(width)]
    unopened, unfinished, held = set(range(width)), len(replies), []
    try:
        while unfinished:
            if isinstance(item := await items.get(), Exception):
                raise item
            held.append(item)
            unopened.discard(item[0])
            unfinished -= item[1].finish_reason is not None
            if not unopened:
                for item in held:
                    yield item
                held = []
    finally:
        for reader in readers:
            reader.cancel()
