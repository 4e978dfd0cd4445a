"""SmolLM2-135M with LoRAs of rank 16 on all its linear layers: a fleet, vLLM and llama-server.

The adapters are random and in float32, as peft saves them. 500 of them take 10 GB under TMPDIR.
"""

import argparse
import asyncio
import json
import statistics
import sys
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from itertools import cycle
from pathlib import Path
from random import Random

import gguf
import httpx
import numpy as np
from safetensors.numpy import load_file, save_file

from benchmarks.compare import weights
from benchmarks.compare.machine import has_bfloat16_instructions
from benchmarks.compare.peers import CORES, vllm_server
from benchmarks.compare.process import Command, ServerProcess
from benchmarks.compare.servers.deployed import READY
from benchmarks.compare.workloads import SHORT_16, chat
from deployments.adapters.modules import described_modules
from deployments.protocol.specs import ChatSpec
from deployments.sizing.model_shape import read_shape
from serve_app.bench.client import Client, Sample
from serve_app.bench.load import run_round
from serve_app.local.local_ray import HOST, free_port

RANK, STREAMS = 16, SHORT_16.streams
_WEIGHTS = "adapter_model.safetensors"
Pick = Callable[[Random], str]  # the model of a request


def make_adapters(home: Path, count: int) -> None:
    modules = described_modules(read_shape(ChatSpec(source=weights.SMOL)).description)
    layers = {name: each for name, each in modules.items() if name.startswith("layers.")}
    config = {"peft_type": "LORA", "r": RANK, "lora_alpha": 2 * RANK, "task_type": "CAUSAL_LM"}
    config["target_modules"] = sorted({name.rpartition(".")[2] for name in layers})
    rng = np.random.default_rng(0)
    noise = rng.normal(0, 0.01, 1 << 20).astype(np.float32)

    def some(*shape: int) -> np.ndarray:
        return noise[rng.integers(1 << 19) :][: shape[0] * shape[1]].reshape(shape)

    for folder in (home / f"a{index}" for index in range(count)):
        if not folder.exists():
            folder.mkdir(parents=True)
            tensors = {
                f"base_model.model.model.{name}.lora_{side}.weight": some(*shape)
                for name, each in layers.items()
                for side, shape in (("A", (RANK, each.inputs)), ("B", (each.outputs, RANK)))
            }
            save_file(tensors, folder / _WEIGHTS)
            (folder / "adapter_config.json").write_text(json.dumps(config))


def to_gguf(folder: Path, file: Path) -> Path:
    """In float16. The rows of queries and keys keep their order, which costs no time."""
    writer, names = (
        gguf.GGUFWriter(file, "llama"),
        gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, 64),
    )
    writer.add_type(gguf.GGUFType.ADAPTER)
    writer.add_string(gguf.Keys.Adapter.TYPE, "lora")
    writer.add_float32(gguf.Keys.Adapter.LORA_ALPHA, 2 * RANK)
    for key, tensor in load_file(folder / _WEIGHTS).items():
        module, side, _ = key.removeprefix("base_model.model.").rsplit(".", 2)
        writer.add_tensor(f"{names.get_name(module)}.weight.{side.lower()}", tensor.astype("f2"))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return file


@contextmanager
def started(
    command: Callable[[int], Command], scratch: Path
) -> Iterator[tuple[str, ServerProcess]]:
    url = f"http://{HOST}:{(port := free_port())}"
    with ServerProcess(command(port), url, scratch / "server.log") as process:
        process.wait_until_ready()
        yield url, process


def in_turn(first: int = 0) -> Pick:
    """Each request of a wave takes another of 16 adapters."""
    indexes = cycle(range(first, first + STREAMS))
    return lambda _: f"a{next(indexes)}"


def by_zipf(count: int) -> Pick:
    popularity = [1 / (1 + index) for index in range(count)]
    return lambda rng: f"a{rng.choices(range(count), popularity)[0]}"


async def rate(
    client: Client, pick: Pick, label: str, requests: int = 1, by_id: bool = False, **load: int
) -> float:
    """Tokens a second. llama-server takes an adapter `by_id`."""

    async def send(rng: Random) -> Sample:
        model = pick(rng)
        lora = {"lora": [{"id": int(model[1:]), "scale": 1}]} if by_id else {}
        work = replace(SHORT_16, sampling={"temperature": 0, **lora}, **load)
        return await chat(work, client, model, rng)

    return (await run_round(send, STREAMS, requests, label)).rate_per_s


def show(row: str, values: list[float], unit: str = "tokens/s") -> float:
    median = statistics.median(values)
    print(f"{row}: {median:.0f} {unit} ({min(values):.0f} to {max(values):.0f})", flush=True)
    return median


