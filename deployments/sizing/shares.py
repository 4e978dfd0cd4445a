"""Resolves a spec's `auto`s into a Share: backend, dtype, context, concurrency and KV budget.

`wanted_share` is what a model takes when memory is no object. `fit_share` and `with_kv_tokens`
trade its KV budget, and a context that the user left open, against the memory that there is.
"""

import logging
import math
from bisect import bisect_right
from dataclasses import replace

from deployments.errors import FleetError, LoadError
from deployments.protocol.budgets import USABLE_MEMORY
from deployments.protocol.model_info import ModelInfo
from deployments.protocol.specs import Backend, Device, Dtype, ModelSpec, Share
from deployments.sizing import hardware
from deployments.sizing.backend_descriptor import (
    CHECKPOINT_TYPES,
    Runtimes,
    descriptor_of,
    descriptors,
    installed_runtimes,
)
from deployments.sizing.compatibility import candidates, refusal, reranker_family
from deployments.sizing.gpu_fit import graph_obstacle, half_precision, without_bfloat16
from deployments.sizing.memory_estimate import estimate
from deployments.sizing.model_shape import ModelShape, read_shape
from deployments.sizing.step_limits import CONCURRENCY, KV_TOKENS_PER_REQUEST, with_step_limits
from deployments.sizing.torch_memory import TorchBackend
from deployments.sizing.vision import vision_info, why_blind

logger = logging.getLogger(__name__)

LEAST_CONTEXT = 2048
"""A context that the user left open is lowered to fit, but no further than this."""

_LEAST_CONTEXT_BESIDE_TOWER = 4096  # a vision tower is left out rather than lower it further
_WINDOW_CONCURRENCY = {"cpu": 8, "cuda": 32}  # two batches, and a clip waits for one
_AMPERE = (8, 0)  # the first compute capability with bfloat16, and for the Triton kernels


class PlanError(FleetError):
    """The fleet cannot run as configured. The message says what to change."""


def choose_backend(
    spec: ModelSpec,
    shape: ModelShape,
    device: Device,
    runtimes: Runtimes,
    gpu_memory_bytes: int = 0,
    gpu_capability: tuple[int, int] | None = None,
) -> Backend:
    """The user's backend, or for `auto` the first that can run the model well.

    `gpu_memory_bytes` is that of the largest GPU, or 0 if it is not known. `gpu_capability` is
    that of the oldest.
    """
    return explain_backend(spec, shape, device, runtimes, gpu_memory_bytes, gpu_capability)[0]


def explain_backend(
    spec: ModelSpec,
    shape: ModelShape,
    device: Device,
    runtimes: Runtimes,
    gpu_memory_bytes: int,
    gpu_capability: tuple[int, int] | None = None,
) -> tuple[Backend, str | None]:
    """`choose_backend`, with a note for the plan where there is a faster and a slower one."""
    if spec.backend != "auto":
        return spec.backend, None
    installed = [b for b in candidates(spec) if not b.is_optional or b.name in runtimes.on(device)]
    faster = next((b for b in descriptors() if shape.format in b.takes_over_formats), None)
    readers = [b.name for b in installed if b is not faster and b.reads(spec, shape)]
    readers = readers or [installed[0].name]
    usual = next((b for b in readers if not refusal(spec, shape, b, device)), None)
    if not usual and faster and not refusal(spec, shape, faster.name, device):
        return faster.name, None
    if usual and faster and device == "cpu":
        if obstacle := refusal(spec, shape, faster.name, device) or runtimes.slow_kernels:
            return usual, f"it runs on {usual}, because {obstacle.partition('. Use ')[0]}"
        return faster.name, f"it runs on {faster.name}, whose kernels are faster than {usual}'s"
    if not usual or device != "cuda" or spec.task != "generate":
        return usual or readers[0], None
    gpus = math.ceil(spec.gpu_fraction or 1)
    for other in candidates(spec):
        takes_over = other.takes_over_on_gpu and other.spans_gpus(spec, shape, gpus)
        if not takes_over or other.name == usual or refusal(spec, shape, other.name, device):
            continue
        if fault := _runs_badly(spec, shape, usual, gpu_memory_bytes, gpu_capability):
            if other in installed:
                return other.name, f"it runs on {other.name}, because on {usual} {fault}"
            return usual, f"installing {other.name} would speed it up: on {usual} {fault}"
    return usual, None


