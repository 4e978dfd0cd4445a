"""OpenTelemetry traces, set up by the standard `OTEL_*` variables. Off without an endpoint.

The ingress makes all of a request's spans once it has ended, from the times that its replicas
reported. So no replica runs an exporter, and one that dies still has its span.
"""

import asyncio
import logging
import os
import pkgutil
import threading
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache
from importlib.metadata import version

from opentelemetry.context import Context
from opentelemetry.sdk.resources import OTELResourceDetector, Resource
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor
from opentelemetry.sdk.trace.id_generator import RandomIdGenerator
from opentelemetry.trace import SpanKind, StatusCode, get_current_span, set_span_in_context

from serve_app.telemetry.timeline import CallRecord

logger = logging.getLogger("ray.serve")

MOST_CALLS = 32  # of one request, that get spans: a long recording makes hundreds
# Spans are made together, while the SDK is in the CPU's caches, but too few to flood its queue.
_MOST_QUEUED_CALLS = 32
_QUEUED_FOR_S = 1.0
_FLUSH_TIMEOUT_S = 3
_EXPORTERS = {
    "http/protobuf": "opentelemetry.exporter.otlp.proto.http.trace_exporter:OTLPSpanExporter",
    "grpc": "opentelemetry.exporter.otlp.proto.grpc.trace_exporter:OTLPSpanExporter",
}

Attributes = Mapping[str, str | int | Sequence[str] | None]


@dataclass(frozen=True)
class TracedRequest:
    name: str
    headers: Mapping[str, str]  # that may join it to its caller's trace
    started_s: float  # by `time.monotonic`
    attributes: Attributes
    error: str | None
    route: str | None
    calls: Sequence[CallRecord]


class Tracing:
    """It starts a thread, so none may be made at import."""

    def __init__(self) -> None:
        self.problem: str | None = None  # why it is off, although it was asked for
        self._provider: TracerProvider | None = None
        self._queued: list[tuple[TracedRequest, list[CallRecord], Context, int, _Clock]] = []
        self._queued_calls = 0
        self._ids = _EarlyIds()
        try:
            if provider := _provider_from_environment(self._ids):
                # Its import reads OTEL_PROPAGATORS, and raises for one that is not installed.
                self._extract = pkgutil.resolve_name("opentelemetry.propagate:extract")
                self._tracer = provider.get_tracer("fleetserve", version("fleetserve"))
                self._sampler, self._provider = provider.sampler, provider
        except Exception as error:  # the SDK has many for a bad setting; the fleet serves on
            self.problem = f"tracing is off: {error}"
            logger.error("%s", self.problem)

    @property
    def is_on(self) -> bool:
        return self._provider is not None

    def record(self, request: TracedRequest) -> str | None:
        """Queue the trace of a request that has just ended. Gives its id, if sampled."""
        clock = _Clock(time.time_ns(), time.monotonic())
        parent = self._extract(request.headers, Context())
        trace_id = get_current_span(parent).get_span_context().trace_id or self._ids.draw()
        if not self._sampler.should_sample(parent, trace_id, request.name).decision.is_sampled():
            return None
        calls = [
            call if call.ended_s else replace(call, ended_s=clock.monotonic_s)
            for call in request.calls[:MOST_CALLS]
        ]
        if not self._queued:
            asyncio.get_running_loop().call_later(_QUEUED_FOR_S, self._make_spans)
        self._queued.append((request, calls, parent, trace_id, clock))
        self._queued_calls += len(calls) or 1
        if self._queued_calls >= _MOST_QUEUED_CALLS:
            self._make_spans()
        return f"{trace_id:032x}"

    def _make_spans(self) -> None:
        queued, self._queued, self._queued_calls = self._queued, [], 0
        for request, calls, parent, trace_id, clock in queued:
            self._ids.next_trace_id = trace_id
            span = self._tracer.start_span(
                request.name,
                parent,
                SpanKind.SERVER,
                _given({**request.attributes, "error.type": request.error}),
                start_time=clock.ns(request.started_s),
            )
            for call in calls:
                self._record_call(call, request.route, set_span_in_context(span, parent), clock)
            if request.error:
                span.set_status(StatusCode.ERROR)
            span.end(clock.epoch_ns)

    async def flush(self) -> None:
        """Send the queued spans. The SDK would wait for a silent collector, whatever it is told."""
        self._make_spans()
        if self._provider:
            sending = threading.Thread(target=self._provider.force_flush, daemon=True)
            sending.start()
            await asyncio.to_thread(sending.join, _FLUSH_TIMEOUT_S)

    def _record_call(
        self, call: CallRecord, route: str | None, parent: Context, clock: "_Clock"
    ) -> None:
        attributes: Attributes = {
            "gen_ai.provider.name": "fleetserve",
            "gen_ai.operation.name": call.operation,
            "gen_ai.request.model": route or call.model,
            "gen_ai.response.model": None if call.error else call.model,
            "gen_ai.response.finish_reasons": call.finish_reason and [call.finish_reason],
            "gen_ai.usage.input_tokens": call.prompt_tokens or None,
            "gen_ai.usage.cache_read.input_tokens": call.cached_tokens or None,
            "gen_ai.usage.output_tokens": call.generated_tokens or None,
            "fleetserve.replica": call.replica,
            "error.type": call.error,
        }
        span = self._tracer.start_span(
            f"{call.operation} {call.model}",
            parent,
            attributes=_given(attributes),
            start_time=clock.ns(call.started_s),
        )
        inside = set_span_in_context(span, parent)
        for phase, (start_s, end_s) in call.phases().items():
            child = self._tracer.start_span(phase, inside, start_time=clock.ns(start_s))
            child.end(clock.ns(end_s))
        if call.error:
            span.set_status(StatusCode.ERROR)  # with no message, which might quote the request
        span.end(clock.ns(call.ended_s or clock.monotonic_s))


