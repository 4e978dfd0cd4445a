"""A real OTLP receiver on loopback, over HTTP or gRPC."""

import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace

import grpc
from opentelemetry.proto.collector.trace.v1 import trace_service_pb2_grpc as service
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import (
    ExportTraceServiceRequest,
    ExportTraceServiceResponse,
)


class Receiver(service.TraceServiceServicer):
    def __init__(self):
        self.exports, self.headers = [], {}
        self.answering = threading.Event()  # while it is cleared, the receiver hangs
        self.answering.set()

    def Export(self, request, context=None):
        self.exports.append(request)
        self.answering.wait(60)
        return ExportTraceServiceResponse()

    def spans(self, trace_id=None):
        return [
            SimpleNamespace(
                name=span.name,
                id=span.span_id.hex(),
                parent=span.parent_span_id.hex(),
                start_s=span.start_time_unix_nano / 1e9,
                end_s=span.end_time_unix_nano / 1e9,
                is_error=span.status.code == span.status.STATUS_CODE_ERROR,
                attributes=_plain(span.attributes),
                resource=_plain(resource.resource.attributes),
            )
            for export in self.exports
            for resource in export.resource_spans
            for scope in resource.scope_spans
            for span in scope.spans
            if trace_id in (None, span.trace_id.hex())
        ]


def _plain(attributes):
    def value_of(value):
        found = getattr(value, value.WhichOneof("value"))
        return list(map(value_of, found.values)) if value.HasField("array_value") else found

    return {each.key: value_of(each.value) for each in attributes}


@contextmanager
def http_receiver():
    receiver = Receiver()

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            body = self.rfile.read(int(self.headers["Content-Length"]))
            if self.path != "/v1/traces":
                return self.send_error(404)
            receiver.headers = self.headers
            receiver.Export(ExportTraceServiceRequest.FromString(body))
            self.send_response(200)
            self.end_headers()

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        receiver.url = f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=(0.02,)).start()
        try:
            yield receiver
        finally:
            receiver.answering.set()
            server.shutdown()


@contextmanager
def grpc_receiver():
    receiver, server = Receiver(), grpc.server(ThreadPoolExecutor(1))
    service.add_TraceServiceServicer_to_server(receiver, server)
    receiver.url = f"http://127.0.0.1:{server.add_insecure_port('127.0.0.1:0')}"
    server.start()
    try:
        yield receiver
    finally:
        server.stop(0)
