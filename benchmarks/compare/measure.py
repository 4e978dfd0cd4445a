"""Starts one server, runs its workloads and returns its entry in the results. Never raises for
a fault of the server: that becomes an `error` in the entry, or in the workload's."""

import asyncio
import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

import psutil

from benchmarks.compare.peers import Server
from benchmarks.compare.process import ServerProcess
from benchmarks.compare.rows import find
from benchmarks.compare.weights import Missing
from benchmarks.compare.workloads import Workload
from deployments.errors import FleetError
from serve_app.bench.client import BenchError, Client
from serve_app.bench.load import Round, summarise
from serve_app.local.local_ray import HOST, free_port

_PATH = re.compile(r"(?<=[\s'\"(=])/[\w.-]+/[^\s'\"]+")
_CLEARLY_SLOWER = 0.9  # of the slowest round of a peer's other setting


@dataclass(frozen=True)
class Effort:
    rounds: int = 3  # at most
    row_s: float = 12  # no further round starts that would take a workload beyond this
    rows: Collection[str] | None = None  # the workloads' names; None is all
    smoke: bool = False

    def jobs(self, server: Server) -> list[tuple[str, Workload]]:
        jobs = [
            (model, each.shrunk() if self.smoke else each)
            for model, workloads in server.models.items()
            for each in workloads
            if self.rows is None or each.name in self.rows
        ]
        names = [each.name for _, each in jobs]
        return sorted(jobs, key=lambda job: names.index(job[1].name) if server.side_by_side else 0)

    def wants_another(self, done: list[Round], rival_per_s: float = 0) -> bool:
        if done and max(each.rate_per_s for each in done) < _CLEARLY_SLOWER * rival_per_s:
            return False
        expected_s = sum(each.elapsed_s for each in done + done[-1:])
        return len(done) < self.rounds and expected_s <= self.row_s


def measure(
    server: Server, log: Path, effort: Effort, rival: Mapping[str, Any] | None = None
) -> dict[str, Any]:
    """`rival` is the entry of the same peer's other setting, if that has just run."""
    entry: dict[str, Any] = {"date": datetime.now(UTC).isoformat(timespec="minutes")}
    port = free_port()
    url = f"http://{HOST}:{port}"
    try:
        with ServerProcess(server.command(port), url, log) as process:
            entry["startup_s"] = round(process.wait_until_ready(), 1)
            psutil.cpu_times_percent()  # the next call reports on the time since this one
            entry["models"] = asyncio.run(_run_all(server, process, url, effort, rival or {}))
            entry["stolen_percent"] = getattr(psutil.cpu_times_percent(), "steal", 0)
    except Missing as remedy:
        return entry | {"missing": str(remedy)}
    except (FleetError, OSError) as error:
        return entry | _failure(error)
    entry["memory_bytes"] = process.peak_bytes
    replicas = {n: size for n, size in process.replica_peak_bytes.items() if n in server.models}
    files = {model: file().stat().st_size for model, file in server.files.items()}
    return entry | {"replica_memory_bytes": replicas, "file_bytes": files}


async def _run_all(
    server: Server, process: ServerProcess, url: str, effort: Effort, rival: Mapping[str, Any]
) -> dict[str, dict[str, Any]]:
    figures: dict[str, dict[str, Any]] = {}
    async with Client(url) as client:
        for model, workload in effort.jobs(server):
            result: dict[str, Any] = {"unit": workload.unit, "streams": workload.streams}
            rounds: list[Round] = []
            theirs = find(rival, model, workload)
            rival_per_s = theirs["rate_per_s"]["min"] if theirs else 0
            try:
                await workload.warm_up(client, model)
                while effort.wants_another(rounds, rival_per_s):
                    rounds.append(await workload.run(client, model, len(rounds)))
                result |= summarise(rounds) | {"example": rounds[0].samples[0].text}
                outcome = "{median} ({min} to {max})".format(**result["rate_per_s"])
                print(f"  {model}, {workload.name}: {outcome} {workload.unit}/s", flush=True)
            except (BenchError, KeyError) as error:  # KeyError: an answer of another form
                result |= _failure(error)
                print(f"  {model}, {workload.name}: {error!r}", flush=True)
            figures.setdefault(model, {})[workload.name] = result
            process.weigh()
    return figures


def _failure(error: Exception) -> dict[str, str]:
    return {"error": _PATH.sub("<path>", str(error))}  # the results are published
