"""The ingress's way to one deployment: it sends each call, and moves it to another replica."""

import asyncio
import contextvars
import logging
from collections.abc import AsyncGenerator, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from itertools import count
from typing import Any

import ray
from ray.serve.handle import DeploymentHandle

from deployments.errors import FleetError, Unavailable
from deployments.protocol.kinds import KINDS
from deployments.protocol.messages import Delta, GenerateRequest, Opening, merge
from deployments.protocol.specs import ModelSpec
from deployments.protocol.step_stream import StepReceiver, StreamAddress
from serve_app.planning.plan import ModelPlan
from serve_app.routing.admission import Admission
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
    records: list[CallRecord] = field(default_factory=list)  # of its calls so far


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
        self._handle = handle
        self._timeouts = Timeouts(name, lambda: self.replicas > 0)
        self._losses = Losses(name)
        self._aborted = self._closed = False
        self._starting: asyncio.Task[None] | None = None
        host = ray.util.get_node_ip_address() if ray.is_initialized() else "127.0.0.1"
        self._steps = StepReceiver(host, Call.receive)

    def update(self, spec: ModelSpec, plan: ModelPlan, start_wait_s: float) -> None:
        self.spec, self.plan, self._timeouts.start_wait_s = spec, plan, start_wait_s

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

    def start_replica(self) -> None:
        """For a model that is scaled to zero and passed over. Only a waiting call starts it."""

        async def wait() -> None:
            with suppress(FleetError):
                await self.call("describe", (), (), None, Errand("", Caller(), Meter(self.name)))

        if self._starting is None or self._starting.done():
            # In no request's context, or Serve would cancel the call along with that request.
            self._starting = asyncio.create_task(wait(), context=contextvars.Context())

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
        if self._starting:
            self._starting.cancel()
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
        for attempt in count(1):
            call = self._new_call(errand)
            with self._attempt(call, request, attempt, deadline, errand.meter):
                self._send(call, "timed", (method, *args), attempt)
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
            for attempt in count(1):
                # A token limit needs each token as it is made, and an isolated retry its first.
                streamed = request.stream or is_limited or attempt > 1
                endpoint = await self._steps.endpoint()
                call = self._new_call(errand, prefix)
                call.version = opening.version if opening else None
                call.adapter_digest = digest = opening.adapter_digest if opening else None
                call.on_answer = timing.saw
                address = StreamAddress(endpoint, call.id)
                rest = replace(
                    request, stream=streamed, resume_ids=tuple(sent_ids), adapter_digest=digest
                )
                with self._attempt(call, request, attempt, request.deadline, errand.meter):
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

    def _unplaced(self) -> list[Call]:
        return [call for call in self._timeouts.calls if call.replica is None]

    def _new_call(self, errand: Errand, prefix: bytes = b"") -> Call:
        caller = errand.caller
        record = CallRecord(errand.operation, errand.meter.model, is_cold_start=not self.replicas)
        errand.records.append(record)
        caller.calls.append(record)
        call = Call(self.name, caller.client.name, record, prefix)
        call.adapter, call.is_cold = errand.adapter, errand.is_cold
        if caller.routing:
            call.can_leave = caller.routing.has_ready_model
        if self.spec.sleep_after_s is not None:  # spreading calls would keep every replica awake
            call.pack_to = self.plan.share.max_concurrency
        return call

    def _send(
        self, call: Call, method: str, args: tuple[Any, ...], attempt: int, streamed: bool = False
    ) -> None:
        if self._aborted:
            raise Unavailable(self.admission.refusal)
        handle = self._handle.options(method_name=method, session_id=call.id)
        isolation = self._losses.isolation if attempt > 1 else None
        call.start(lambda: handle.remote(*args), streamed, isolation)

    def _check_version(self, first: Opening, later: Opening) -> None:
        if first.version != later.version:
            raise Unavailable(f"model '{self.name}' was replaced during this reply; ask again")

    @contextmanager
    def _attempt(
        self, call: Call, request: Any, attempt: int, deadline: float | None, meter: Meter
    ) -> Iterator[None]:
        """Times the call. Swallows the loss of its replica if the request may be retried."""
        self._timeouts.start(call, deadline)
        try:
            yield
        except Exception as error:
            call.record.error = type(error).__name__
            if not isinstance(error, ReplicaLost):
                raise
            self._losses.count(request, attempt, call.was_isolated)
            logger.warning("Lost a replica of %s; the request moves to another", meter.model)
            meter.add("resumes", 1, call.client)
        finally:
            call.close()
            self._timeouts.stop(call)
