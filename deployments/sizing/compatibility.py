"""Which kind of model runs on which backend, in which quantisation, on which device."""

from typing import get_args

from deployments.sizing.model_shape import ModelShape, WeightFormat
from deployments.specs import Backend, Device, Kind, ModelSpec, Quantization, RerankerFamily

_INTEGER: frozenset[Quantization] = frozenset({"int8", "int4"})
_CHECKPOINT: frozenset[Quantization] = frozenset({"gptq", "awq"})
_GGUF = frozenset(get_args(Quantization)) - _CHECKPOINT

# In the order that `backend: auto` tries them.
BACKENDS: dict[Kind, tuple[Backend, ...]] = {
    "chat": ("transformers", "llama_cpp", "onnx", "vllm"),
    "gpt": ("native", "transformers", "llama_cpp", "onnx", "vllm"),
    "action": ("llama_cpp", "transformers", "onnx", "vllm"),
    "reranker": ("vllm", "transformers", "onnx"),
}
QUANTIZATIONS: dict[Backend, dict[Device, frozenset[Quantization]]] = {
    "transformers": {"cpu": _INTEGER | _CHECKPOINT, "cuda": _INTEGER | _CHECKPOINT},
    "native": {"cpu": _INTEGER, "cuda": _INTEGER},
    "llama_cpp": {"cpu": _GGUF, "cuda": _GGUF},
    "onnx": {"cpu": _INTEGER, "cuda": _INTEGER},
    "vllm": {"cpu": _CHECKPOINT, "cuda": _CHECKPOINT},
}
FORMATS: dict[Backend, tuple[WeightFormat, ...]] = {
    "transformers": ("safetensors", "pickle"),
    "native": ("safetensors", "pickle"),
    "llama_cpp": ("gguf", "safetensors"),
    "onnx": ("onnx", "safetensors", "pickle"),
    "vllm": ("safetensors", "pickle"),
}
_RERANKER_BACKENDS: dict[RerankerFamily, tuple[Backend, ...]] = {
    "cross_encoder": ("vllm", "transformers", "onnx"),
    "qwen3": ("vllm", "transformers"),
    "kalm": ("transformers",),
}
_CONVERTS_TO_GGUF = ("llama", "mistral", "qwen2", "qwen3")
_NATIVE_GGUF = ("llama", "qwen2", "qwen3")
_GGUF_ALIASES = {"int8": "q8_0", "int4": "q4_0"}


def reranker_family(spec: ModelSpec, shape: ModelShape) -> RerankerFamily | None:
    if spec.kind != "reranker":
        return None
    if spec.family != "auto":
        return spec.family
    if shape.model_type == "t5gemma2":
        return "kalm"
    return "qwen3" if shape.model_type.startswith("qwen3") else "cross_encoder"


def spans_gpus(spec: ModelSpec, shape: ModelShape, backend: Backend, gpus: int) -> bool:
    """Whether one replica can be spread over this many GPUs."""
    if backend == "vllm":
        return shape.heads % gpus == 0
    return gpus == 1 or (backend in ("transformers", "llama_cpp") and spec.kind != "reranker")


def refusal(spec: ModelSpec, shape: ModelShape, backend: Backend, device: Device) -> str | None:
    """Why this cannot work, or None if it can."""
    family = reranker_family(spec, shape)
    if backend == "native" and shape.format == "gguf" and not family:
        return _native_gguf_refusal(spec, shape, device)
    backends = _RERANKER_BACKENDS[family] if family else BACKENDS[spec.kind]
    if backend not in backends:
        what = f"{family} reranker" if family else f"{spec.kind} model"
        unless = " but a .gguf file" if backend == "native" and not family else ""
        return f"{backend} runs no {what}{unless}. Use {' or '.join(backends)}"
    if shape.format not in FORMATS[backend]:
        return (
            f"{backend} cannot read {shape.format} weights, only {' or '.join(FORMATS[backend])}"
        )
    if family == "kalm" and spec.dtype == "float16":
        return "KaLM overflows in float16. Set dtype to bfloat16 or float32"
    if backend == "onnx" and spec.dtype == "bfloat16":
        return "onnx has no bfloat16. Set dtype to float32 or float16"
    return _architecture_refusal(shape, backend) or _quantization_refusal(
        spec, shape, backend, device
    )


def _native_gguf_refusal(spec: ModelSpec, shape: ModelShape, device: Device) -> str | None:
    if shape.model_type not in _NATIVE_GGUF:
        only = f"of {', '.join(_NATIVE_GGUF)} models only, not {shape.model_type}"
    elif shape.quant_method != "q8_0":
        only = f"in q8_0 only, not {shape.quant_method}"
    elif device != "cpu" or spec.dtype not in ("auto", "float32"):
        only = "only with `device: cpu`, in float32"
    elif spec.quantization not in (None, "q8_0", "int8"):
        only = f"as it is, and cannot make it {spec.quantization}"
    else:
        return None
    return f"native runs GGUF {only}. Use llama_cpp"


def _architecture_refusal(shape: ModelShape, backend: Backend) -> str | None:
    if shape.is_bare_gpt and backend != "native":
        return "OpenLLM and nanoGPT checkpoints need `kind: gpt` and `backend: native`"
    if backend == "native" and not shape.is_bare_gpt and shape.model_type != "gpt2":
        return f"native runs the GPT-2 layout only, not {shape.model_type}. Use transformers"
    needs_conversion = backend == "llama_cpp" and shape.format != "gguf"
    if needs_conversion and shape.model_type not in _CONVERTS_TO_GGUF:
        return (
            f"only {', '.join(_CONVERTS_TO_GGUF)} models are converted to GGUF, not "
            f"{shape.model_type}. Give a .gguf file as the source, or use transformers"
        )
    if backend == "onnx" and shape.state_elements:
        return "onnx runs no model with recurrent layers. Use transformers"
    return None


def _quantization_refusal(
    spec: ModelSpec, shape: ModelShape, backend: Backend, device: Device
) -> str | None:
    wanted, stored = spec.quantization, shape.quant_method
    if wanted and wanted not in (offered := QUANTIZATIONS[backend][device]):
        return f"{backend} on {device} has no {wanted}, only {', '.join(sorted(offered))}"
    if wanted and shape.format == "onnx":
        return "a ready ONNX file is not quantised again. Choose one of its quantised files"
    if stored is None:
        if wanted in _CHECKPOINT:
            return f"{wanted} needs a checkpoint that is quantised that way, and this one is not"
        return None
    if wanted and stored not in (wanted, _GGUF_ALIASES.get(wanted)):
        return f"the weights are {stored} already and cannot become {wanted}. Remove `quantization`"
    if shape.format != "gguf" and backend not in ("transformers", "vllm"):
        return f"{backend} cannot read {stored} checkpoints. Use transformers or vllm"
    return None
