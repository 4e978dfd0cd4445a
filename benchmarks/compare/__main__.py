"""Runs Fleetserve and each peer in turn on this machine's cores. Linux only.

    python -m benchmarks.compare [--only NAME,...] [--rounds 3] [--smoke]

The results are saved after each server, and `--only` replaces just those servers' entries.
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
from pathlib import Path
from typing import Any

from benchmarks.compare.measure import measure
from benchmarks.compare.peers import SERVERS
from benchmarks.compare.report import RESULTS

MACHINE = "machine"
# A shell's thread settings would tune some servers and cripple others.
_THREAD_SETTINGS = ("OMP_", "GOMP_", "KMP_", "MKL_", "OPENBLAS_")


def parse_options() -> argparse.Namespace:
    names = [MACHINE, *SERVERS]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", type=lambda text: text.split(","), help=", ".join(names))
    parser.add_argument("--rounds", type=int, default=3, help="timed rounds of each workload")
    parser.add_argument("--smoke", action="store_true", help="only check that each one answers")
    parser.add_argument("--results", type=Path, help="by default benchmarks/results.json")
    options = parser.parse_args()
    if unknown := set(options.only or ()) - set(names):
        parser.error(f"--only: no {', '.join(sorted(unknown))}. Choose from {', '.join(names)}")
    if options.rounds < 1:
        parser.error("--rounds must be at least 1")
    options.names = options.only or names
    return options


def describe_machine() -> dict[str, Any]:
    """In a process of its own, so that no thread of torch stays behind in this one."""
    command = [sys.executable, "-m", "benchmarks.compare.machine"]
    return json.loads(subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout)


def has_failed(entry: dict[str, Any]) -> bool:
    workloads = [each for model in entry.get("models", {}).values() for each in model.values()]
    return any("error" in each for each in (entry, *workloads))


def main() -> None:
    options = parse_options()
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that the server is ended too
    if not options.smoke:
        for name in [name for name in os.environ if name.startswith(_THREAD_SETTINGS)]:
            del os.environ[name]
    logs = Path(tempfile.mkdtemp(prefix="fleetserve-bench-"))
    path = options.results or (logs / RESULTS.name if options.smoke else RESULTS)
    results = json.loads(path.read_text()) if options.only and path.exists() else {"servers": {}}
    print(f"The servers' logs go to {logs}")

    failed, started_s = [], time.monotonic()
    for name in options.names:
        print(f"{name} (at {(time.monotonic() - started_s) / 60:.1f} min)", flush=True)
        if name == MACHINE:
            results[MACHINE] = describe_machine()
        else:
            (logs / name).mkdir(exist_ok=True)
            rounds = 1 if options.smoke else options.rounds
            # A shared machine's speed drifts. This shows a reader how far.
            probe = {} if options.smoke else {"float32_flops": describe_machine()["float32_flops"]}
            entry = probe | measure(SERVERS[name], logs / name, rounds, options.smoke)
            results["servers"][name] = entry
            for problem in entry.keys() & {"missing", "error"}:
                print(f"  {problem}: {entry[problem]}", flush=True)
            if has_failed(entry):
                failed.append(name)
        path.write_text(json.dumps(results, indent=1) + "\n")
    print(f"Wrote {path}")
    if failed:
        sys.exit(f"Some work failed. See the logs, then run again with --only {','.join(failed)}")


if __name__ == "__main__":
    main()
