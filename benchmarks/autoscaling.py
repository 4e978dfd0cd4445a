"""A simulation: the fleet's policy, Ray's default policy and a fixed split, on the same traces.

    python -m benchmarks.autoscaling [--seeds N]

The planner and both policies are the real code. The cluster is `simulated_cluster`, and the traces
are synthetic. The fixed split is chosen with hindsight: it knows the whole trace and never waits
for a start. It gets the fewest GPUs with which it matches the attainment of the fleet's policy.
"""

import argparse
from collections.abc import Mapping
from types import SimpleNamespace
from typing import Any
from unittest.mock import patch

import numpy as np
from ray.serve import autoscaling_policy as ray_policy
from ray.serve.config import AutoscalingConfig

from benchmarks.simulated_cluster import FULL_SERVICE_S, STEP_S, Floats, Policy, Queues, simulate
from deployments.sizing.model_shape import from_config
from deployments.specs import ChatSpec
from serve_app.autoscaling.arbitration import decide
from serve_app.autoscaling.demand import DemandHistory, LoadSample, ScalingLimits, Timing
from serve_app.planning.model_needs import size_model
from serve_app.planning.nodes import Cluster, Node
from serve_app.planning.plan import Plan
from serve_app.planning.planner import plan_sized

FLEETS = ((4, 1), (16, 8), (100, 64))  # models, GPUs of 80 GiB
WARM_UP_STEPS = int(600 / STEP_S)
STEPS = WARM_UP_STEPS + int(7200 / STEP_S)
MEAN_LOAD = 0.45  # of what the cluster could serve
# Hidden size, layers, KV heads and seconds to start, for about 0.5, 1.5, 3 and 8 billion weights.
SHAPES = ((1024, 24, 2, 20), (2048, 22, 2, 30), (2560, 32, 4, 45), (4096, 32, 8, 90))
# The mean length of a burst in seconds, the part of the time spent in bursts, and their height.
TRACES = {"bursty": (600, 0.15, 8.0), "spiky": (60, 0.15, 8.0), "steady": (600, 0.15, 1.0)}


