"""Perplexity and memory of GGUF files on our engine, against llama.cpp and the files' sizes.

    python -m benchmarks.gguf_files [--only Q8_0]

Takes llama-perplexity and llama-quantize from PATH. Both sides score the second half of each
window of the same text: the chapter "Execution model" of Python's language reference.

The weights' memory is the resident size of a process that has loaded the file and answered once,
less that of one that did so with a stub: a file with the same tokenizer and almost no weights.
"""

import argparse
import asyncio
import math
import re
import statistics
import subprocess
import sys
import tempfile
from contextlib import closing
from pathlib import Path
from pydoc_data.topics import topics

import psutil

from benchmarks.compare import weights
from benchmarks.quantization import GREEDY, complete, in_new_process
from deployments.backends.loading import load_model
from deployments.engine.interfaces import Engine, Job
from deployments.files.sources import Source
from deployments.protocol.specs import ChatSpec
from deployments.sizing.hardware import cpu_count
from deployments.sizing.shares import standalone_share

FILES = {"Q8_0": weights.q8_0_file, "Q4_K_M": weights.q4_k_m_file}
TEXT = " ".join(topics["execmodel"].split())
WINDOW_TOKENS, WINDOWS = 512, 3
_STUB_SHAPE = {"num_hidden_layers": 1, "hidden_size": 64, "intermediate_size": 64}


def load_engine(file: Path, max_context: int) -> Engine:
    settings = {"source": str(file), "backend": "native", "device": "cpu"}
    spec = ChatSpec.model_validate(settings | {"max_context": max_context, "max_concurrency": 1})
    return load_model(spec, [standalone_share(spec)]).model.engine


def our_perplexity(file: Path) -> float:
    from deployments.tokenization.hf import HfTokenizer

    tokens = HfTokenizer.load(weights.folder(weights.SMOL)).encode(TEXT)

    async def score(engine: Engine) -> float:
        logprobs = []
        for start in range(0, WINDOWS * WINDOW_TOKENS, WINDOW_TOKENS):
            job = Job(tokens[start : start + WINDOW_TOKENS], 0, logprobs=0, prompt_logprobs=True)
            read = (await complete(engine, job)).prompt_logprobs
            logprobs += [token.logprob for token in read[WINDOW_TOKENS // 2 + 1 :]]
        return math.exp(-statistics.fmean(logprobs))

    with closing(load_engine(file, 2 * WINDOW_TOKENS)) as engine:
        return asyncio.run(score(engine))


def llama_perplexity(file: Path) -> float:
    with tempfile.NamedTemporaryFile("w", encoding="utf-8") as text:
        print(TEXT, file=text, flush=True)
        command = [weights.llama_program("llama-perplexity"), "--model", file, "--file", text.name]
        command += ["--ctx-size", WINDOW_TOKENS, "--batch-size", WINDOW_TOKENS, "--chunks", WINDOWS]
        command += ["--threads", cpu_count(), "--no-escape", "--no-warmup", "--offline"]
        done = subprocess.run(list(map(str, command)), capture_output=True, text=True)
    if not (found := re.search(r"Final estimate: PPL = ([\d.]+)", done.stdout + done.stderr)):
        sys.exit(f"llama-perplexity failed: {done.stderr[-300:]}")
    return float(found[1])


def resident_bytes(file: Path) -> int:
    """The context is short, so that the KV cache adds next to nothing."""
    with closing(load_engine(file, 32)) as engine:
        asyncio.run(complete(engine, Job(list(range(100, 108)), 4, GREEDY)))
        return psutil.Process().memory_info().rss


def stub_file() -> Path:
    from deployments.backends.llama.convert import cached_conversion

    folder = weights.random_model(weights.TWIN, **_STUB_SHAPE)
    file = cached_conversion(Source(folder=folder), "q8_0")
    load_engine(file, 32).close()  # the first load fills caches, and a later one is weighed
    return file


def compare(names: list[str]) -> None:
    stub = in_new_process(stub_file)
    overhead_bytes = in_new_process(resident_bytes, stub) - stub.stat().st_size
    print("| File | Perplexity | llama.cpp's | Size, MB | Weights in memory, MB | Process, MB |")
    print("|---|--:|--:|--:|--:|--:|")
    for name in names:
        file = FILES[name]()
        theirs, ours = llama_perplexity(file), in_new_process(our_perplexity, file)
        file_bytes, process_bytes = file.stat().st_size, in_new_process(resident_bytes, file)
        weights_bytes = process_bytes - overhead_bytes
        cells = [
            name,
            f"{ours:.3f} ({ours / theirs - 1:+.2%})",
            f"{theirs:.3f}",
            f"{file_bytes / 1e6:.0f}",
            f"{weights_bytes / 1e6:.0f} ({weights_bytes / file_bytes - 1:+.1%})",
            f"{process_bytes / 1e6:.0f}",
        ]
        print(f"| {' | '.join(cells)} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--only", nargs="+", choices=FILES, default=list(FILES))
    try:
        compare(parser.parse_args().only)
    except weights.Missing as remedy:
        sys.exit(str(remedy))


if __name__ == "__main__":
    main()
