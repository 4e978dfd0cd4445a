"""FleetPolicy inside the wrapper that Serve's controller puts around it."""

import threading

import pytest
from pydantic import ValidationError
from ray.serve._private.common import DeploymentID
from ray.serve.autoscaling_policy import _apply_app_level_autoscaling_config
from ray.serve.config import AutoscalingConfig, AutoscalingContext

from serve_app import policy
from serve_app.autoscaling import memory
from serve_app.autoscaling.reported_load import ReportedLoad, as_metrics
from serve_app.planning.nodes import described_cluster
from serve_app.planning.planner import make_plan
from tests.support.planning import GIB, spec

pytestmark = pytest.mark.filterwarnings("ignore:The `metrics_interval_s`")


@pytest.fixture
def plan(shelf):
    model = spec(shelf["135m"], gpu_fraction=0.25, replicas={"min": 0})
    return make_plan({"a": model, "b": model}, described_cluster(1, 24 * GIB))


@pytest.fixture(autouse=True)
def no_earlier_deploy(monkeypatch):
    monkeypatch.setattr(memory, "_BY_APPLICATION", {})


class Controller:
    def __init__(self, plan, fleet_policy):
        self.deployments = {**plan.models, "ingress": plan.ingress}
        self.replicas = {name: each.min_replicas for name, each in self.deployments.items()}
        self.now, self.metrics = 1000.0, {}
        self.call = _apply_app_level_autoscaling_config(fleet_policy)

    def run(self, seconds, **ongoing):
        for _ in range(2 * seconds):
            self.now += 0.5
            contexts = [self._context(name, ongoing.get(name, 0)) for name in self.deployments]
            decisions, _ = self.call({context.deployment_id: context for context in contexts})
            self.replicas = {key.name: count for key, count in decisions.items()}
        return self.replicas

    def _context(self, name, ongoing):
        config = AutoscalingConfig(**self.deployments[name].autoscaling_config())
        return AutoscalingContext(
            deployment_id=DeploymentID(name, "fleet"),
            deployment_name=name,
            app_name="fleet",
            current_num_replicas=self.replicas[name],
            target_num_replicas=self.replicas[name],
            running_replicas=[],
            total_num_requests=ongoing,
            total_queued_requests=0,
            aggregated_metrics=self.metrics.get(name, {}),
            raw_metrics={},
            capacity_adjusted_min_replicas=config.min_replicas,
            capacity_adjusted_max_replicas=config.max_replicas,
            policy_state={},
            last_scale_up_time=None,
            last_scale_down_time=None,
            current_time=self.now,
            config=config,
        )


def test_serves_own_delays_do_not_hold_a_gpu_back(plan, monkeypatch):
    sent = []
    controller = Controller(plan, informed_policy(plan, sent))
    assert controller.run(10, a=500) == {"a": 4, "b": 0, "ingress": 1}
    assert controller.run(25, b=500, ingress=500) == {"a": 0, "b": 4, "ingress": 2}
    assert ("a", 0, "gave a replica to b: it was spare") in sent


def informed_policy(plan, sent=None):
    def trade_news(app_name, changes):
        (sent if sent is not None else []).extend(changes)
        return policy.ClusterNews(plan)

    fleet_policy = policy.FleetPolicy()
    fleet_policy.trade_news = trade_news
    return fleet_policy


def test_a_deploy_does_not_reset_the_time_that_a_replica_has_been_spare(plan):
    controller = Controller(plan, informed_policy(plan))
    controller.run(10, a=500)
    assert controller.run(45)["a"] == 4
    controller.call = _apply_app_level_autoscaling_config(informed_policy(plan))
    assert controller.run(25)["a"] == 0


def test_a_full_kv_cache_adds_a_replica_unless_one_request_fills_it(plan):
    sent = []
    controller = Controller(plan, informed_policy(plan, sent))
    assert controller.run(10, a=8)["a"] == 1
    controller.metrics["a"] = {"kv_pressure": {"replica": 1.0}}
    assert controller.run(10, a=1)["a"] == 1
    assert controller.run(3, a=8)["a"] == 2
    assert "the KV cache is 100% full" in sent[-1][2]


def test_requests_that_wait_for_a_sleeper_start_no_replica(plan):
    controller = Controller(plan, informed_policy(plan))
    assert controller.run(10, a=8)["a"] == 1
    controller.metrics["a"] = {"waking": {"replica": 0.5}}
    assert controller.run(30, a=500)["a"] == 1
    controller.metrics["a"] = {"waking": {"replica": 0.0}}
    assert controller.run(10, a=500)["a"] == 4


def test_a_model_that_fills_the_gpu_makes_room_for_its_new_version(plan):
    surging = plan.models["a"].model_copy(update={"rollout": "surge"})
    plan = plan.model_copy(update={"models": plan.models | {"a": surging}})
    fleet_policy = informed_policy(plan)
    controller = Controller(plan, fleet_policy)
    assert controller.run(10, a=500)["a"] == 4
    fleet_policy.trade_news = lambda *_: policy.ClusterNews(plan, {"a": 1}, {"a": 4})
    assert controller.run(25, a=500)["a"] == 3


def test_a_stats_actor_that_hangs_does_not_block_the_controller(plan, monkeypatch):
    released = threading.Event()
    monkeypatch.setattr(policy, "_exchange", lambda *_: released.wait(60))
    try:
        assert Controller(plan, policy.FleetPolicy()).run(10, a=100)["a"] == 3
    finally:
        released.set()


def test_an_unknown_setting_is_refused():
    with pytest.raises(ValidationError, match="nearest valid key is 'upscale_delay_s'"):
        policy.FleetPolicy(upscale_delay=1)


def test_background_requests_in_serves_count_start_a_replica_only_in_free_room(plan, monkeypatch):
    monkeypatch.setattr(policy.FleetPolicy, "trade_news", lambda *_: policy.ClusterNews(plan))
    controller = Controller(plan, policy.FleetPolicy())
    busy = dict(controller.run(90, a=2000))
    reported = as_metrics({"b": ReportedLoad(live=0, background=40), "a": None})
    controller.metrics = {"ingress": {name: {"one": count} for name, count in reported.items()}}
    assert controller.run(200, a=2000, b=40) == busy and busy["b"] == 0
    assert controller.run(90, b=40)["b"] == 1
