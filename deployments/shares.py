"""Resolves a spec's `auto`s into a Share: backend, dtype, context, concurrency and KV budget.

`wanted_share` is what a model takes when memory is no object. `fit_share` and `with_kv_tokens`
trade its KV budget, and a context that the user left open, against the memory that there is.
The model's shape is passed as `anatomy`, a name that is public.
"""

import math
from bisect import bisect_right
from dataclasses import replace

from deployments import hardware
from deployments.budgets import USABLE_MEMORY as USABLE_MEMORY
from deployments.errors import FleetError
from deployments.model_info import ModelInfo
from deployments.sizing.backend_descriptor import Runtimes, descriptor_of, installed_runtimes
from deployments.sizing.compatibility import candidates, refusal, reranker_family
from deployments.sizing.gguf_types import gguf_type as gguf_type
from deployments.sizing.memory_estimate import estimate
from deployments.sizing.model_shape import ModelShape, read_shape
from deployments.sizing.torch_memory import TorchBackend
from deployments.specs import Backend, Device, Dtype, ModelSpec, Share

LEAST_CONTEXT = 2048
"""A context that the user left open is lowered to fit, but no further than this."""

_CONCURRENCY = {"cpu": 32, "cuda": 64}
_KV_TOKENS_PER_REQUEST = {"cpu": 256, "cuda": 512}
_BFLOAT16_CAPABILITY = (8, 0)
_OVERFLOW_FLOAT16 = ("gemma2", "gemma3", "gemma4", "t5", "glm4", "gpt_oss")  # their activations do


class PlanError(FleetError):
    """The fleet cannot run as configured. The message says what to change."""


def choose_backend(
    spec: ModelSpec,
    anatomy: ModelShape,
    device: Device,
    runtimes: Runtimes,
    gpu_memory_bytes: int = 0,
) -> Backend:
    """The user's backend, or for `auto` the first that can run the model well.

    `gpu_memory_bytes` is that of the largest GPU, or 0 if it is not known.
    """
    if spec.backend != "auto":
        return spec.backend
    installed = [b for b in candidates(spec) if not b.is_optional or b.name in runtimes.on(device)]
    readers = [b.name for b in installed if b.reads(spec, anatomy)] or [installed[0].name]
    able = [b for b in readers if not refusal(spec, anatomy, b, device)]
    if not able:
        return readers[0]
    if device == "cuda" and spec.task == "generate":
        gpus = math.ceil(spec.gpu_fraction or 1)
        for other in map(descriptor_of, able):
            takes_over = other.takes_over_on_gpu and other.spans_gpus(spec, anatomy, gpus)
            if takes_over and (gpus > 1 or _runs_badly(spec, anatomy, able[0], gpu_memory_bytes)):
                return other.name
    return able[0]


def _runs_badly(
    spec: ModelSpec, anatomy: ModelShape, backend: Backend, gpu_memory_bytes: int
) -> bool:
    """Whether on a GPU it would not batch, would expand its weights, or would need several."""
    descriptor = descriptor_of(backend)
    try:
        share = wanted_share(spec, anatomy, backend, "cuda")
    except PlanError:
        return False  # the plan reports it
    least_bytes = spec.memory or with_kv_tokens(spec, anatomy, share, 0).memory_bytes
    return (
        descriptor.batching_obstacle(spec, anatomy, share.max_context) is not None
        or descriptor.expands(anatomy)
        or 0 < gpu_memory_bytes * USABLE_MEMORY < least_bytes
    )


def choose_device(
    spec: ModelSpec, anatomy: ModelShape, has_gpu: bool, runtimes: Runtimes
) -> Device:
    """For `auto`, a GPU if there is one and the model's runtime was built for it."""
    if spec.device != "auto":
        return spec.device
    if not has_gpu or spec.gpu_fraction == 0:
        return "cpu"
    backend = choose_backend(spec, anatomy, "cuda", runtimes)
    # A runtime that is missing altogether should fail with that reason, or hand over to `fallback`.
    is_cpu_build = backend in runtimes.on_cpu - runtimes.on_gpu
    return "cpu" if is_cpu_build and not spec.gpu_fraction else "cuda"


