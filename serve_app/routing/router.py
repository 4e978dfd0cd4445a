"""The ingress's way to one model: it sends each request, and resumes it on another replica."""

import logging
import time
from collections.abc import AsyncGenerator, Awaitable, Callable, Iterator, Sequence
from contextlib import ExitStack, aclosing, contextmanager
from dataclasses import replace
from itertools import count
from typing import IO, Any

import ray
from ray.serve.handle import DeploymentHandle

from deployments.errors import FleetError, InvalidRequest, Unavailable
from deployments.protocol.kinds import KINDS
from deployments.protocol.messages import (
    AdapterRef,
    ClassifyRequest,
    Delta,
    EmbedRequest,
    GenerateRequest,
    LabelScores,
    Opening,
    PairScore,
    ScoreRequest,
    TextsRequest,
    TextVector,
    merge,
)
from deployments.protocol.specs import ModelSpec, TranscriptionSpec
from deployments.protocol.speech import TranscribeRequest, Transcript
from deployments.protocol.step_stream import StepReceiver, StreamAddress
from serve_app.planning.plan import ModelPlan
from serve_app.routing.admission import Admission
from serve_app.routing.call import Call, ReplicaLost
from serve_app.routing.clients import Caller, Client, current_caller
from serve_app.routing.content_keys import prefix_key
from serve_app.routing.interleave import interleave
from serve_app.routing.losses import Losses
from serve_app.routing.recordings import transcribe_upload
from serve_app.routing.reservation import (
    Ask,
    estimate_texts,
    reserve_for_replies,
    reserve_for_texts,
)
from serve_app.routing.timeouts import Timeouts
from serve_app.telemetry.request_metrics import Meter, Timing

logger = logging.getLogger(__name__)


_BY_ADAPTER = ("tokenize", "tokenizer_info")  # the methods whose answer its template changes


