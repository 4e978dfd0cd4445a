"""Samples the memory of a cluster's processes, and tells a leak from a pool that fills.

    python -m benchmarks.memory_trend SAMPLES.csv    judges a saved soak again

The figure is a process's resident anonymous memory. Unlike its PSS, that does not change when
another process starts or stops sharing its files, or when it copies a page that it was forked with.
"""

import csv
import statistics
import sys
from collections import defaultdict
from collections.abc import Iterable
from contextlib import suppress
from itertools import pairwise
from pathlib import Path
from typing import NamedTuple

import psutil

MAX_GROWTH_MB = 15  # of one process, while it is judged
MAX_TOTAL_GROWTH_MB = 100
OWN_WARM_UP_S = 120  # of a process that starts late, such as a replacement
WINDOWS = 6
_LEAST_SAMPLES = 3 * WINDOWS


class Sample(NamedTuple):
    at_s: float  # since the end of the warm-up
    name: str
    pid: int
    memory_mb: float


class Trend(NamedTuple):
    name: str
    pid: int
    span_s: float
    floors_mb: list[float]  # the least memory in each window
    growth_mb: float  # over the span, at the rate that it keeps up


def take_samples(at_s: float) -> list[Sample]:
    """One of each process that descends from this one."""
    samples = []
    for process in psutil.Process().children(recursive=True):
        with suppress(psutil.Error):
            memory = process.memory_info()
            if memory_mb := round((memory.rss - memory.shared) / 1e6, 2):  # a zombie has none
                samples.append(Sample(round(at_s, 1), _name(process), process.pid, memory_mb))
    return samples


def trends(samples: Iterable[Sample]) -> list[Trend]:
    """Of each process that lived long enough after its warm-up, the steepest first."""
    lives = defaultdict(list)
    for sample in sorted(samples):
        lives[sample.name, sample.pid].append(sample)
    found = []
    for (name, pid), life in lives.items():
        warm = [each for each in life if each.at_s >= max(0, life[0].at_s + OWN_WARM_UP_S)]
        if len(warm) >= _LEAST_SAMPLES:
            edges = [len(warm) * window // WINDOWS for window in range(WINDOWS + 1)]
            floors = [min(each.memory_mb for each in warm[a:b]) for a, b in pairwise(edges)]
            found.append(Trend(name, pid, warm[-1].at_s - warm[0].at_s, floors, _growth_mb(floors)))
    return sorted(found, key=lambda trend: -trend.growth_mb)


def faults(found: list[Trend]) -> list[str]:
    if not found:
        return ["no process lived long enough to be judged"]
    leaks = [
        f"{trend.name} keeps growing: {trend.growth_mb:.0f} MB in {trend.span_s / 60:.0f} minutes"
        for trend in found
        if trend.growth_mb > MAX_GROWTH_MB
    ]
    if (total_mb := sum(trend.growth_mb for trend in found)) > MAX_TOTAL_GROWTH_MB:
        leaks.append(f"the processes together keep growing: {total_mb:.0f} MB")
    return leaks


def table(found: list[Trend]) -> str:
    rows = (
        f"{trend.name[:40]:40} {trend.span_s / 60:7.1f} {trend.growth_mb:9.1f}  "
        + " ".join(f"{floor:7.1f}" for floor in trend.floors_mb)
        for trend in found
    )
    return "\n".join([f"{'process':40} minutes growth_mb  least MB in each window", *rows])


def _growth_mb(floors_mb: list[float]) -> float:
    """A leak rises in most windows, overall, and still at the end.

    A burst's step rises in few, a sawtooth not overall, and a pool that has filled not at the end.
    """
    rises = [later - earlier for earlier, later in pairwise(floors_mb)]
    rate = min(statistics.median(rises), statistics.mean(rises), statistics.mean(rises[-2:]))
    return max(0, rate * WINDOWS)


def _name(process: psutil.Process) -> str:
    """Ray's title for it, or else its program, module or script."""
    words = " ".join(process.cmdline()).split()
    if words and words[0].startswith("ray"):
        return words[0].partition(".")[0]  # without the method that is running
    if not process.name().startswith("python"):
        return process.name()
    if "-c" in words:
        return "python -c"
    return next((Path(word).name for word in words[1:] if not word.startswith("-")), "python")


def main() -> None:
    with Path(sys.argv[1]).open(newline="") as file:
        _, *rows = csv.reader(file)
    found = trends(Sample(float(at_s), name, int(pid), float(mb)) for at_s, name, pid, mb in rows)
    print(table(found))
    sys.exit("\n".join(faults(found)) or None)


if __name__ == "__main__":
    main()
