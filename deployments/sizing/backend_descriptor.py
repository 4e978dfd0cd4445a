"""What the plan and the loader know of a backend, without importing its runtime.

Each package in `specs.BACKEND_PACKAGES` has a `descriptor.py` with a `DESCRIPTOR`. The defaults
here suit a runtime that holds float weights in torch and runs on Fleetserve's engine.
"""

import importlib
import sys
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cache
from types import ModuleType
from typing import ClassVar, Literal, assert_never

from deployments.engine.interfaces import prefill_tokens
from deployments.protocol.budgets import CUDA_CONTEXT_BYTES, DTYPE_BYTES, MIB
from deployments.protocol.specs import (
    BACKEND_PACKAGES,
    Backend,
    Device,
    Dtype,
    Kind,
    ModelSpec,
    Quantization,
    RerankerFamily,
    Share,
    Task,
)
from deployments.protocol.speech import ENCODER_POSITIONS
from deployments.scoring.schedule import BATCH_LIMITS
from deployments.sizing.attention_memory import one_pass_bytes, score_copies, step_bytes
from deployments.sizing.hardware import has_file, why_kernels_are_slow
from deployments.sizing.model_shape import ModelShape, WeightFormat

INTEGER_TYPES: frozenset[Quantization] = frozenset({"int8", "int4"})
CHECKPOINT_TYPES: frozenset[Quantization] = frozenset({"gptq", "awq"})
"""Types that a checkpoint must have been quantised to already."""


class BackendDescriptor:
    name: Backend
    package: str

    loaders: ClassVar[Mapping[Task, str]]
    """For each task that it runs, the module of its package that has `load(spec, share)`."""
    formats: ClassVar[tuple[WeightFormat, ...]] = ("safetensors", "pickle")
    quantizations: ClassVar[frozenset[Quantization]] = frozenset()
    reranker_families: ClassVar[frozenset[RerankerFamily]] = frozenset({"cross_encoder"})
    first_choice_for: ClassVar[frozenset[Kind]] = frozenset()
    """`backend: auto` tries it first for these kinds. For others, the registry has the order."""
    takes_over_on_gpu: ClassVar[bool] = False
    """On a GPU, `backend: auto` takes it for a text generator that the usual backend runs badly."""
    takes_over_formats: ClassVar[tuple[WeightFormat, ...]] = ()
    """`backend: auto` takes it for such a file if it can run that, and has its fastest kernels."""
    merges_adapters: ClassVar[bool] = False
    """Whether its source may be a PEFT adapter."""
    unused_imports: ClassVar[tuple[str, ...]] = ()
    """Slow packages that its runtime imports if they are installed, and that it never needs."""
    extra: ClassVar[str | None] = None
    """The extra of Fleetserve that installs its runtime."""
    is_optional: ClassVar[bool] = False
    """If so, `backend: auto` takes it only where it is installed for the device."""
    gpu_library: ClassVar[tuple[str, str]] = ("torch", "lib/*torch_cuda*")
    """Its runtime's package, and a file that only the GPU build has."""
    environment: ClassVar[Mapping[str, str]] = {}
    """Set before its runtime is imported, unless the user has set them."""
    gpu_owner: ClassVar[Literal["torch", "library", "process"]] = "torch"
    """`torch` computes in the replica's torch, `library` beside it, and `process` outside it."""
    most_sequences: ClassVar[int | None] = None
    runtime_bytes: ClassVar[Mapping[Device, int]] = {"cpu": 700 * MIB, "cuda": CUDA_CONTEXT_BYTES}
    """On a CPU: Python, Ray and the libraries. On a GPU: the CUDA context and kernels."""

    def loader(self, task: Task) -> str:
        return f"{self.package}.{self.loaders[task]}"

    def import_loader(self, task: Task) -> ModuleType:
        # Once it is imported, transformers has noted which packages there are, and needs them.
        unused = () if "transformers" in sys.modules else self.unused_imports
        hidden = [name for name in unused if name not in sys.modules]
        sys.modules.update(dict.fromkeys(hidden))  # type: ignore[arg-type]  # None: not installed
        try:
            return importlib.import_module(self.loader(task))
        finally:
            for name in hidden:
                del sys.modules[name]

    def installed_devices(self) -> frozenset[Device]:
        """Where the build on this machine can run."""
        return frozenset({"cpu", "cuda"} if has_file(*self.gpu_library) else {"cpu"})

    # What it can run.

    def serves(self, spec: ModelSpec) -> bool:
        """Whether it is a candidate for `backend: auto`, and is named in a remedy."""
        return spec.task in self.loaders

    def refusal(self, spec: ModelSpec, shape: ModelShape, device: Device) -> str | None:
        """Why it cannot run the model, beyond its tasks, formats and quantisations."""
        if shape.is_bare_gpt:
            return "OpenLLM and nanoGPT checkpoints need `kind: gpt` and `backend: native`"
        return None

    def adapters_obstacle(self, spec: ModelSpec, shape: ModelShape, share: Share) -> str | None:
        """Why it cannot run `adapters` beside this model."""
        return "it has no way to mix them in a batch"

    def auto_dtype(self, shape: ModelShape) -> Dtype | None:
        """What `dtype: auto` means on every device, if it has one answer."""
        return None

    def reads(self, spec: ModelSpec, shape: ModelShape) -> bool:
        return shape.format in self.formats

    def spans_gpus(self, spec: ModelSpec, shape: ModelShape, gpus: int) -> bool:
        """Whether one replica can be spread over this many GPUs."""
        return gpus == 1

    def keeps_kv(self, spec: ModelSpec, shape: ModelShape) -> bool:
        return spec.task == "generate"

    def widest_step(self, spec: ModelSpec, shape: ModelShape, share: Share) -> int | None:
        """The most sequences that a large share of a GPU gives a generator. None: the usual."""
        return None

    def batching_obstacle(self, spec: ModelSpec, shape: ModelShape, share: Share) -> str | None:
        """Why it would run one sequence at a time."""
        return None

    def vision_obstacle(self, spec: ModelSpec, shape: ModelShape, share: Share) -> str | None:
        """Why it would not run the model's vision tower."""
        return f"{self.name} is given no images"

    def expands(self, spec: ModelSpec, shape: ModelShape, share: Share) -> bool:
        """Whether it turns the checkpoint's quantised weights into floats."""
        return False

    def missing_packages(self, spec: ModelSpec, shape: ModelShape, share: Share) -> list[str]:
        """What this checkpoint needs, and this machine lacks. The replica's node may have it."""
        return []

    # What it takes, in bytes on its device.

    def weights_bytes(self, spec: ModelSpec, shape: ModelShape, share: Share) -> int:
        if shape.quant_method or shape.format in ("gguf", "onnx"):
            return shape.stored_bytes
        return shape.parameters * DTYPE_BYTES[share.dtype]

    def loading_peak_bytes(
        self, spec: ModelSpec, shape: ModelShape, share: Share, weights_bytes: int
    ) -> int:
        """The RAM that the weights take for a moment while they load."""
        if shape.format in ("gguf", "onnx"):
            return weights_bytes
        return weights_bytes + shape.stored_bytes  # the checkpoint is mapped meanwhile

    def kv_bytes_per_token(self, spec: ModelSpec, shape: ModelShape, share: Share) -> int:
        return shape.kv_elements_per_token * DTYPE_BYTES[share.dtype]

    def recurrent_states(self, shape: ModelShape, share: Share) -> int:
        """How many sequences' recurrent states it holds."""
        return share.max_concurrency

    def activation_width(self, share: Share) -> int:
        return DTYPE_BYTES[share.dtype]

    def attention_bytes(self, spec: ModelSpec, shape: ModelShape, share: Share) -> int:
        """What one layer's attention takes besides its inputs and its output."""
        width = self.activation_width(share)
        if not share.kv_tokens:
            return one_pass_bytes(shape, share, score_copies(shape) * width)
        # It gathers a copy of one layer's KV, which its attention may lay out once more.
        return step_bytes(shape, share, step_tokens(spec, share), 2 * width)


