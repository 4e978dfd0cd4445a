"""Resolves a spec's `auto`s into a Share: backend, dtype, context, concurrency and KV budget.

`wanted_share` is what a model takes when memory is no object. `fit_share` and `with_kv_tokens`
trade its KV budget, and a context that the user left open, against the memory that there is.
"""

from bisect import bisect_right
from dataclasses import replace

from deployments import hardware
from deployments.sizing.model_shape import ModelShape, read_shape
from deployments.errors import FleetError
from deployments.sizing.memory_estimate import estimate
from deployments.sizing.memory_estimate import gguf_type as gguf_type
from deployments.hardware import Runtimes
from deployments.specs import Backend, Device, Dtype, ModelSpec, Share
from deployments.sizing.compatibility import BACKENDS, FORMATS, refusal, reranker_family, spans_gpus

USABLE_MEMORY = 0.92
"""The part of a GPU or of RAM that is handed out. The driver and fragmentation take the rest."""

LEAST_CONTEXT = 2048
"""A context that the user left open is lowered to fit, but no further than this."""

_CONCURRENCY = {"cpu": 32, "cuda": 64}
_KV_TOKENS_PER_REQUEST = {"cpu": 256, "cuda": 512}
_ACTION_CONTEXT = 512
_PAIR_TEMPLATE_TOKENS = 512  # a reranker's fixed text and instruction
_LLAMA_MAX_SEQUENCES = 256


class PlanError(FleetError):
    """The fleet cannot run as configured. The message says what to change."""


def choose_backend(
    spec: ModelSpec, anatomy: ModelShape, device: Device, runtimes: Runtimes
) -> Backend:
    """The user's backend, or for `auto` the first that can run the model."""
    if spec.backend != "auto":
        return spec.backend
    has_vllm = "vllm" in runtimes.on_gpu if device == "cuda" else runtimes.vllm_on_cpu
    installed = [backend for backend in BACKENDS[spec.kind] if backend != "vllm" or has_vllm]
    readers = [backend for backend in installed if anatomy.format in FORMATS[backend]] or installed
    return next((b for b in readers if not refusal(spec, anatomy, b, device)), readers[0])


def choose_device(spec: ModelSpec, anatomy: ModelShape, has_gpu: bool, runtimes: Runtimes) -> Device:
    """For `auto`, a GPU if there is one and the model's runtime was built for it."""
    if spec.device != "auto":
        return spec.device
    if not has_gpu or spec.gpu_fraction == 0:
        return "cpu"
    backend = choose_backend(spec, anatomy, "cuda", runtimes)
    # vLLM that is missing altogether should fail with that reason, or hand over to `fallback`.
    is_cpu_build = runtimes.vllm_on_cpu if backend == "vllm" else backend not in runtimes.on_gpu
    return "cpu" if is_cpu_build and not spec.gpu_fraction else "cuda"


def wanted_share(spec: ModelSpec, anatomy: ModelShape, backend: Backend, device: Device) -> Share:
    """Raises PlanError for a combination that cannot work."""
    if reason := refusal(spec, anatomy, backend, device):
        raise PlanError(reason)
    concurrency = spec.max_concurrency or _CONCURRENCY[device]
    if backend == "llama_cpp" and concurrency > _LLAMA_MAX_SEQUENCES:
        raise PlanError(
            f"max_concurrency is {concurrency}, but llama.cpp runs at most {_LLAMA_MAX_SEQUENCES} "
            "sequences. Lower it and add replicas"
        )
    gpus = spec.gpu_fraction or 0
    if gpus > 1 and gpus % 1:
        raise PlanError(f"gpu_fraction is {gpus:g}, but above 1 it must be a whole number")
    if gpus > 1 and device == "cuda" and not spans_gpus(spec, anatomy, backend, int(gpus)):
        raise PlanError(
            f"{backend} cannot spread this model over {gpus:g} GPUs. vllm can, if they divide "
            f"its {anatomy.heads} attention heads"
        )
    context = _context(spec, anatomy)
    keeps_kv = spec.kind != "reranker" or (
        backend == "vllm" and reranker_family(spec, anatomy) == "qwen3"
    )
    usual_tokens = min(context, _KV_TOKENS_PER_REQUEST[device]) * concurrency
    share = Share(
        backend=backend,
        device=device,
        dtype=_dtype(spec, anatomy, backend, device),
        max_context=context,
        max_concurrency=concurrency,
        kv_tokens=max(context, usual_tokens) if keeps_kv else 0,
        num_gpus=gpus,
    )
    return with_kv_tokens(spec, anatomy, share, share.kv_tokens)


