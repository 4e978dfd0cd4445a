"""Starts vLLM's async engine within a replica's share. Only `start` needs vLLM installed."""

import math
import os
import secrets
import sys
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

from deployments.errors import LoadError
from deployments.protocol.budgets import CUDA_CONTEXT_BYTES, USABLE_MEMORY
from deployments.protocol.specs import BaseSpec, Share
from deployments.sizing import hardware

OWNER_PID_VARIABLE = "FLEETSERVE_VLLM_OWNER_PID"

# vLLM holds back one block of the cache, and rounds the longest sequence up to whole blocks.
_BLOCK_SLACK_TOKENS = 2 * 128
# An encoder has no KV cache, but given no size, vLLM would claim most of the machine's memory.
_NO_CACHE_BYTES = 2**20
_CACHE_FOLDERS = {  # of compiled kernels
    "VLLM_CACHE_ROOT": "vllm",
    "TRITON_CACHE_DIR": "triton",
    "FLASHINFER_WORKSPACE_BASE": "flashinfer",
    "CUDA_CACHE_PATH": "cuda",
}


def engine_arguments(
    spec: BaseSpec, share: Share, folder: Path, task_arguments: Mapping[str, Any]
) -> dict[str, Any]:
    """For AsyncEngineArgs: the share's, then the task's, then the spec's `engine_args`."""
    if spec.quantization not in (None, "gptq", "awq"):
        raise LoadError(f"vLLM cannot apply {spec.quantization}. Use gptq, awq or another backend")
    gpus = max(1, math.ceil(share.num_gpus))
    arguments: dict[str, Any] = {
        "model": str(folder),
        "dtype": share.dtype,
        "quantization": spec.quantization,
        "max_model_len": share.max_context,
        "tensor_parallel_size": gpus,
        # Left to itself, vLLM sizes the cache from free memory, where it takes what another
        # engine allocates at the same moment for its own use.
        "kv_cache_memory_bytes": _cache_bytes(share) // gpus,
        "trust_remote_code": spec.trust_remote_code,
        "language_model_only": True,  # unless it is to read images
        "disable_log_stats": True,
        "worker_extension_cls": "deployments.backends.vllm.parent_watchdog.ParentWatchdog",
    }
    if share.device == "cuda":
        arguments["gpu_memory_utilization"] = round(_needed_fraction(share, gpus), 6)
    if gpus > 1:
        arguments["distributed_executor_backend"] = "mp"  # the replica holds the GPUs already
    arguments |= task_arguments
    for key, value in spec.engine_args.items():
        ours = arguments.get(key)
        both_tables = isinstance(ours, dict) and isinstance(value, dict)
        arguments[key] = {**arguments[key], **value} if both_tables else value
    return arguments


def environment(share: Share) -> dict[str, str]:
    """The variables that vLLM reads, here and in the processes that it starts."""
    variables = {
        "VLLM_NO_USAGE_STATS": "1",
        # All of an engine's processes are on one node. Without an address, vLLM would open a
        # socket towards the internet to find its own.
        "VLLM_HOST_IP": "127.0.0.1",
        "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo",
        "VLLM_WORKER_MULTIPROC_METHOD": "spawn",  # a replica has threads, so a fork is unsafe
        OWNER_PID_VARIABLE: str(os.getpid()),
    }
    # A local fleet's home is private and short-lived, and its XDG_CACHE_HOME is the user's.
    caches = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    for name, folder in _CACHE_FOLDERS.items():
        variables[name] = os.environ.get(name, str(caches / folder))
    if share.device == "cpu":
        variables |= {
            "OMP_NUM_THREADS": str(share.threads or hardware.cpu_count()),
            "VLLM_CPU_OMP_THREADS_BIND": "nobind",  # or all replicas take the same cores
            # The model runs in the engine's process, and not in a further one that it polls.
            "VLLM_ENABLE_V1_MULTIPROCESSING": "0",
        }
    return variables


def start(
    arguments: Mapping[str, Any], share: Share, stat_loggers: Sequence[Callable[..., Any]] = ()
) -> Any:
    """A running AsyncLLM. Its `shutdown()` ends its processes, and so does this process's end."""
    os.environ.update(environment(share))
    os.environ.pop("VLLM_CPU_KVCACHE_SPACE", None)  # it would override kv_cache_memory_bytes
    try:
        from vllm import AsyncEngineArgs
        from vllm.platforms import current_platform
        from vllm.v1.engine.async_llm import AsyncLLM
    except ImportError as error:
        remedy = "Install Fleetserve with its `vllm` extra"
        raise LoadError(f"cannot import vLLM ({error}). {remedy}") from error
    if current_platform.device_type != share.device:
        raise LoadError(f"this build of vLLM cannot run on the {share.device} here")
    try:
        # With its default seed, every replica would draw the same unseeded replies.
        parsed = AsyncEngineArgs(**{"seed": secrets.randbits(31), **arguments})
    except TypeError as error:
        raise LoadError(f"vLLM does not accept `engine_args`: {error}") from error
    try:
        return AsyncLLM.from_engine_args(parsed, stat_loggers=list(stat_loggers))
    except Exception as error:
        raise LoadError(f"vLLM did not start; the replica's log has more: {error}") from error


def _needed_fraction(share: Share, gpus: int) -> float:
    """With the cache sized, this is only how much of each GPU vLLM requires to be free at start."""
    granted = USABLE_MEMORY * (share.num_gpus / gpus or 1)
    gpu_bytes = max((gpu.memory_bytes for gpu in hardware.gpus()), default=0)
    needed_bytes = share.memory_bytes / gpus - CUDA_CONTEXT_BYTES  # which it holds by then
    return min(granted, needed_bytes / gpu_bytes) if gpu_bytes and needed_bytes > 0 else granted


def _cache_bytes(share: Share) -> int:
    if not share.kv_bytes or not share.kv_tokens:
        return share.kv_bytes or _NO_CACHE_BYTES
    tokens = max(share.kv_tokens, share.max_context + _BLOCK_SLACK_TOKENS)
    return share.kv_bytes * tokens // share.kv_tokens
