"""Arrivals for the simulation, as [steps, models]: synthetic, or from ServeGen's traces."""

from pathlib import Path

import numpy as np

from benchmarks.simulated_cluster import STEP_S, Floats

WARM_UP_STEPS = int(600 / STEP_S)
_STEPS = WARM_UP_STEPS + int(7200 / STEP_S)
# The mean length of a burst in seconds, the part of the time spent in bursts, and their height.
SYNTHETIC = {"bursty": (600, 0.15, 8.0), "spiky": (60, 0.15, 8.0), "steady": (600, 0.15, 1.0)}
_ROW_S = 600
_ROWS_APART = 42  # seven hours, so that a week gives 24 rows, each at another hour of the day


def synthetic(kind: str, gpu_seconds: Floats, mean_gpus: float, seed: int) -> Floats:
    """Popularity that drifts over the hour, times bursts. `gpu_seconds` is a request's cost."""
    random = np.random.default_rng(seed)
    burst_s, bursting, height = SYNTHETIC[kind]
    count = len(gpu_seconds)
    hours = np.arange(_STEPS)[:, None] * STEP_S / 3600
    swing = 0.0 if kind == "steady" else 0.6
    rate = random.lognormal(0, 0.5, count) * (
        1 + swing * np.sin(2 * np.pi * (hours + random.random(count)))
    )
    in_burst, level = random.random(count) < bursting, np.ones(count)
    for step in range(_STEPS):
        lasts_s = np.where(in_burst, burst_s, burst_s * (1 - bursting) / bursting)
        in_burst ^= random.random(count) < STEP_S / lasts_s
        level += (np.where(in_burst, height, 1) - level) * STEP_S / (burst_s / 10)
        rate[step] *= level
    rate *= mean_gpus / (rate * gpu_seconds).sum(axis=1).mean()
    return random.poisson(rate * STEP_S).astype(float)


def production(folder: Path, count: int, seed: int) -> Floats:
    """`count` clients at random, at their own rates and burstiness. The first row also warms up."""
    random = np.random.default_rng(seed)
    rates, variations = (
        np.nan_to_num(np.genfromtxt(folder / name, delimiter=",", skip_header=1))[::_ROWS_APART, 1:]
        for name in ("servegen-rates.csv", "servegen-burstiness.csv")
    )
    clients = random.choice(rates.shape[1], count, replace=False)
    rows = np.repeat([0, *range(len(rates))], int(_ROW_S / STEP_S))
    mean = rates[rows][:, clients] * STEP_S
    # A count's variance is its mean times the square of the gaps' coefficient of variation.
    excess = np.maximum(variations[rows][:, clients] ** 2 - 1, 1e-6)
    return random.poisson(random.gamma(mean / excess, excess)).astype(float)