def step_tokens(spec: ModelSpec, share: Share) -> int:
    """The most tokens in one forward pass."""
    match spec.task:
        case "generate":
            return prefill_tokens(share) + share.max_concurrency
        case "score" | "embed" | "classify":
            return max(BATCH_LIMITS[share.device].tokens, share.max_context)
        case "transcribe":
            return ENCODER_POSITIONS
        case _:
            assert_never(spec.task)


@cache
def descriptor_of(name: Backend) -> BackendDescriptor:
    package = BACKEND_PACKAGES[name]
    descriptor: BackendDescriptor = importlib.import_module(f"{package}.descriptor").DESCRIPTOR
    descriptor.name, descriptor.package = name, package
    return descriptor


def descriptors() -> list[BackendDescriptor]:
    return [descriptor_of(name) for name in BACKEND_PACKAGES]


@dataclass(frozen=True)
class Runtimes:
    """Where the installed runtimes can run. By default, those of a fully equipped GPU node."""

    on_gpu: frozenset[Backend] = frozenset(BACKEND_PACKAGES)
    on_cpu: frozenset[Backend] = field(
        default_factory=lambda: frozenset(d.name for d in descriptors() if not d.is_optional)
    )
    slow_kernels: str | None = None  # why the C kernels are missing, or have no fast instructions

    def on(self, device: Device) -> frozenset[Backend]:
        return self.on_gpu if device == "cuda" else self.on_cpu


def installed_runtimes() -> Runtimes:
    devices = {each.name: each.installed_devices() for each in descriptors()}
    return Runtimes(
        frozenset(name for name in devices if "cuda" in devices[name]),
        frozenset(name for name in devices if "cpu" in devices[name]),
        why_kernels_are_slow(),
    )
