"""A request's log line and trace, through the real ingress and the real exporters."""

import asyncio
import logging
import re
from contextlib import ExitStack

import pytest

from deployments.errors import EngineFailure
from deployments.protocol.messages import Delta, Opening
from serve_app.http.access_log import flush_records
from serve_app.telemetry import timeline, tracing
from serve_app.telemetry.timeline import CallRecord, seconds_by_phase
from tests.support.otlp import grpc_receiver, http_receiver
from tests.support.stand_in_fleet import CountingReplica, model_on, serving, until

TRACE_ID, PARENT_ID = "0af7651916cd43dd8448eb211c80319c", "b7ad6b7169203331"
BODY = {"prompt": "a-private-prompt", "max_tokens": 2}


@pytest.fixture
def trace_to(monkeypatch):
    """Starts a receiver, and points this process's tracing at it."""
    with ExitStack() as stack:

        def start(receiving=http_receiver, **variables):
            receiver = stack.enter_context(receiving())
            for name, value in ({"EXPORTER_OTLP_ENDPOINT": receiver.url} | variables).items():
                monkeypatch.setenv(f"OTEL_{name}", value)
            tracing.tracing.cache_clear()
            if provider := tracing.tracing()._provider:
                stack.callback(provider.shutdown)
                stack.callback(receiver.answering.set)
            return receiver

        yield start
    tracing.tracing.cache_clear()


@pytest.fixture
def lines(caplog):
    logger = logging.getLogger("ray.serve")
    logger.addHandler(caplog.handler)
    with caplog.at_level(logging.INFO, "ray.serve"):
        yield lambda: sorted({text for text in caplog.messages if text.startswith("POST")})
    logger.removeHandler(caplog.handler)


def test_overlapping_calls_count_each_moment_once_for_its_furthest_phase(monkeypatch):
    def call(ended_s, **times):
        monkeypatch.setattr(timeline.time, "monotonic", lambda: ended_s)
        record = CallRecord("chat", "a", started_s=100)
        record.saw(Delta(opening=Opening("worker", wake_s=1), **times))
        return record

    first, second = call(110, compute_s=7, decode_s=5), call(120, compute_s=8, decode_s=4)
    assert seconds_by_phase([first]) == {"wake": 1, "queue": 2, "prefill": 2, "decode": 5}
    assert seconds_by_phase([first, second]) == {"wake": 1, "queue": 4, "prefill": 6, "decode": 9}


async def test_every_request_has_an_id_and_none_can_forge_a_field(lines):
    async with serving(model_on(CountingReplica("a"))) as http:
        made = (await http.post("/v1/completions", json=BODY)).headers["X-Request-Id"]
        forged = {"X-Request-Id": "1 client=root"}
        await http.post("/v1/completions", json=BODY | {"model": "x\nPOST /"}, headers=forged)
        answered, refused = await until(lambda: len(lines()) == 2 and lines())
    assert re.fullmatch(
        r"POST /v1/completions 200 [\d.]+ms client=- model=chat prompt_tokens=5 "
        r"completion_tokens=2 cached_tokens=0 queue_ms=[\d.]+ wake_ms=0.0 prefill_ms=0.0 "
        rf"decode_ms=0.0 route=- id={made}",
        answered,
    )
    assert refused.endswith(" id=1%20client%3Droot failed") and "\n" not in refused


@pytest.mark.parametrize("protocol", ["http/protobuf", "grpc"])
async def test_a_failure_is_traced_by_its_type_and_never_its_message(trace_to, lines, protocol):
    class Failing(CountingReplica):
        async def deliver(self, request, address):
            raise EngineFailure(f"cannot read {request.prompt}")

    receiving = grpc_receiver if protocol == "grpc" else http_receiver
    receiver = trace_to(receiving, EXPORTER_OTLP_PROTOCOL=protocol, SERVICE_NAME="edge")
    async with serving(model_on(Failing("a"))) as http:
        await http.get("/live")
        for flags in ("00", "01"):  # the caller decides what is sampled
            headers = {"traceparent": f"00-{TRACE_ID}-{PARENT_ID}-{flags}", "X-API-Key": "sk-1"}
            assert (
                "private" in (await http.post("/v1/completions", json=BODY, headers=headers)).text
            )
        await until(lambda: len(lines()) == 2)
        await flush_records()
    _, call, request = receiver.spans()
    assert (request.parent, call.parent, request.is_error) == (PARENT_ID, request.id, True)
    assert call.attributes["error.type"] == "EngineFailure"
    assert call.resource["service.name"] == "edge"
    assert sum(f"trace_id={TRACE_ID}" in line for line in lines()) == 1
    assert not re.search("private|sk-1", str([receiver.exports, lines()]))


async def test_the_ids_in_the_log_are_those_of_the_traces_that_were_sampled(trace_to, lines):
    receiver = trace_to(TRACES_SAMPLER="traceidratio", TRACES_SAMPLER_ARG="0.5")
    async with serving(model_on(CountingReplica("a"))) as http:
        for _ in range(40):
            (await http.post("/v1/completions", json=BODY)).raise_for_status()
        await until(lambda: len(lines()) == 40)
        await flush_records()
    logged = re.findall(r"trace_id=(\w+)", str(lines()))
    roots = [span for span in receiver.spans() if not span.parent]
    assert 0 < len(logged) == len(roots) < 40
    assert all(len(receiver.spans(trace_id)) > 1 for trace_id in logged)


async def test_a_hanging_collector_holds_up_neither_requests_nor_a_stop(trace_to, monkeypatch):
    sizes = {"BSP_MAX_QUEUE_SIZE": "4", "BSP_MAX_EXPORT_BATCH_SIZE": "2"}
    receiver = trace_to(EXPORTER_OTLP_TIMEOUT="100", **sizes)
    receiver.answering.clear()
    monkeypatch.setattr(tracing, "_FLUSH_TIMEOUT_S", 0.01)
    async with serving(model_on(CountingReplica("a"))) as http, asyncio.timeout(50):
        for _ in range(5):
            (await http.post("/v1/completions", json=BODY)).raise_for_status()
            await until(receiver.exports.__len__)
        await flush_records()
    assert len(receiver.exports) == 1


@pytest.mark.parametrize(
    ("variables", "problem"),
    [
        ({"EXPORTER_OTLP_ENDPOINT": ""}, None),
        ({"SDK_DISABLED": "true"}, None),
        ({"TRACES_EXPORTER": "none"}, None),
        ({"TRACES_EXPORTER": "zipkin"}, "must be otlp or none"),
        ({"EXPORTER_OTLP_TRACES_PROTOCOL": "http/json"}, "must be http/protobuf or grpc"),
        ({"EXPORTER_OTLP_ENDPOINT": "collector:4318"}, "must start with http:// or https://"),
    ],
)
def test_tracing_is_off_without_an_endpoint_and_says_why_for_a_wrong_setting(
    trace_to, variables, problem
):
    trace_to(**variables)
    found = tracing.tracing()
    assert not found.is_on and (problem in found.problem if problem else found.problem is None)
