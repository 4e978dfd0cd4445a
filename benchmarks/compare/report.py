"""Prints the results as Markdown tables, and draws their chart.

python -m benchmarks.compare.report [--results PATH] [--chart PATH]
"""

import argparse
import json
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from benchmarks.compare.targets import ROWS, Results, find, judge, why_unmeasured

RESULTS = Path(__file__).parents[1] / "results.json"
CHART = Path(__file__).parents[2] / "docs/images/performance.png"

SMOL_PARAMETERS = 134_515_008
# Its weights are exact in bfloat16, so the default backend stores them so and computes in float32.
SMOL_WEIGHT_BYTES = 2 * SMOL_PARAMETERS
DEFAULT_FLEET_LIMIT_BYTES = 8e9
POOL_MEMORY_TARGET = 0.25
_STREAMS = (1, 4, 16, 64)

Table = Iterator[Sequence[object]]  # the header first


def ratios(results: Results) -> Table:
    yield "Work", "Against", "Fleetserve", "Theirs", "Ratio", "Without speculation", "Target", "Met"
    for row in ROWS:
        target = _times(row.target)
        if (outcome := judge(results, row)) is None:
            yield row.work, row.against, "-", "-", why_unmeasured(results, row), "-", target, "-"
            continue
        show = _first_token if row.by_first_token else _rate
        met = "-" if row.target is None else _yes(outcome.ratio >= row.target)
        both = _times(outcome.ratio), _times(outcome.ratio_without_speculation)
        ours = show(outcome.ours) + (f", as `{outcome.model}`" if len(row.ours) > 1 else "")
        yield row.work, row.against, ours, show(outcome.theirs), *both, target, met


def memory_targets(results: Results) -> Table:
    yield "Peak memory", "Measured", "Target", "Met"
    servers = results["servers"]
    default = servers.get("fleetserve-default", {})
    workloads = [each for model in default.get("models", {}).values() for each in model.values()]
    if workloads and not any("error" in each for each in workloads):
        size, limit = default["memory_bytes"], DEFAULT_FLEET_LIMIT_BYTES
        yield "The default fleet, under load", _gb(size), f"under {_gb(limit)}", _yes(size < limit)
    if find(results, "fleetserve/action", "actions") and find(results, "llama-pool-20", "actions"):
        fleet, pool = servers["fleetserve"], servers["llama-pool-20"]["memory_bytes"]
        replica = fleet["replica_memory_bytes"]["action"]
        overhead = fleet["memory_bytes"] - sum(fleet["replica_memory_bytes"].values())
        yield "Ray, the ingress and the launcher", _gb(overhead), "-", "-"
        yield "20 Llama processes", _gb(pool), "-", "-"
        for name, size in (
            ("The action replica", replica),
            ("The same, with Ray", replica + overhead),
        ):
            measured = f"{_gb(size)}, {_times(size / pool)} the 20"
            met = _yes(size / pool <= POOL_MEMORY_TARGET)
            yield name, measured, _times(POOL_MEMORY_TARGET), met


def scaling(results: Results) -> Table:
    """A step reads each weight once, and does two operations with it for each token.

    The ceiling counts neither prompts nor attention, nor what speculation saves.
    """
    yield "Streams", "Chat, fp32", "Ceiling", "Set by", "Reached"
    machine = results.get("machine")
    for streams in _STREAMS:
        if machine and (figures := find(results, "fleetserve/chat", f"chat-{streams}")):
            ceiling, cause = min(
                (streams * machine["memory_read_bytes_per_s"] / SMOL_WEIGHT_BYTES, "memory"),
                (machine["float32_flops"] / (2 * SMOL_PARAMETERS), "arithmetic"),
            )
            reached = figures["rate_per_s"]["median"] / ceiling
            yield streams, _rate(figures), f"{ceiling:.0f} tokens/s", cause, f"{reached:.0%}"


def latencies(results: Results) -> Table:
    yield "Server", "Model", "Work", "Rate", "First token, ms", "Between, ms", "Request, ms"
    for server, entry in results["servers"].items():
        for model, workloads in entry.get("models", {}).items():
            for name, figures in workloads.items():
                if "error" in figures:
                    yield server, model, name, "failed", "-", "-", "-"
                    continue
                times = (
                    figures[f"{key}_ms"] for key in ("first_token", "between_tokens", "latency")
                )
                cells = ("{p50:.0f} / {p99:.0f}".format(**each) if each else "-" for each in times)
                yield server, model, name, _rate(figures), *cells


