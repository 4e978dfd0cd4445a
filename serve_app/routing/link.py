"""The ingress's way to one deployment: it sends each call, and moves it to another replica."""

import asyncio
import contextvars
import logging
from collections.abc import AsyncGenerator, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import ray
from ray.serve.handle import DeploymentHandle

from deployments.errors import FleetError, Unavailable, Yielded
from deployments.protocol.kinds import KINDS
from deployments.protocol.messages import Delta, GenerateRequest, Opening, merge
from deployments.protocol.places import replica_places
from deployments.protocol.specs import ModelSpec
from deployments.protocol.step_stream import StepReceiver, StreamAddress
from serve_app.autoscaling.reported_load import ReportedLoad
from serve_app.planning.plan import ModelPlan
from serve_app.routing.admission import Admission
from serve_app.routing.background import BackgroundQueue
from serve_app.routing.call import Call, ReplicaLost
from serve_app.routing.clients import Caller
from serve_app.routing.content_keys import prefix_key
from serve_app.routing.losses import Losses
from serve_app.routing.timeouts import Timeouts
from serve_app.telemetry.request_metrics import Meter, Timing
from serve_app.telemetry.timeline import CallRecord

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Errand:
    """One piece of a request's work. It takes several calls if a replica is lost."""

    operation: str  # as its trace names it
    caller: Caller
    meter: Meter  # of the model, or of its adapter
    adapter: str | None = None
    is_cold: bool = False  # the adapter has not answered lately
    records: list[CallRecord] = field(default_factory=list)  # one for each attempt

    def next_record(self) -> CallRecord:
        """A call that its replica handed back is no attempt: it was only waiting."""
        if self.records and (last := self.records[-1]).error == Yielded.__name__:
            last.error = last.ended_s = None
        else:
            self.records.append(CallRecord(self.operation, self.meter.model))
            self.caller.calls.append(self.records[-1])
        return self.records[-1]

    @property
    def is_retry(self) -> bool:
        return len(self.records) > 1


