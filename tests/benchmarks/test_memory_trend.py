"""The soak's judgement, on made-up processes: a leak fails, and what levels off passes."""

import math
import random
import subprocess
import sys

import pytest

from benchmarks.memory_trend import Sample, faults, take_samples, trends


def life(memory_mb, first=-4, last=30, pid=1):
    """Samples of `memory_mb(minute)`, with noise, from minute `first` to minute `last`."""
    rng = random.Random(pid)
    return [
        Sample(at_s, "replica", pid, 500 + memory_mb(at_s / 60) + rng.uniform(0, 2))
        for at_s in range(60 * first, 60 * last, 10)
    ]


@pytest.mark.parametrize(
    "samples",
    [
        pytest.param(life(lambda m: 0.7 * m), id="steady"),
        pytest.param(life(lambda m: 4 * (m // 4)), id="in steps"),
        pytest.param(life(lambda m: m + 10 * (m % 3)), id="under a sawtooth"),
        pytest.param(life(lambda m: m + 300 * min(m, 5)), id="after a pool"),
        pytest.param(life(lambda m: 2 * max(0, m - 12)), id="late"),
        pytest.param(life(lambda m: 0) + life(lambda m: 2 * m, 15, pid=2), id="in a replacement"),
        pytest.param([s for n in range(20) for s in life(lambda m: m / 4, pid=n)], id="spread"),
        pytest.param(life(lambda m: 0, last=1), id="nothing to judge"),
    ],
)
def test_a_leak_fails(samples):
    assert faults(trends(samples))


@pytest.mark.parametrize(
    "samples",
    [
        pytest.param(life(lambda m: 20 * min(m, 14)), id="a pool that fills"),
        pytest.param(life(lambda m: -130 * math.exp(-m / 4)), id="one that fills ever more slowly"),
        pytest.param(life(lambda m: 80 * (m > 9) + 80 * (m > 23)), id="two bursts"),
        pytest.param(life(lambda m: 10 * (m % 7)), id="a sawtooth"),
        pytest.param(
            life(lambda m: 0, last=12) + life(lambda m: 400 * min(m - 12, 2), 12, pid=2),
            id="a larger replacement",
        ),
    ],
)
def test_what_levels_off_passes(samples):
    assert faults(trends(samples)) == []


@pytest.mark.skipif(sys.platform != "linux", reason="reads anonymous memory as Linux counts it")
def test_a_childs_memory_is_sampled():
    script = "held = b'1' * 10**8; print(flush=True); input()"
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", script], **pipes) as child:
        child.stdout.readline()
        (sample,) = (each for each in take_samples(0) if each.pid == child.pid)
        child.communicate(b"\n")
    assert 100 < sample.memory_mb < 150