class Model:
    adapter: AdapterRef | None = None  # that its requests run with

    def __init__(
        self, name: str, spec: ModelSpec, plan: ModelPlan, handle: DeploymentHandle
    ) -> None:
        self.name = name
        self.deployment = name  # for an adapter, its base model
        self.spec = spec
        self.plan = plan
        self.meter = Meter(name)
        self.admission = Admission(name)
        self.replicas = 0  # running, as last seen
        self._handle = handle
        self._timeouts = Timeouts(name, lambda: self.replicas > 0)
        self._losses = Losses(name)
        self._aborted = self._closed = False
        host = ray.util.get_node_ip_address() if ray.is_initialized() else "127.0.0.1"
        self._steps = StepReceiver(host, Call.receive)

    @property
    def in_flight(self) -> int:
        return self.admission.in_flight

    @property
    def is_cold(self) -> bool:
        """Whether a request will probably wait for weights to be loaded beside those of others."""
        return False

    async def generate(
        self, requests: Sequence[GenerateRequest], deadline_ms: float | None = None
    ) -> AsyncGenerator[tuple[int, Delta], None]:
        """The deltas of all the replies, with each one's index. Closing the generator aborts them.

        Nothing is yielded until a replica has accepted every request that can run at once, so a
        refusal comes before any output.
        """
        width = min(len(requests), self.plan.share.max_concurrency)
        with self._admitted(width) as caller, ExitStack() as held:
            common = self._common_fields(caller, deadline_ms)
            tokens = await self._reserve(reserve_for_replies, requests, caller, common["deadline"])
            held.enter_context(caller.reserving(tokens))
            replies = [self._reply(replace(request, **common), caller) for request in requests]
            if len(replies) == 1:
                async with aclosing(replies[0]) as deltas:
                    async for delta in deltas:
                        yield 0, delta
            else:
                async with aclosing(interleave(replies, width)) as items:
                    async for item in items:
                        yield item

    async def complete(
        self, requests: Sequence[GenerateRequest], deadline_ms: float | None = None
    ) -> list[Delta]:
        """Each whole reply as one delta."""
        whole = [replace(request, stream=False) for request in requests]
        replies = {index: delta async for index, delta in self.generate(whole, deadline_ms)}
        return [replies[index] for index in range(len(requests))]

    async def score(
        self, request: ScoreRequest, deadline_ms: float | None = None
    ) -> list[PairScore]:
        return await self._read_texts("score", request, deadline_ms)

    async def embed(
        self, request: EmbedRequest, deadline_ms: float | None = None
    ) -> list[TextVector]:
        return await self._read_texts("embed", request, deadline_ms)

    async def classify(
        self, request: ClassifyRequest, deadline_ms: float | None = None
    ) -> list[LabelScores]:
        return await self._read_texts("classify", request, deadline_ms)

    async def transcribe(
        self, upload: IO[bytes], request: TranscribeRequest, deadline_ms: float | None = None
    ) -> AsyncGenerator[Transcript, None]:
        """The recording's windows, in order. Each is a call, which any replica may take."""
        assert isinstance(self.spec, TranscriptionSpec)
        with self._admitted(1) as caller, self._timing(caller) as timing:
            request = replace(request, **self._common_fields(caller, deadline_ms))

            async def send(window: TranscribeRequest) -> Any:
                return await self._call(
                    "transcribe", (window,), window, caller, window.deadline, []
                )

            def width() -> int:
                """Open recordings divide the replicas' places, so none queues behind another."""
                return self.plan.share.max_concurrency * max(1, self.replicas) // self.in_flight

            most_s = self.spec.max_audio_s
            parts = transcribe_upload(upload, request, most_s, send, width, caller.client, timing)
            async with aclosing(parts):
                async for part in parts:
                    yield part

    async def call(self, method: str, *args: Any) -> Any:
        """Any other method of a replica, such as `tokenize`."""
        with self._admitted(1) as caller:
            return await self._call(method, args, args, caller, None, [])

    def update(self, spec: ModelSpec, plan: ModelPlan, start_wait_s: float) -> None:
        self.spec, self.plan, self._timeouts.start_wait_s = spec, plan, start_wait_s

    def give_up(self) -> None:
        """Fail the requests that wait. Ray would keep them for a replica that cannot start."""
        for call in self._timeouts.calls:
            if call.replica is None:
                call.fail(Unavailable(f"model '{self.name}' could not be loaded"))

    def stop_admitting(self) -> None:
        self.admission.refusal = self.admission.refusal or "the server is stopping"

    def abort(self, message: str) -> None:
        """End every request now, so that its client gets an error and not a cut connection."""
        self.admission.refusal, self._aborted = message, True
        for call in self._timeouts.calls:
            call.fail(Unavailable(message))

    def close(self) -> None:
        """The model has left the config. Its open requests may finish."""
        self._closed = True
        self._close_if_drained()

    async def _read_texts(
        self, method: str, request: TextsRequest, deadline_ms: float | None
    ) -> Any:
        with self._admitted(1) as caller:
            request = replace(request, **self._common_fields(caller, deadline_ms))
            tokens = await self._reserve(reserve_for_texts, request, caller, request.deadline)
            calls: list[Call] = []
            with caller.reserving(tokens), self._timing(caller) as timing:
                try:
                    results = await self._call(
                        method, (request,), request, caller, request.deadline, calls
                    )
                except BaseException as error:  # a hang-up too
                    # A replica reports no progress, so texts that reached one are charged in full.
                    if any(c.replica for c in calls) and not isinstance(error, InvalidRequest):
                        context = self.plan.share.max_context
                        timing.abandoned(tokens or estimate_texts(request, context))
                    raise
                timing.scored(sum(result.tokens for result in results))
                return results

    async def _reserve(
        self,
        reserve: Callable[[Client, Any, int, Ask], Awaitable[int]],
        work: Any,
        caller: Caller,
        deadline: float | None,
    ) -> int:
        async def ask(method: str, *args: Any) -> Any:
            return await self._call(method, args, args, caller, deadline, [])

        try:
            return await reserve(caller.client, work, self.plan.share.max_context, ask)
        except FleetError:
            self.meter.refused(caller.client.name)
            raise

    async def _call(
        self,
        method: str,
        args: tuple[Any, ...],
        request: Any,
        caller: Caller,
        deadline: float | None,
        calls: list[Call],
    ) -> Any:
        """Each attempt is added to `calls`."""
        self._losses.check(request)
        args += (self.adapter,) if self.adapter and method in _BY_ADAPTER else ()
        for attempt in count(1):
            calls.append(call := Call(self.name, caller.client.name))
            with self._attempt(call, request, attempt, deadline):
                self._send(call, method, args, attempt)
                return (await call.take())[0]

    async def _reply(self, request: GenerateRequest, caller: Caller) -> AsyncGenerator[Delta, None]:
        """One unbroken reply. If its replica is lost, another goes on from the tokens so far."""
        request = replace(request, adapter=self.adapter) if self.adapter else request
        prefix = prefix_key(request) if KINDS[self.spec.kind].routes_by_prefix else b""
        sent_ids: list[int] = []
        opening: Opening | None = None
        with self._timing(caller) as timing:
            self._losses.check(request)
            for attempt in count(1):
                # A token limit needs each token as it is made, and an isolated retry its first.
                streamed = request.stream or bool(caller.client.tokens.per_minute) or attempt > 1
                endpoint = await self._steps.endpoint()
                call = Call(self.name, request.client, prefix)
                call.version = opening.version if opening else None
                call.adapter_digest = digest = opening.adapter_digest if opening else None
                call.on_answer = timing.saw
                address = StreamAddress(endpoint, call.id)
                rest = replace(
                    request, stream=streamed, resume_ids=tuple(sent_ids), adapter_digest=digest
                )
                with self._attempt(call, request, attempt, request.deadline):
                    self._send(call, "deliver", (rest, address), attempt, streamed=True)
                    while True:
                        delta = merge(await call.take(whole=not request.stream))
                        if delta.opening and opening:
                            self._check_version(opening, delta.opening)
                            delta = replace(delta, opening=None)
                        opening = opening or delta.opening
                        sent_ids += delta.token_ids
                        yield delta
                        if delta.finish_reason:
                            return

    def _send(
        self, call: Call, method: str, args: tuple[Any, ...], attempt: int, streamed: bool = False
    ) -> None:
        if self._aborted:
            raise Unavailable(self.admission.refusal)
        if self.spec.sleep_after_s is not None:  # spreading calls would keep every replica awake
            call.pack_to = self.plan.share.max_concurrency
        call.adapter = self.adapter.name if self.adapter else None
        call.is_cold = self.is_cold
        handle = self._handle.options(method_name=method, session_id=call.id)
        isolation = self._losses.isolation if attempt > 1 else None
        call.start(lambda: handle.remote(*args), streamed, isolation)

    def _check_version(self, first: Opening, later: Opening) -> None:
        if first.version != later.version:
            raise Unavailable(f"model '{self.name}' was replaced during this reply; ask again")

    def _common_fields(self, caller: Caller, deadline_ms: float | None) -> dict[str, Any]:
        deadline_ms = deadline_ms or self.spec.deadline_ms
        deadline = None if deadline_ms is None else time.time() + deadline_ms / 1000
        return {
            "client": caller.client.name,
            "deadline": deadline,
            "background": caller.is_background,
        }

    def _timing(self, caller: Caller) -> Timing:
        return Timing(self.meter, caller.client.name, caller.charge)

    @contextmanager
    def _admitted(self, width: int) -> Iterator[Caller]:
        """Within the client's own limits, and then the model's."""
        caller = current_caller()
        client = caller.client.name
        capacity = self.plan.share.max_concurrency * max(1, self.replicas) + self.spec.max_queue
        with ExitStack() as stack:
            stack.callback(self._close_if_drained)
            try:
                stack.enter_context(caller.client.admitted())
                stack.enter_context(self.admission.admitted(client, width, capacity))
            except FleetError:
                self.meter.refused(client)
                raise
            yield caller

    def _close_if_drained(self) -> None:
        if self._closed and not self.in_flight:
            self._steps.close()

    @contextmanager
    def _attempt(
        self, call: Call, request: Any, attempt: int, deadline: float | None
    ) -> Iterator[None]:
        """Times the call. Swallows the loss of its replica if the request may be retried."""
        self._timeouts.start(call, deadline)
        try:
            yield
        except ReplicaLost:
            self._losses.count(request, attempt, call.was_isolated)
            logger.warning("Lost a replica of %s; the request moves to another", self.name)
            self.meter.add("resumes", 1, call.client)
        finally:
            call.close()
            self._timeouts.stop(call)
