"""Every server in the comparison: how it starts, how it is tuned and what work it gets."""

import importlib.util
import json
import os
import shutil
import sys
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import yaml

from benchmarks.compare import workloads as work
from benchmarks.compare.process import Command
from deployments.sources import Source
from deployments.specs import BaseSpec
from serve_app.cli import DEFAULT_CONFIG
from serve_app.config import IMPORT_PATH

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
GPT2 = "openai-community/gpt2"
MINILM = "cross-encoder/ms-marco-MiniLM-L6-v2"


CORES = sorted(os.sched_getaffinity(0))
VLLM_VENV = Path(__file__).parents[2] / ".venv-vllm"


class Missing(Exception):
    """A peer is not installed. The message says how to get it."""


@dataclass(frozen=True)
class Server:
    command: Callable[[int, Path], Command]  # given a port and a folder for its files
    models: Mapping[str, Sequence[work.Workload]]
    endless: Mapping[str, Any] = field(default_factory=lambda: {"ignore_eos": True})
    most_rounds: int | None = None  # for one that is slow, and far from its rival
    at_once: bool = False  # all workloads together: for peak memory, not for speed


def _folder(source: str) -> Path:
    return Source.of(BaseSpec(source=source)).fetch()


def _gguf() -> Path:
    """The very file that Fleetserve converts SmolLM2 to, and then loads."""
    from deployments.backends.llama.convert import cached_conversion

    return cached_conversion(Source.of(BaseSpec(source=SMOL)), "q8_0")


def _up(config: Path, port: int) -> Command:
    arguments = [sys.executable, "-m", "serve_app", "up", config, "--port", port]
    return Command(arguments, ready_text="is ready")


def _fleet(**models: tuple[Mapping[str, Any], Sequence[work.Workload]]) -> Server:
    """Few models to a fleet, since an idle replica takes some CPU from the one being measured."""
    fixed = {"device": "cpu", "replicas": {"min": 1, "max": 1}}

    def settings(spec: Mapping[str, Any]) -> dict[str, Any]:
        return {key: str(v()) if callable(v) else v for key, v in spec.items()} | fixed

    def command(port: int, folder: Path) -> Command:
        args = {"models": {name: settings(spec) for name, (spec, _) in models.items()}}
        application = {"name": "fleet", "import_path": IMPORT_PATH, "args": args}
        (folder / "config.yaml").write_text(yaml.safe_dump({"applications": [application]}))
        return _up(folder / "config.yaml", port)

    return Server(command, {name: workloads for name, (_, workloads) in models.items()})


def _vllm(source: str, name: str, workloads: Sequence[work.Workload], *flags: str) -> Server:
    """Compiled, bound to all the cores and on Intel's OpenMP, as its CPU guide asks."""

    def command(port: int, _: Path) -> Command:
        if not (VLLM_VENV / "stamp").exists():
            raise Missing("run tests/support/install_vllm.sh")
        arguments = [VLLM_VENV / "bin/python", "-m", "vllm.entrypoints.cli.main", "serve"]
        arguments += [_folder(source), "--served-model-name", name, "--dtype", "float32", *flags]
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

    return Server(command, {name: workloads})


def _llama_server(*flags: str) -> Server:
    def command(port: int, _: Path) -> Command:
        if not (program := shutil.which("llama-server")):
            raise Missing("put a llama-server built with GGML_NATIVE on PATH")
        slots = work.ACTIONS.streams
        arguments = [program, "--model", _gguf(), "--host", "127.0.0.1", "--port", port, *flags]
        arguments += ["--threads", len(CORES), "--parallel", slots, "--ctx-size", 256 * slots]
        # Saving each finished prompt to RAM only costs time when none comes again.
        return Command([*arguments, "--cache-ram", 0, "--no-ui", "--offline"])

    return Server(command, {"gguf": [work.CHAT_16], "action": [work.LLAMA_ACTIONS]})


def _transformers_serve(port: int, _: Path) -> Command:
    _require("openai")
    _folder(SMOL)
    arguments = [sys.executable, "-m", "transformers.cli.transformers", "serve", SMOL]
    arguments += ["--continuous-batching", "--device", "cpu", "--dtype", "float32"]
    # Left to itself, it sizes its cache and its attention masks to fill the machine's memory.
    arguments += ["--cb-num-blocks", 32, "--cb-max-batch-tokens", 256]
    return Command([*arguments, "--host", "127.0.0.1", "--port", port], _OFFLINE)


def _small_server(module: str, port: int, *arguments: object) -> Command:
    program = [sys.executable, "-m", f"benchmarks.compare.servers.{module}"]
    return Command([*program, port, *arguments], _OFFLINE)


