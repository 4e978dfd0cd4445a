"""What a client that is no admin may know of a model's traffic: its own part."""

from collections import Counter
from dataclasses import replace
from typing import TypeVar

from deployments.protocol.messages import Activity
from serve_app.telemetry.stats_actor import ModelStatus, ModelView

Status = TypeVar("Status", bound=ModelStatus)


def own_status(status: Status, in_flight: int) -> Status:
    """`in_flight` is the client's own, as far as this ingress knows."""
    activity = Activity(running=in_flight, asleep=status.activity.asleep)
    return replace(status, activity=activity, in_flight=in_flight)


def own_view(view: ModelView, client: str, in_flight: int, uptime_s: float) -> ModelView:
    """Built field by field, so that one that is added later is not shown by accident."""
    own = Counter({key: count for key, count in view.by_client.items() if key[0] == client})
    totals = Counter({counter: count for (_, counter), count in own.items()})
    status = own_status(view, in_flight)
    return ModelView(
        info=status.info,
        reporting=status.reporting,
        activity=status.activity,
        in_flight=in_flight,
        totals=totals,
        by_client=own,
        requests_per_s=totals["requests"] / uptime_s,
        tokens_per_s=totals["generated_tokens"] / uptime_s,
        cache_size=0,
        memory_percent=0,
        latency_p50_ms=None,
        latency_p90_ms=None,
        last_scaling=None,
    )
