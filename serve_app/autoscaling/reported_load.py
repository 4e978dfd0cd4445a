"""What the ingresses tell the policy of models that have background work, as Serve's metrics.

Serve's own count of a model's requests does not tell live ones from the rest.
"""

from collections.abc import Mapping
from typing import Any, NamedTuple


class ReportedLoad(NamedTuple):
    live: float  # requests in flight
    background: float


def as_metrics(loads: Mapping[str, ReportedLoad | None]) -> dict[str, float]:
    return {
        f"{part}:{model}": float(count)
        for model, load in loads.items()
        if load
        for part, count in load._asdict().items()
    }


def from_metrics(metrics: Mapping[str, Mapping[Any, float]]) -> dict[str, ReportedLoad]:
    """`metrics` has a value for each ingress that reported one."""
    models = [name.partition(":")[2] for name in metrics if name.startswith("background:")]
    return {
        model: ReportedLoad(*(sum(metrics[f"{p}:{model}"].values()) for p in ReportedLoad._fields))
        for model in models
    }