@dataclass(frozen=True)
class _Clock:
    """One moment on both clocks."""

    epoch_ns: int
    monotonic_s: float

    def ns(self, monotonic_s: float) -> int:
        return self.epoch_ns + round(1e9 * (monotonic_s - self.monotonic_s))


class _EarlyIds(RandomIdGenerator):
    """A trace's id is drawn for the request's log line, before the SDK asks for it."""

    next_trace_id = 0
    draw = RandomIdGenerator.generate_trace_id

    def generate_trace_id(self) -> int:
        return self.next_trace_id


class _OnlyResource(Resource):
    """The exporter hashes each span's resource, for which the SDK would write it as JSON."""

    __hash__ = object.__hash__


@cache
def tracing() -> Tracing:
    """That of this process."""
    return Tracing()


def _provider_from_environment(ids: RandomIdGenerator) -> TracerProvider | None:
    exporters = os.environ.get("OTEL_TRACES_EXPORTER") or "otlp"
    is_disabled = os.environ.get("OTEL_SDK_DISABLED", "").strip().lower() == "true"
    endpoint = _otlp_setting("ENDPOINT")
    if is_disabled or exporters.strip().lower() == "none" or not endpoint:
        return None
    if "otlp" not in exporters.lower().replace(",", " ").split():
        raise ValueError(f"OTEL_TRACES_EXPORTER is '{exporters}', and must be otlp or none")
    if (protocol := _otlp_setting("PROTOCOL").lower() or "http/protobuf") not in _EXPORTERS:
        raise ValueError(
            f"the OTLP protocol is '{protocol}', and must be {' or '.join(_EXPORTERS)}"
        )
    if protocol != "grpc" and not endpoint.lower().startswith(("http://", "https://")):
        raise ValueError("the OTLP endpoint must start with http:// or https://")
    # These quote a caller's malformed headers.
    for name in ("opentelemetry.trace.span", "opentelemetry.baggage"):
        logging.getLogger(name).setLevel(logging.ERROR)
    defaults = {"service.name": "fleetserve", "service.version": version("fleetserve")}
    resource = Resource.create(defaults).merge(OTELResourceDetector().detect())
    resource = _OnlyResource(resource.attributes, resource.schema_url)
    provider = TracerProvider(resource=resource, id_generator=ids, shutdown_on_exit=False)
    provider.add_span_processor(BatchSpanProcessor(pkgutil.resolve_name(_EXPORTERS[protocol])()))
    return provider


def _otlp_setting(name: str) -> str:
    values = (os.environ.get(f"OTEL_EXPORTER_OTLP_{scope}{name}", "") for scope in ("TRACES_", ""))
    return next(filter(None, map(str.strip, values)), "")


def _given(attributes: Attributes) -> dict[str, str | int | Sequence[str]]:
    return {key: value for key, value in attributes.items() if value is not None}
