"""Whether a model runs on a backend, in a quantisation, on a device. Descriptors have the facts."""

from dataclasses import replace

from deployments.files.gguf_types import GGUF_ALIASES
from deployments.files.transformers_catalog import has_head, is_known
from deployments.protocol.specs import (
    Backend,
    Device,
    ModelSpec,
    RerankerFamily,
    RerankerSpec,
    Share,
)
from deployments.scoring.family import family_of
from deployments.sizing.backend_descriptor import (
    CHECKPOINT_TYPES,
    BackendDescriptor,
    descriptor_of,
    descriptors,
)
from deployments.sizing.model_kind import kind_refusal
from deployments.sizing.model_shape import ModelShape


def reranker_family(spec: ModelSpec, shape: ModelShape) -> RerankerFamily | None:
    return family_of(spec, shape.model_type) if isinstance(spec, RerankerSpec) else None


def candidates(spec: ModelSpec) -> list[BackendDescriptor]:
    """The backends for this kind, in the order in which `backend: auto` tries them."""
    serving = [each for each in descriptors() if each.serves(spec)]
    return sorted(serving, key=lambda each: spec.kind not in each.first_choice_for)


def refusal(spec: ModelSpec, shape: ModelShape, backend: Backend, device: Device) -> str | None:
    """Why this cannot work, or None if it can."""
    if reason := kind_refusal(spec, shape):
        return reason
    descriptor, family = descriptor_of(backend), reranker_family(spec, shape)
    if spec.task not in descriptor.loaders or (
        family and family not in descriptor.reranker_families
    ):
        able = [d.name for d in candidates(spec) if not family or family in d.reranker_families]
        what = f"{family} reranker" if family else f"{spec.kind} model"
        return f"{backend} runs no {what}. Use {' or '.join(able)}"
    if not descriptor.reads(spec, shape):
        formats = " or ".join(descriptor.formats)
        return f"{backend} cannot read {shape.format} weights, only {formats}"
    if shape.is_adapter and not descriptor.merges_adapters:
        able = [each.name for each in descriptors() if each.merges_adapters]
        return f"{backend} cannot merge a PEFT adapter. Use {' or '.join(able)}"
    return (
        descriptor.refusal(spec, shape, device)
        or _quantization_refusal(spec, shape, descriptor, device)
        or _adapters_refusal(spec, shape, descriptor, device)
    )


def architecture_refusal(spec: ModelSpec, shape: ModelShape) -> str | None:
    """Why transformers cannot build the model, for the backends that have it do so."""
    model_type, has_own_code = shape.model_type, "auto_map" in shape.config
    if has_own_code and spec.trust_remote_code:
        return None
    generates = has_head(model_type, "CAUSAL_LM") or has_head(model_type, "IMAGE_TEXT_TO_TEXT")
    if generates or (is_known(model_type) and spec.task != "generate"):
        return None
    if has_own_code:
        return f"{spec.source} runs on code of its own. If you trust it, set `trust_remote_code`"
    if is_known(model_type):
        return f"transformers cannot generate text with a {model_type} model"
    return f"the installed transformers does not know the model type '{model_type}'"


def _adapters_refusal(
    spec: ModelSpec, shape: ModelShape, backend: BackendDescriptor, device: Device
) -> str | None:
    if spec.adapters is None:
        return None
    merged = "each adapter as a model of its own, which merges it"
    if spec.task != "generate":
        return f"`adapters` is for models that generate text. List {merged}"
    context = spec.max_context or shape.context_limit

    def obstacle(each: BackendDescriptor) -> str | None:
        gpus = spec.gpu_fraction or 0
        share = Share(each.name, device, "float32", context, 1, context, num_gpus=gpus)
        return each.adapters_obstacle(spec, shape, replace(share, kernels=spec.kernels))

    if not (cause := obstacle(backend)):
        return None
    base = spec.model_copy(update={"adapters": None})
    able = [
        d.name for d in descriptors() if not (refusal(base, shape, d.name, device) or obstacle(d))
    ]
    remedy = f"Use {' or '.join(able)}" if able else "Use the base model's safetensors"
    return f"{backend.name} cannot run `adapters` here: {cause}. {remedy}, or list {merged}"


def _quantization_refusal(
    spec: ModelSpec, shape: ModelShape, backend: BackendDescriptor, device: Device
) -> str | None:
    wanted, stored = spec.quantization, shape.quant_method
    if wanted and wanted not in (offered := backend.quantizations):
        return f"{backend.name} on {device} has no {wanted}, only {', '.join(sorted(offered))}"
    if wanted and shape.format == "onnx":
        return "a ready ONNX file is not quantised again. Choose one of its quantised files"
    if stored is None:
        if wanted in CHECKPOINT_TYPES:
            return f"{wanted} needs a checkpoint that is quantised that way, and this one is not"
        return None
    if wanted and stored not in (wanted, GGUF_ALIASES.get(wanted)):
        return f"the weights are {stored} already and cannot become {wanted}. Remove `quantization`"
    if shape.format != "gguf" and not backend.quantizations & CHECKPOINT_TYPES:
        able = [each.name for each in descriptors() if each.quantizations & CHECKPOINT_TYPES]
        return f"{backend.name} cannot read {stored} checkpoints. Use {' or '.join(able)}"
    return None