def wanted_share(
    spec: ModelSpec,
    anatomy: ModelShape,
    backend: Backend,
    device: Device,
    gpu_capability: tuple[int, int] | None = None,
) -> Share:
    """Raises PlanError for a combination that cannot work.

    `gpu_capability` is the compute capability of the oldest GPU that the model may get.
    """
    if reason := refusal(spec, anatomy, backend, device):
        raise PlanError(reason)
    concurrency = spec.max_concurrency or _CONCURRENCY[device]
    descriptor = descriptor_of(backend)
    if concurrency > (most := descriptor.most_sequences or concurrency):
        raise PlanError(
            f"max_concurrency is {concurrency}, but {backend} runs at most {most} "
            "sequences. Lower it and add replicas"
        )
    gpus = spec.gpu_fraction or 0
    if gpus > 1 and gpus % 1:
        raise PlanError(f"gpu_fraction is {gpus:g}, but above 1 it must be a whole number")
    if gpus > 1 and device == "cuda" and not descriptor.spans_gpus(spec, anatomy, int(gpus)):
        raise PlanError(
            f"{backend} cannot spread this model over {gpus:g} GPUs. vllm can, if they divide "
            f"its {anatomy.heads} attention heads"
        )
    context = _context(spec, anatomy)
    usual_tokens = min(context, _KV_TOKENS_PER_REQUEST[device]) * concurrency
    dtype = _dtype(spec, anatomy, backend, device)
    is_old_gpu = device == "cuda" and gpu_capability and gpu_capability < _BFLOAT16_CAPABILITY
    if dtype == "bfloat16" and is_old_gpu:
        dtype = "float32" if anatomy.model_type.startswith(_OVERFLOW_FLOAT16) else "float16"
    share = Share(
        backend=backend,
        device=device,
        dtype=dtype,
        max_context=context,
        max_concurrency=concurrency,
        kv_tokens=max(context, usual_tokens) if descriptor.keeps_kv(spec, anatomy) else 0,
        num_gpus=gpus,
        kernels=spec.kernels,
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
    runtimes = installed_runtimes()
    gpus = hardware.gpu_memory_bytes()
    device = device or choose_device(spec, anatomy, bool(gpus), runtimes)
    backend = choose_backend(spec, anatomy, device, runtimes, min(gpus, default=0))
    capabilities = [gpu.compute_capability for gpu in hardware.gpus()] if device == "cuda" else []
    oldest = min(filter(None, capabilities), default=None)
    share = wanted_share(spec, anatomy, backend, device, oldest)
    share = replace(share, threads=max(1, int(spec.cpus)) if spec.cpus else None)
    if device == "cpu":
        return fit_share(spec, anatomy, share, hardware.ram_bytes() * USABLE_MEMORY)
    if not gpus:
        raise PlanError("device is cuda, but this machine has no NVIDIA GPU. Set `device: cpu`")
    share = replace(share, num_gpus=share.num_gpus or 1)
    return fit_share(spec, anatomy, share, min(gpus) * share.num_gpus * USABLE_MEMORY)


def expected_info(spec: ModelSpec, anatomy: ModelShape, share: Share) -> ModelInfo:
    """Whether the model will batch, and on which kernels, if its trials at load pass."""
    descriptor = descriptor_of(share.backend)
    obstacle = descriptor.batching_obstacle(spec, anatomy, share.max_context)
    info = ModelInfo(batches=obstacle is None, batches_reason=obstacle)
    if not isinstance(descriptor, TorchBackend):
        return info  # another runtime, with kernels of its own
    reason: str | None
    if share.kernels == "plain":
        reason = "the config sets `kernels: plain`"
    elif share.device == "cpu":
        reason = "the CPU kernels have no float16" if share.dtype == "float16" else None
    elif spec.task != "generate":
        reason = "the GPU kernels are for text generation"
    else:
        reason = "the model is spread over several GPUs" if share.num_gpus > 1 else obstacle
    own = "cpu" if share.device == "cpu" else "triton"
    return replace(info, kernels="plain" if reason else own, kernels_reason=reason)


def share_notes(spec: ModelSpec, anatomy: ModelShape, share: Share) -> list[str]:
    """Where the model will not run as its config or its files suggest."""
    notes = []
    if share.dtype != (wanted := _dtype(spec, anatomy, share.backend, share.device)):
        notes.append(f"it runs in {share.dtype}, because a GPU here is too old for {wanted}")
    descriptor = descriptor_of(share.backend)
    if missing := descriptor.missing_packages(anatomy):
        notes.append(f"it loads only with {' and '.join(missing)}, which this machine lacks")
    if descriptor.expands(anatomy):
        notes.append(f"{share.backend} expands its {anatomy.quant_method} weights to {share.dtype}")
    if anatomy.is_multimodal:
        notes.append("it is served as text only, without its vision and audio towers")
    return notes


def _context(spec: ModelSpec, anatomy: ModelShape) -> int:
    limit = anatomy.context_limit
    if spec.max_context and spec.max_context > limit:
        raise PlanError(f"max_context is {spec.max_context}, above the model's limit of {limit}")
    needed = anatomy.sentence_limit if spec.task == "embed" else spec.context_needed()
    return spec.max_context or min(limit, needed or limit)


def _dtype(spec: ModelSpec, anatomy: ModelShape, backend: Backend, device: Device) -> Dtype:
    if spec.dtype != "auto":
        return spec.dtype
    if fixed := descriptor_of(backend).auto_dtype:
        return fixed
    if device == "cpu":
        return "float32"
    if anatomy.dtype == "float16" and reranker_family(spec, anatomy) == "kalm":
        return "bfloat16"
    return anatomy.dtype