def with_kv_tokens(spec: ModelSpec, anatomy: ModelShape, share: Share, tokens: int) -> Share:
    """The share with the nearest KV budget that makes sense, and its memory estimated anew."""
    if share.kv_tokens:
        context = _context(spec, anatomy)
        least = spec.max_context or min(context, LEAST_CONTEXT)
        tokens = min(max(tokens, least), context * share.max_concurrency)
        share = replace(share, kv_tokens=tokens, max_context=min(context, tokens))
    footprint = estimate(spec, anatomy, share)
    return replace(share, kv_bytes=footprint.kv_bytes, memory_bytes=footprint.total_bytes)


def fit_share(
    spec: ModelSpec, anatomy: ModelShape, share: Share, budget_bytes: float, grow: bool = False
) -> Share:
    """The largest KV budget within `budget_bytes`; the smallest, if even that does not fit.

    Without `grow`, the budget is never raised. The user's `memory` replaces the estimate.
    """
    if spec.memory:
        budget_bytes, grow = spec.memory, False
    most = _context(spec, anatomy) * share.max_concurrency if grow else share.kv_tokens
    steps = [*range(0, most, 256), most]  # llama.cpp and vLLM allocate in blocks that divide this
    fitting = bisect_right(
        steps, budget_bytes, key=lambda n: with_kv_tokens(spec, anatomy, share, n).memory_bytes
    )
    share = with_kv_tokens(spec, anatomy, share, steps[max(fitting - 1, 0)])
    return replace(share, memory_bytes=int(spec.memory or share.memory_bytes))


def standalone_share(spec: ModelSpec, device: Device | None = None) -> Share:
    """The share of a model that has this machine to itself. `device` replaces the spec's.

    Raises LoadError or PlanError.
    """
    anatomy = read_shape(spec)
    runtimes = hardware.installed_runtimes()
    gpus = hardware.gpu_memory_bytes()
    device = device or choose_device(spec, anatomy, bool(gpus), runtimes)
    share = wanted_share(spec, anatomy, choose_backend(spec, anatomy, device, runtimes), device)
    share = replace(share, threads=max(1, int(spec.cpus)) if spec.cpus else None)
    if device == "cpu":
        return fit_share(spec, anatomy, share, hardware.ram_bytes() * USABLE_MEMORY)
    if not gpus:
        raise PlanError("device is cuda, but this machine has no NVIDIA GPU. Set `device: cpu`")
    share = replace(share, num_gpus=share.num_gpus or 1)
    return fit_share(spec, anatomy, share, min(gpus) * share.num_gpus * USABLE_MEMORY)


def _context(spec: ModelSpec, anatomy: ModelShape) -> int:
    limit = anatomy.context_limit
    if spec.max_context and spec.max_context > limit:
        raise PlanError(f"max_context is {spec.max_context}, above the model's limit of {limit}")
    if spec.kind == "action":
        limit = min(limit, _ACTION_CONTEXT)
    if spec.kind == "reranker":
        limit = min(limit, spec.query_max_length + spec.document_max_length + _PAIR_TEMPLATE_TOKENS)
    return spec.max_context or limit


def _dtype(spec: ModelSpec, anatomy: ModelShape, backend: Backend, device: Device) -> Dtype:
    if spec.dtype != "auto":
        return spec.dtype
    if device == "cpu" or backend == "onnx":
        return "float32"
    if anatomy.dtype == "float16" and reranker_family(spec, anatomy) == "kalm":
        return "bfloat16"
    return anatomy.dtype
