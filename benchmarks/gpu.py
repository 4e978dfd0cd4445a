"""Decode speed and sleep on one GPU, against Fleetserve's targets.

    make bench-gpu
    python -m benchmarks.gpu --shapes 8B --quantization int4

The weights are random, so nothing is downloaded. Each path picks greedy tokens after a prompt, with
no drafts, and is timed only while all its streams decode. The bandwidth limit is the rate at which
a step could run if it did nothing but read the weights and the KV once, at the card's rated speed.
"""

import argparse
import asyncio
import gc
import sys
import tempfile
import time
from contextlib import closing
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import torch
from rich.console import Console
from rich.table import Table
from tokenizers import Tokenizer, models
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast

from deployments.backends.hf.described import from_modules
from deployments.backends.loading import load_model
from deployments.engine.interfaces import Engine, Job
from deployments.engine.loop import BatchingEngine
from deployments.executors.cuda_setup import disable_cudnn_attention
from deployments.executors.described import described_runner
from deployments.files.packages import installed_version
from deployments.protocol.budgets import MIB
from deployments.protocol.messages import Sampling
from deployments.protocol.specs import Backend, ChatSpec, Share
from deployments.sizing.backend_descriptor import installed_runtimes
from deployments.sizing.execution import choose_execution
from deployments.sizing.model_shape import from_config
from deployments.sizing.shares import standalone_share
from deployments.sleep.suspension import suspension_of
from deployments.tokenization.hf import HfTokenizer

_SIZES = ("hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads")
_QWEN3 = {"vocab_size": 151936, "num_key_value_heads": 8, "head_dim": 128}
SHAPES: dict[str, dict[str, Any]] = {
    "0.6B": dict(zip(_SIZES, (1024, 3072, 28, 16), strict=True), tie_word_embeddings=True) | _QWEN3,
    "8B": dict(zip(_SIZES, (4096, 12288, 36, 32), strict=True)) | _QWEN3,
    "tiny": dict(zip(_SIZES, (64, 128, 1, 2), strict=True))
    | {"vocab_size": 512, "num_key_value_heads": 1, "head_dim": 32},
}
_WARM_UP_STEPS = 4
_GREEDY = Sampling(temperature=0)

Prompts = list[list[int]]


class Rates(NamedTuple):
    """Tokens per second."""

    fast: float
    top_p: float  # the fast path again, sampling with top_p 0.9
    plain: float
    generate: float
    limit: float


def random_model(shape: str, share: Share) -> Any:
    torch.manual_seed(0)
    config = AutoConfig.for_model("qwen3", **SHAPES[shape])
    with torch.device(share.device):
        model = AutoModelForCausalLM.from_config(config, dtype=getattr(torch, share.dtype))
    return model.eval().requires_grad_(False)


def save_tokenizer(folder: Path, vocab_size: int) -> None:
    words = models.WordLevel({f"w{token}": token for token in range(vocab_size)}, "w0")
    PreTrainedTokenizerFast(tokenizer_object=Tokenizer(words)).save_pretrained(folder)


async def engine_rate(
    engine: Engine, prompts: Prompts, steps: int, sampling: Sampling = _GREEDY
) -> float:
    async def token_times_s(prompt: list[int]) -> list[float]:
        job = Job(prompt, steps, sampling, prefix_reuse=False, speculation=False)
        return [
            time.perf_counter() async for delta in engine.generate(job) for _ in delta.token_ids
        ]

    streams = await asyncio.gather(*map(token_times_s, prompts))
    start_s, end_s = max(s[_WARM_UP_STEPS] for s in streams), min(s[-1] for s in streams)
    if end_s <= start_s:
        sys.exit("A stream ended before the last prompt was read. Raise --steps.")
    # Each stream's own rate, from its first to its last token in that time.
    timed = [[at_s for at_s in stream if start_s <= at_s <= end_s] for stream in streams]
    return sum((len(each) - 1) / (each[-1] - each[0]) for each in timed)


