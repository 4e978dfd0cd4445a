"""What the plan knows of ONNX Runtime."""

from deployments.backends.hf.batching import config_obstacle
from deployments.files.model_config import Config, context_limit, layer_kinds, number
from deployments.files.transformers_catalog import has_head, module_traits
from deployments.protocol.budgets import DTYPE_BYTES
from deployments.protocol.specs import Device, Dtype, ModelSpec, Share
from deployments.sizing.attention_memory import one_pass_bytes, score_copies, step_bytes
from deployments.sizing.backend_descriptor import INTEGER_TYPES, BackendDescriptor, step_tokens
from deployments.sizing.compatibility import architecture_refusal
from deployments.sizing.model_shape import ModelShape
from deployments.sizing.torch_memory import converted_bytes, quantized_bytes

_QUANTIZED_BYTES = {"int8": 1.125, "int4": 0.66}  # for each weight, scales included
_EXPORT_COPIES = 3  # of the float32 weights, at the peak of an export
_SCORE_COPIES = 2  # that its Attention operator holds


class Onnx(BackendDescriptor):
    loaders = {"generate": "generate", "score": "score", "embed": "embed", "classify": "classify"}
    formats = ("onnx", "safetensors", "pickle")
    quantizations = INTEGER_TYPES
    extra = "onnx"
    gpu_library = ("onnxruntime", "capi/*providers_cuda*")
    environment = {"ORT_DISABLE_TELEMETRY": "1"}
    gpu_owner = "library"

    def refusal(self, spec: ModelSpec, shape: ModelShape, device: Device) -> str | None:
        if spec.dtype == "bfloat16":
            return "onnx has no bfloat16. Set dtype to float32 or float16"
        if shape.state_elements:
            return "onnx runs no model with recurrent layers. Use transformers"
        if spec.task == "classify" and (obstacle := _classifier_obstacle(shape)):
            return f"onnx cannot run this classifier: {obstacle}. Use transformers"
        if shape.format == "onnx":
            return super().refusal(spec, shape, device)
        if shape.is_multimodal:
            return "onnx exports no multimodal model. Use transformers"
        if spec.task == "generate" and (obstacle := export_obstacle(shape.config)):
            return f"onnx cannot run this model: {obstacle}. Use transformers"
        return super().refusal(spec, shape, device) or architecture_refusal(spec, shape)

    def weights_bytes(self, spec: ModelSpec, shape: ModelShape, share: Share) -> int:
        if shape.format == "onnx":
            return shape.stored_bytes
        if spec.quantization:
            return quantized_bytes(spec.quantization, shape, share, _QUANTIZED_BYTES)
        return converted_bytes(shape, share, DTYPE_BYTES[share.dtype], DTYPE_BYTES[share.dtype])

    def auto_dtype(self, shape: ModelShape) -> Dtype:
        return "float32"

    def loading_peak_bytes(
        self, spec: ModelSpec, shape: ModelShape, share: Share, weights_bytes: int
    ) -> int:
        return weights_bytes if shape.format == "onnx" else _EXPORT_COPIES * 4 * shape.parameters

    def attention_bytes(self, spec: ModelSpec, shape: ModelShape, share: Share) -> int:
        width = self.activation_width(share)
        if not share.kv_tokens:
            return one_pass_bytes(shape, share, max(_SCORE_COPIES, score_copies(shape)) * width)
        copies = _SCORE_COPIES + 1  # its arena keeps the buffers that a growing prompt outgrew
        return step_bytes(shape, share, step_tokens(spec, share), 2 * width, copies * width)


def _classifier_obstacle(shape: ModelShape) -> str | None:
    """Such heads search the ids for the token that they read."""
    if shape.config.get("is_encoder_decoder"):
        return "it is an encoder-decoder"
    is_encoder = has_head(shape.model_type, "MASKED_LM")
    if not is_encoder and shape.config.get("pad_token_id") is None:
        return "its config.json has no pad_token_id"
    return None


def export_obstacle(config: Config) -> str | None:
    """What an exported text generator would need, and the graph lacks."""
    if others := set(layer_kinds(config)) - {"full_attention", "sliding_attention"}:
        return f"it has {', '.join(sorted(others))} layers"
    traits = module_traits(config.get("model_type") or "")
    if config.get("attn_logit_softcapping") or (traits and traits.has_sinks):
        return "its attention has a cap or sinks"
    if number(config, "num_local_experts", "num_experts", "n_routed_experts", default=1) > 1:
        return "it is a mixture of experts"
    # The file serves every max_context, so it must be right for the model's longest.
    obstacle = config_obstacle(config, context_limit(config))
    return obstacle and obstacle.partition(";")[0]  # what follows is a remedy for transformers


DESCRIPTOR = Onnx()
