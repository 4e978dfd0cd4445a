"""Opens an ONNX Runtime session on exactly the providers asked for, within the replica's share."""

import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")  # read when the library loads

import numpy as np
import onnxruntime as ort

from deployments.engine.interrupt import check_interrupt, current_interrupt
from deployments.errors import LoadError
from deployments.protocol.specs import Share
from deployments.sizing.hardware import cpu_count

CPU, CUDA, TENSORRT = "CPUExecutionProvider", "CUDAExecutionProvider", "TensorrtExecutionProvider"
NUMPY_TYPES: dict[str, Any] = {
    "tensor(float)": np.float32,
    "tensor(float16)": np.float16,
    "tensor(int64)": np.int64,
    "tensor(int32)": np.int32,
}


def choose_providers(names: Sequence[str], share: Share) -> list[str]:
    """ONNX Runtime's names for the user's `providers`, which may be short: `cuda`, `tensorrt`."""
    known = {_short(name): name for name in ort.get_all_providers()}
    providers = [known.get(_short(name), name) for name in names or [share.device]]
    if TENSORRT in providers and CUDA not in providers:
        # TensorRT takes only parts of a graph. The rest would otherwise land on the CPU.
        providers.insert(providers.index(TENSORRT) + 1, CUDA)
    available = ort.get_available_providers()
    for provider in providers:
        if provider not in available:
            needs_gpu_build = provider in (CUDA, TENSORRT)
            raise LoadError(
                f"ONNX Runtime has no {provider} here, only {', '.join(available)}"
                + (". Install onnxruntime-gpu in place of onnxruntime" if needs_gpu_build else "")
            )
    if (providers[0] in (CUDA, TENSORRT)) != (share.device == "cuda"):
        raise LoadError(f"the first provider is {providers[0]}, but the device is {share.device}")
    return providers


def open_session(path: Path, providers: Sequence[str], share: Share) -> Any:
    options = ort.SessionOptions()
    # A number also stops ONNX Runtime from pinning its threads to cores that other replicas use.
    options.intra_op_num_threads = share.threads or cpu_count()
    # Threads spin between the operators of one run, and sleep as soon as it ends.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    options.enable_mem_pattern = False  # it keeps a plan for each input shape, and few recur
    options.log_severity_level = 3
    try:
        session = ort.InferenceSession(
            path,
            options,
            providers=[(name, _provider_options(name, share)) for name in providers],
            enable_fallback=False,
        )
    except Exception as error:
        raise LoadError(f"ONNX Runtime cannot load {path}: {error}") from error
    # A provider whose libraries are missing is dropped with no more than a line in the log.
    if dropped := [name for name in providers if name not in session.get_providers()]:
        raise LoadError(
            f"{dropped[0]} is installed but did not start. Check that the driver, CUDA, cuDNN and "
            "TensorRT are the versions that this ONNX Runtime was built for"
        )
    return session


@contextmanager
def run_options() -> Iterator[Any]:
    """For a run that ends between two operators if this thread's pass is interrupted."""
    if not (interrupt := current_interrupt()):
        yield None
        return
    options = ort.RunOptions()
    options.log_severity_level = 4  # or it logs each interruption as an error
    with interrupt.calling(partial(setattr, options, "terminate", True)):
        try:
            yield options
        except Exception:
            check_interrupt()
            raise


def _short(provider: str) -> str:
    return provider.lower().removesuffix("executionprovider")


def _provider_options(provider: str, share: Share) -> dict[str, str]:
    if provider == CUDA:
        # By default the arena doubles as it grows, at the expense of the GPU's other replicas.
        limit = {"gpu_mem_limit": str(share.memory_bytes)} if 0 < share.num_gpus < 1 else {}
        return {"arena_extend_strategy": "kSameAsRequested", **limit}
    return {"trt_fp16_enable": "True"} if (provider, share.dtype) == (TENSORRT, "float16") else {}
