"""What the plan knows of the native backend: GPT-2 layouts, and GGUF files on a CPU."""

from dataclasses import replace
from functools import cache
from typing import get_args

from deployments.files.gguf_types import GGUF_ALIASES
from deployments.models.description import Description
from deployments.models.registry import describe
from deployments.protocol.specs import Device, Dtype, ModelSpec, Quantization, Share
from deployments.sizing.backend_descriptor import CHECKPOINT_TYPES, INTEGER_TYPES
from deployments.sizing.compatibility import candidates
from deployments.sizing.execution import PLAIN, Execution, choose_execution
from deployments.sizing.model_shape import ModelShape
from deployments.sizing.torch_memory import TorchBackend


class Native(TorchBackend):
    loaders = {"generate": "generate"}
    quantizations = frozenset(get_args(Quantization)) - CHECKPOINT_TYPES
    first_choice_for = frozenset({"gpt"})
    takes_over_formats = ("gguf",)

    def serves(self, spec: ModelSpec) -> bool:
        return spec.kind in self.first_choice_for

    def reads(self, spec: ModelSpec, shape: ModelShape) -> bool:
        return super().reads(spec, shape) or shape.format == "gguf"

    def refusal(self, spec: ModelSpec, shape: ModelShape, device: Device) -> str | None:
        if shape.format == "gguf":
            return _gguf_refusal(spec, shape, device)
        if not self.serves(spec):
            others = " or ".join(each.name for each in candidates(spec))
            return f"native runs no {spec.kind} model but a .gguf file. Use {others}"
        if not shape.is_bare_gpt and shape.model_type != "gpt2":
            return f"native runs the GPT-2 layout only, not {shape.model_type}. Use transformers"
        if spec.quantization and spec.quantization not in INTEGER_TYPES:
            return f"native on {device} has no {spec.quantization}, only int4, int8"
        return None

    def adapters_obstacle(self, spec: ModelSpec, shape: ModelShape, share: Share) -> str | None:
        if shape.is_bare_gpt:
            return "peft has no names for the layers of this checkpoint"
        return super().adapters_obstacle(spec, shape, share)

    def auto_dtype(self, shape: ModelShape) -> Dtype | None:
        """A GGUF file's weights stay as they are, so this is its KV cache's, as on llama.cpp."""
        if shape.format != "gguf":
            return None
        return "float32" if shape.quant_method == "f32" else "float16"

    def execution(
        self, spec: ModelSpec, shape: ModelShape, share: Share, kernel_obstacle: str | None = None
    ) -> Execution:
        if shape.format != "gguf":  # every checkpoint that it accepts is read as GPT-2
            shape = replace(shape, description=_any_gpt2(), config={})
        return choose_execution(spec, shape, share, None, kernel_obstacle)

    def attention_bytes(self, spec: ModelSpec, shape: ModelShape, share: Share) -> int:
        """A GGUF file runs only on the C kernel, which reads the pool in place."""
        return 0 if shape.format == "gguf" else super().attention_bytes(spec, shape, share)


@cache
def _any_gpt2() -> Description:
    return describe({"model_type": "gpt2"})


def _gguf_refusal(spec: ModelSpec, shape: ModelShape, device: Device) -> str | None:
    wanted = GGUF_ALIASES.get(spec.quantization or "", spec.quantization)
    if device != "cpu":
        reason = "it runs GGUF only on a CPU"
    elif spec.kernels == "plain":
        reason = PLAIN
    elif wanted not in (None, shape.quant_method):
        reason = f"it cannot make it {spec.quantization}"
    elif not (reason := shape.undescribed or ""):
        return None
    return f"native cannot run this file: {reason}. Use llama_cpp"


DESCRIPTOR = Native()
