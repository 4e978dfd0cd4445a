"""Compares the working memory that the plan books for a long text with what it takes. Linux, CPU.

    python -m benchmarks.working_memory [CASE ...]

Each case is a random model of two layers: one layer's tensors are freed before the next runs, so
depth does not matter. The peak is how far resident memory rises while the model reads a prompt, or
two texts, as long as its context. Exits with 1 if a peak is above what is booked.
"""

import asyncio
import gc
import os
import sys
import tempfile
from pathlib import Path
from typing import Any

from transformers import AutoModel, AutoModelForCausalLM

from benchmarks.memory_estimate import peak_bytes
from deployments.backends.loading import load_model
from deployments.engine.interfaces import Job
from deployments.protocol.budgets import MIB
from deployments.protocol.messages import EmbedRequest
from deployments.sizing.hardware import return_freed_memory
from deployments.sizing.memory_estimate import activation_bytes
from deployments.sizing.model_shape import read_shape
from deployments.sizing.shares import standalone_share
from tests.support.planning import spec
from tests.support.tiny_embedders import save_modules
from tests.support.tiny_rerankers import save_qwen3

NARROW = {
    "hidden_size": 128,
    "intermediate_size": 256,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 16384,
    "vocab_size": 1024,
}
QWEN3_EMBEDDING = {
    "hidden_size": 1024,
    "intermediate_size": 3072,
    "num_attention_heads": 16,
    "num_key_value_heads": 8,
    "head_dim": 128,
}
RELATIVE = {"relative_attention": True, "pos_att_type": ["p2c", "c2p"], "position_buckets": 256}
SPECIAL_IDS = dict.fromkeys(("bos_token_id", "eos_token_id", "cls_token_id", "sep_token_id"), 0)
# The kind, model type, changes to the config, tokens, and settings.
CASES: dict[str, tuple[str, str, dict[str, Any], int, dict[str, Any]]] = {
    "qwen3": ("embedding", "qwen3", QWEN3_EMBEDDING, 4096, {}),
    "xlm-roberta": ("embedding", "xlm-roberta", {}, 8192, {"cpus": 2}),
    "modernbert": ("embedding", "modernbert", SPECIAL_IDS, 4096, {}),
    "mistral": ("embedding", "mistral", {"sliding_window": 512}, 4096, {}),
    "mpnet": ("embedding", "mpnet", {}, 2048, {}),
    "deberta": ("embedding", "deberta-v2", RELATIVE, 2048, {}),
    "xlm-roberta-onnx": ("embedding", "xlm-roberta", {}, 2048, {"backend": "onnx"}),
    "chat": ("chat", "qwen2", {}, 16384, {}),
    "chat-plain": ("chat", "qwen2", {}, 16384, {"kernels": "plain"}),
    "chat-unbatched": ("chat", "bloom", {}, 8192, {}),
    "chat-onnx": ("chat", "qwen2", {}, 8192, {"backend": "onnx"}),
    "chat-gguf": ("chat", "qwen2", {}, 8192, {"backend": "llama_cpp", "quantization": "q8_0"}),
    "chat-gguf-f32": ("chat", "qwen2", {}, 8192, {"backend": "llama_cpp"}),
}


async def read(model: Any, kind: str, ids: list[int]) -> None:
    if kind == "embedding":
        await model.embed(EmbedRequest([ids, ids]))
    else:
        async for _ in model.engine.generate(Job(prompt_ids=ids[:-2], max_tokens=2)):
            pass


async def measure(name: str, folder: Path) -> tuple[int, int]:
    """The bytes that are booked, with those of KV, and the peak."""
    kind, model_type, changes, tokens, settings = CASES[name]
    auto_class = AutoModel if kind == "embedding" else AutoModelForCausalLM
    save_qwen3(folder, auto_class, model_type, **NARROW | changes)
    if kind == "embedding":
        save_modules(folder)
    settings = {"backend": "transformers", "max_concurrency": 4, "cpus": 1} | settings
    wanted = spec(folder, kind, max_context=tokens, **settings)
    share = standalone_share(wanted, "cpu")
    model = load_model(wanted, [share]).model
    await read(model, kind, [6] * 8)
    gc.collect()
    return_freed_memory()
    Path("/proc/self/clear_refs").write_text("5")  # noqa: ASYNC240  # resets the high-water mark
    before = peak_bytes(os.getpid())
    await read(model, kind, [5] * tokens)
    booked = activation_bytes(wanted, read_shape(wanted), share) + share.kv_bytes
    return booked, peak_bytes(os.getpid()) - before


def main() -> int:
    print("| Case | Tokens | Booked | Peak |\n" + "|---" * 4 + "|")
    holds = True
    for name in sys.argv[1:] or CASES:
        with tempfile.TemporaryDirectory() as folder:
            booked, peak = asyncio.run(measure(name, Path(folder)))
        holds &= peak <= booked
        row = f"| {name} | {CASES[name][3]} | {booked / MIB:.0f} MiB | {peak / MIB:.0f} MiB |"
        print(row, flush=True)
    return 0 if holds else 1


if __name__ == "__main__":
    sys.exit(main())