def _runs_badly(
    spec: ModelSpec,
    shape: ModelShape,
    backend: Backend,
    gpu_memory_bytes: int,
    gpu_capability: tuple[int, int] | None,
) -> str | None:
    """What would make it slow or large on a GPU."""
    if (spec.gpu_fraction or 0) > 1:
        return "its GPUs take turns"
    descriptor = descriptor_of(backend)
    try:
        share = replace(wanted_share(spec, shape, backend, "cuda"), tower_fits=False)
    except PlanError:
        return None  # the plan reports it
    least_bytes = spec.memory or with_kv_tokens(spec, shape, share, 0).memory_bytes
    if 0 < gpu_memory_bytes * USABLE_MEMORY < least_bytes:
        return "it needs several GPUs, which take turns"
    if obstacle := descriptor.batching_obstacle(spec, shape, share):
        return f"it runs one sequence at a time ({obstacle})"
    if descriptor.expands(spec, shape, share):
        return f"its {shape.quant_method} weights are expanded to floats"
    if shape.quant_method in CHECKPOINT_TYPES:
        return f"its {shape.quant_method} layers run on another library's kernels"
    if spec.kernels == "plain" or not isinstance(descriptor, TorchBackend):
        return None
    if gpu_capability and gpu_capability < _AMPERE:
        return "a GPU here is too old for the fast kernels"
    is_described = descriptor.execution(spec, shape, share).is_described
    if obstacle := graph_obstacle(shape, is_described):
        return f"it gets no CUDA graphs ({obstacle})"
    if shape.expert_parameters:
        return "its experts have no fused kernel"
    return None if is_described else "its layers have no fused kernels"


def choose_device(spec: ModelSpec, shape: ModelShape, has_gpu: bool, runtimes: Runtimes) -> Device:
    """For `auto`, a GPU if there is one and the model's runtime was built for it."""
    if spec.device != "auto":
        return spec.device
    if not has_gpu or spec.gpu_fraction == 0:
        return "cpu"
    backend = choose_backend(spec, shape, "cuda", runtimes)
    # A runtime that is missing altogether should fail with that reason, or hand over to `fallback`.
    is_cpu_build = backend in runtimes.on_cpu - runtimes.on_gpu
    return "cpu" if is_cpu_build and not spec.gpu_fraction else "cuda"


def wanted_share(
    spec: ModelSpec,
    shape: ModelShape,
    backend: Backend,
    device: Device,
    gpu_capability: tuple[int, int] | None = None,
) -> Share:
    """Raises PlanError for a combination that cannot work.

    `gpu_capability` is the compute capability of the oldest GPU that the model may get.
    """
    if reason := refusal(spec, shape, backend, device):
        raise PlanError(reason)
    usual = _WINDOW_CONCURRENCY if spec.task == "transcribe" else CONCURRENCY
    concurrency = spec.max_concurrency or usual[device]
    descriptor = descriptor_of(backend)
    if concurrency > (most := descriptor.most_sequences or concurrency):
        raise PlanError(
            f"max_concurrency is {concurrency}, but {backend} runs at most {most} "
            "sequences. Lower it and add replicas"
        )
    gpus = spec.gpu_fraction or 0
    if gpus > 1 and gpus % 1:
        raise PlanError(f"gpu_fraction is {gpus:g}, but above 1 it must be a whole number")
    if gpus > 1 and device == "cuda" and not descriptor.spans_gpus(spec, shape, int(gpus)):
        raise PlanError(
            f"{backend} cannot spread this model over {gpus:g} GPUs. vllm can, if they divide "
            f"its {shape.heads} attention heads"
        )
    context = _context(spec, shape)
    usual_tokens = min(context, KV_TOKENS_PER_REQUEST[device]) * concurrency
    dtype = _dtype(spec, shape, backend, device)
    is_old_gpu = device == "cuda" and gpu_capability and gpu_capability < _AMPERE
    if dtype == "bfloat16" and is_old_gpu:
        dtype = without_bfloat16(shape)
    share = Share(
        backend=backend,
        device=device,
        dtype=dtype,
        max_context=context,
        max_concurrency=concurrency,
        kv_tokens=max(context, usual_tokens) if descriptor.keeps_kv(spec, shape) else 0,
        num_gpus=gpus,
        kernels=spec.kernels,
    )
    return with_kv_tokens(spec, shape, share, share.kv_tokens)


