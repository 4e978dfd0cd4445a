"""Builds the Ray Serve application: the ingress, and one autoscaling deployment per model.

Each deployment has a version of its own, so a deploy restarts only those that changed. What
changes in place travels in `user_config`.
"""

import logging
import os
import pkgutil
from collections.abc import Callable
from typing import Any, TypeVar

from ray import serve
from ray.exceptions import RayError
from ray.serve.config import HTTPOptions, RequestRouterConfig
from ray.serve.exceptions import RayServeException

from deployments.errors import Unavailable
from deployments.protocol.kinds import KINDS
from deployments.protocol.places import replica_places
from serve_app import ray_private
from serve_app.config import HAPROXY_VARIABLE, INGRESS, ConfigError, FleetConfig, is_store_url
from serve_app.deploying import kuberay
from serve_app.deploying.digests import CODE_DIGEST, digest
from serve_app.deploying.table import FleetTable, RunningFleet, find_running, next_table
from serve_app.http import body, fast_path, https
from serve_app.ingress import Ingress
from serve_app.planning.plan import Rollout
from serve_app.routing import replica_router
from serve_app.telemetry.stats_actor import StatsClient

logger = logging.getLogger("ray.serve")

T = TypeVar("T")

# The ingress bounds each model's queue itself. Ray's one limit would let a flood fill them all.
_INGRESS_REQUESTS = 100_000
_CONTROLLER_TRIES = 4
_ROUTER = "serve_app.routing.replica_router:ReplicaRouter"
_ROLLOUTS: dict[Rollout, dict[str, Any]] = {
    "surge": {"max_surge_percent": 1},  # rounded up to one replica
    "rolling": {},
    "all_at_once": {"rolling_update_percentage": 1.0},
}


def build(args: dict[str, Any]) -> serve.Application:
    """The `import_path` of a fleet's config."""
    replica_router.check_hooks()
    body.check_fail_fast()
    running, warning = RunningFleet({}, host="an unknown host"), None  # which needs keys
    try:
        http_options = _ask_controller(_http_options)
        running = RunningFleet({})
        if http_options:
            running = RunningFleet({}, host=http_options.host or "", port=http_options.port)
        ray_private.pin_version(serve.deployment(Ingress), "any")  # raises if pins do not hold
        if http_options:
            running = _ask_controller(lambda: find_running(args, running.host, running.port))
            if running.table is None:  # Serve's HTTP options never change afterwards
                _check_https(http_options)
    except ray_private.CHANGED as error:  # Serve's own version, a hash of the config, then applies
        warning = (
            "every deploy restarts the whole fleet, because Fleetserve does not know this version "
            f"of Ray: {type(error).__name__}: {error}"
        )
        logger.warning(warning, exc_info=True)
    table = next_table(args, running).model_copy(update={"warning": warning})
    models = {name: _bind_model(name, table) for name in table.plan.models}
    plan, user_config = table.plan.ingress, table.model_dump(mode="json")
    ingress = serve.deployment(
        Ingress,
        name=INGRESS,
        user_config=user_config,
        ray_actor_options=plan.actor_options() | fast_path.actor_options(),
        autoscaling_config=plan.autoscaling_config(),
        max_ongoing_requests=_INGRESS_REQUESTS,
        **_lifecycle(table.config, "surge" if plan.max_replicas > 1 else "rolling"),
    )
    if not warning:
        store = table.config.store
        has_store = is_store_url(store or "") or table.has_one_node
        version = digest(CODE_DIGEST, table.config.cors_origins, store, has_store)
        ray_private.pin_version(ingress, version)
    return ingress.bind(table, models)


def _ask_controller(question: Callable[[], T]) -> T:
    """Without its answer nothing is built: the deploy would restart every model."""
    for _ in range(_CONTROLLER_TRIES):
        try:
            return question()
        except RayError as error:
            logger.warning("Serve's controller did not answer: %s", error)
            cause = type(error).__name__
    raise Unavailable(
        f"Serve's controller does not answer ({cause}), so nothing was changed. Deploy again with "
        "another args.deploy_id"
    )


def _http_options() -> HTTPOptions | None:
    try:
        return ray_private.http_options()
    except RayServeException:  # no controller yet, as under `serve run`
        return None


def _check_https(http_options: HTTPOptions) -> None:
    has_haproxy = _ask_controller(ray_private.has_haproxy)
    try:
        https.check(dict(http_options), has_haproxy or os.environ.get(HAPROXY_VARIABLE) == "1")
    except ConfigError as error:  # Serve's proxy has started already, and reads nothing again
        raise ConfigError(f"{error}. Once fixed, run `serve shutdown` and deploy again") from None


def _bind_model(name: str, table: FleetTable) -> serve.Application:
    spec, plan = table.config.models[name], table.plan.models[name]
    deployment = serve.deployment(
        pkgutil.resolve_name(KINDS[plan.kind].deployment),
        name=name,
        user_config={"spec": spec.model_dump(mode="json")},
        ray_actor_options=plan.actor_options() | fast_path.actor_options(),
        autoscaling_config=plan.autoscaling_config(),
        max_ongoing_requests=2 * replica_places(plan.share.max_concurrency),  # live, and background
        request_router_config=RequestRouterConfig(
            request_router_class=_ROUTER,  # type: ignore[arg-type]
            request_routing_stats_period_s=2,  # type: ignore[arg-type]
        ),
        **_lifecycle(table.config, plan.rollout),
    )
    if not table.warning:
        ray_private.pin_version(deployment, plan.version)
    shares = (plan.share, *plan.fallback_shares)
    return deployment.bind(
        name,
        spec,
        shares,
        StatsClient().post_report,
        version=plan.version,
        claim=plan.claim,
        pin=plan.pin,
        waits_for_hub=kuberay.is_in_use(),  # a model that fails there is left out
    )


def _lifecycle(config: FleetConfig, rollout: Rollout) -> dict[str, Any]:
    return {
        "graceful_shutdown_timeout_s": config.drain_timeout_s,
        "graceful_shutdown_wait_loop_s": 0.5,
        "health_check_period_s": 5,
        "logging_config": {"enable_access_log": False},  # the ingress writes its own
        "max_constructor_retry_count": 2,  # a replica retries transient errors itself
        **_ROLLOUTS[rollout],
    }
