"""The weights that the servers share. What is not downloaded is made on first use, and cached."""

import shutil
import subprocess
from pathlib import Path
from typing import Any

from deployments.errors import LoadError
from deployments.files.artifacts import cached_artifact
from deployments.files.sources import Source
from deployments.protocol.specs import BaseSpec, EmbeddingSpec

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
SMOL_LARGE = "HuggingFaceTB/SmolLM2-1.7B-Instruct"
RERANKER = "cross-encoder/ms-marco-MiniLM-L6-v2"
EMBEDDER = "sentence-transformers/all-MiniLM-L6-v2"

_TWIN_SHAPE = {
    "num_hidden_layers": 16,
    "hidden_size": 640,
    "intermediate_size": 2048,
    "num_attention_heads": 10,
    "num_key_value_heads": 2,
    "head_dim": 64,
    "max_position_embeddings": 8192,
    "tie_word_embeddings": True,
}
TWIN = "qwen3"
# What each family adds to its dense twin's shape.
FAMILIES: dict[str, dict[str, Any]] = {
    TWIN: {"model_type": "qwen3"},
    "gemma3": {"model_type": "gemma3_text", "sliding_window": 256, "query_pre_attn_scalar": 64},
    "qwen3_moe": {
        "model_type": "qwen3_moe",
        "num_experts": 16,
        "num_experts_per_tok": 4,
        "moe_intermediate_size": 512,
        "norm_topk_prob": True,
    },
    "qwen3_5": {
        "model_type": "qwen3_5_text",
        "linear_num_key_heads": 5,
        "linear_num_value_heads": 5,
        "linear_key_head_dim": 64,
        "linear_value_head_dim": 64,
        "rope_parameters": {
            "rope_type": "default",
            "rope_theta": 1e7,
            "partial_rotary_factor": 0.25,
            "mrope_section": [3, 3, 2],
            "mrope_interleaved": True,
        },
    },
}


class Missing(Exception):
    """A peer is not installed. The message says how to get it."""


def llama_program(name: str) -> str:
    if not (program := shutil.which(name)):
        raise Missing(f"put a {name} built with GGML_NATIVE on PATH")
    return program


def folder(source: str) -> Path:
    spec = EmbeddingSpec(source=source) if source == EMBEDDER else BaseSpec(source=source)
    return Source.of(spec).fetch()


def q8_0_file() -> Path:
    """The very file that Fleetserve converts SmolLM2-135M to."""
    from deployments.backends.llama.convert import cached_conversion

    return cached_conversion(Source(repo_id=SMOL), "q8_0")


def q4_k_m_file() -> Path:
    """SmolLM2-1.7B as such files are published: in f16 first, then through llama-quantize."""
    source, name = Source(repo_id=SMOL_LARGE), "model-Q4_K_M.gguf"

    def build(out: Path) -> None:
        from deployments.backends.llama.convert import convert

        program, unquantised = llama_program("llama-quantize"), out / "f16.gguf"
        convert(source, unquantised, "f16")
        command = [program, str(unquantised), str(out / name), "Q4_K_M"]
        done = subprocess.run(command, capture_output=True, text=True, errors="replace")
        if done.returncode:
            raise LoadError(f"llama-quantize failed: {done.stderr[-300:]}")
        unquantised.unlink()

    return cached_artifact(source, "benchmark", 1, {"quantization": "Q4_K_M"}, build) / name


def random_model(family: str, **changes: Any) -> Path:
    """Seeded bfloat16 weights, with SmolLM2's tokenizer. `changes` are to its config."""
    source, settings = Source(repo_id=SMOL), _TWIN_SHAPE | FAMILIES[family] | changes

    def build(out: Path) -> None:
        import torch
        from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

        smol = source.read_json("config.json")
        tokens = ("vocab_size", "bos_token_id", "eos_token_id", "pad_token_id")
        config = AutoConfig.for_model(**settings, **{key: smol[key] for key in tokens})
        torch.manual_seed(0)
        AutoModelForCausalLM.from_config(config).to(torch.bfloat16).save_pretrained(out)
        AutoTokenizer.from_pretrained(source.fetch()).save_pretrained(out)

    return cached_artifact(source, "benchmark", 1, settings, build)
