"""Runs Fleetserve and each peer in turn on this machine's cores. Linux only.

    python -m benchmarks.compare [--only SERVER,...] [--rows WORKLOAD,...] [--smoke]

The results are saved after each server. `--only` and `--rows` replace just what they measure.
`python -m benchmarks.compare.report` then prints the tables and draws the chart.
"""

import argparse
import json
import os
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Collection
from pathlib import Path
from typing import Any

from benchmarks.compare.measure import Effort, measure
from benchmarks.compare.peers import SERVERS
from benchmarks.compare.report import RESULTS
from benchmarks.compare.rows import ROWS

# A shell's thread settings would tune some servers and cripple others.
_THREAD_SETTINGS = ("OMP_", "GOMP_", "KMP_", "MKL_", "OPENBLAS_")


def _some_of(choices: Collection[str]) -> Callable[[str], list[str]]:
    def parse(text: str) -> list[str]:
        if unknown := [name for name in text.split(",") if name not in choices]:
            raise argparse.ArgumentTypeError(f"no {unknown[0]}. Choose from {', '.join(choices)}")
        return text.split(",")

    return parse


def parse_options() -> argparse.Namespace:
    rows = dict.fromkeys(row.workload.name for row in ROWS)
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", type=_some_of(SERVERS), help=", ".join(SERVERS))
    parser.add_argument("--rows", type=_some_of(rows), help=", ".join(rows))
    parser.add_argument("--rounds", type=int, default=Effort.rounds, help="of a workload, at most")
    parser.add_argument(
        "--row-seconds", type=float, default=Effort.row_s, help="stop a workload's rounds by then"
    )
    parser.add_argument("--smoke", action="store_true", help="only check that each one answers")
    parser.add_argument("--results", type=Path, help="by default benchmarks/results.json")
    options = parser.parse_args()
    if options.rounds < 1 or not options.row_seconds >= 0:
        parser.error("--rounds must be at least 1, and --row-seconds at least 0")
    return options


def describe_machine() -> dict[str, Any]:
    """In a process of its own, so that no thread of its libraries stays behind in this one."""
    command = [sys.executable, "-m", "benchmarks.compare.machine"]
    return json.loads(subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout)


def has_failed(entry: dict[str, Any]) -> bool:
    workloads = [each for model in entry.get("models", {}).values() for each in model.values()]
    return any("error" in each for each in (entry, *workloads))


def with_earlier_rows(entry: dict[str, Any], earlier: dict[str, Any]) -> dict[str, Any]:
    models = earlier.get("models", {})
    for model, workloads in entry.get("models", {}).items():
        models[model] = models.get(model, {}) | workloads
    return entry | {"models": models}


def main() -> None:
    options = parse_options()
    effort = Effort(
        1 if options.smoke else options.rounds, options.row_seconds, options.rows, options.smoke
    )
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that the server is ended too
    if not options.smoke:
        for name in [name for name in os.environ if name.startswith(_THREAD_SETTINGS)]:
            del os.environ[name]
    logs = Path(tempfile.mkdtemp(prefix="fleetserve-bench-"))
    path = options.results or (logs / RESULTS.name if options.smoke else RESULTS)
    is_partial = (options.only or options.rows) and path.exists()
    earlier = json.loads(path.read_text())["servers"] if is_partial else {}
    entries = {name: entry for name, entry in earlier.items() if name in SERVERS}
    print(f"The servers' logs go to {logs}")

    measured: dict[str, dict[str, Any]] = {}
    started_s = time.monotonic()
    for name in options.only or [name for name, each in SERVERS.items() if each.by_default]:
        if not effort.jobs(server := SERVERS[name]):
            continue
        print(f"{name} (at {(time.monotonic() - started_s) / 60:.1f} min)", flush=True)
        machine = describe_machine()  # each time: a shared machine's speed drifts
        entry = measure(server, logs / f"{name}.log", effort, measured.get(server.other_setting))
        entry |= {key: machine[key] for key in ("float32_flops", "memory_read_bytes_per_s")}
        for problem in entry.keys() & {"missing", "error"}:
            print(f"  {problem}: {entry[problem]}", flush=True)
        measured[name] = entry
        entries[name] = with_earlier_rows(entry, entries.get(name, {})) if options.rows else entry
        path.write_text(json.dumps({"machine": machine, "servers": entries}, indent=1) + "\n")
    print(f"Wrote {path} (at {(time.monotonic() - started_s) / 60:.1f} min)")
    if failed := [name for name, entry in measured.items() if has_failed(entry)]:
        sys.exit(f"Some work failed. See the logs, then run again with --only {','.join(failed)}")


if __name__ == "__main__":
    main()