def with_kv_tokens(spec: ModelSpec, shape: ModelShape, share: Share, tokens: int) -> Share:
    """The share with the nearest KV budget that makes sense, and the limits and memory to match."""
    if share.kv_tokens:
        context = _context(spec, shape)
        least = spec.max_context or min(context, LEAST_CONTEXT)
        tokens = min(max(tokens, least), _most_kv_tokens(spec, shape, share))
        share = replace(share, kv_tokens=tokens, max_context=min(context, tokens))
        if most_sequences := _widest_step(spec, shape, share):
            share = with_step_limits(spec, share, most_sequences)
    footprint = estimate(spec, shape, share)
    return replace(share, kv_bytes=footprint.kv_bytes, memory_bytes=footprint.total_bytes)


def _widest_step(spec: ModelSpec, shape: ModelShape, share: Share) -> int | None:
    if spec.task != "generate" or share.device != "cuda":
        return None
    return descriptor_of(share.backend).widest_step(spec, shape, share)


def _most_kv_tokens(spec: ModelSpec, shape: ModelShape, share: Share) -> int:
    """With which every sequence can fill the context."""
    sequences = spec.max_concurrency or _widest_step(spec, shape, share) or share.max_concurrency
    return _context(spec, shape) * sequences


def fit_share(
    spec: ModelSpec, shape: ModelShape, share: Share, budget_bytes: float, grow: bool = False
) -> Share:
    """The largest KV budget within `budget_bytes`; the smallest, if even that does not fit.

    Without `grow`, the budget is never raised. The user's `memory` replaces the estimate. A vision
    tower stays only if it fits, and leaves the text a fair context.
    """
    if spec.memory:
        budget_bytes, grow = spec.memory, False
    fitted = _largest_kv(spec, shape, share, budget_bytes, grow)
    if not why_blind(spec, shape, fitted):
        blind = _largest_kv(spec, shape, replace(share, tower_fits=False), budget_bytes, grow)
        is_cramped = fitted.max_context < min(blind.max_context, _LEAST_CONTEXT_BESIDE_TOWER)
        fitted = blind if is_cramped or fitted.memory_bytes > budget_bytes else fitted
    return replace(fitted, memory_bytes=int(spec.memory or fitted.memory_bytes))


def _largest_kv(
    spec: ModelSpec, shape: ModelShape, share: Share, budget_bytes: float, grow: bool
) -> Share:
    most = _most_kv_tokens(spec, shape, share) if grow else share.kv_tokens
    steps = range(0, most + 256, 256)  # llama.cpp and vLLM allocate in blocks that divide this

    def sized(tokens: int) -> Share:
        return with_kv_tokens(spec, shape, share, min(tokens, most))

    fitting = bisect_right(steps, budget_bytes, key=lambda tokens: sized(tokens).memory_bytes)
    return sized(steps[max(fitting - 1, 0)])


def standalone_share(spec: ModelSpec, device: Device | None = None) -> Share:
    """The share of a model that has this machine to itself. `device` replaces the spec's.

    Raises LoadError or PlanError.
    """
    shape = read_shape(spec)
    runtimes = installed_runtimes()
    gpus = hardware.gpu_memory_bytes()
    device = device or choose_device(spec, shape, bool(gpus), runtimes)
    capabilities = [gpu.compute_capability for gpu in hardware.gpus()] if device == "cuda" else []
    oldest = min(filter(None, capabilities), default=None)
    backend = choose_backend(spec, shape, device, runtimes, min(gpus, default=0), oldest)
    share = wanted_share(spec, shape, backend, device, oldest)
    share = replace(share, threads=max(1, int(spec.cpus)) if spec.cpus else None)
    if device == "cpu":
        return fit_share(spec, shape, share, hardware.ram_bytes() * USABLE_MEMORY)
    if not gpus:
        raise PlanError("device is cuda, but this machine has no NVIDIA GPU. Set `device: cpu`")
    share = replace(share, num_gpus=share.num_gpus or 1)
    return fit_share(spec, shape, share, min(gpus) * share.num_gpus * USABLE_MEMORY)


