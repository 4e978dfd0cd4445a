"""`/metrics` for Prometheus: the whole fleet from any one ingress. Nothing here wakes a model."""

from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass
from itertools import accumulate

from fastapi import Request, Response
from prometheus_client.core import (
    CounterMetricFamily,
    GaugeMetricFamily,
    HistogramMetricFamily,
    Metric,
)
from prometheus_client.exposition import choose_encoder
from starlette.datastructures import Headers
from starlette.routing import Match
from starlette.types import Scope

from serve_app.http.dialect import dialect, fleet_of
from serve_app.routing.clients import Caller, current_caller
from serve_app.telemetry.request_metrics import COUNTERS, HISTOGRAMS, ROUTE_COUNTERS
from serve_app.telemetry.stats_actor import BOUNDARIES_S, ModelView, RouteCounts, RouteKey

routes = dialect("Fleet")

_GAUGES = {
    "replicas": "Replicas that are running",
    "in_flight": "Replies and calls that have been admitted and have not ended",
    "running": "Sequences or inputs that the replicas are working on",
    "waiting": "Live sequences or inputs that wait inside the replicas",
    "background_waiting": "Background sequences or inputs that wait inside the replicas",
    "kv_used_tokens": "KV cache held by running sequences",
    "kv_cached_tokens": "KV cache kept for prefix reuse",
}


class _IfPrometheus(routes.route_class):  # type: ignore[name-defined]
    """Any other caller is left to the JSON route of the same path."""

    def matches(self, scope: Scope) -> tuple[Match, Scope]:
        match, child_scope = super().matches(scope)
        if match is not Match.NONE and not _asks_for_prometheus(Headers(scope=scope)):
            return Match.NONE, {}
        return match, child_scope


routes.route_class = _IfPrometheus


def _asks_for_prometheus(headers: Headers) -> bool:
    """Axios's default is `application/json, text/plain, */*`, and it means JSON."""
    accept = headers.get("accept", "").lower()
    wants_text = "text/plain" in accept and "application/json" not in accept
    return wants_text or "application/openmetrics-text" in accept


@routes.get("/metrics", include_in_schema=False)
async def prometheus_metrics(request: Request) -> Response:
    fleet = fleet_of(request)
    names = [name for name in fleet.visible() if name in fleet.models]
    names += (adapters := fleet.visible_adapters())
    views = dict(zip(names, await fleet.views(names), strict=True))
    # There may be hundreds, so an adapter's series start with its first request.
    views = {name: view for name, view in views.items() if view.by_client or name not in adapters}
    encode, content_type = choose_encoder(request.headers["accept"])
    collector = _Collector(views, adapters, await fleet.route_counts(), current_caller())
    return Response(encode(collector), media_type=content_type)


@dataclass(frozen=True)
class _Collector:
    views: Mapping[str, ModelView]
    adapters: Collection[str]  # their gauges are their base models'
    route_counts: RouteCounts
    caller: Caller

    def collect(self) -> Iterator[Metric]:
        yield from map(self._counter, COUNTERS)
        if self.route_counts:
            yield from map(self._route_counter, ROUTE_COUNTERS)
        if self.caller.is_admin:  # these are of all clients together
            yield from map(self._histogram, HISTOGRAMS)
            yield from map(self._gauge, _GAUGES)

    def _counter(self, name: str) -> Metric:
        family = CounterMetricFamily(
            f"fleetserve_{name}", COUNTERS[name], labels=("model", "client")
        )
        for model, view in self.views.items():
            clients = {client for client, _ in view.by_client} or {self.caller.client.name}
            for client in sorted(clients):
                family.add_metric((model, client), view.by_client[client, name])
        return family

    def _route_counter(self, name: str) -> Metric:
        family = CounterMetricFamily(
            f"fleetserve_route_{name}", ROUTE_COUNTERS[name], labels=("route", "model", "client")
        )
        for labels in sorted({key[:3] for key in self.route_counts}):
            family.add_metric(labels, self.route_counts[RouteKey(*labels, name)])
        return family

    def _histogram(self, name: str) -> Metric:
        family = HistogramMetricFamily(f"fleetserve_{name}", HISTOGRAMS[name], labels=("model",))
        bounds = [*(str(float(bound)) for bound in BOUNDARIES_S), "+Inf"]
        for model, view in self.views.items():
            if histogram := view.histograms.get(name):
                buckets = list(zip(bounds, accumulate(histogram.counts), strict=True))
                family.add_metric((model,), buckets, histogram.sum_s)
        return family

    def _gauge(self, name: str) -> Metric:
        family = GaugeMetricFamily(f"fleetserve_{name}", _GAUGES[name], labels=("model",))
        for model, view in self.views.items():
            if model in self.adapters:
                continue
            values = {"replicas": view.reporting, "in_flight": view.in_flight}
            family.add_metric((model,), (values | vars(view.activity))[name])
        return family
