"""Every server in the comparison: how it starts, how it is tuned and what work it gets."""

import importlib.util
import json
import os
import sys
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any

from benchmarks.compare import weights
from benchmarks.compare import workloads as work
from benchmarks.compare.machine import has_bfloat16_instructions
from benchmarks.compare.process import Command
from benchmarks.compare.servers.deployed import READY
from benchmarks.compare.weights import EMBEDDER, RERANKER, SMOL, SMOL_LARGE, Missing

CORES = sorted(os.sched_getaffinity(0))
VLLM_VENV = (Path(__file__).parents[2] / ".venv-vllm").resolve()
_CONTEXT = 2304  # holds the longest request
_OFFLINE = {"HF_HUB_OFFLINE": "1", "HF_HUB_DISABLE_TELEMETRY": "1"}

Work = Sequence[work.Workload]
Weights = Callable[[], Path]  # called only when a server starts, since it may make them


@dataclass(frozen=True)
class Server:
    command: Callable[[int], Command]  # given a port
    models: Mapping[str, Work]
    by_default: bool = True  # if not, it runs only when `--only` names it
    side_by_side: bool = False  # its models are rivals, so they take each workload in turn
    other_setting: str = ""  # the same peer's server that runs before it
    files: Mapping[str, Weights] = field(default_factory=dict)  # of the models that are one file


def _module(name: str, port: int, *arguments: object) -> list[object]:
    return [sys.executable, "-m", f"benchmarks.compare.servers.{name}", port, *arguments]


def _fleet(side_by_side: bool = False, **models: tuple[Mapping[str, Any], Work]) -> Server:
    """Few models to a fleet, since an idle replica takes some CPU from the one being measured."""
    fixed = {"device": "cpu", "replicas": {"min": 1, "max": 1}}

    def settings(spec: Mapping[str, Any]) -> dict[str, Any]:
        return {key: str(v()) if callable(v) else v for key, v in spec.items()} | fixed

    def command(port: int) -> Command:
        specs = {name: settings(spec) for name, (spec, _) in models.items()}
        return Command(_module("deployed", port, json.dumps(specs)), ready_text=READY)

    loads = {name: workloads for name, (_, workloads) in models.items()}
    sources = {name: spec["source"] for name, (spec, _) in models.items()}
    files = {name: source for name, source in sources.items() if source in (_Q8_0, _Q4_K_M)}
    return Server(command, loads, side_by_side=side_by_side, files=files)


def vllm_server(
    folder: Weights, name: str, workloads: Work, dtype: str, *flags: object, by_default: bool = True
) -> Server:
    """Compiled, bound to all the cores and on Intel's OpenMP, as its CPU guide asks."""

    def command(port: int) -> Command:
        if not (VLLM_VENV / "stamp").exists():
            raise Missing("run tests/support/install_vllm.sh")
        arguments = [VLLM_VENV / "bin/python", "-m", "vllm.entrypoints.cli.main", "serve"]
        arguments += [folder(), "--served-model-name", name, "--dtype", dtype, *flags]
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


def _vllm_in_each_dtype(
    folder: Weights, name: str, workloads: Work, usual: str | None = None
) -> dict[str, Server]:
    """By default only the one that suits the processor runs. The faster one counts."""
    usual = usual or ("bfloat16" if has_bfloat16_instructions() else "float32")
    flags = "--max-model-len", _CONTEXT
    return {
        f"vllm-{name}-{dtype}": vllm_server(
            folder, name, workloads, dtype, *flags, by_default=dtype == usual
        )
        for dtype in ("bfloat16", "float32")
    }


def _vllm_encoder(source: str, name: str, workload: work.Workload) -> Server:
    folder = partial(weights.folder, source)
    return vllm_server(folder, name, [workload], "float32", "--runner", "pooling")


def _vllm_family(family: str, usual: str | None = None) -> dict[str, Server]:
    return _vllm_in_each_dtype(partial(weights.random_model, family), family, work.FAMILY, usual)


def _with_a_stand_in_for_torchvision(servers: Mapping[str, Server]) -> dict[str, Server]:
    def command(server: Server, port: int) -> Command:
        plain, folder = server.command(port), Path(__file__).parent / "servers/text_only"
        return replace(plain, env={**plain.env, "PYTHONPATH": str(folder)})

    return {name: replace(each, command=partial(command, each)) for name, each in servers.items()}


