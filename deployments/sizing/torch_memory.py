"""The memory of the backends that run on our executors, which pack or quantise weights."""

from collections.abc import Mapping
from dataclasses import replace

from deployments.protocol.budgets import DTYPE_BYTES, MAX_GATHERED_CELLS, MIB, graph_rows
from deployments.protocol.specs import ModelSpec, Share
from deployments.sizing.attention_memory import score_copies, step_bytes
from deployments.sizing.backend_descriptor import BackendDescriptor, step_tokens
from deployments.sizing.model_shape import ModelShape

_QUANTIZED_BYTES = {"int8": 1.005, "int4": 0.625}  # for each weight, scales included
_OUTGROWN_BYTES = 128 * MIB  # the scores of a prompt's earlier steps, which the allocator keeps
_GRAPH_OVERHEAD_BYTES = 128 * MIB  # the graphs, cuBLAS's workspaces and split-KV partial results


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

    def attention_bytes(self, spec: ModelSpec, shape: ModelShape, share: Share) -> int:
        tokens, width = step_tokens(spec, share), self.activation_width(share)
        if shape.heads and self.batching_obstacle(spec, shape, share.max_context):
            # A sequence's own cache is copied to grow, and then again for each query head.
            copies = 1 + shape.heads // max(shape.kv_heads, 1)
            alone = replace(share, kv_tokens=share.max_context)
            score_bytes = score_copies(shape) * width
            outgrown_bytes = _OUTGROWN_BYTES if score_bytes else 0
            return step_bytes(shape, alone, tokens, copies * width, score_bytes) + outgrown_bytes
        if share.kv_tokens and share.device == "cuda":
            return _torch_gpu_attention_bytes(shape, share, tokens)
        return super().attention_bytes(spec, shape, share)

    def loading_peak_bytes(self, shape: ModelShape, share: Share, weights_bytes: int) -> int:
        if not shape.quant_method:
            # The whole model is built in its dtype before any of it is packed or quantised.
            weights_bytes = max(weights_bytes, shape.parameters * DTYPE_BYTES[share.dtype])
        return weights_bytes + shape.stored_bytes


def _torch_gpu_attention_bytes(shape: ModelShape, share: Share, tokens: int) -> int:
    """The larger of what the fast path keeps, and what the plain path needs if that one fails."""
    width = DTYPE_BYTES[share.dtype]
    cells = min(share.kv_tokens, max(share.max_context, MAX_GATHERED_CELLS))
    gathered = 2 * cells * shape.kv_elements_per_token // shape.layers
    plain_bytes = (gathered + 2 * tokens * share.max_context) * width
    if share.kernels == "plain" or share.num_gpus > 1:
        return plain_bytes
    cell_table_bytes = (share.max_concurrency + 1) * share.max_context * 4
    row = 2 * shape.vocab_size + 12 * shape.hidden_size + 4 * shape.intermediate_size
    graph_bytes = _GRAPH_OVERHEAD_BYTES + graph_rows(share.max_concurrency) * row * width
    return max(plain_bytes, cell_table_bytes + graph_bytes)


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
