"""Decode speed on one GPU: the fast path, the plain path and transformers' `generate`.

    make bench-gpu
    python -m benchmarks.gpu --shapes 8B --quantization int4

The weights are random, so nothing is downloaded. Each path picks greedy tokens after a prompt, and
only its decode steps are timed. The bandwidth limit is the rate at which a step could run if it did
nothing but read the weights and the KV once, at the speed of a large copy on this device.
"""

import argparse
import gc
import sys
import time
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from rich.console import Console
from rich.table import Table
from transformers import AutoConfig, AutoModelForCausalLM

from deployments.backends.hf.shared_attention import forward_batch, use_shared_attention
from deployments.engine.interfaces import STEP_TOKENS, Chunk
from deployments.engine.sampler import Row, sample
from deployments.specs import Share
from deployments.torch_runtime.cuda_setup import fit_to_gpu
from deployments.torch_runtime.fast_path import try_fast_path
from deployments.torch_runtime.quantization import quantize
from deployments.torch_runtime.runner import PagedRunner

_SIZES = ("hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads")
_QWEN3 = {"vocab_size": 151936, "num_key_value_heads": 8, "head_dim": 128}
SHAPES: dict[str, dict[str, Any]] = {
    "0.6B": dict(zip(_SIZES, (1024, 3072, 28, 16), strict=True), tie_word_embeddings=True) | _QWEN3,
    "8B": dict(zip(_SIZES, (4096, 12288, 36, 32), strict=True)) | _QWEN3,
    "tiny": dict(zip(_SIZES, (64, 128, 1, 2), strict=True))
    | {"vocab_size": 512, "num_key_value_heads": 1, "head_dim": 32},
}
_WARM_UP_STEPS = 4

Prompts = list[list[int]]


def random_model(shape: str, share: Share) -> Any:
    torch.manual_seed(0)
    config = AutoConfig.for_model("qwen3", **SHAPES[shape])
    with torch.device(share.device):
        model = AutoModelForCausalLM.from_config(config, dtype=getattr(torch, share.dtype))
    return model.eval().requires_grad_(False)


def now_s() -> float:
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
    return time.perf_counter()


def copy_bytes_per_s(device: str) -> float:
    source = torch.zeros(1 << (29 if device == "cuda" else 24), dtype=torch.uint8, device=device)
    target, repeats = source.clone(), 20
    started_s = now_s()
    for _ in range(repeats):
        target.copy_(source)
    return 2 * repeats * source.nbytes / (now_s() - started_s)  # it is read, and written


