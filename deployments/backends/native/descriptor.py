"""What the plan knows of the native backend: GPT-2 layouts, and Q8_0 GGUF files on request."""

from deployments.protocol.specs import Device, ModelSpec, Share
from deployments.sizing.backend_descriptor import INTEGER_TYPES
from deployments.sizing.compatibility import candidates
from deployments.sizing.model_shape import ModelShape
from deployments.sizing.torch_memory import TorchBackend

_GGUF_MODEL_TYPES = ("llama", "qwen2", "qwen3")


class Native(TorchBackend):
    loaders = {"generate": "generate"}
    quantizations = INTEGER_TYPES | {"q8_0"}
    first_choice_for = frozenset({"gpt"})

    def serves(self, spec: ModelSpec) -> bool:
        return spec.kind in self.first_choice_for

    def reads(self, spec: ModelSpec, shape: ModelShape) -> bool:
        """`backend: auto` leaves GGUF files to llama.cpp."""
        is_named = self.name in (spec.backend, *spec.fallback)
        return super().reads(spec, shape) or (shape.format == "gguf" and is_named)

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

    def weights_bytes(self, spec: ModelSpec, shape: ModelShape, share: Share) -> int:
        if shape.format != "gguf":
            return super().weights_bytes(spec, shape, share)
        # A code and a 32nd of a float32 scale for each weight. A tied head is a second copy.
        return (shape.parameters + shape.tied_head_parameters) * 9 // 8


def _gguf_refusal(spec: ModelSpec, shape: ModelShape, device: Device) -> str | None:
    if shape.model_type not in _GGUF_MODEL_TYPES:
        only = f"of {', '.join(_GGUF_MODEL_TYPES)} models only, not {shape.model_type}"
    elif shape.quant_method != "q8_0":
        only = f"in q8_0 only, not {shape.quant_method}"
    elif device != "cpu" or spec.dtype not in ("auto", "float32"):
        only = "only with `device: cpu`, in float32"
    elif spec.kernels == "plain":
        only = "only on its own kernels, which `kernels: plain` turns off"
    elif spec.quantization not in (None, "q8_0", "int8"):
        only = f"as it is, and cannot make it {spec.quantization}"
    else:
        return None
    return f"native runs GGUF {only}. Use llama_cpp"


DESCRIPTOR = Native()