def generate_rate(model: Any, prompts: Prompts, steps: int) -> float:
    times_s = []

    def record(ids: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
        scores[0, 0].item()  # `generate` waits for the device in each step anyway
        times_s.append(time.perf_counter())
        return scores

    ids = torch.tensor(prompts, device=model.device)
    model.generate(
        ids,
        attention_mask=torch.ones_like(ids),
        max_new_tokens=steps,
        do_sample=False,
        pad_token_id=0,
        logits_processor=[record],
    )
    timed = times_s[_WARM_UP_STEPS:]
    return len(prompts) * (len(timed) - 1) / (timed[-1] - timed[0])


def step_bytes(model: Any, tokens: int, quantization: str | None = None) -> int:
    """What a step has to read: the layers, the head, and the KV of `tokens`."""
    config, modules = model.config, (model.model.layers, model.lm_head)
    weights = sum(x.nbytes for each in modules for x in (*each.parameters(), *each.buffers()))
    if quantization:
        weights = int(weights / model.dtype.itemsize * {"int8": 1, "int4": 0.625}[quantization])
    kv_elements = 2 * config.num_hidden_layers * config.num_key_value_heads * config.head_dim
    return weights + tokens * kv_elements * model.dtype.itemsize


def random_prompts(shape: str, streams: int, length: int) -> Prompts:
    return torch.randint(SHAPES[shape]["vocab_size"], (streams, length)).tolist()


async def measure(shape: str, share: Share, folder: Path, options: Any) -> dict[int, Rates]:
    """By the count of streams."""
    model, tokenizer = random_model(shape, share), HfTokenizer.load(folder)
    disable_cudnn_attention()  # it plans anew for each length, which would slow `generate`
    loads = [random_prompts(shape, n, options.prompt) for n in options.streams]
    generated = [generate_rate(model, prompts, options.steps) for prompts in loads]
    spec = ChatSpec(source=shape, quantization=options.quantization)

    async def rates(own: Share, sampling: list[Sampling]) -> list[list[float]]:
        free_memory()
        execution = choose_execution(spec, from_config(model.config.to_dict()), own)
        served = described_runner(
            from_modules(model, "lm", own, spec), own, execution, f"benchmark {shape}"
        )
        if served.execution.reasons and own.kernels == "auto":
            print(f"{shape} runs with {served.execution.info()}")
        with closing(BatchingEngine(served.runner, tokenizer, own)) as engine:
            return [
                [await engine_rate(engine, p, options.steps, s) for p in loads] for s in sampling
            ]

    plain = await rates(replace(share, kernels="plain"), [_GREEDY])
    fast = await rates(share, [_GREEDY, Sampling(top_p=0.9)])
    context, bandwidth = options.prompt + options.steps // 2, 1e9 * options.bandwidth_gb_s
    limits = [
        n * bandwidth / step_bytes(model, n * context, spec.quantization) for n in options.streams
    ]
    return dict(zip(options.streams, map(Rates, *fast, *plain, generated, limits), strict=True))


def saved_spec(folder: Path, backend: Backend, share: Share) -> ChatSpec:
    limits = {"max_context": share.max_context, "max_concurrency": share.max_concurrency}
    return ChatSpec(source=str(folder), backend=backend, device=share.device, **limits)


async def measure_sleep(spec: ChatSpec, prompts: Prompts) -> str:
    """For a model that is loaded from its files as a replica loads it, and has served."""
    loaded = load_model(spec, [standalone_share(spec)])
    with closing(loaded.model.engine) as engine:
        await engine_rate(engine, prompts, 32)
        suspension = suspension_of(loaded.model, loaded.share)
        assert suspension
        suspension.sleep()
        reserved_bytes, started_s = torch.cuda.memory_reserved(), time.perf_counter()
        suspension.wake()
        wake_s = time.perf_counter() - started_s
    part = reserved_bytes / loaded.share.memory_bytes
    return f"{part:.1%} ({reserved_bytes // MIB} MiB); it wakes in {wake_s:.2f} s"


async def vllm_rate(spec: ChatSpec, prompts: Prompts, steps: int) -> float:
    with closing(load_model(spec, [standalone_share(spec)]).model.engine) as engine:
        return await engine_rate(engine, prompts, steps)


def free_memory() -> None:
    gc.collect()
    torch.cuda.empty_cache()


async def run(share: Share, folder: Path, options: Any) -> None:
    small = "tiny" if options.cpu else "0.6B"
    save_tokenizer(folder, SHAPES[small]["vocab_size"])
    random_model(small, share).save_pretrained(folder)
    free_memory()
    prompts = random_prompts(small, share.max_concurrency, options.prompt)
    asleep = await measure_sleep(saved_spec(folder, "transformers", share), prompts[:4])
    table = Table(
        *("Shape", "Streams", "Fast", "With top-p", "Plain", "generate", "Of the limit"),
        title=f"Tokens/s in {options.quantization or share.dtype}",
    )
    found: dict[tuple[str, int], Rates] = {}
    for shape in options.shapes:
        try:
            for streams, rates in (await measure(shape, share, folder, options)).items():
                found[shape, streams] = rates
                figures = (f"{rate:,.0f}" for rate in rates[:-1])
                table.add_row(shape, str(streams), *figures, f"{rates.fast / rates.limit:.0%}")
        except torch.OutOfMemoryError:
            print(f"{shape}: skipped, because it does not fit on this GPU")
        free_memory()
    Console().print(table)

    targets = Table("Check", "Target", "Measured")
    if large := found.get(("8B", 1)):
        targets.add_row("8B, one stream: of the limit", "75%", f"{large.fast / large.limit:.0%}")
    if busy := found.get((small, len(prompts))):
        load, versus_vllm = f"{small}, {len(prompts)} streams", "vLLM is not installed"
        targets.add_row(f"{load}: to generate", "5×", f"{busy.fast / busy.generate:.1f}×")
        if "vllm" in installed_runtimes().on(share.device):
            rate = await vllm_rate(saved_spec(folder, "vllm", share), prompts, options.steps)
            versus_vllm = f"{busy.fast / rate:.2f}×"
        targets.add_row(f"{load}: to vLLM", "1×", versus_vllm)
    targets.add_row(f"{small} asleep: reserved, of its share", "Under 5%", asleep)
    Console().print(targets)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--shapes", nargs="+", choices=SHAPES, default=["0.6B", "8B"])
    parser.add_argument("--streams", nargs="+", type=int, default=[1, 16, 64])
    parser.add_argument("--prompt", type=int, default=256, help="tokens in each prompt")
    parser.add_argument("--steps", type=int, default=96, help="tokens in each reply")
    parser.add_argument("--quantization", choices=["int8", "int4"])
    parser.add_argument("--bandwidth-gb-s", type=float, help="in place of the card's own figure")
    parser.add_argument("--cpu", action="store_true", help="try the script, with --shapes tiny")
    options = parser.parse_args()
    context, streams = options.prompt + options.steps, max(options.streams)
    share = Share("transformers", "cpu", "float32", context, streams, context * streams)
    if options.cpu:
        options.bandwidth_gb_s = options.bandwidth_gb_s or 10
    elif torch.cuda.is_available():
        card = torch.cuda.get_device_properties(0)
        share = replace(share, device="cuda", dtype="bfloat16" if card.major >= 8 else "float16")
        # The clock is in kHz and the width in bits. Memory moves data twice in a cycle.
        rated_gb_s = 2 * card.memory_clock_rate * card.memory_bus_width / 8e6
        options.bandwidth_gb_s = options.bandwidth_gb_s or rated_gb_s
        versions = (
            f"{name} {installed_version(name)}" for name in ("torch", "triton", "transformers")
        )
        print(f"{card.name}, {options.bandwidth_gb_s:,.0f} GB/s; {', '.join(versions)}")
    else:
        print(
            "Skipped: this needs an NVIDIA GPU and a CUDA build of torch. See `fleetserve doctor`."
        )
        return
    with tempfile.TemporaryDirectory() as folder:
        asyncio.run(run(share, Path(folder), options))


if __name__ == "__main__":
    main()
