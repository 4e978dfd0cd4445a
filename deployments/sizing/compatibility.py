"""Whether a model runs on a backend, in a quantisation, on a device. Descriptors have the facts."""

from deployments.scoring.family import family_of, family_refusal
from deployments.sizing.backend_descriptor import (
    CHECKPOINT_TYPES,
    BackendDescriptor,
    descriptor_of,
    descriptors,
)
from deployments.sizing.gguf_types import GGUF_ALIASES
from deployments.sizing.model_shape import ModelShape
from deployments.specs import Backend, Device, ModelSpec, RerankerFamily, RerankerSpec


def reranker_family(spec: ModelSpec, shape: ModelShape) -> RerankerFamily | None:
    return family_of(spec, shape.model_type) if isinstance(spec, RerankerSpec) else None


def candidates(spec: ModelSpec) -> list[BackendDescriptor]:
    """The backends for this kind, in the order in which `backend: auto` tries them."""
    serving = [each for each in descriptors() if each.serves(spec)]
    return sorted(serving, key=lambda each: spec.kind not in each.first_choice_for)


def refusal(spec: ModelSpec, shape: ModelShape, backend: Backend, device: Device) -> str | None:
    """Why this cannot work, or None if it can."""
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
    if isinstance(spec, RerankerSpec) and (
        reason := family_refusal(spec, shape.model_type, shape.architecture, spec.dtype)
    ):
        return reason
    return descriptor.refusal(spec, shape, device) or _quantization_refusal(
        spec, shape, descriptor, device
    )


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
