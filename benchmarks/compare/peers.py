"""Every server in the comparison: how it starts, how it is tuned and what work it gets."""

import importlib.util
import json
import os
import shutil
import sys
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from benchmarks.compare import workloads as work
from benchmarks.compare.machine import has_bfloat16_instructions
from benchmarks.compare.process import Command
from benchmarks.compare.servers.deployed import READY
from deployments.files.sources import Source
from deployments.protocol.specs import BaseSpec, EmbeddingSpec

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
SMOL_LARGE = "HuggingFaceTB/SmolLM2-1.7B-Instruct"
RERANKER = "cross-encoder/ms-marco-MiniLM-L6-v2"
EMBEDDER = "sentence-transformers/all-MiniLM-L6-v2"

CORES = sorted(os.sched_getaffinity(0))
VLLM_VENV = Path(__file__).parents[2] / ".venv-vllm"
_CONTEXT = 2304  # holds the longest request
_OFFLINE = {"HF_HUB_OFFLINE": "1", "HF_HUB_DISABLE_TELEMETRY": "1"}

Work = Sequence[work.Workload]


class Missing(Exception):
    """A peer is not installed. The message says how to get it."""


@dataclass(frozen=True)
class Server:
    command: Callable[[int], Command]  # given a port
    models: Mapping[str, Work]
    by_default: bool = True  # if not, it runs only when `--only` names it


def _folder(source: str) -> Path:
    spec = EmbeddingSpec(source=source) if source == EMBEDDER else BaseSpec(source=source)
    return Source.of(spec).fetch()


def _gguf() -> Path:
    """The very file that Fleetserve converts SmolLM2 to."""
    from deployments.backends.llama.convert import cached_conversion

    return cached_conversion(Source.of(BaseSpec(source=SMOL)), "q8_0")


def _module(name: str, port: int, *arguments: object) -> list[object]:
    return [sys.executable, "-m", f"benchmarks.compare.servers.{name}", port, *arguments]


def _fleet(**models: tuple[Mapping[str, Any], Work]) -> Server:
    """Few models to a fleet, since an idle replica takes some CPU from the one being measured."""
    fixed = {"device": "cpu", "replicas": {"min": 1, "max": 1}}

    def settings(spec: Mapping[str, Any]) -> dict[str, Any]:
        return {key: str(v()) if callable(v) else v for key, v in spec.items()} | fixed

    def command(port: int) -> Command:
        specs = {name: settings(spec) for name, (spec, _) in models.items()}
        return Command(_module("deployed", port, json.dumps(specs)), ready_text=READY)

    return Server(command, {name: workloads for name, (_, workloads) in models.items()})


def _vllm(
    source: str, name: str, workloads: Work, dtype: str, *flags: object, by_default: bool = True
) -> Server:
    """Compiled, bound to all the cores and on Intel's OpenMP, as its CPU guide asks."""

    def command(port: int) -> Command:
        if not (VLLM_VENV / "stamp").exists():
            raise Missing("run tests/support/install_vllm.sh")
        arguments = [VLLM_VENV / "bin/python", "-m", "vllm.entrypoints.cli.main", "serve"]
        arguments += [_folder(source), "--served-model-name", name, "--dtype", dtype, *flags]
        arguments += ["--host", "127.0.0.1", "--port", port]
        arguments += ["--disable-log-stats", "--disable-uvicorn-access-log"]
        env = {
            "LD_PRELOAD": str(VLLM_VENV / "lib/libiomp5.so"),
            "VLLM_CPU_KVCACHE_SPACE": "2",
            "VLLM_CPU_OMP_THREADS_BIND": ",".join(map(str, CORES)),
            "VLLM_NO_USAGE_STATS": "1",
            "VLLM_HOST_IP": "127.0.0.1",
            "GLOO_SOCKET_IFNAME": "lo",
        }
        return Command(arguments, env | _OFFLINE)

    return Server(command, {name: workloads}, by_default)


def _vllm_in_each_dtype(source: str, name: str, workloads: Work) -> dict[str, Server]:
    """By default only the one that suits the processor runs. The faster one counts."""
    usual = "bfloat16" if has_bfloat16_instructions() else "float32"
    flags = "--max-model-len", _CONTEXT
    return {
        f"vllm-{name}-{dtype}": _vllm(
            source, name, workloads, dtype, *flags, by_default=dtype == usual
        )
        for dtype in ("bfloat16", "float32")
    }


def _llama_server(*flags: object) -> Server:
    def command(port: int) -> Command:
        if not (program := shutil.which("llama-server")):
            raise Missing("put a llama-server built with GGML_NATIVE on PATH")
        arguments = [program, "--model", _gguf(), "--host", "127.0.0.1", "--port", port, *flags]
        arguments += ["--threads", len(CORES), "--parallel", work.SHORT_16.streams]
        # Saving each finished prompt to RAM only costs time when none comes again.
        return Command([*arguments, "--cache-ram", 0, "--no-ui", "--offline"])

    return Server(command, {"gguf": work.GREEDY})


def _sentence_transformers(port: int) -> Command:
    if importlib.util.find_spec("sentence_transformers") is None:
        raise Missing("install Fleetserve's `bench` extra")
    return Command(
        _module("sentence_encoders", port, _folder(RERANKER), _folder(EMBEDDER)), _OFFLINE
    )


_CHAT = {"kind": "chat", "source": SMOL, "dtype": "bfloat16"}
_GGUF = {"kind": "chat", "source": _gguf}
_CHAT_WORK = (*work.GREEDY, *work.SAMPLED, work.SHARED_24)

# Rivals are neighbours, so that a machine whose speed drifts treats them alike.
SERVERS = {
    "bare-engine": Server(
        lambda port: Command(_module("bare_engine", port, json.dumps(_CHAT | {"device": "cpu"}))),
        {"chat": [work.SHORT_16]},
    ),
    "fleetserve": _fleet(
        chat=(_CHAT, _CHAT_WORK),
        reranker=({"kind": "reranker", "source": RERANKER}, [work.RERANK]),
        embedder=({"kind": "embedding", "source": EMBEDDER}, [work.EMBED]),
    ),
    **_vllm_in_each_dtype(SMOL, "chat", _CHAT_WORK),
    "vllm-rerank": _vllm(RERANKER, "reranker", [work.RERANK], "float32", "--runner", "pooling"),
    "vllm-embed": _vllm(EMBEDDER, "embedder", [work.EMBED], "float32", "--runner", "pooling"),
    "sentence-transformers": Server(
        _sentence_transformers, {"reranker": [work.RERANK], "embedder": [work.EMBED]}
    ),
    # Which of llama.cpp's two cache layouts is faster depends on the work. The faster one counts.
    "llama-server-unified": _llama_server("--kv-unified", "--ctx-size", 8192),
    "llama-server": _llama_server(
        "--no-kv-unified", "--ctx-size", _CONTEXT * work.SHORT_16.streams
    ),
    "fleetserve-others": _fleet(
        gguf=(_GGUF | {"backend": "llama_cpp"}, work.GREEDY),
        native=(_GGUF | {"backend": "native"}, work.GREEDY),
        large=(_CHAT | {"source": SMOL_LARGE}, [work.SHORT_4]),
    ),
    **_vllm_in_each_dtype(SMOL_LARGE, "large", [work.SHORT_4]),
}
