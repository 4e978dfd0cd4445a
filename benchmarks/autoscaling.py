"""A simulation: the fleet with and without sleep, Ray's policy and a fixed split, on one trace.

    python -m benchmarks.autoscaling [--traces FOLDER] [--only TRACE] [--seeds N]

The planner, both policies and the ledger are the real code, and the cluster is `simulated_cluster`.
The fixed split is chosen with hindsight: it knows the whole trace and never waits for a start. With
sleep, each model's `replicas.min` covers its peak, which is hindsight too.
"""

import argparse
from collections.abc import Mapping
from pathlib import Path
from types import SimpleNamespace
from typing import Any
from unittest.mock import patch

import numpy as np
from ray.serve import autoscaling_policy as ray_policy
from ray.serve.config import AutoscalingConfig

from benchmarks import traces
from benchmarks.simulated_cluster import (
    FULL_SERVICE_S,
    STEP_S,
    Floats,
    Policy,
    Queues,
    Replicas,
    simulate,
)
from benchmarks.simulated_sleep import SLEEP_AFTER_S, SleepingReplicas
from benchmarks.traces import WARM_UP_STEPS
from deployments.protocol.specs import ChatSpec
from deployments.sizing.model_shape import from_config
from deployments.sizing.shares import PlanError
from serve_app.autoscaling.arbitration import decide
from serve_app.autoscaling.demand import DemandHistory, LoadSample, ScalingLimits, Timing
from serve_app.planning.model_needs import SizedModel, size_model
from serve_app.planning.nodes import Cluster, Node
from serve_app.planning.plan import Plan
from serve_app.planning.planner import plan_sized

# A trace, its models, and GPUs of 80 GiB.
FLEETS = (("spiky", 16, 8), ("production", 96, 32), ("bursty", 16, 8), ("steady", 16, 8))
MEAN_LOAD = 0.45  # of what the cluster could serve, in a synthetic trace
# Hidden size, layers, KV heads and seconds to start, for about 0.5, 1.5, 3 and 8 billion weights.
SHAPES = ((1024, 24, 2, 20), (2048, 22, 2, 30), (2560, 32, 4, 45), (4096, 32, 8, 90))


def make_cluster(gpus: int) -> Cluster:
    return Cluster((Node(64, 1 << 40, 4, 80 << 30),) * (gpus // 4))


def make_models(cluster: Cluster, minimums: list[int], sleeps: bool = False) -> list[SizedModel]:
    sized = []
    for index, least in enumerate(minimums):
        hidden, layers, kv_heads, _ = SHAPES[index % len(SHAPES)]
        config = {
            "model_type": "llama",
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
        spec = ChatSpec(
            source="simulated",
            backend="transformers",
            device="cuda",
            max_context=8192,
            max_concurrency=64,
            latency_target_ms=STEP_S * 1000,
            replicas={"min": least},
            sleep_after_s=SLEEP_AFTER_S if sleeps else None,
        )
        sized.append(size_model(f"model-{index}", spec, from_config(config), cluster))
    return sized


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


def fixed_split_curve(
    shares: Floats, concurrency: Floats, arrivals: Floats
) -> tuple[Floats, Floats]:
    """GPUs and attainment of ever larger fixed splits. Each replica goes where it helps most."""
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


def compare(kind: str, count: int, gpus: int, seed: int, folder: Path) -> list[float]:
    cluster = make_cluster(gpus)
    models = make_models(cluster, [1] * count)
    start_s = {model.name: SHAPES[i % len(SHAPES)][3] for i, model in enumerate(models)}
    shares = np.array([model.gpus_needed(80 << 30, 1 << 40) for model in models])
    concurrency = np.array([model.wanted[0].max_concurrency for model in models])
    if kind == "production":
        arrivals = traces.production(folder, count, seed)
    else:
        arrivals = traces.synthetic(
            kind, shares * FULL_SERVICE_S / concurrency, MEAN_LOAD * gpus, seed
        )

    try:
        plan = plan_sized(models, cluster)
    except PlanError:  # without sleep, the models fit only if they scale to zero
        plan = plan_sized(make_models(cluster, [0] * count), cluster)
    awake, rays = (
        simulate(plan, Replicas(plan, start_s), arrivals, policy, WARM_UP_STEPS)
        for policy in (fleet_policy(plan, gpus), ray_default_policy(plan))
    )

    queues, peaks = Queues((count,)), np.zeros(count)
    for arriving in arrivals:
        queues.step(arriving, np.maximum(queues.running + arriving, concurrency))
        peaks = np.maximum(peaks, queues.running)
    minimums = np.maximum(np.ceil(peaks / concurrency), 1).astype(int).tolist()
    plan = plan_sized(make_models(cluster, minimums, sleeps=True), cluster)
    replicas = Replicas(plan, start_s)
    if any(model.claim for model in plan.models.values()):
        weights_bytes = {model.name: model.shape.stored_bytes for model in models}
        replicas = SleepingReplicas(plan, start_s, weights_bytes)
    ours = simulate(plan, replicas, arrivals, fleet_policy(plan, gpus), WARM_UP_STEPS)

    fixed_gpus, fixed_attainment = fixed_split_curve(shares, concurrency, arrivals)
    return [
        ours.attainment,
        awake.attainment,
        rays.attainment,
        float(np.interp(gpus, fixed_gpus, fixed_attainment, left=np.nan)),
        float(np.interp(ours.attainment - 1e-9, fixed_attainment, fixed_gpus)) / gpus,
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--traces", type=Path, help="a folder with ServeGen's rates and burstiness")
    parser.add_argument("--only", help="the name of one trace")
    parser.add_argument("--seeds", type=int, default=1, help="runs to average over")
    options = parser.parse_args()
    print(
        "| Trace | Models on GPUs | On time: with sleep | Without | Ray's policy | Fixed split "
        "| GPUs that a fixed split needs to match sleep |\n" + "|---" * 7 + "|"
    )
    for kind, count, gpus in FLEETS:
        if options.only not in (None, kind) or (kind == "production" and not options.traces):
            continue
        runs = [compare(kind, count, gpus, seed, options.traces) for seed in range(options.seeds)]
        *on_time, ratio = np.mean(runs, axis=0)
        cells = ("does not fit" if np.isnan(each) else f"{each:.1%}" for each in on_time)
        print(f"| {kind} | {count} on {gpus} | {' | '.join(cells)} | {ratio:.2f}× |", flush=True)


if __name__ == "__main__":
    main()
