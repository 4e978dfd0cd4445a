"""Decode speed of a hybrid model at several streams: batched, and one sequence at a time.

The model has the shape of LFM2-350M and random weights. Run `python -m benchmarks.hybrid`.
"""

import argparse
import time
from typing import Any

import torch
from transformers import AutoConfig, AutoModelForCausalLM

from deployments.backends.hf.generate import choose_runner
from deployments.backends.hf.unbatched_runner import UnbatchedRunner
from deployments.engine.interfaces import Chunk, Runner
from deployments.protocol.specs import Share
from deployments.sizing.hardware import cpu_count

ATTENTION_LAYERS = (2, 5, 8, 10, 12, 14)
PROMPT_TOKENS = 16


def lfm2(layers: int) -> Any:
    """As a bfloat16 checkpoint loads on a CPU: in float32."""
    config = AutoConfig.for_model(
        "lfm2",
        vocab_size=65536,
        hidden_size=1024,
        intermediate_size=6656,
        num_hidden_layers=layers,
        num_attention_heads=16,
        num_key_value_heads=8,
        layer_types=["full_attention" if i in ATTENTION_LAYERS else "conv" for i in range(layers)],
    )
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_config(config).eval().requires_grad_(False)
    for parameter in model.parameters():
        parameter.copy_(parameter.bfloat16())
    return model


def tokens_per_s(runner: Runner, streams: int, steps: int) -> float:
    """Greedy decoding after a short prompt, which is not timed."""
    prompt = list(range(100, 100 + PROMPT_TOKENS))
    logits = runner.forward([Chunk(slot, 0, prompt, 1) for slot in range(streams)])
    started = time.perf_counter()
    for position in range(PROMPT_TOKENS, PROMPT_TOKENS + steps):
        tokens = enumerate(logits.argmax(-1).tolist())
        logits = runner.forward([Chunk(slot, position, [token], 1) for slot, token in tokens])
    return streams * steps / (time.perf_counter() - started)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--streams", type=int, nargs="+", default=[1, 16])
    parser.add_argument("--steps", type=int, default=24)
    parser.add_argument("--layers", type=int, default=16)
    parser.add_argument("--threads", type=int, default=cpu_count())
    args = parser.parse_args()
    torch.set_num_threads(args.threads)

    model = lfm2(args.layers)
    print(f"LFM2, {model.num_parameters() / 1e6:.0f}M random weights, {args.threads} threads")
    own_cache = tokens_per_s(UnbatchedRunner(model, model.config.vocab_size), 1, args.steps)
    context, most = PROMPT_TOKENS + args.steps, max(args.streams)
    share = Share("transformers", "cpu", "float32", context, most, context * most)
    runner, report, obstacle = choose_runner(model, share, "lfm2")
    if obstacle:
        raise SystemExit(f"The model does not batch: {obstacle}")
    rates = {streams: tokens_per_s(runner, streams, args.steps) for streams in args.streams}

    print("\n| Runner | Streams | Tokens/s | Against the first batched row |\n|---|---|---|---|")
    rows = [("transformers' own cache", 1, own_cache)]
    rows += [(f"batched, {report.kernels} kernels", *row) for row in rates.items()]
    for name, streams, rate in rows:
        print(f"| {name} | {streams} | {rate:.1f} | {rate / rates[args.streams[0]]:.1f}× |")


if __name__ == "__main__":
    main()
