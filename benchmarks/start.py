"""How long `fleetserve up` takes to serve the default fleet, with its weights on disk.

    python -m benchmarks.start [--rounds N] [CHECKOUT ...]

Other checkouts of Fleetserve, such as a release, take turns with this one, in this environment.
"""

import argparse
import statistics
import sys
import tempfile
from pathlib import Path

from benchmarks.compare.process import Command, ServerProcess
from serve_app.local.local_ray import HOST, free_port


def start_s(checkout: Path) -> float:
    port = free_port()
    # From its own folder, because Ray's workers import from the launcher's.
    up = ["env", "-C", checkout, sys.executable, "-m", "serve_app", "up", "config.yaml"]
    up += ["--port", str(port)]
    command = Command(up, {"PYTHONPATH": str(checkout)}, ready_text="is ready")
    with (
        tempfile.NamedTemporaryFile() as log,
        ServerProcess(command, f"http://{HOST}:{port}", Path(log.name)) as process,
    ):
        return process.wait_until_ready()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("checkouts", nargs="*", type=lambda text: Path(text).resolve())
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    checkouts = [Path(__file__).parents[1], *options.checkouts]
    rounds = [[start_s(each) for each in checkouts] for _ in range(options.rounds)]
    print("| Checkout | Median | Each start |\n|---|---|---|")
    for checkout, times_s in zip(checkouts, zip(*rounds, strict=True), strict=True):
        each = ", ".join(f"{seconds:.0f}" for seconds in times_s)
        print(f"| {checkout.name} | {statistics.median(times_s):.0f} s | {each} |")


if __name__ == "__main__":
    main()
