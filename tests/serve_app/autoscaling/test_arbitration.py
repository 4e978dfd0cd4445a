import random
from dataclasses import replace

import numpy as np

from benchmarks import autoscaling
from benchmarks.simulated_cluster import Replicas, simulate
from benchmarks.simulated_sleep import SleepingReplicas
from serve_app.autoscaling.arbitration import decide
from serve_app.autoscaling.demand import LoadSample, ScalingLimits, Timing
from serve_app.planning.planner import plan_sized


def limits(least=1, most=8, gpus=0.25, **more):
    return ScalingLimits(least, most, target_load=10, takes={"gpus": gpus}, **more)


class Fleet:
    """Calls `decide` once a second. A replica runs a second after there is room for it."""

    def __init__(self, gpus=1, **limits):
        self.limits, self.gpus = limits, gpus
        self.targets = {name: each.min_replicas for name, each in limits.items()}
        self.running = dict(self.targets)
        self.histories, self.now, self.changes = {}, 0, []
        self.draining, self.background = {}, {}
        self.has_no_place = lambda name: False
        self.latency_ms = lambda per_replica: 0

    def run(self, seconds, **ongoing):
        for _ in range(seconds):
            self.now += 1
            samples = {name: self._sample(name, ongoing.get(name, 0)) for name in self.limits}
            decisions, self.histories = decide(
                self.limits, {"gpus": self.gpus}, samples, self.histories, self.now, Timing()
            )
            for name, decision in decisions.items():
                if decision.replicas != self.targets[name]:
                    self.changes.append((name, decision.replicas, decision.reason))
                self.targets[name] = decision.replicas
                self.running[name] = min(self.running[name], decision.replicas)
            for name in sorted(self.limits, key=self._waiting_since):
                while self.running[name] < self.targets[name] and self._has_room(name):
                    self.running[name] += 1
        return self.running

    def _waiting_since(self, name):
        return self.histories[name].unplaced_since or self.now + 1

    def _has_room(self, name):
        used = sum(self.limits[n].takes["gpus"] * count for n, count in self.running.items())
        return used + self.limits[name].takes["gpus"] <= self.gpus and not self.has_no_place(name)

    def _sample(self, name, ongoing):
        target, running = self.targets[name], self.running[name]
        latency_ms = self.latency_ms(ongoing / running) if ongoing and running else 0
        sample = LoadSample(
            target, running, ongoing, latency_ms, target - running, self.draining.get(name, 0)
        )
        return replace(sample, background=self.background.get(name, 0))


def test_load_adds_replicas_and_they_leave_after_the_delay():
    fleet = Fleet(a=limits())
    assert fleet.run(1, a=25) == {"a": 1}  # one sample is not yet a trend
    assert fleet.run(5, a=25) == {"a": 3}
    assert fleet.run(55, a=1) == {"a": 3}
    assert fleet.run(10, a=1) == {"a": 1}
    assert fleet.changes[0] == ("a", 3, "25.0 requests in flight, at 10 per replica")


def test_scales_to_zero_and_back():
    fleet = Fleet(a=limits(least=0))
    assert fleet.run(100) == {"a": 0}
    assert fleet.run(1, a=1) == {"a": 1}
    assert fleet.run(55) == {"a": 1}
    assert fleet.run(10) == {"a": 0}
    assert [reason for *_, reason in fleet.changes] == ["a request is waiting", "idle"]


def test_requests_too_short_to_be_sampled_keep_a_model_awake():
    histories = {}
    for now in range(0, 600, 5):
        sample = LoadSample(target=1, running=1, ongoing=0, latency_ms=3)
        decisions, histories = decide(
            {"a": limits(least=0)}, {"gpus": 1}, {"a": sample}, histories, now, Timing()
        )
        assert decisions["a"].replicas == 1


def test_a_model_that_is_slow_to_start_is_slow_to_stop():
    histories, stopped_at = {}, None
    for now in range(1000):
        sample = LoadSample(target=1, running=int(now >= 100), ongoing=int(now <= 100))
        decisions, histories = decide(
            {"a": limits(least=0)}, {"gpus": 1}, {"a": sample}, histories, now, Timing()
        )
        if decisions["a"].replicas == 0:
            stopped_at = stopped_at or now
    assert stopped_at == 500


def test_the_gpu_follows_the_load_before_the_downscale_delay():
    fleet = Fleet(a=limits(priority=5), b=limits())
    assert fleet.run(30, a=100) == {"a": 3, "b": 1}
    assert fleet.run(25, b=100) == {"a": 1, "b": 3}
    assert ("a", 1, "gave a replica to b: it was spare") in fleet.changes


