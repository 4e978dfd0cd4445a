"""What the plan knows of transformers."""

from dataclasses import replace
from importlib.util import find_spec
from typing import get_args

from deployments.backends.hf.batching import config_obstacle
from deployments.protocol.specs import Device, ModelSpec, Share, Task
from deployments.sizing.backend_descriptor import CHECKPOINT_TYPES, INTEGER_TYPES
from deployments.sizing.compatibility import architecture_refusal
from deployments.sizing.execution import PLAIN, Execution, choose_execution, keeps_quantized
from deployments.sizing.model_shape import ModelShape
from deployments.sizing.speech_memory import whisper_refusal
from deployments.sizing.torch_memory import TorchBackend

EXPANDED_TYPES = ("mxfp4", "fp8")
"""Stored types that are expanded to floats at load: their kernels would come from the hub."""
CHECKPOINT_LIBRARIES = {
    "gptq": ("gptqmodel", "optimum"),
    "awq": ("gptqmodel",),
    "bitsandbytes": ("bitsandbytes",),
    "compressed-tensors": ("compressed_tensors",),
}
"""What transformers imports to read the other quantised checkpoints."""


class Transformers(TorchBackend):
    loaders = {task: task for task in get_args(Task)}
    quantizations = INTEGER_TYPES | CHECKPOINT_TYPES
    reranker_families = frozenset({"cross_encoder", "qwen3", "kalm"})
    merges_adapters = True
    unused_imports = ("sklearn", "scipy")

    def refusal(self, spec: ModelSpec, shape: ModelShape, device: Device) -> str | None:
        if shape.is_adapter and shape.quant_method not in (None, *EXPANDED_TYPES):
            return f"an adapter cannot be merged into {shape.quant_method} weights, only floats"
        if spec.task == "transcribe" and (reason := whisper_refusal(spec, shape)):
            return reason
        return super().refusal(spec, shape, device) or architecture_refusal(spec, shape)

    def spans_gpus(self, spec: ModelSpec, shape: ModelShape, gpus: int) -> bool:
        return gpus == 1 or spec.task == "generate"

    def execution(
        self, spec: ModelSpec, shape: ModelShape, share: Share, kernel_obstacle: str | None = None
    ) -> Execution:
        if spec.task == "transcribe":
            return _whisper_execution(share, kernel_obstacle)
        obstacle = self.batching_obstacle(spec, shape, share, kernel_obstacle)
        return choose_execution(spec, shape, share, obstacle, kernel_obstacle)

    def batching_obstacle(
        self, spec: ModelSpec, shape: ModelShape, share: Share, kernel_obstacle: str | None = None
    ) -> str | None:
        execution = choose_execution(spec, shape, share, None, kernel_obstacle)
        on_modules = spec.task == "generate" and not execution.is_described
        return config_obstacle(shape.config, share.max_context) if on_modules else None

    def expands(self, spec: ModelSpec, shape: ModelShape, share: Share) -> bool:
        if shape.quant_method and choose_execution(spec, shape, share).is_described:
            return not keeps_quantized(shape)
        return shape.quant_method in (*EXPANDED_TYPES, "compressed-tensors")

    def missing_packages(self, spec: ModelSpec, shape: ModelShape, share: Share) -> list[str]:
        is_described = choose_execution(spec, shape, share).is_described
        return [] if is_described else missing_libraries(shape.quant_method)

    def weights_bytes(self, spec: ModelSpec, shape: ModelShape, share: Share) -> int:
        return super().weights_bytes(spec, self._as_loaded(spec, shape, share), share)

    def loading_peak_bytes(
        self, spec: ModelSpec, shape: ModelShape, share: Share, weights_bytes: int
    ) -> int:
        loaded = self._as_loaded(spec, shape, share)
        if spec.task == "transcribe":  # transformers reads it first, as it does a pickle
            loaded = replace(loaded, format="pickle")
        return super().loading_peak_bytes(spec, loaded, share, weights_bytes)

    def _as_loaded(self, spec: ModelSpec, shape: ModelShape, share: Share) -> ModelShape:
        if self.expands(spec, shape, share) or shape.is_adapter:  # not exactly bfloat16 any more
            return replace(shape, quant_method=None, dtype="float32")
        return shape


def _whisper_execution(share: Share, kernel_obstacle: str | None) -> Execution:
    """`c` is for the encoder's layers, and for every product."""
    if share.kernels == "plain":
        kernel_obstacle = PLAIN
    elif share.device != "cpu":
        kernel_obstacle = "the GPU kernels are for text generation"
    execution = Execution("c", "c", "c", share.dtype)
    if not kernel_obstacle:
        return execution
    return replace(execution, layers="transformers").on_torch(kernel_obstacle)


def missing_libraries(stored: str | None) -> list[str]:
    return [name for name in CHECKPOINT_LIBRARIES.get(stored or "", ()) if not find_spec(name)]


DESCRIPTOR = Transformers()
