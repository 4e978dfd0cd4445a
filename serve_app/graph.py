"""Builds the Ray Serve application: the ingress, and one autoscaling deployment per model."""

import math
import pkgutil
import time
from typing import Any

from ray import serve
from ray.serve.config import RequestRouterConfig

from deployments.kinds import KINDS
from serve_app.config import INGRESS, FleetConfig, parse_args
from serve_app.ingress import Ingress
from serve_app.planning.nodes import live_cluster
from serve_app.planning.plan import ModelPlan
from serve_app.planning.planner import make_plan
from serve_app.telemetry.stats_actor import StatsClient

# A few requests wait inside the replica, so that a freed slot is refilled on the very next step.
_OVERBOOKING = 1.25
_SPARE_INGRESS_REQUESTS = 1024  # for probes and refusals while every queue is full
_HASH_ROUTER = "ray.serve.experimental.consistent_hash_router:ConsistentHashRouter"


def build(args: dict[str, Any]) -> serve.Application:
    """The `import_path` of a fleet's config."""
    config = parse_args(args)
    plan = make_plan(config.models, live_cluster(config.cluster))
    models = {name: _bind_model(name, config, model) for name, model in plan.models.items()}
    # The ingress bounds each model's queue itself. Ray's one limit would let a flood fill them all.
    most_admitted = sum(
        model.share.max_concurrency * model.max_replicas + config.models[name].max_queue
        for name, model in plan.models.items()
    )
    ingress = serve.deployment(
        Ingress,
        name=INGRESS,
        ray_actor_options=plan.ingress.actor_options(),
        autoscaling_config=plan.ingress.autoscaling_config(),
        max_ongoing_requests=most_admitted + _SPARE_INGRESS_REQUESTS,
        **_lifecycle(config),
    )
    return ingress.bind(config, plan, time.time(), models)


def _bind_model(name: str, config: FleetConfig, plan: ModelPlan) -> serve.Application:
    kind, options = KINDS[plan.kind], _lifecycle(config)
    if kind.routes_by_prefix and plan.max_replicas > 1:
        options["request_router_config"] = RequestRouterConfig(
            request_router_class=_HASH_ROUTER,  # type: ignore[arg-type]
            request_router_kwargs={"num_fallback_replicas": plan.max_replicas - 1},
        )
    deployment = serve.deployment(
        pkgutil.resolve_name(kind.deployment),
        name=name,
        ray_actor_options=plan.actor_options(),
        autoscaling_config=plan.autoscaling_config(),
        max_ongoing_requests=math.ceil(plan.share.max_concurrency * _OVERBOOKING),
        logging_config={"enable_access_log": False},  # the ingress logs each request
        **options,
    )
    shares = (plan.share, *plan.fallback_shares)
    return deployment.bind(name, config.models[name], shares, StatsClient().post_report)


def _lifecycle(config: FleetConfig) -> dict[str, Any]:
    return {
        "graceful_shutdown_timeout_s": config.drain_timeout_s,
        "graceful_shutdown_wait_loop_s": 0.5,
        "health_check_period_s": 5,
        "max_constructor_retry_count": 2,  # a replica retries transient errors itself
    }