async def measure_fleet(url: str, process: ServerProcess, count: int, rounds: int) -> None:
    async with Client(url) as client:
        base_pick: Pick = lambda _: "base"  # noqa: E731
        await rate(client, base_pick, "warm-up", new_tokens=4)
        await rate(client, in_turn(), "warm-up", new_tokens=4)
        picks = {"The base": base_pick, "16 adapters": in_turn()}
        rates = [
            [await rate(client, p, f"{n}{i}") for n, p in picks.items()] for i in range(rounds)
        ]
        base, mixed = (show(name, list(own)) for name, *own in zip(picks, *rates, strict=True))
        print(f"  ratio {mixed / base:.2f}")

        firsts_ms: list[list[float]] = [[], []]
        for index in range(count - 2 * rounds, count):
            for found in firsts_ms:
                rng = Random(f"{index}/{len(found)}/{found is firsts_ms[0]}")
                sample = await chat(replace(SHORT_16, new_tokens=4), client, f"a{index}", rng)
                found.append(1000 * sample.arrivals_s[0])
        cold, warm = map(partial(show, unit="ms"), ("First token, cold", "Warm"), firsts_ms)
        print(f"  ratio {cold / warm:.2f}")

        steady, zipf = [], []
        for index in range(max(1, rounds // 2)):
            await rate(client, in_turn(), "warm-up", new_tokens=1)
            steady.append(await rate(client, in_turn(), f"steady{index}", requests=3))
            zipf.append(await rate(client, by_zipf(count), f"zipf{index}", requests=3))
            process.weigh()
        ratio = show(f"{count} adapters by Zipf", zipf) / show(
            "16 adapters, as many requests", steady
        )
        print(f"  ratio {ratio:.2f}")


def show_memory(url: str, process: ServerProcess) -> None:
    plan = httpx.get(f"{url}/plan", trust_env=False).json()["models"]["base"]
    sizes = process.replica_peak_bytes["base"], plan["memory_bytes"], plan["adapter_bytes"]
    print(
        "The replica took {} MiB of the {} planned, whose pool is {}".format(
            *(n >> 20 for n in sizes)
        )
    )


async def measure_peer(name: str, url: str, rounds: int, by_id: bool = False) -> None:
    async with Client(url) as client:
        await rate(client, in_turn(), "warm-up", by_id=by_id, new_tokens=2)
        rates = [await rate(client, in_turn(), str(i), by_id=by_id) for i in range(rounds)]
        show(f"{name}, 16 adapters", rates)


def fleet_command(home: Path, dtype: str, port: int) -> Command:
    model = {"kind": "chat", "source": weights.SMOL, "adapters": str(home), "dtype": dtype}
    model |= {"device": "cpu", "replicas": {"min": 1, "max": 1}}
    arguments = [sys.executable, "-m", "benchmarks.compare.servers.deployed", port]
    return Command([*arguments, json.dumps({"base": model})], ready_text=READY)


def vllm_command(home: Path, port: int) -> Command:
    flags = [
        "--max-model-len",
        512,
        "--enable-lora",
        "--max-loras",
        STREAMS,
        "--max-lora-rank",
        RANK,
    ]
    flags += ["--lora-modules", *(f"a{i}={home / f'a{i}'}" for i in range(STREAMS))]
    dtype = "bfloat16" if has_bfloat16_instructions() else "float32"
    return vllm_server(partial(weights.folder, weights.SMOL), "base", [], dtype, *flags).command(
        port
    )


def llama_command(home: Path, scratch: Path, port: int) -> Command:
    files = [to_gguf(home / f"a{i}", scratch / f"a{i}.gguf") for i in range(STREAMS)]
    arguments = [weights.llama_program("llama-server"), "--model", weights.q8_0_file()]
    arguments += ["--lora", ",".join(map(str, files)), "--lora-init-without-apply"]
    arguments += ["--ctx-size", 256 * STREAMS, "--parallel", STREAMS, "--threads", len(CORES)]
    arguments += ["--host", HOST, "--port", port, "--cache-ram", 0, "--no-ui", "--offline"]
    return Command(arguments)


def main() -> None:
    servers = ["fleetserve", "vllm", "llama-server"]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=servers, default=servers)
    parser.add_argument("--count", type=int, default=500)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--dtype", default="auto", help="the fleet's")
    parser.add_argument("--folder", type=Path, help="keeps the adapters for the next run")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        scratch = Path(name)
        make_adapters(home := options.folder or scratch / "adapters", options.count)
        if "fleetserve" in options.only:
            with started(partial(fleet_command, home, options.dtype), scratch) as (url, process):
                asyncio.run(measure_fleet(url, process, options.count, options.rounds))
                show_memory(url, process)
        peers = {
            "vllm": partial(vllm_command, home),
            "llama-server": partial(llama_command, home, scratch),
        }
        for peer in (each for each in peers if each in options.only):
            with started(peers[peer], scratch) as (url, _):
                asyncio.run(measure_peer(peer, url, max(1, options.rounds // 2), peer != "vllm"))


if __name__ == "__main__":
    main()
