"""A reranker backend against plain transformers on the same pairs, in one process and without HTTP.

    python -m benchmarks.rerank [--backend transformers|onnx|vllm] [--callers 32] [--rounds 3]

Each caller sends a query and 10 synthetic documents of 20 to 130 words, about 84 tokens a pair.
The baselines get all callers' pairs at once. Each figure is the median of the rounds.
"""

import argparse
import asyncio
import random
import statistics
import time
from collections.abc import Sequence
from typing import Any

import torch
from transformers import AutoModelForSequenceClassification, AutoTokenizer

from deployments.backends.loading import load_model
from deployments.files.sources import Source
from deployments.protocol.messages import ScoreRequest
from deployments.protocol.specs import RerankerSpec
from deployments.scoring.interfaces import Scorer
from deployments.sizing.shares import standalone_share

Pair = tuple[str, str]

SOURCE = "cross-encoder/ms-marco-MiniLM-L6-v2"
WORDS = "the city has a river and many people live in old houses near its market or station"
DOCUMENTS_PER_CALLER = 10


def make_pairs(callers: int) -> list[Pair]:
    rng, words = random.Random(0), WORDS.split()
    queries = [" ".join(rng.choices(words, k=6)) for _ in range(callers)]
    return [
        (query, " ".join(rng.choices(words, k=rng.randint(20, 130))))
        for query in queries
        for _ in range(DOCUMENTS_PER_CALLER)
    ]


@torch.inference_mode()
def run_plain(model: Any, tokenizer: Any, pairs: Sequence[Pair], batch_size: int) -> list[float]:
    margins = []
    for start in range(0, len(pairs), batch_size):
        queries, documents = map(list, zip(*pairs[start : start + batch_size], strict=True))
        inputs = tokenizer(queries, documents, padding=True, return_tensors="pt")
        margins += model(**inputs).logits[:, 0].tolist()
    return margins


async def run_callers(scorer: Scorer, pairs: Sequence[Pair]) -> list[float]:
    starts = range(0, len(pairs), DOCUMENTS_PER_CALLER)
    requests = [ScoreRequest(pairs[start : start + DOCUMENTS_PER_CALLER]) for start in starts]
    answers = await asyncio.gather(*map(scorer.score, requests))
    return [score.margin for scores in answers for score in scores]


async def one_pair_ms(scorer: Scorer, pairs: Sequence[Pair]) -> float:
    times_ms = []
    for pair in pairs[:20]:
        await asyncio.sleep(random.uniform(0, 0.1))  # or each would arrive just as a batch starts
        started_s = time.perf_counter()
        await scorer.score(ScoreRequest([pair]))
        times_ms.append(1000 * (time.perf_counter() - started_s))
    return statistics.median(times_ms)


async def compare(scorer: Scorer, spec: RerankerSpec, pairs: list[Pair], rounds: int) -> None:
    folder = Source.of(spec).fetch()
    tokenizer = AutoTokenizer.from_pretrained(folder)
    model = AutoModelForSequenceClassification.from_pretrained(folder, dtype=torch.float32).eval()
    by_length = sorted(pairs, key=lambda pair: len(pair[1]))
    runs = {
        "transformers, batches of 32": lambda: asyncio.to_thread(
            run_plain, model, tokenizer, pairs, 32
        ),
        "transformers, sorted, batches of 8": lambda: asyncio.to_thread(
            run_plain, model, tokenizer, by_length, 8
        ),
        f"Fleetserve on {spec.backend}": lambda: run_callers(scorer, pairs),
    }
    rates: dict[str, list[float]] = {name: [] for name in runs}
    margins = {}
    for _ in range(rounds + 1):  # the first warms up
        for name, run in runs.items():
            started_s = time.perf_counter()
            margins[name] = await run()
            rates[name].append(len(pairs) / (time.perf_counter() - started_s))
    for name, measured in rates.items():
        print(f"{name}: {statistics.median(measured[1:]):.0f} pairs/s")
    plain, _, ours = margins.values()
    print(f"Largest margin error: {max(abs(a - b) for a, b in zip(plain, ours, strict=True)):.1e}")

    print(f"One pair, alone: {await one_pair_ms(scorer, pairs):.0f} ms")
    large = asyncio.create_task(scorer.score(ScoreRequest((pairs * 10_000)[:10_000])))
    while not scorer.activity().running:  # noqa: ASYNC110 - the scorer has no event for this
        await asyncio.sleep(0.05)
    print(f"One pair, during a request of 10,000: {await one_pair_ms(scorer, pairs):.0f} ms")
    large.cancel()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--backend", default="transformers")
    parser.add_argument("--callers", type=int, default=32)
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    spec = RerankerSpec(source=SOURCE, backend=options.backend, device="cpu")
    scorer = load_model(spec, [standalone_share(spec)]).model
    try:
        asyncio.run(compare(scorer, spec, make_pairs(options.callers), options.rounds))
    finally:
        scorer.close()


if __name__ == "__main__":
    main()
