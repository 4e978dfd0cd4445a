"""Loads a model on the backend that its share names, within that share's threads and memory."""

import gc
import importlib
import logging
import os
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any

from deployments.errors import LoadError
from deployments.hardware import cpu_count, return_freed_memory
from deployments.specs import Backend, ModelSpec, Share

logger = logging.getLogger(__name__)

# Each is a module in `deployments.backends` with a `load(spec, share)`.
GENERATORS: dict[Backend, str] = {
    "transformers": "hf.generate",
    "native": "native.generate",
    "llama_cpp": "llama.generate",
    "vllm": "vllm.generate",
    "onnx": "onnx.generate",
}
SCORERS: dict[Backend, str] = {
    "transformers": "hf.score",
    "vllm": "vllm.score",
    "onnx": "onnx.score",
}
_CUDA_CONTEXT_BYTES = 600 * 2**20
_EXTRAS = {"vllm": "vllm", "onnx": "onnx"}
_NO_TELEMETRY = {"VLLM_NO_USAGE_STATS": "1", "ORT_DISABLE_TELEMETRY": "1"}


@dataclass(frozen=True)
class Loaded:
    model: Any  # a Scorer for a reranker, else a LoadedModel
    share: Share
    fallback_reason: str | None  # why the earlier backends were passed over


def load_model(spec: ModelSpec, shares: Sequence[Share]) -> Loaded:
    """Try each share's backend in turn: the planned one, then those of `fallback`."""
    for name, value in _NO_TELEMETRY.items():
        os.environ.setdefault(name, value)
    failures: list[str] = []
    for share in shares:
        if failures:
            logger.warning("Falling back to %s, because of %s", share.backend, failures[-1])
            gc.collect()
        try:
            # On a thread that then ends, and its OpenMP team with it. With more teams than cores
            # alive, OpenMP sleeps between any two kernels, and a step has hundreds.
            with ThreadPoolExecutor(1, "load") as thread:
                model = thread.submit(_load_with_retries, spec, share).result()
            return Loaded(model, share, "; ".join(failures) or None)
        except LoadError as error:
            failures.append(f"{share.backend}: {error}")
        except Exception as error:
            logger.exception("%s failed to load %s", share.backend, spec.source)
            failures.append(f"{share.backend}: {type(error).__name__}: {error}")
    raise LoadError(" ".join("; ".join(failures).split()))


def _load_with_retries(spec: ModelSpec, share: Share) -> Any:
    modules = SCORERS if spec.kind == "reranker" else GENERATORS
    retries = spec.load_retries
    while True:
        try:
            _hold_torch_to(share)
            backend = importlib.import_module(f"deployments.backends.{modules[share.backend]}")
            model = backend.load(spec, share)
            return_freed_memory()
            return model
        except ModuleNotFoundError as error:
            extra = _EXTRAS.get(share.backend)
            remedy = f"; install Fleetserve with its `{extra}` extra" if extra else ""
            raise LoadError(f"{error.name} is not installed{remedy}") from error
        except LoadError as error:
            if not error.transient or not retries:
                raise
            logger.warning("%s. Trying again in %g s", error, spec.load_retry_delay_s)
        retries -= 1
        time.sleep(spec.load_retry_delay_s)


def _hold_torch_to(share: Share) -> None:
    import torch

    # Ray sets OMP_NUM_THREADS=1 for a fraction of a CPU, which would idle the other cores.
    torch.set_num_threads(share.threads or cpu_count())
    # vLLM has limits of its own, and must be the first to touch CUDA.
    if share.device != "cuda" or share.backend == "vllm":
        return
    if torch.cuda.is_available():
        if 0 < share.num_gpus < 1:
            # The limit counts torch's tensors only, so the CUDA context comes off the share.
            context = _CUDA_CONTEXT_BYTES / torch.cuda.get_device_properties(0).total_memory
            torch.cuda.set_per_process_memory_fraction(share.num_gpus - context)
    elif share.backend in ("transformers", "native"):
        raise LoadError(
            "it was given a GPU, but this torch cannot use CUDA. Install a CUDA build of torch, "
            "or set `device: cpu`"
        )