class Link:
    """A model and all its adapters share one."""

    def __init__(
        self, name: str, spec: ModelSpec, plan: ModelPlan, handle: DeploymentHandle
    ) -> None:
        self.name = name
        self.spec = spec
        self.plan = plan
        self.admission = Admission(name)
        self.replicas = 0  # running, as last seen
        self.has_failed = False  # it has none, because they cannot load
        self.background = BackgroundQueue(lambda: self.plan, lambda: self.replicas)
        self._handle = handle
        self._timeouts = Timeouts(name, lambda: self.replicas > 0)
        self._losses = Losses(name)
        self._aborted = self._closed = False
        self._starting: dict[bool, asyncio.Task[None]] = {}  # by `background`
        host = ray.util.get_node_ip_address() if ray.is_initialized() else "127.0.0.1"
        self._steps = StepReceiver(host, Call.receive)

    def update(self, spec: ModelSpec, plan: ModelPlan, start_wait_s: float) -> None:
        self.spec, self.plan, self._timeouts.start_wait_s = spec, plan, start_wait_s

    def reported_load(self) -> ReportedLoad | None:
        return self.background.report(live=self.admission.count(background=False))

    def release_waiting(self) -> None:
        """Without a replica, fail the calls that would wait for ever, or that can go elsewhere."""
        for call in [] if self.replicas else self._unplaced():
            if self.has_failed:
                call.fail(Unavailable(f"model '{self.name}' could not be loaded"))
            elif call.can_leave():
                call.fail(Unavailable(f"model '{self.name}' is starting"))

    @property
    def has_calls_that_can_leave(self) -> bool:
        return any(call.can_leave() for call in self._unplaced())

    def start_replica(self, background: bool) -> None:
        """For a model that is scaled to zero and passed over. Only a waiting call starts it."""

        async def wait() -> None:
            errand = Errand("describe", Caller(is_flex=background), Meter(self.name))
            with suppress(FleetError):
                await self.call("describe", (), (), None, errand)

        if background not in self._starting or self._starting[background].done():
            # In no request's context, or Serve would cancel the call along with that request.
            self._starting[background] = asyncio.create_task(wait(), context=contextvars.Context())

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
        for starting in self._starting.values():
            starting.cancel()
        self.close_if_drained()

    def close_if_drained(self) -> None:
        if self._closed and not self.admission.in_flight:
            self._steps.close()

    async def call(
        self,
        method: str,
        args: tuple[Any, ...],
        request: Any,
        deadline: float | None,
        errand: Errand,
    ) -> Any:
        """A method of a replica. `request` is what is refused for a while if it kills replicas."""
        self._losses.check(request)
        while True:
            call = self._new_call(errand)
            with self._attempt(call, request, deadline, errand):
                self._send(call, "timed", (method, *args), errand)
                return (await call.take())[0].result

    async def reply(
        self, request: GenerateRequest, errand: Errand, timing: Timing
    ) -> AsyncGenerator[Delta, None]:
        """One unbroken reply. If its replica is lost, another goes on from the tokens so far."""
        prefix = prefix_key(request) if KINDS[self.spec.kind].routes_by_prefix else b""
        is_limited = bool(errand.caller.client.tokens.per_minute)
        sent_ids: list[int] = []
        opening: Opening | None = None
        with timing:
            self._losses.check(request)
            while True:
                endpoint = await self._steps.endpoint()
                call = self._new_call(errand, prefix)
                # A token limit needs each token as it is made, and an isolated retry its first.
                streamed = request.stream or is_limited or errand.is_retry
                call.is_movable &= not request.stream
                call.version = opening.version if opening else None
                call.adapter_digest = digest = opening.adapter_digest if opening else None
                call.on_answer = timing.saw
                address = StreamAddress(endpoint, call.id)
                rest = replace(
                    request, stream=streamed, resume_ids=tuple(sent_ids), adapter_digest=digest
                )
                with self._attempt(call, request, request.deadline, errand):
                    self._send(call, "deliver", (rest, address), errand, streamed=True)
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

    def _unplaced(self) -> list[Call]:
        return [call for call in self._timeouts.calls if call.replica is None]

    def _new_call(self, errand: Errand, prefix: bytes = b"") -> Call:
        caller, record = errand.caller, errand.next_record()
        record.is_cold_start = not self.replicas
        call = Call(self.name, caller.client.name, record, prefix)
        call.adapter, call.is_cold = errand.adapter, errand.is_cold
        call.places = replica_places(self.plan.share.max_concurrency)
        if caller.is_background:
            call.background = call.is_movable = True
            call.turn = partial(self.background.turn, call.client)
        if caller.routing:
            call.can_leave = caller.routing.has_ready_model
        if self.spec.sleep_after_s is not None:  # spreading calls would keep every replica awake
            call.pack_to = self.plan.share.max_concurrency
        return call

    def _send(
        self, call: Call, method: str, args: tuple[Any, ...], errand: Errand, streamed: bool = False
    ) -> None:
        if self._aborted:
            raise Unavailable(self.admission.refusal)
        isolation = self._losses.isolation
        if call.background:
            method, args, isolation = "in_background", (method, *args), self.background.isolation
        handle = self._handle.options(method_name=method, session_id=call.id)
        call.start(lambda: handle.remote(*args), streamed, isolation if errand.is_retry else None)

    def _check_version(self, first: Opening, later: Opening) -> None:
        if first.version != later.version:
            raise Unavailable(f"model '{self.name}' was replaced during this reply; ask again")

    @contextmanager
    def _attempt(
        self, call: Call, request: Any, deadline: float | None, errand: Errand
    ) -> Iterator[None]:
        """Times the call. Swallows its loss, or its being handed back, if it may be sent again."""
        self._timeouts.start(call, deadline)
        try:
            yield
        except Exception as error:
            call.record.error = type(error).__name__
            if isinstance(error, ReplicaLost):
                self._losses.count(request, len(errand.records), call.was_isolated)
                logger.warning("Lost a replica of %s; the request moves to another", self.name)
                errand.meter.add("resumes", 1, call.client)
            elif not isinstance(error, Yielded):
                raise
        finally:
            call.close()
            self._timeouts.stop(call)