def make_fleet(num_models: int, gpus: int) -> tuple[Plan, dict[str, float]]:
    per_node = min(gpus, 8)
    cluster = Cluster(
        (Node(16 * per_node, per_node << 37, per_node, 80 << 30),) * (gpus // per_node)
    )
    spec = ChatSpec(source="simulated", max_context=8192, latency_target_ms=STEP_S * 1000)
    shapes = SHAPES if gpus > 1 else SHAPES[:2]
    sized, start_s = [], {}
    for index in range(num_models):
        hidden, layers, kv_heads, seconds = shapes[index % len(shapes)]
        config = {
            "hidden_size": hidden,
            "intermediate_size": int(3.5 * hidden),
            "num_hidden_layers": layers,
            "num_attention_heads": hidden // 128,
            "num_key_value_heads": kv_heads,
            "vocab_size": 128_000,
            "max_position_embeddings": 8192,
            "rope_theta": 500_000,
            "dtype": "bfloat16",
        }
        sized.append(size_model(f"model-{index}", spec, from_config(config), cluster))
        start_s[sized[-1].name] = float(seconds)
    return plan_sized(sized, cluster), start_s


def make_trace(plan: Plan, gpus: int, kind: str, seed: int) -> Floats:
    """Arrivals [steps, models]: popularity that drifts over the hour, times bursts."""
    random = np.random.default_rng(seed)
    burst_s, bursting, height = TRACES[kind]
    count = len(plan.models)
    hours = np.arange(STEPS)[:, None] * STEP_S / 3600
    swing = 0.0 if kind == "steady" else 0.6
    rate = random.lognormal(0, 0.5, count) * (
        1 + swing * np.sin(2 * np.pi * (hours + random.random(count)))
    )
    in_burst, level = random.random(count) < bursting, np.ones(count)
    for step in range(STEPS):
        lasts_s = np.where(in_burst, burst_s, burst_s * (1 - bursting) / bursting)
        in_burst ^= random.random(count) < STEP_S / lasts_s
        level += (np.where(in_burst, height, 1) - level) * STEP_S / (burst_s / 10)
        rate[step] *= level
    models = plan.models.values()
    gpu_seconds = np.array([m.num_gpus * FULL_SERVICE_S / m.share.max_concurrency for m in models])
    rate *= MEAN_LOAD * gpus / (rate * gpu_seconds).sum(axis=1).mean()
    return random.poisson(rate * STEP_S).astype(float)


def fleet_policy(plan: Plan, gpus: int) -> Policy:
    limits = {
        name: ScalingLimits(
            model.min_replicas,
            model.max_replicas,
            model.target_ongoing_requests,
            latency_target_ms=model.latency_target_ms,
            takes={"gpus": model.num_gpus},
        )
        for name, model in plan.models.items()
    }
    histories: dict[str, DemandHistory] = {}
    timing = Timing()

    def policy(samples: Mapping[str, LoadSample], now: float) -> dict[str, int]:
        decisions, latest = decide(limits, {"gpus": gpus}, samples, histories, now, timing)
        histories.update(latest)
        return {name: decision.replicas for name, decision in decisions.items()}

    return policy


def ray_default_policy(plan: Plan) -> Policy:
    """Ray's policy with the plan's bounds and delays: what runs without `autoscaling_policy`."""
    scale = ray_policy._apply_autoscaling_config(ray_policy.default_autoscaling_policy)
    configs = {
        name: AutoscalingConfig.model_construct(**model.autoscaling_config())
        for name, model in plan.models.items()
    }
    states: dict[str, dict[str, Any]] = {name: {} for name in configs}

    def policy(samples: Mapping[str, LoadSample], now: float) -> dict[str, int]:
        targets = {}
        with patch.object(ray_policy, "time", SimpleNamespace(time=lambda: now)):
            for name, sample in samples.items():
                config = configs[name]
                context: Any = SimpleNamespace(
                    current_num_replicas=sample.running,
                    target_num_replicas=sample.target,
                    total_num_requests=sample.ongoing,
                    policy_state=states[name],
                    config=config,
                )
                target, states[name] = scale(context)
                targets[name] = min(max(target, config.min_replicas), config.max_replicas)
        return targets

    return policy


def fixed_split_curve(plan: Plan, arrivals: Floats) -> tuple[Floats, Floats]:
    """GPUs and attainment of ever larger fixed splits. Each replica goes where it helps most."""
    concurrency = np.array([model.share.max_concurrency for model in plan.models.values()])
    shares = np.array([model.num_gpus for model in plan.models.values()])
    most = int((arrivals.max(axis=0) * FULL_SERVICE_S / STEP_S / concurrency).max()) + 2
    slots = np.arange(1.0, most + 1)[:, None] * concurrency
    queues = Queues(slots.shape)
    for step, arriving in enumerate(arrivals):
        if step == WARM_UP_STEPS:
            queues.on_time[:] = 0
        queues.step(arriving, slots)
    served = queues.on_time / arrivals[WARM_UP_STEPS:].sum()  # [replicas - 1, models]
    extra, models = np.zeros(len(shares), int), np.arange(len(shares))
    points = [(shares.sum(), served[0].sum())]
    while (extra < most - 1).any():
        # One replica more may not help where several do, so look at every larger count.
        added = np.arange(most)[:, None] - extra
        gain = np.where(
            added > 0, (served - served[extra, models]) / (np.maximum(added, 1) * shares), -1
        )
        count, model = np.unravel_index(gain.argmax(), gain.shape)
        extra[model] = count
        points.append(((extra + 1) @ shares, served[extra, models].sum()))
    gpus, attainment = np.array(points).T
    return gpus, attainment


def compare(num_models: int, gpus: int, kind: str, seed: int) -> list[float]:
    plan, start_s = make_fleet(num_models, gpus)
    arrivals = make_trace(plan, gpus, kind, seed)
    ours = simulate(plan, start_s, arrivals, fleet_policy(plan, gpus), WARM_UP_STEPS)
    rays = simulate(plan, start_s, arrivals, ray_default_policy(plan), WARM_UP_STEPS)
    fixed_gpus, fixed_attainment = fixed_split_curve(plan, arrivals)
    return [
        ours.attainment,
        rays.attainment,
        float(np.interp(gpus, fixed_gpus, fixed_attainment)),
        float(np.interp(ours.attainment - 1e-9, fixed_attainment, fixed_gpus)),
        ours.mean_gpus,
        ours.starts,
        rays.starts,
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=3, help="traces to average over")
    seeds = range(parser.parse_args().seeds)
    print(
        "| Trace | Models on GPUs | On time: Fleetserve | Ray's policy | Fixed split "
        "| GPUs that a fixed split needs to match | Mean GPUs in use "
        "| Replica starts: Fleetserve, Ray |\n" + "|---" * 8 + "|"
    )
    for kind in TRACES:
        for num_models, gpus in FLEETS if kind == "bursty" else FLEETS[1:2]:
            runs = np.array([compare(num_models, gpus, kind, seed) for seed in seeds])
            ours, rays, fixed, matching, in_use, our_starts, ray_starts = runs.mean(axis=0)
            ratios = runs[:, 3] / gpus
            print(
                f"| {kind} | {num_models} on {gpus} | {ours:.1%} | {rays:.1%} | {fixed:.1%} "
                f"| {matching / gpus:.2f}× ({ratios.min():.2f} to {ratios.max():.2f}) "
                f"| {in_use:.1f} | {our_starts:.0f}, {ray_starts:.0f} |",
                flush=True,
            )


if __name__ == "__main__":
    main()