def _sentence_transformers(port: int, _: Path) -> Command:
    _require("sentence_transformers")
    return _small_server("cross_encoder", port, _folder(MINILM))


def _llama_pool(processes: int, most_rounds: int | None = None) -> Server:
    return Server(
        lambda port, _: _small_server("llama_pool", port, _gguf(), processes),
        {"action": [work.LLAMA_ACTIONS]},
        most_rounds=most_rounds,
    )


def _require(module: str) -> None:
    if importlib.util.find_spec(module) is None:
        raise Missing("install Fleetserve's `bench` extra")


_OFFLINE = {"HF_HUB_OFFLINE": "1", "HF_HUB_DISABLE_TELEMETRY": "1"}
_CHAT = {"kind": "chat", "source": SMOL, "max_context": 2048, "max_concurrency": 64}
_ONNX = _CHAT | {"backend": "onnx"}
_INT8 = _CHAT | {"quantization": "int8"}
_Q8 = {"source": SMOL, "backend": "llama_cpp", "quantization": "q8_0"}
_GGUF = {"kind": "chat", "max_context": 2048} | _Q8
_NATIVE_Q8 = {"source": _gguf, "backend": "native"}
_NATIVE_GGUF = {"kind": "chat", "max_context": 2048} | _NATIVE_Q8
_ACTION = {"kind": "action", "sampling": work.ACTION_SAMPLING}
_GPT = {"kind": "gpt", "source": GPT2}
_PLAIN = {"speculation": False}
_BOTH = [work.CHAT_1, work.CHAT_16]

# Rivals are neighbours, so that a machine whose speed drifts treats them alike.
SERVERS = {
    "bare-engine": Server(
        lambda port, _: _small_server("bare_engine", port, json.dumps(_CHAT | {"device": "cpu"})),
        {"chat": [work.CHAT_16]},
    ),
    "fleetserve": _fleet(
        chat=(_CHAT, [*_BOTH, work.CHAT_4, work.CHAT_64, work.QUOTE, work.SECOND_TURN]),
        gpt=(_GPT, [work.GPT_16]),
        reranker=({"kind": "reranker", "source": MINILM}, [work.RERANK]),
        action=(_ACTION | _Q8, [work.ACTIONS]),
    ),
    "vllm-chat": _vllm(SMOL, "chat", _BOTH, "--max-model-len", "2048"),
    "fleetserve-variants": _fleet(
        onnx=(_ONNX, _BOTH),
        int8=(_INT8, [work.CHAT_1]),
        gguf=(_GGUF, [work.CHAT_16]),
        no_reuse=(_CHAT | {"prefix_reuse": False}, [work.SECOND_TURN]),
    ),
    "fleetserve-native-gguf": _fleet(
        native_gguf=(_NATIVE_GGUF, [work.CHAT_16]),
        native_action=(_ACTION | _NATIVE_Q8, [work.ACTIONS]),
    ),
    # Which of llama.cpp's two cache layouts is faster depends on the work. The better one counts.
    "llama-server": _llama_server("--no-kv-unified"),
    "llama-server-unified": _llama_server("--kv-unified"),
    "fleetserve-no-speculation": _fleet(
        chat=(_CHAT | _PLAIN, [*_BOTH, work.QUOTE]),
        int8=(_INT8 | _PLAIN, [work.CHAT_1]),
        gguf=(_GGUF | _PLAIN, [work.CHAT_16]),
        gpt=(_GPT | _PLAIN, [work.GPT_16]),
    ),
    "vllm-gpt": _vllm(GPT2, "gpt", [work.GPT_16]),
    "vllm-rerank": _vllm(MINILM, "reranker", [work.RERANK], "--runner", "pooling"),
    "sentence-transformers": Server(_sentence_transformers, {"reranker": [work.RERANK]}),
    "llama-pool": _llama_pool(len(CORES)),
    "llama-pool-20": _llama_pool(20, most_rounds=1),
    "fleetserve-default": Server(
        lambda port, _: _up(DEFAULT_CONFIG, port),
        {
            "chat": [work.CHAT_16],
            "gpt": [work.GPT_16],
            "reranker": [work.RERANK],
            "action": [work.ACTIONS],
        },
        at_once=True,
    ),
    "transformers-serve": Server(
        _transformers_serve,
        {SMOL: _BOTH},
        endless={"generation_config": json.dumps({"eos_token_id": -1})},
    ),
    "generate-threads": Server(
        lambda port, _: _small_server("generate_threads", port, _folder(SMOL)),
        {"chat": [work.CHAT_16]},
        most_rounds=1,
    ),
}
