"""Loads a model on the backend that its share names, within that share's threads and memory."""

import gc
import logging
import os
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from typing import Generic, TypeVar, overload

from deployments.engine.interfaces import LoadedModel
from deployments.errors import HandOver, LoadError
from deployments.files.hub import with_retries
from deployments.protocol.budgets import CUDA_CONTEXT_BYTES
from deployments.protocol.specs import (
    ClassifierSpec,
    EmbeddingSpec,
    ModelSpec,
    RerankerSpec,
    Share,
    TextSpec,
    TranscriptionSpec,
)
from deployments.scoring.interfaces import Embedder, Scorer, TextClassifier
from deployments.sizing.backend_descriptor import BackendDescriptor, descriptor_of
from deployments.sizing.hardware import cpu_count, return_freed_memory
from deployments.sizing.shares import fit_to_own_gpus
from deployments.speech.interfaces import Transcriber

logger = logging.getLogger(__name__)

AnyModel = LoadedModel | Scorer | Embedder | TextClassifier | Transcriber
"""What a backend's `load(spec, share)` returns, for each task."""

Model = TypeVar("Model", bound=AnyModel, covariant=True)


@dataclass(frozen=True)
class Loaded(Generic[Model]):
    model: Model
    share: Share
    fallback_reason: str | None  # why the earlier backends were passed over


@overload
def load_model(spec: TextSpec, shares: Sequence[Share]) -> Loaded[LoadedModel]: ...
@overload
def load_model(spec: RerankerSpec, shares: Sequence[Share]) -> Loaded[Scorer]: ...
@overload
def load_model(spec: EmbeddingSpec, shares: Sequence[Share]) -> Loaded[Embedder]: ...
@overload
def load_model(spec: ClassifierSpec, shares: Sequence[Share]) -> Loaded[TextClassifier]: ...
@overload
def load_model(spec: TranscriptionSpec, shares: Sequence[Share]) -> Loaded[Transcriber]: ...
@overload
def load_model(spec: ModelSpec, shares: Sequence[Share]) -> Loaded[AnyModel]: ...
def load_model(spec: ModelSpec, shares: Sequence[Share]) -> Loaded[AnyModel]:
    """Try each share's backend in turn: the planned one, then those of `fallback`."""
    failures: list[str] = []
    todo = list(shares)
    while todo:
        share = todo.pop(0)
        if failures:
            logger.warning("Falling back to %s, because of %s", share.backend, failures[-1])
            gc.collect()
        try:
            # On a thread that then ends, and its OpenMP team with it. With more teams than cores
            # alive, OpenMP sleeps between any two kernels, and a step has hundreds.
            with ThreadPoolExecutor(1, "load") as thread:
                share = fit_to_own_gpus(spec, share)
                model = thread.submit(_load, spec, share).result()
            return Loaded(model, share, "; ".join(failures) or None)
        except LoadError as error:
            if error.transient:  # the hub is at fault, and no backend would do better
                raise
            failures.append(f"{share.backend}: {error}")
            if isinstance(error, HandOver) and spec.backend == "auto" and len(failures) == 1:
                todo.insert(0, replace(share, backend=error.backend))
        except Exception as error:
            logger.exception("%s failed to load %s", share.backend, spec.source)
            failures.append(f"{share.backend}: {type(error).__name__}: {error}")
    raise LoadError(" ".join("; ".join(failures).split()))


def _load(spec: ModelSpec, share: Share) -> AnyModel:
    backend = descriptor_of(share.backend)
    for name, value in backend.environment.items():
        os.environ.setdefault(name, value)
    try:
        _limit_torch(backend, share)
        loader = backend.import_loader(spec.task)
        model: AnyModel = with_retries(spec, lambda: loader.load(spec, share))
    except ModuleNotFoundError as error:
        remedy = f"; install Fleetserve with its `{backend.extra}` extra" if backend.extra else ""
        raise LoadError(f"{error.name} is not installed{remedy}") from error
    return_freed_memory()
    return model


def _limit_torch(backend: BackendDescriptor, share: Share) -> None:
    import torch

    from deployments.executors.cuda_setup import disable_cudnn_attention

    # Ray sets OMP_NUM_THREADS=1 for a fraction of a CPU, which would idle the other cores.
    torch.set_num_threads(share.threads or cpu_count())
    # Another process has limits of its own, and must be the first to touch CUDA.
    if share.device != "cuda" or backend.gpu_owner == "process":
        return
    if torch.cuda.is_available():
        disable_cudnn_attention()
        if 0 < share.num_gpus < 1:
            # The limit counts torch's tensors only, so the CUDA context comes off the share.
            context = CUDA_CONTEXT_BYTES / torch.cuda.get_device_properties(0).total_memory
            torch.cuda.set_per_process_memory_fraction(share.num_gpus - context)
    elif backend.gpu_owner == "torch":
        raise LoadError(
            "it was given a GPU, but this torch cannot use CUDA. Install a CUDA build of torch, "
            "or set `device: cpu`"
        )
