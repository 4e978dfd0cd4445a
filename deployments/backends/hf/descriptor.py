"""What the plan knows of transformers."""

from dataclasses import replace
from importlib.util import find_spec

from deployments.backends.hf.batching import config_obstacle
from deployments.protocol.budgets import MIB
from deployments.protocol.specs import Device, ModelSpec, Share
from deployments.sizing.backend_descriptor import CHECKPOINT_TYPES, INTEGER_TYPES
from deployments.sizing.compatibility import architecture_refusal
from deployments.sizing.model_shape import ModelShape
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

_MOST_SNAPSHOTS, _SNAPSHOT_BYTES = 256, 128 * MIB


class Transformers(TorchBackend):
    loaders = {"generate": "generate", "score": "score", "embed": "embed"}
    quantizations = INTEGER_TYPES | CHECKPOINT_TYPES
    reranker_families = frozenset({"cross_encoder", "qwen3", "kalm"})
    merges_adapters = True
    unused_imports = ("sklearn", "scipy")

    def refusal(self, spec: ModelSpec, shape: ModelShape, device: Device) -> str | None:
        if shape.is_adapter and shape.quant_method not in (None, *EXPANDED_TYPES):
            return f"an adapter cannot be merged into {shape.quant_method} weights, only floats"
        return super().refusal(spec, shape, device) or architecture_refusal(spec, shape)

    def spans_gpus(self, spec: ModelSpec, shape: ModelShape, gpus: int) -> bool:
        return gpus == 1 or spec.task == "generate"

    def batching_obstacle(self, spec: ModelSpec, shape: ModelShape, max_context: int) -> str | None:
        return config_obstacle(shape.config, max_context) if spec.task == "generate" else None

    def expands(self, shape: ModelShape) -> bool:
        return shape.quant_method in (*EXPANDED_TYPES, "compressed-tensors")

    def missing_packages(self, shape: ModelShape) -> list[str]:
        return missing_libraries(shape.quant_method)

    def recurrent_states(self, shape: ModelShape, share: Share) -> int:

        return share.max_concurrency + snapshot_slots(shape, share)

    def weights_bytes(self, spec: ModelSpec, shape: ModelShape, share: Share) -> int:
        return super().weights_bytes(spec, self._as_loaded(shape), share)

    def loading_peak_bytes(self, shape: ModelShape, share: Share, weights_bytes: int) -> int:
        return super().loading_peak_bytes(self._as_loaded(shape), share, weights_bytes)

    def _as_loaded(self, shape: ModelShape) -> ModelShape:
        if self.expands(shape) or shape.is_adapter:  # the results do not fit in bfloat16 exactly
            return replace(shape, quant_method=None, dtype="float32")
        return shape


def missing_libraries(stored: str | None) -> list[str]:
    return [name for name in CHECKPOINT_LIBRARIES.get(stored or "", ()) if not find_spec(name)]


def snapshot_slots(shape: ModelShape, share: Share) -> int:
    """Recurrent states that are kept for later turns, besides those of the running sequences."""
    cheap = min(_MOST_SNAPSHOTS, _SNAPSHOT_BYTES // (4 * max(1, shape.state_elements)))
    return max(4, share.max_concurrency // 2, cheap)


DESCRIPTOR = Transformers()
