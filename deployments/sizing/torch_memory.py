"""The weights of the backends that run on `torch_runtime`, packed or quantised as it does."""

from collections.abc import Mapping

from deployments.budgets import DTYPE_BYTES
from deployments.sizing.backend_descriptor import BackendDescriptor
from deployments.sizing.model_shape import ModelShape
from deployments.specs import ModelSpec, Share

_QUANTIZED_BYTES = {"int8": 1.005, "int4": 0.625}  # for each weight, scales included


class TorchBackend(BackendDescriptor):
    def weights_bytes(self, spec: ModelSpec, shape: ModelShape, share: Share) -> int:
        if shape.quant_method:
            return shape.stored_bytes
        if spec.quantization:
            return quantized_bytes(spec.quantization, shape, share, _QUANTIZED_BYTES)
        plain_bytes = super().weights_bytes(spec, shape, share)
        if not _may_be_packed(share):
            return plain_bytes
        # Whether the replica's node can compile the kernels is not known here.
        width = 2 if "bfloat16" in (shape.dtype, share.dtype) else 4
        return max(plain_bytes, converted_bytes(shape, share, width, width))

    def activation_width(self, share: Share) -> int:
        """The CPU kernels keep activations in float32."""
        return 4 if _may_be_packed(share) else super().activation_width(share)

    def loading_peak_bytes(self, shape: ModelShape, share: Share, weights_bytes: int) -> int:
        if not shape.quant_method:
            # The whole model is built in its dtype before any of it is packed or quantised.
            weights_bytes = max(weights_bytes, shape.parameters * DTYPE_BYTES[share.dtype])
        return weights_bytes + shape.stored_bytes


def quantized_bytes(
    quantization: str, shape: ModelShape, share: Share, widths: Mapping[str, float]
) -> int:
    """An output head is never coarser than int8."""
    return converted_bytes(shape, share, widths[quantization], widths["int8"])


def converted_bytes(shape: ModelShape, share: Share, width: float, head_width: float) -> int:
    """With linear layers in a layout of their own, in which a tied head is a second copy.

    Embeddings and experts stay as they are.
    """
    floats = shape.embedding_parameters + shape.expert_parameters
    linear = shape.parameters - floats - shape.own_head_parameters
    head = shape.tied_head_parameters + shape.own_head_parameters
    return int(floats * DTYPE_BYTES[share.dtype] + linear * width + head * head_width)


def _may_be_packed(share: Share) -> bool:
    """Whether `packed_linear` lays the weights out for the CPU kernel, given a compiler."""
    return (share.device, share.kernels) == ("cpu", "auto") and share.dtype != "float16"
