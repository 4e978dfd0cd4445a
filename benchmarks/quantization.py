"""Memory, speed and perplexity of SmolLM2-135M in each CPU precision, on the bare engine.

    python -m benchmarks.quantization [--only onnx transformers:int8] [--no-timing]

Each row runs in a process of its own, after another has filled the cache of conversions.
The text is the Apache License 2.0, from this repository.
"""

import argparse
import asyncio
import importlib
import math
import multiprocessing
import random
import statistics
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import psutil

from deployments.backends.loading import load_model
from deployments.engine.interfaces import Engine, Job
from deployments.files.sources import Source
from deployments.protocol.messages import Delta, Sampling, merge
from deployments.protocol.specs import ChatSpec
from deployments.sizing.backend_descriptor import descriptor_of
from deployments.sizing.shares import standalone_share

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
ROWS = [
    *(f"transformers:{s}" for s in ("none", "bfloat16", "int8", "int4")),
    *(f"onnx:{s}" for s in ("none", "int8", "int4")),
    *(f"llama_cpp:{s}" for s in ("none", "q8_0", "q5_1", "q5_0", "q4_1", "q4_0")),
    "native:q8_0",
]
WINDOW_TOKENS, WINDOWS = 512, 2
PROMPT_TOKENS, NEW_TOKENS = 16, 48
REPEATS = {1: 3, 16: 1}  # by number of streams
GREEDY = Sampling(temperature=0)


def spec_of(row: str) -> ChatSpec:
    backend, scheme = row.split(":")
    precision = {"none": {}, "bfloat16": {"dtype": scheme}}.get(scheme, {"quantization": scheme})
    settings = {"backend": backend, **precision}
    sizes = {"max_context": 1024, "max_concurrency": 16}
    source = MODEL
    if backend == "native":  # it reads only a ready file
        from deployments.backends.llama.convert import cached_conversion

        source = str(cached_conversion(Source(repo_id=MODEL), scheme))
    return ChatSpec.model_validate({"source": source, "device": "cpu", **settings, **sizes})


def load_engine(row: str) -> Engine:
    spec = spec_of(row)
    return load_model(spec, [standalone_share(spec)]).model.engine


def prepare(rows: list[str]) -> list[int]:
    """Convert what needs it, and return the text's tokens, which all rows share."""
    from deployments.tokenization.hf import HfTokenizer

    for row in rows:
        if not row.startswith("transformers"):
            load_engine(row).close()
    text = " ".join((Path(__file__).parents[1] / "LICENSE").read_text().split())
    tokenizer = HfTokenizer.load(Source(repo_id=MODEL).fetch())
    return tokenizer.encode(text)[: WINDOW_TOKENS * WINDOWS]


async def complete(engine: Engine, job: Job) -> Delta:
    return merge([delta async for delta in engine.generate(job)])


async def perplexity(engine: Engine, tokens: list[int]) -> float:
    logprobs = []
    for start in range(0, len(tokens), WINDOW_TOKENS):
        job = Job(tokens[start : start + WINDOW_TOKENS], 0, logprobs=0, prompt_logprobs=True)
        read = (await complete(engine, job)).prompt_logprobs
        logprobs += [token.logprob for token in read if token.logprob is not None]
    return math.exp(-statistics.fmean(logprobs))


async def tokens_per_s(engine: Engine, streams: int, rng: random.Random) -> float:
    """New tokens over the whole time, prefill included. Fresh prompts leave no prefix to reuse."""
    prompts = [rng.choices(range(100, 10_000), k=PROMPT_TOKENS) for _ in range(streams)]
    started_s = time.perf_counter()
    replies = await asyncio.gather(*(complete(engine, Job(p, NEW_TOKENS, GREEDY)) for p in prompts))
    return sum(reply.completion_tokens for reply in replies) / (time.perf_counter() - started_s)


def measure(row: str, tokens: list[int], timing: bool) -> dict[str, float]:
    importlib.import_module(descriptor_of(spec_of(row).backend).loader("generate"))
    libraries_bytes = psutil.Process().memory_info().rss
    engine, rng = load_engine(row), random.Random(0)

    async def run() -> dict[str, float]:
        await complete(engine, Job(tokens[-PROMPT_TOKENS:], 4, GREEDY))
        figures = {"memory_mib": (psutil.Process().memory_info().rss - libraries_bytes) / 2**20}
        figures["perplexity"] = await perplexity(engine, tokens)
        for streams, repeats in REPEATS.items() if timing else ():
            rates = [await tokens_per_s(engine, streams, rng) for _ in range(repeats)]
            figures[f"streams_{streams}"] = statistics.median(rates)
        return figures

    try:
        return asyncio.run(run())
    finally:
        engine.close()


def in_new_process(function: Callable[..., Any], *arguments: Any) -> Any:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--only", nargs="+", default=[""], help="the rows that start with these")
    parser.add_argument("--no-timing", action="store_true", help="leave out tokens/s")
    options = parser.parse_args()
    # The first row is what perplexity is compared with.
    rows = [ROWS[0], *(row for row in ROWS[1:] if row.startswith(tuple(options.only)))]
    tokens = in_new_process(prepare, rows)
    print("| Backend | Weights | Memory, MiB | Tokens/s, 1 stream | 16 streams | Perplexity |")
    print("|---|---|--:|--:|--:|--:|")
    baseline = None
    for row in rows:
        figures = in_new_process(measure, row, tokens, not options.no_timing)
        baseline = baseline or figures["perplexity"]
        rates = [figures.get(f"streams_{streams}") for streams in REPEATS]
        cells = [
            *row.replace("none", "float32").split(":"),
            f"{figures['memory_mib']:.0f}",
            *(f"{rate:.0f}" if rate else "-" for rate in rates),
            f"{figures['perplexity']:.2f} ({figures['perplexity'] / baseline - 1:+.1%})",
        ]
        print(f"| {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