def _llama_server_in_each_layout(
    file: Weights, name: str, workloads: Work, slot_tokens: int, unified_tokens: int
) -> dict[str, Server]:
    """Which of llama.cpp's two cache layouts is faster depends on the work. That one counts."""
    slots = max(each.streams for each in workloads)

    def command(layout: str, context_tokens: int, port: int) -> Command:
        arguments = [weights.llama_program("llama-server"), "--model", file(), layout]
        arguments += ["--ctx-size", context_tokens, "--parallel", slots, "--threads", len(CORES)]
        arguments += ["--host", "127.0.0.1", "--port", port]
        # Saving each finished prompt to RAM only costs time when none comes again.
        return Command([*arguments, "--cache-ram", 0, "--no-ui", "--offline"])

    server = partial(Server, models={name: workloads}, files={name: file})
    split = f"llama-server-{name}"
    return {
        split: server(partial(command, "--no-kv-unified", slot_tokens * slots)),
        f"{split}-unified": server(
            partial(command, "--kv-unified", unified_tokens), other_setting=split
        ),
    }


def _sentence_transformers(port: int) -> Command:
    if importlib.util.find_spec("sentence_transformers") is None:
        raise Missing("install Fleetserve's `bench` extra")
    folders = map(weights.folder, (RERANKER, EMBEDDER))
    return Command(_module("sentence_encoders", port, *folders), _OFFLINE)


def _family(name: str) -> tuple[dict[str, Any], Work]:
    """Random weights repeat themselves, which would flatter speculation."""
    source = partial(weights.random_model, name)
    return {"kind": "chat", "source": source, "speculation": False}, work.FAMILY


_Q8_0, _Q4_K_M = weights.q8_0_file, weights.q4_k_m_file
_SMOL = {"kind": "chat", "source": SMOL}
_CHAT = _SMOL | {"dtype": "bfloat16"}
_CHAT_WORK = (*work.GREEDY, *work.SAMPLED, work.SHARED_24, work.PROMPTS_6)

# Rivals are neighbours, so that a machine whose speed drifts treats them alike.
SERVERS = {
    "bare-engine": Server(
        lambda port: Command(_module("bare_engine", port, json.dumps(_CHAT | {"device": "cpu"}))),
        {"chat": [work.SHORT_16]},
    ),
    "fleetserve": _fleet(
        side_by_side=True,
        chat=(_CHAT, _CHAT_WORK),
        int4=(_SMOL | {"quantization": "int4"}, work.GREEDY),
        float32=(_SMOL, [work.PROMPTS_6]),
    ),
    **_vllm_in_each_dtype(partial(weights.folder, SMOL), "chat", _CHAT_WORK),
    **_vllm_in_each_dtype(partial(weights.folder, SMOL_LARGE), "large", [work.SHORT_4]),
    "fleetserve-others": _fleet(
        large=(_CHAT | {"source": SMOL_LARGE}, [work.SHORT_4]),
        reranker=({"kind": "reranker", "source": RERANKER}, [work.RERANK]),
        embedder=({"kind": "embedding", "source": EMBEDDER}, [work.EMBED]),
    ),
    "sentence-transformers": Server(
        _sentence_transformers, {"reranker": [work.RERANK], "embedder": [work.EMBED]}
    ),
    "vllm-rerank": _vllm_encoder(RERANKER, "reranker", work.RERANK),
    "vllm-embed": _vllm_encoder(EMBEDDER, "embedder", work.EMBED),
    **_vllm_family("gemma3"),
    "fleetserve-families": _fleet(
        side_by_side=True, **{name: _family(name) for name in weights.FAMILIES}
    ),
    **_vllm_family("qwen3_moe"),
    # On a CPU, vLLM's linear attention refuses float32.
    **_with_a_stand_in_for_torchvision(_vllm_family("qwen3_5", "bfloat16")),
    **_llama_server_in_each_layout(_Q8_0, "q8_0", work.GREEDY, _CONTEXT, 8192),
    **_llama_server_in_each_layout(_Q8_0, "bots", [work.BOTS_20_ON_LLAMA_SERVER], 256, 4096),
    "fleetserve-gguf": _fleet(
        bots=({"kind": "action", "source": _Q8_0}, [work.BOTS_20]),
        q8_0=({"kind": "chat", "source": _Q8_0}, work.GREEDY),
        q4_k_m=({"kind": "chat", "source": _Q4_K_M}, work.Q4_K_M),
        llama_cpp=({"kind": "chat", "source": _Q8_0, "backend": "llama_cpp"}, work.GREEDY),
    ),
    **_llama_server_in_each_layout(_Q4_K_M, "q4_k_m", work.Q4_K_M, 768, 2048),
}