def footprints(results: Results) -> Table:
    yield "Server", "Start-up", "Peak memory", "Of which replicas", "Machine just before", "Stolen"
    for server, entry in results["servers"].items():
        if "memory_bytes" not in entry:
            yield server, "missing" if "missing" in entry else "failed", "-", "-", "-", "-"
            continue
        replicas = entry.get("replica_memory_bytes", {})
        parts = ", ".join(f"{name} {_gb(size)}" for name, size in replicas.items())
        startup, flops = f"{entry['startup_s']:.0f} s", entry.get("float32_flops")
        speed = f"{flops / 1e9:.0f} GFLOP/s" if flops else "-"
        stolen = f"{entry.get('stolen_percent', 0):.0f}%"  # by the host of a virtual machine
        yield server, startup, _gb(entry["memory_bytes"]), parts or "-", speed, stolen


def hardware(results: Results) -> str:
    if not (machine := results.get("machine")):
        return "The machine was not measured."
    return (
        f"{machine['cores']} cores of {machine['cpu']} ({machine['instructions']}): memory reads "
        f"at {machine['memory_read_bytes_per_s'] / 1e9:.0f} GB/s, and float32 products run at "
        f"{machine['float32_flops'] / 1e9:.0f} GFLOP/s."
    )


def markdown(results: Results) -> str:
    blocks = [hardware(results), "Rates are the median (and range) of rounds. Times are p50 / p99."]
    for table in (ratios, memory_targets, scaling, latencies, footprints):
        header, *rows = table(results)
        lines = (header, ["---"] * len(header), *rows)
        blocks.append("\n".join(f"| {' | '.join(map(str, line))} |" for line in lines))
    return "\n\n".join(blocks)


def draw(results: Results, path: Path) -> None:
    from matplotlib.figure import Figure

    judged = [(row, outcome) for row in ROWS if (outcome := judge(results, row))]
    figure = Figure(figsize=(10, 1.6 + 0.42 * len(judged)), layout="constrained")
    axes = figure.subplots()
    for y, (row, outcome) in enumerate(judged):
        ratio, plain = outcome.ratio, outcome.ratio_without_speculation
        met = ratio >= (row.target or 1)
        colour, label = ("#3b7dd8", "Met") if met else ("#e08a2e", "Missed")
        axes.barh(y, ratio - 1, left=1, height=0.6, color=colour, label=label)
        axes.text(1.01, y, _times(ratio), va="center", transform=axes.get_yaxis_transform())
        if row.target:
            axes.plot(row.target, y, "k|", markersize=18, markeredgewidth=2, label="Target")
        if plain:
            axes.plot(plain, y, "ko", markerfacecolor="white", label="Without speculation")
    axes.axvline(1, color="grey", linewidth=0.8)
    axes.set_xscale("log", base=2)
    axes.xaxis.set_major_formatter("{x:g}×")
    axes.set_yticks(range(len(judged)), [f"{r.work}\n{r.against}" for r, _ in judged], fontsize=8)
    axes.invert_yaxis()
    axes.spines[["top", "right"]].set_visible(False)
    axes.set_xlabel(hardware(results), fontsize=8)
    axes.set_title("Fleetserve's speed as a multiple of each rival's")
    legend = dict(zip(*reversed(axes.get_legend_handles_labels()), strict=True))
    figure.legend(legend.values(), legend, loc="outside lower center", ncols=4, frameon=False)
    path.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(path, dpi=110)


def _rate(figures: Mapping[str, Any]) -> str:
    rate = figures["rate_per_s"]
    digits = int(rate["median"] < 100)
    median, least, most = (f"{rate[key]:.{digits}f}" for key in ("median", "min", "max"))
    spread = f"{least}–{most}" if figures["rounds"] > 1 else "one round"
    return f"{median} {figures['unit']}/s ({spread})"


def _first_token(figures: Mapping[str, Any]) -> str:
    return f"{figures['first_token_ms']['p50']:.0f} ms"


def _times(ratio: float | None) -> str:
    return "-" if ratio is None else f"{ratio:.2f}×"


def _gb(size_bytes: float) -> str:
    return f"{size_bytes / 1e9:.2f} GB"


def _yes(met: bool) -> str:
    return "yes" if met else "**no**"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--results", type=Path, default=RESULTS)
    parser.add_argument("--chart", type=Path, default=CHART)
    options = parser.parse_args()
    if not options.results.exists():
        parser.error(f"there is no {options.results}. Run `python -m benchmarks.compare` first")
    results = json.loads(options.results.read_text())
    print(markdown(results))
    draw(results, options.chart)


if __name__ == "__main__":
    main()