def test_priority_takes_busy_replicas_but_not_the_minimum_or_the_last():
    fleet = Fleet(
        gpus=2, high=limits(priority=1), low=limits(least=2), lowest=limits(least=0, priority=-1)
    )
    assert fleet.run(30, low=40, lowest=30) == {"high": 1, "low": 4, "lowest": 3}
    assert fleet.run(5, high=30, low=40, lowest=30) == {"high": 3, "low": 4, "lowest": 1}
    assert fleet.run(300, high=500, low=40, lowest=30) == {"high": 5, "low": 2, "lowest": 1}


def test_equal_priorities_trade_only_under_far_greater_pressure():
    fleet = Fleet(a=limits(), b=limits())
    fleet.run(30, a=30)
    assert fleet.run(100, a=30, b=60) == {"a": 3, "b": 1}
    assert fleet.run(100, a=30, b=200) == {"a": 2, "b": 2}


def test_a_waiting_request_takes_room_even_from_a_higher_priority():
    fleet = Fleet(high=limits(priority=9), low=limits(least=0, gpus=0.5))
    assert fleet.run(30, high=500) == {"high": 4, "low": 0}
    assert fleet.run(1, high=500, low=1) == {"high": 2, "low": 1}


def test_nothing_is_taken_if_it_would_not_be_enough():
    fleet = Fleet(big=limits(gpus=0.5, priority=1), small=limits())
    assert fleet.run(30, small=20) == {"big": 1, "small": 2}
    assert fleet.run(100, big=100, small=20) == {"big": 1, "small": 2}


def test_models_that_cannot_run_together_take_turns():
    fleet = Fleet(a=limits(least=0, gpus=1), b=limits(least=0, gpus=1), c=limits(least=0, gpus=1))
    turns = [dict(fleet.run(1, a=5, b=5, c=5)) for _ in range(1200)]
    assert all(sum(turn[name] for turn in turns) > 240 for name in "abc")
    assert sum(replicas == 0 for _, replicas, _ in fleet.changes) <= 10


def test_gaps_are_closed_for_a_replica_that_fits_only_on_paper():
    fleet = Fleet(gpus=2, small=limits(), big=limits(least=0, gpus=1))
    assert fleet.run(30, small=40) == {"small": 4, "big": 0}
    fleet.has_no_place = lambda name: name == "big" and fleet.running["small"] > 2
    assert fleet.run(15, small=40, big=1) == {"small": 4, "big": 0}
    assert fleet.run(30, small=40, big=1) == {"small": 4, "big": 1}


def test_no_more_is_taken_while_a_stopped_replica_finishes_its_requests():
    fleet = Fleet(busy=limits(), waking=limits(least=0))
    fleet.run(30, busy=100)
    fleet.draining, fleet.has_no_place = {"busy": 1}, lambda name: True
    assert fleet.run(100, busy=100, waking=1) == {"busy": 3, "waking": 0}


def test_room_that_a_slow_drain_has_just_freed_gets_time_to_be_filled():
    fleet = Fleet(busy=limits(), waking=limits(least=0))
    fleet.run(30, busy=100)
    fleet.draining, fleet.has_no_place = {"busy": 1}, lambda name: True
    fleet.run(100, busy=100, waking=1)
    fleet.draining = {}
    assert fleet.run(15, busy=100, waking=1) == {"busy": 3, "waking": 0}
    assert fleet.run(10, busy=100, waking=1) == {"busy": 2, "waking": 0}  # so it was not enough


def test_latency_adds_a_replica_and_keeps_it():
    fleet = Fleet(a=limits(latency_target_ms=100))
    fleet.latency_ms = lambda per_replica: 300 if per_replica > 5 else 20
    assert fleet.run(500, a=8) == {"a": 2}
    assert len(fleet.changes) == 1
    assert fleet.changes[0][2].startswith("latency 300 ms is over 100 ms")


def test_a_request_that_is_slow_alone_adds_nothing():
    fleet = Fleet(a=limits(latency_target_ms=100))
    fleet.latency_ms = lambda per_replica: 900
    assert fleet.run(300, a=1) == {"a": 1}


def test_noise_around_a_threshold_does_not_flap():
    rng = random.Random(0)
    fleet = Fleet(a=limits(), b=limits())
    for _ in range(200):
        fleet.run(5, a=rng.uniform(17, 23), b=rng.uniform(17, 23))
    assert len(fleet.changes) <= 3


