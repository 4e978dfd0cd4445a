"""Compares the plan's estimate with what each model of config.yaml really takes. Linux, CPU.

    python -m benchmarks.memory_estimate

Weights and KV are the bytes of the tensors that a loaded model holds, or llama.cpp's own count.
The peak is the high-water mark of a real replica's resident memory, from its start until it has
served a prompt as long as its context and then a full batch that fills its KV budget.
Exits with 1 if weights and KV are off by more than 10%, or if a peak is above the estimate.
"""

import asyncio
import gc
import multiprocessing
import re
import sys
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from pathlib import Path
from typing import Any

from deployments.backends.loading import load_model
from deployments.engine.interfaces import Job
from deployments.protocol.budgets import MIB
from deployments.protocol.specs import ModelSpec, Share
from deployments.sizing.memory_estimate import estimate
from deployments.sizing.model_shape import read_shape
from serve_app.config import fleet_application, parse_args, read_document
from serve_app.planning.nodes import local_cluster
from serve_app.planning.planner import make_plan
from tests.support.fleet import running_fleet


def allocated_bytes(spec: ModelSpec, share: Share) -> int:
    """Loads the model, so call it in a process of its own."""
    if share.backend == "llama_cpp":
        return _llama_bytes(spec, share)
    import torch

    model = load_model(spec, [share]).model
    if spec.kind != "reranker":
        asyncio.run(_one_step(model.engine))  # the KV pool is allocated on first use
    gc.collect()
    tensors = [each for each in gc.get_objects() if issubclass(type(each), torch.Tensor)]
    storages = [tensor.untyped_storage() for tensor in tensors]
    return sum({storage.data_ptr(): storage.nbytes() for storage in storages}.values())


async def _one_step(engine: Any) -> None:
    async for _ in engine.generate(Job(prompt_ids=[5, 6], max_tokens=1)):
        pass


def _llama_bytes(spec: ModelSpec, share: Share) -> int:
    import llama_cpp

    log: list[str] = []
    listen = llama_cpp.llama_log_callback(lambda _level, text, _: log.append(text.decode("latin1")))
    set_log = llama_cpp.llama_log_set
    llama_cpp.llama_log_set = lambda _, data: set_log(listen, data)
    load_model(spec, [share])
    sizes = re.findall(r"(?:model|KV) buffer size = +([\d.]+) MiB", "".join(log))
    return int(sum(map(float, sizes)) * MIB)


def fill(fleet: Any, name: str, spec: ModelSpec, share: Share) -> None:
    def ask(first_token: int, tokens: int) -> None:
        if spec.kind == "reranker":
            route, body = (
                f"/models/{name}/rerank",
                {"query": "q", "documents": ["word " * tokens] * 4},
            )
        else:
            route, body = (
                "/v1/completions",
                {"prompt": [first_token] * (tokens - 8), "max_tokens": 8},
            )
        fleet.http.post(route, json={"model": name, **body}, timeout=1800).raise_for_status()

    ask(100, share.max_context)
    tokens = share.kv_tokens // share.max_concurrency or share.max_context
    with ThreadPoolExecutor(share.max_concurrency) as threads:
        list(threads.map(lambda index: ask(101 + index, tokens), range(share.max_concurrency)))


def peak_bytes(pid: int) -> int:
    return int(re.findall(r"VmHWM:\s+(\d+)", Path(f"/proc/{pid}/status").read_text())[0]) * 1024


def main() -> int:
    args = fleet_application(read_document(Path(__file__).parents[1] / "config.yaml"))["args"]
    specs = parse_args(args).models
    plan = make_plan(specs, local_cluster())
    peaks = {}
    with running_fleet(args["models"]) as fleet:
        for name, model in plan.models.items():
            fill(fleet, name, specs[name], model.share)
            peaks[name] = peak_bytes(fleet.pids(name)[0])

    print("| Model | Weights and KV: estimate | Allocated | Error | Total: estimate | Peak |")
    print("|---" * 6 + "|")
    holds = True
    for name, model in plan.models.items():
        footprint = estimate(specs[name], read_shape(specs[name]), model.share)
        expected = footprint.weights_bytes + footprint.kv_bytes
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
            found = process.submit(allocated_bytes, specs[name], model.share).result()
        holds &= abs(expected / found - 1) <= 0.1 and peaks[name] <= model.memory_bytes
        print(
            f"| {name} | {expected / MIB:.0f} MiB | {found / MIB:.0f} MiB "
            f"| {expected / found - 1:+.1%} | {model.memory_bytes / MIB:.0f} MiB "
            f"| {peaks[name] / MIB:.0f} MiB |",
            flush=True,
        )
    return 0 if holds else 1


if __name__ == "__main__":
    sys.exit(main())