def fit_to_own_gpus(spec: ModelSpec, share: Share) -> Share:
    """For a replica whose GPUs lack bfloat16, which the plan did not know. Raises LoadError."""
    uses_bfloat16 = share.device == "cuda" and share.dtype == "bfloat16"
    if not uses_bfloat16 or not (old := [gpu for gpu in hardware.gpus() if not gpu.has_bfloat16]):
        return share
    shape = read_shape(spec)
    share = replace(share, dtype=without_bfloat16(shape))
    change = f"the {old[0].name} has no bfloat16, so the model runs in {share.dtype}"
    if share.dtype == "float32":
        budget_bytes = old[0].memory_bytes * share.num_gpus * USABLE_MEMORY
        share = fit_share(spec, shape, share, budget_bytes)
        if share.memory_bytes > budget_bytes:
            raise LoadError(
                f"{change}, which does not fit its share. Give the node's `compute_capability` in "
                "args.cluster, so that the plan allows for that"
            )
    logger.warning("%s: %s", spec.source, change)
    return share


def expected_info(spec: ModelSpec, shape: ModelShape, share: Share) -> ModelInfo:
    """Whether the model will batch, and on which paths, if they pass their checks at load."""
    descriptor = descriptor_of(share.backend)
    obstacle = descriptor.batching_obstacle(spec, shape, share)
    sight = vision_info(spec, shape, why_blind(spec, shape, share))
    info = ModelInfo(batches=obstacle is None, batches_reason=obstacle, **sight)
    if not isinstance(descriptor, TorchBackend):
        return info  # another runtime, with kernels of its own
    return replace(info, **descriptor.execution(spec, shape, share).info())


def share_notes(spec: ModelSpec, shape: ModelShape, share: Share) -> list[str]:
    """Where the model will not run as its config or its files suggest."""
    notes = []
    if share.dtype != (wanted := _dtype(spec, shape, share.backend, share.device)):
        notes.append(f"it runs in {share.dtype}, because a GPU here is too old for {wanted}")
    elif (
        spec.dtype == "auto" and shape.dtype == "float32" != share.dtype and shape.format != "gguf"
    ):
        notes.append(f"its float32 weights run in {share.dtype}, which is faster on a GPU")
    descriptor = descriptor_of(share.backend)
    if missing := descriptor.missing_packages(spec, shape, share):
        notes.append(f"it loads only with {' and '.join(missing)}, which this machine lacks")
    if descriptor.expands(spec, shape, share):
        notes.append(f"{share.backend} expands its {shape.quant_method} weights to {share.dtype}")
    if shape.tower and (reason := why_blind(spec, shape, share)):
        notes.append(f"it is served as text only, because {reason}")
    if shape.config.get("audio_config"):
        notes.append("it is served without its audio tower")
    return notes


def _context(spec: ModelSpec, shape: ModelShape) -> int:
    limit = shape.context_limit
    if spec.max_context and spec.max_context > limit:
        raise PlanError(f"max_context is {spec.max_context}, above the model's limit of {limit}")
    needed = shape.sentence_limit if spec.task == "embed" else spec.context_needed()
    return spec.max_context or min(limit, needed or limit)


def _dtype(spec: ModelSpec, shape: ModelShape, backend: Backend, device: Device) -> Dtype:
    if spec.dtype != "auto":
        return spec.dtype
    if fixed := descriptor_of(backend).auto_dtype(shape):
        return fixed
    if device == "cpu":
        return "float32"
    if shape.dtype == "float16" and reranker_family(spec, shape) == "kalm":
        return "bfloat16"
    is_float32 = shape.dtype == "float32" and shape.format != "gguf"  # whose norms always are
    return half_precision(shape) if is_float32 else shape.dtype