def test_random_load_never_breaks_a_bound_or_overbooks():
    rng = random.Random(1)
    for _ in range(15):
        models = {
            name: limits(rng.randint(0, 1), rng.randint(1, 9), rng.choice([0.125, 0.25, 0.5]))
            for name in "abcd"
        }
        fleet = Fleet(2, **{n: replace(t, priority=rng.randint(0, 2)) for n, t in models.items()})
        for _ in range(15):
            load = {name: rng.choice([0, 0, 1, 30, 400]) for name in models}
            for _ in range(rng.randint(1, 30)):
                fleet.run(1, **load)
                assert sum(models[n].takes["gpus"] * c for n, c in fleet.targets.items()) <= 2
                for name, count in fleet.running.items():
                    floor = max(models[name].min_replicas, load[name] > 0)
                    assert floor <= count <= models[name].max_replicas


def test_background_work_fills_free_room_and_gives_it_back_at_once():
    fleet = Fleet(batch=limits(least=0, priority=9), live=limits(least=0))
    assert fleet.run(30, live=100) == {"batch": 0, "live": 4}
    fleet.background = {"batch": 100}
    assert fleet.run(600, live=100) == {"batch": 0, "live": 4}
    assert fleet.run(100) == {"batch": 4, "live": 0}
    assert ("batch", 1, "100.0 background requests, in free room") in fleet.changes
    assert fleet.run(1, live=1) == {"batch": 3, "live": 1}
    assert ("batch", 3, "its background work made way for live requests") in fleet.changes
    assert fleet.run(4, live=100) == {"batch": 0, "live": 4}
    fleet.background = {}
    assert fleet.run(100) == {"batch": 0, "live": 0}


def test_replicas_for_background_work_outlast_a_pause_in_it():
    fleet = Fleet(batch=limits(least=0))
    for _ in range(5):
        fleet.background = {"batch": 15}
        fleet.run(20)
        fleet.background = {}
        assert fleet.run(20) == {"batch": 2}
    assert fleet.run(60) == {"batch": 0} and len(fleet.changes) <= 4


def test_background_replicas_go_before_anyone_is_squeezed_for_a_gap():
    fleet = Fleet(gpus=2, batch=limits(least=0), small=limits(), big=limits(least=0, gpus=1))
    fleet.background = {"batch": 20}
    assert fleet.run(90, small=20) == {"batch": 2, "small": 2, "big": 0}
    fleet.has_no_place = lambda name: name == "big" and fleet.running["batch"] > 0
    assert fleet.run(19, small=20, big=1)["big"] == 1
    assert all(replicas == 2 for name, replicas, _ in fleet.changes if name == "small")


def test_under_random_load_background_work_costs_no_model_a_replica():
    rng = random.Random(2)
    for _ in range(10):
        models = {
            name: limits(rng.randint(0, 1), rng.randint(1, 9), rng.choice([0.125, 0.25, 0.5]))
            for name in "abc"
        }
        batches = {name: limits(0, 9, rng.choice([0.125, 0.5]), priority=9) for name in "xy"}
        without, beside = Fleet(2, **models), Fleet(2, **models, **batches)
        without.run(90), beside.run(90)  # a new model is taken to have been in use
        for _ in range(10):
            load = {name: rng.choice([0, 0, 1, 30, 400]) for name in models}
            beside.background = {name: rng.choice([0, 5, 500]) for name in batches}
            for _ in range(rng.randint(1, 90)):
                assert without.run(1, **load).items() <= beside.run(1, **load).items()
                takes = (beside.limits[n].takes["gpus"] * c for n, c in beside.targets.items())
                assert sum(takes) <= 2


def test_the_simulation_serves_steady_load_on_time():
    cluster = autoscaling.make_cluster(4)
    plan = plan_sized(autoscaling.make_models(cluster, [1] * 4), cluster)
    arrivals = np.full((300, 4), 30.0)

    def attainment(policy):
        replicas = Replicas(plan, dict.fromkeys(plan.models, 30.0))
        return simulate(plan, replicas, arrivals, policy, warm_up_steps=150).attainment

    for policy in (autoscaling.fleet_policy(plan, 4), autoscaling.ray_default_policy(plan)):
        assert attainment(policy) > 0.99
    assert attainment(lambda now, _: dict.fromkeys(now, 1)) < 0.1


def test_simulated_sleepers_that_are_busy_in_turn_are_on_time():
    cluster = autoscaling.make_cluster(4)
    models = autoscaling.make_models(cluster, [1] * 40, sleeps=True)
    plan = plan_sized(models, cluster)
    weights_bytes = {model.name: model.shape.stored_bytes for model in models}
    replicas = SleepingReplicas(plan, dict.fromkeys(plan.models, 0.0), weights_bytes)
    arrivals = np.repeat(np.eye(40), 5, axis=0)
    outcome = simulate(plan, replicas, arrivals, lambda now, _: dict.fromkeys(now, 1), 0)
    assert outcome.attainment > 0.99
    assert outcome.mean_gpus < 2
