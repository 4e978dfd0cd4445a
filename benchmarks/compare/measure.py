"""Starts one server, runs its workloads and returns its entry in the results. Never raises for
a fault of the server: that becomes an `error` in the entry, or in the workload's."""

import asyncio
import re
from dataclasses import replace
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

import psutil

from benchmarks.compare.peers import Missing, Server
from benchmarks.compare.process import ServerProcess
from benchmarks.compare.workloads import NEW_TOKENS, Target, Workload
from deployments.errors import FleetError
from serve_app.bench.client import BenchError, Client
from serve_app.bench.load import summarise
from serve_app.local.local_ray import HOST, free_port

_PATH = re.compile(r"(?<=[\s'\"(=])/[\w.-]+/[^\s'\"]+")


def measure(server: Server, folder: Path, rounds: int, smoke: bool = False) -> dict[str, Any]:
    entry: dict[str, Any] = {"date": datetime.now(UTC).isoformat(timespec="minutes")}
    port = free_port()
    url = f"http://{HOST}:{port}"
    try:
        with ServerProcess(server.command(port, folder), url, folder / "log.txt") as process:
            entry["startup_s"] = round(process.wait_until_ready(), 1)
            psutil.cpu_times_percent()  # the next call reports on the time since this one
            entry["models"] = asyncio.run(_run_all(server, process, url, rounds, smoke))
            entry["stolen_percent"] = getattr(psutil.cpu_times_percent(), "steal", 0)
    except Missing as remedy:
        return entry | {"missing": str(remedy)}
    except (FleetError, OSError) as error:
        return entry | _failure(error)
    entry["memory_bytes"] = process.peak_bytes
    if replicas := {
        n: size for n, size in process.replica_peak_bytes.items() if n in server.models
    }:
        entry["replica_memory_bytes"] = replicas
    return entry


async def _run_all(
    server: Server, process: ServerProcess, url: str, rounds: int, smoke: bool
) -> dict[str, dict[str, Any]]:
    figures: dict[str, dict[str, Any]] = {model: {} for model in server.models}
    rounds = min(rounds, server.most_rounds or rounds)

    async def run(model: str, workload: Workload) -> None:
        target = Target(client, model, server.endless, 8 if smoke else NEW_TOKENS)
        if smoke:
            workload = replace(workload, streams=min(workload.streams, 2), requests_per_stream=1)
        result: dict[str, Any] = {"unit": workload.unit, "streams": workload.streams}
        try:
            if not (smoke or server.at_once):
                async with process.weighing():
                    await workload.warm_up(target)
            measured = []
            for index in range(1 if server.at_once else rounds):
                measured.append(await workload.run(target, index))
                process.weigh()
            result |= summarise(measured) | {"example": measured[0].samples[0].text}
            outcome = "{median} ({min} to {max})".format(**result["rate_per_s"])
            print(f"  {model}, {workload.name}: {outcome} {workload.unit}/s", flush=True)
        except BenchError as error:
            result |= _failure(error)
            print(f"  {model}, {workload.name}: {error}", flush=True)
        figures[model][workload.name] = result

    jobs = [(model, each) for model, workloads in server.models.items() for each in workloads]
    async with Client(url) as client:
        if server.at_once:
            async with process.weighing():
                await asyncio.gather(*(run(*job) for job in jobs))
        else:
            for job in jobs:
                await run(*job)
    return figures


def _failure(error: Exception) -> dict[str, str]:
    return {"error": _PATH.sub("<path>", str(error))}  # the results are published
