"""Receives spans over OTLP, by gRPC and by HTTP."""

import threading
from concurrent.futures import ThreadPoolExecutor
from http.server import BaseHTTPRequestHandler, HTTPServer
from types import SimpleNamespace

import grpc
from opentelemetry.proto.collector.trace.v1 import trace_service_pb2 as pb
from opentelemetry.proto.collector.trace.v1 import trace_service_pb2_grpc as service


def _plain(value):
    inner = getattr(value, value.WhichOneof("value"))
    return list(map(_plain, inner.values)) if value.HasField("array_value") else inner


def _attributes(owner):
    return {entry.key: _plain(entry.value) for entry in owner.attributes}


class Collector(service.TraceServiceServicer):
    def __init__(self):
        self.spans, collector = [], self

        class Handler(BaseHTTPRequestHandler):
            def do_POST(self):
                body = self.rfile.read(int(self.headers["content-length"]))
                collector.Export(pb.ExportTraceServiceRequest.FromString(body), None)
                self.send_response(200)
                self.end_headers()

        self._grpc = grpc.server(ThreadPoolExecutor(1))
        service.add_TraceServiceServicer_to_server(self, self._grpc)
        self.address = f"127.0.0.1:{self._grpc.add_insecure_port('127.0.0.1:0')}"
        self._http = HTTPServer(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self._http.server_port}/v1/traces"

    def __enter__(self):
        self._grpc.start()
        threading.Thread(target=self._http.serve_forever, daemon=True).start()
        return self

    def __exit__(self, *_):
        self._grpc.stop(None)
        self._http.shutdown()
        self._http.server_close()

    def Export(self, request, context):
        self.spans += [
            SimpleNamespace(
                name=span.name,
                service=_attributes(batch.resource)["service.name"],
                trace=span.trace_id.hex(),
                id=span.span_id.hex(),
                parent=span.parent_span_id.hex(),
                attributes=_attributes(span),
                start=span.start_time_unix_nano,
                end=span.end_time_unix_nano,
            )
            for batch in request.resource_spans
            for scope in batch.scope_spans
            for span in scope.spans
        ]
        return pb.ExportTraceServiceResponse()

    def of(self, trace):
        return [span for span in self.spans if span.trace == trace]
