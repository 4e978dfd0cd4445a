"""DistilBERT in float32 over HTTP, against transformers and ONNX Runtime in process, and vLLM.

    python -m benchmarks.classify [--texts 320] [--rounds 3] [--without-vllm]

Texts have 1 to 12 made-up sentences. The servers get them from 16 clients, one in a request. The
others get them all at once, sorted by length, in batches of 8 and of 32, and the faster counts.
Each figure is the median of the rounds. vLLM cannot load DistilBERT, so it gets a BERT of the same
sizes, with random weights.
"""

import argparse
import asyncio
import statistics
import tempfile
import time
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from random import Random
from typing import Any

import aiohttp
import numpy as np
import onnxruntime
import torch
from transformers import AutoModelForSequenceClassification, AutoTokenizer, BertConfig

from benchmarks.compare import weights
from benchmarks.compare.peers import vllm_server
from benchmarks.compare.process import ServerProcess
from deployments.files.artifacts import cached_artifact
from deployments.files.sources import Source
from deployments.sizing.hardware import cpu_count
from serve_app.bench import prompts
from serve_app.local.local_ray import free_port
from tests.support.fleet import running_fleet
from tests.support.speech import SST2

CLIENTS = 16

Run = Callable[[Sequence[str]], np.ndarray]
"""From texts to their probabilities."""


def in_batches(tokenizer: Any, forward: Callable[..., Any], size: int) -> Run:
    def run(texts: Sequence[str]) -> np.ndarray:
        ids = tokenizer(list(texts))["input_ids"]
        order, found = np.argsort([len(each) for each in ids]), np.empty((len(ids), 2))
        for start in range(0, len(ids), size):
            rows = order[start : start + size]
            inputs = tokenizer.pad({"input_ids": [ids[at] for at in rows]}, return_tensors="pt")
            found[rows] = torch.as_tensor(forward(**inputs)).softmax(1).numpy()
        return found

    return run


def onnx_forward(model: Any, tokenizer: Any) -> Callable[..., Any]:
    """torch's export, with ONNX Runtime's own fusions for BERT."""
    from onnxruntime.transformers.optimizer import optimize_model

    def export(folder: Path) -> None:
        inputs = dict(tokenizer(["a", "a b c"], padding=True, return_tensors="pt"))
        inputs.pop("token_type_ids", None)
        shapes = {name: {0: "rows", 1: "width"} for name in inputs}
        plain = folder / "plain.onnx"
        torch.onnx.export(model, (), plain, kwargs=inputs, dynamic_shapes=shapes, verbose=False)
        fused = optimize_model(str(plain), "bert", model.config.n_heads, model.config.dim)
        fused.save_model_to_file(str(folder / "model.onnx"))

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = cpu_count()
    file = (
        cached_artifact(Source(repo_id=SST2), "benchmark", 1, {"form": "onnx"}, export)
        / "model.onnx"
    )
    session = onnxruntime.InferenceSession(file, options)
    return lambda **inputs: session.run(None, {k: v.numpy() for k, v in inputs.items()})[0]


def bert_twin() -> Path:
    def build(folder: Path) -> None:
        config = BertConfig(num_hidden_layers=6)
        AutoModelForSequenceClassification.from_config(config).save_pretrained(folder)
        AutoTokenizer.from_pretrained(weights.folder(SST2)).save_pretrained(folder)

    return cached_artifact(Source(repo_id=SST2), "benchmark", 1, {"form": "bert"}, build)


def over_http(url: str) -> Run:
    async def run(texts: Sequence[str]) -> np.ndarray:
        unsent, found = iter(enumerate(texts)), np.empty((len(texts), 2))

        async def client(session: aiohttp.ClientSession) -> None:
            for at, text in unsent:
                async with session.post("/classify", json={"input": text}) as response:
                    found[at] = (await response.json())["data"][0]["probs"]

        async with aiohttp.ClientSession(url, raise_for_status=True) as session:
            await asyncio.gather(*(client(session) for _ in range(CLIENTS)))
        return found

    return lambda texts: asyncio.run(run(texts))


def measure(texts: Sequence[str], rounds: int, name: str, run: Run) -> np.ndarray:
    run(texts[: 2 * CLIENTS])
    rates = []
    for _ in range(rounds):
        started_s = time.perf_counter()
        found = run(texts)
        rates.append(len(texts) / (time.perf_counter() - started_s))
    spread = f"{min(rates):.1f} to {max(rates):.1f}"
    print(f"{name}: {statistics.median(rates):.1f} texts/s ({spread})", flush=True)
    return found


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--texts", type=int, default=320)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--without-vllm", action="store_true")
    options, rng, folder = parser.parse_args(), Random(0), weights.folder(SST2)
    texts = [prompts.passage(rng, rng.randint(1, 12)) for _ in range(options.texts)]
    run = partial(measure, texts, options.rounds)
    tokenizer = AutoTokenizer.from_pretrained(folder)
    print(f"{statistics.fmean(map(len, tokenizer(texts)['input_ids'])):.0f} tokens a text")

    served = {"kind": "classifier", "source": SST2, "device": "cpu", "replicas": {"max": 1}}
    with running_fleet({"classifier": served}) as fleet:
        ours = run("Fleetserve", over_http(fleet.url))
    model = AutoModelForSequenceClassification.from_pretrained(folder, dtype=torch.float32).eval()
    forwards = {
        "ONNX Runtime": onnx_forward(model, tokenizer),
        "transformers": lambda **inputs: model(**inputs).logits,
    }
    for name, forward in forwards.items():
        for size in (8, 32):
            expected = run(f"{name}, batches of {size}", in_batches(tokenizer, forward, size))
    print(f"Largest difference from transformers: {np.abs(ours - expected).max():.1e}")
    if options.without_vllm:
        return
    url = f"http://127.0.0.1:{(port := free_port())}"
    command = vllm_server(bert_twin, "classifier", [], "float32", "--runner", "pooling").command(
        port
    )
    with tempfile.NamedTemporaryFile() as log, ServerProcess(command, url, Path(log.name)) as vllm:
        vllm.wait_until_ready()
        run("vLLM", over_http(url))


if __name__ == "__main__":
    main()
