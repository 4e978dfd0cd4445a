"""Prints the results as Markdown tables, and draws their chart.

python -m benchmarks.compare.report [--results PATH] [--chart PATH]
"""

import argparse
import json
from collections.abc import Iterator, Sequence
from pathlib import Path

from benchmarks.compare.rows import ROWS, Figures, Outcome, Results, Row, judge, why_unmeasured
from benchmarks.compare.workloads import BOTS_20, BRIEF_1, SHORT_1, TEXTS_PER_REQUEST

RESULTS = Path(__file__).parents[1] / "results.json"
CHART = Path(__file__).parents[2] / "docs/images/performance.png"

Table = Iterator[Sequence[object]]  # the header first


def rates(results: Results) -> Table:
    yield "Work", "Load", "Against", "Fleetserve", "Theirs", "Ratio", "Target"
    for row in ROWS:
        target = f"{row.target:g}×" if row.target else "-"
        if outcome := judge(results, row):
            if row.target and outcome.ratio < row.target:
                target = f"{target}, **missed**"
            against, both = row.theirs[outcome.their_server], map(_rate, outcome[:2])
            yield row.title, _load(row, outcome), against, *both, f"{outcome.ratio:.2f}×", target
        else:
            yield row.title, row.workload.name, why_unmeasured(results, row), "-", "-", "-", target


def bandwidths(results: Results) -> Table:
    """A step of one stream reads the whole file once, and sends one chunk."""

    def read(server: str, model: str, figures: Figures) -> str:
        entry, pauses_ms = results["servers"][server], figures["between_tokens_ms"]
        if not pauses_ms or model not in entry.get("file_bytes", {}):
            return "-"
        bytes_per_s = entry["file_bytes"][model] / (pauses_ms["p50"] / 1000)
        share = bytes_per_s / entry["memory_read_bytes_per_s"]
        return f"{bytes_per_s / 1e9:.1f} GB/s ({share:.0%})"

    yield "Decoding one stream", "Weights read (of the memory bandwidth)", "Theirs"
    for row, outcome in _judged(results):
        if row.workload in (SHORT_1, BRIEF_1) and (ours := read(*row.ours, outcome.ours)) != "-":
            yield row.title, ours, read(outcome.their_server, row.their_model, outcome.theirs)


def latencies(results: Results) -> Table:
    yield "Work", "Load", "First token, ms", "Theirs", "Pause between chunks, ms", "Theirs"
    for row, outcome in _judged(results):
        is_peer = outcome.their_server != row.ours[0]
        if is_peer and outcome.theirs["first_token_ms"]:  # both stream
            times = (
                figures[key]
                for key in ("first_token_ms", "between_tokens_ms")
                for figures in (outcome.ours, outcome.theirs)
            )
            cells = ("{p50:.0f} / {p99:.0f}".format(**each) if each else "-" for each in times)
            yield row.title, _load(row, outcome), *cells


def footprints(results: Results) -> Table:
    yield "Server", "Start-up", "Memory", "Of which replicas", "Machine just before", "Stolen"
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
    vectors = "AVX-512" if machine.get("has_avx512") else "no AVX-512"
    narrow = "with" if machine.get("has_bfloat16") else "without"
    return (
        f"{machine['cores']} cores of {machine['cpu']} ({vectors}, {narrow} bfloat16 "
        f"instructions):\nmemory reads at {machine['memory_read_bytes_per_s'] / 1e9:.0f} GB/s, "
        f"and float32 products run at {machine['float32_flops'] / 1e9:.0f} GFLOP/s."
    )


def markdown(results: Results) -> str:
    legend = (
        "A chat load is streams × prompt + reply tokens, and its rate is reply tokens over the\n"
        "whole time. Rates are the median (and range) of rounds. Times are p50 / p99."
    )
    blocks = [hardware(results), legend]
    for table in (rates, bandwidths, latencies, footprints):
        header, *rows = table(results)
        lines = (header, ["---"] * len(header), *rows)
        blocks.append("\n".join(f"| {' | '.join(map(str, line))} |" for line in lines))
    return "\n\n".join(blocks)


def draw(results: Results, path: Path) -> None:
    from matplotlib.figure import Figure
    from matplotlib.ticker import NullFormatter

    judged = _judged(results)
    figure = Figure(figsize=(10, 1.6 + 0.22 * len(judged)), layout="constrained")
    axes = figure.subplots()
    for y, (_, outcome) in enumerate(judged):
        colour = "#3b7dd8" if outcome.ratio >= 1 else "#e08a2e"
        axes.barh(y, outcome.ratio - 1, left=1, height=0.6, color=colour)
        axes.text(
            1.01, y, f"{outcome.ratio:.2f}×", va="center", transform=axes.get_yaxis_transform()
        )
    axes.axvline(1, color="grey", linewidth=0.8)
    axes.set_xscale("log", base=2)
    axes.xaxis.set_major_formatter("{x:g}×")
    axes.xaxis.set_minor_formatter(NullFormatter())
    labels = [f"{r.title}: {_load(r, o)} | {r.theirs[o.their_server]}" for r, o in judged]
    axes.set_yticks(range(len(judged)), [each.replace("`", "") for each in labels], fontsize=8)
    axes.invert_yaxis()
    axes.spines[["top", "right"]].set_visible(False)
    axes.set_xlabel(hardware(results), fontsize=8)
    axes.set_title("Fleetserve's speed as a multiple of each peer's")
    path.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(path, dpi=110)


def _judged(results: Results) -> list[tuple[Row, Outcome]]:
    return [(row, outcome) for row in ROWS if (outcome := judge(results, row))]


def _load(row: Row, outcome: Outcome) -> str:
    work = row.workload
    if work is BOTS_20:
        return f"{work.streams} bots, unpaced"
    if not work.new_tokens:
        return f"{work.streams} callers × {TEXTS_PER_REQUEST} {work.unit}"
    return f"{work.streams} × {outcome.ours['mean_prompt_tokens']:,.0f} + {work.new_tokens}"


def _rate(figures: Figures) -> str:
    rate = figures["rate_per_s"]
    digits = (rate["median"] < 100) + (rate["median"] < 10)
    median, least, most = (f"{rate[key]:.{digits}f}" for key in ("median", "min", "max"))
    spread = f"{least}–{most}" if figures["rounds"] > 1 else "one round"
    return f"{median} {figures['unit']}/s ({spread})"


def _gb(size_bytes: float) -> str:
    return f"{size_bytes / 1e9:.2f} GB"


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