@torch.inference_mode()
def runner_step_s(runner: PagedRunner, prompts: Prompts, steps: int) -> float:
    """The engine's work in a step: the forward pass, the sampler, and reading the tokens back."""
    length, rows = len(prompts[0]), [Row(index) for index in range(len(prompts))]
    chunks = [Chunk(slot, 0, prompt[:-1], 0) for slot, prompt in enumerate(prompts)]
    together = max(1, STEP_TOKENS["cuda"] // length)
    for first in range(0, len(chunks), together):
        runner.forward(chunks[first : first + together])
    tokens, times_s = [prompt[-1] for prompt in prompts], []
    for position in range(length - 1, length + _WARM_UP_STEPS + steps):
        logits = runner.forward([Chunk(i, position, [token], 1) for i, token in enumerate(tokens)])
        tokens = [max(0, pick.token) for pick in sample(logits, rows)]
        times_s.append(time.perf_counter())
    for chunk in chunks:
        runner.free(chunk.slot)
    return (times_s[-1] - times_s[-1 - steps]) / steps


def generate_step_s(model: Any, prompts: Prompts, steps: int) -> float:
    times_s = []

    def record(ids: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
        times_s.append(now_s())  # `generate` waits for the device in each step anyway
        return scores

    ids = torch.tensor(prompts, device=model.device)
    model.generate(
        ids,
        attention_mask=torch.ones_like(ids),
        max_new_tokens=1 + _WARM_UP_STEPS + steps,
        do_sample=False,
        pad_token_id=0,
        logits_processor=[record],
    )
    return (times_s[-1] - times_s[-1 - steps]) / steps


def step_bytes(model: Any, tokens: int) -> int:
    """What a step has to read: the layers, the head, and the KV of `tokens`."""
    config, modules = model.config, (model.model.layers, model.lm_head)
    weights = sum(x.nbytes for each in modules for x in (*each.parameters(), *each.buffers()))
    kv_elements = 2 * config.num_hidden_layers * config.num_key_value_heads * config.head_dim
    return weights + tokens * kv_elements * model.dtype.itemsize


def measure(
    shape: str, share: Share, options: argparse.Namespace, bandwidth: float
) -> list[list[str]]:
    """A row of the table for each count of streams."""
    model = random_model(shape, share)
    quantize(model, options.quantization)
    prompts = torch.randint(
        model.config.vocab_size, (max(options.streams), options.prompt)
    ).tolist()

    def rates(step_s: Callable[[Prompts, int], float]) -> list[float]:
        found = [n / step_s(prompts[:n], options.steps) for n in options.streams]
        free_memory()
        return found

    generated = rates(partial(generate_step_s, model))
    use_shared_attention(model)
    arguments = partial(forward_batch, model), model.config.vocab_size
    runner = PagedRunner(*arguments, share.kv_tokens, share.device, "plain")
    plain = rates(partial(runner_step_s, runner))
    runner.release()
    runner, report = try_fast_path(*arguments, share, f"benchmark {shape}", model)
    if report.reason:
        print(f"{shape}: the fast path runs on {report.kernels} kernels, because {report.reason}")
    fast = rates(partial(runner_step_s, runner))

    rows, context = [], options.prompt + _WARM_UP_STEPS + options.steps // 2
    for streams, *each in zip(options.streams, fast, plain, generated, strict=True):
        limit = streams * bandwidth / step_bytes(model, streams * context)
        ratios = f"{each[0] / each[1]:.1f}×", f"{each[0] / limit:.0%}"
        rows.append([shape, str(streams), *(f"{rate:,.0f}" for rate in each), *ratios])
    return rows


def free_memory() -> None:
    gc.collect()
    torch.cuda.empty_cache()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--shapes", nargs="+", choices=SHAPES, default=["0.6B", "8B"])
    parser.add_argument("--streams", nargs="+", type=int, default=[1, 16, 64])
    parser.add_argument("--prompt", type=int, default=256, help="tokens in each prompt")
    parser.add_argument("--steps", type=int, default=64, help="decode steps that are timed")
    parser.add_argument("--quantization", choices=["int8", "int4"])
    parser.add_argument("--bandwidth-gb-s", type=float, help="in place of the measured copy")
    parser.add_argument(
        "--cpu", action="store_true", help="try the script, with TRITON_INTERPRET=1"
    )
    options = parser.parse_args()
    if not options.cpu and not torch.cuda.is_available():
        print(
            "Skipped: this needs an NVIDIA GPU and a CUDA build of torch. See `fleetserve doctor`."
        )
        sys.exit(0)

    context, streams = options.prompt + _WARM_UP_STEPS + options.steps, max(options.streams)
    share = Share("transformers", "cuda", "bfloat16", context, streams, context * streams)
    share = replace(share, device="cpu", dtype="float32") if options.cpu else fit_to_gpu(share)
    bandwidth = 1e9 * (options.bandwidth_gb_s or 0) or copy_bytes_per_s(share.device)
    name = "CPU" if options.cpu else torch.cuda.get_device_name()
    weights = options.quantization or share.dtype
    table = Table(
        *("Shape", "Streams", "Fast", "Plain", "generate", "Fast / plain", "Of the limit"),
        title=f"Tokens/s on {name}, {weights}, {bandwidth / 1e9:.0f} GB/s",
    )
    for shape in options.shapes:
        try:
            for row in measure(shape, share, options, bandwidth):
                table.add_row(*row)
        except torch.OutOfMemoryError:
            print(f"{shape}: skipped, because it does not fit on this GPU")
        free_memory()
    Console().print(table)


if __name__ == "__main__":
    main()
