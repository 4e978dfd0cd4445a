"""The memory of the backends that run on our executors, which pack or quantise weights."""

from collections.abc import Mapping
from dataclasses import replace

from deployments.models.description import Attention
from deployments.protocol.budgets import (
    DTYPE_BYTES,
    MAX_GATHERED_CELLS,
    MIB,
    MOST_GRAPH_ROWS,
    graph_rows,
)
from deployments.protocol.specs import ModelSpec, Share
from deployments.sizing.attention_memory import (
    EAGER_COPIES,
    one_pass_bytes,
    score_copies,
    step_bytes,
)
from deployments.sizing.backend_descriptor import BackendDescriptor, step_tokens
from deployments.sizing.execution import Execution, choose_execution
from deployments.sizing.gpu_fit import graph_obstacle
from deployments.sizing.model_shape import ModelShape

_QUANTIZED_BYTES = {"int8": 1.005, "int4": 0.625}  # for each weight, scales included
_OUTGROWN_BYTES = 128 * MIB  # the scores of a prompt's earlier steps, which the allocator keeps
_GRAPH_OVERHEAD_BYTES = 128 * MIB  # the graphs, cuBLAS's workspaces and split-KV partial results
_MOST_SNAPSHOTS, _SNAPSHOT_BYTES = 256, 128 * MIB
_REPACKED_GROWTH = 1.1  # a float32 for each group, where a checkpoint has 16 bits and a few

ON_MODULES = "its layers run on transformers' modules, which are given no images"


class TorchBackend(BackendDescriptor):
    def execution(
        self, spec: ModelSpec, shape: ModelShape, share: Share, kernel_obstacle: str | None = None
    ) -> Execution:
        return choose_execution(spec, shape, share, None, kernel_obstacle)

    def vision_obstacle(self, spec: ModelSpec, shape: ModelShape, share: Share) -> str | None:
        if shape.tower and shape.tower.undescribed:
            return shape.tower.undescribed
        is_described = self.execution(spec, shape, share).is_described
        return None if is_described else ON_MODULES

    def adapters_obstacle(self, spec: ModelSpec, shape: ModelShape, share: Share) -> str | None:
        execution = self.execution(spec, shape, share)
        return None if execution.is_described else "; ".join(execution.reasons)

    def widest_step(self, spec: ModelSpec, shape: ModelShape, share: Share) -> int | None:
        """As many as a CUDA graph holds, for a model that gets those."""
        execution = self.execution(spec, shape, share)
        is_slow = execution.attention != "triton" or graph_obstacle(shape, execution.is_described)
        return None if is_slow else MOST_GRAPH_ROWS

    def recurrent_states(self, shape: ModelShape, share: Share) -> int:
        return share.max_concurrency + snapshot_slots(shape, share)

    def kv_bytes_per_token(self, spec: ModelSpec, shape: ModelShape, share: Share) -> int:
        if not shape.description:
            return super().kv_bytes_per_token(spec, shape, share)
        storing = (each for each in _attentions(shape) if each.key)
        return sum(2 * each.kv_heads * each.size for each in storing) * DTYPE_BYTES[share.dtype]

    def weights_bytes(self, spec: ModelSpec, shape: ModelShape, share: Share) -> int:
        is_described = self.execution(spec, shape, share).is_described
        if shape.quant_method:
            is_repacked = is_described and shape.quant_method != "mxfp4" and shape.format != "gguf"
            return int(shape.stored_bytes * (_REPACKED_GROWTH if is_repacked else 1))
        if is_described:  # its experts are linear layers like any other
            shape = replace(shape, expert_parameters=0)
        if spec.quantization:
            return quantized_bytes(spec.quantization, shape, share, _QUANTIZED_BYTES)
        plain_bytes = super().weights_bytes(spec, shape, share)
        if is_described or not _may_be_packed(share):  # an executor holds a tied head once
            return plain_bytes
        # Whether the replica's node can compile the kernels is not known here.
        width = 2 if shape.dtype == "bfloat16" or share.dtype != "float32" else 4
        return max(plain_bytes, converted_bytes(shape, share, width, width))

    def activation_width(self, share: Share) -> int:
        """The CPU kernels keep activations in float32."""
        return 4 if _may_be_packed(share) else super().activation_width(share)

    def attention_bytes(self, spec: ModelSpec, shape: ModelShape, share: Share) -> int:
        tokens, width = step_tokens(spec, share), self.activation_width(share)
        if shape.heads and self.batching_obstacle(spec, shape, share):
            # A sequence's own cache is copied to grow, and then again for each query head.
            copies = 1 + shape.heads // max(shape.kv_heads, 1)
            alone = replace(share, kv_tokens=share.max_context)
            score_bytes = score_copies(shape) * width
            outgrown_bytes = _OUTGROWN_BYTES if score_bytes else 0
            return step_bytes(shape, alone, tokens, copies * width, score_bytes) + outgrown_bytes
        if not share.kv_tokens and self.execution(spec, shape, share).is_described:
            # The C kernel needs nothing. A node without it runs transformers' modules.
            has_bias = any(a.position_bias or a.sinks or a.softcap for a in _attentions(shape))
            return one_pass_bytes(shape, share, EAGER_COPIES * width * has_bias)
        if share.kv_tokens and share.device == "cuda":
            return _torch_gpu_attention_bytes(shape, share, tokens)
        return super().attention_bytes(spec, shape, share)

    def loading_peak_bytes(
        self, spec: ModelSpec, shape: ModelShape, share: Share, weights_bytes: int
    ) -> int:
        if shape.format == "gguf":
            return weights_bytes
        floats_bytes = shape.parameters * DTYPE_BYTES[share.dtype]
        if self.execution(spec, shape, share).is_described:
            if shape.is_adapter or shape.format == "pickle":  # transformers reads those first
                weights_bytes += floats_bytes
        elif not shape.quant_method:
            # The whole model is built in its dtype before any of it is packed or quantised.
            weights_bytes = max(weights_bytes, floats_bytes)
        return weights_bytes + shape.stored_bytes


def snapshot_slots(shape: ModelShape, share: Share) -> int:
    """Recurrent states that are kept for later turns, besides those of the running sequences."""
    cheap = min(_MOST_SNAPSHOTS, _SNAPSHOT_BYTES // (4 * max(1, shape.state_elements)))
    return max(4, share.max_concurrency // 2, cheap)


def _attentions(shape: ModelShape) -> list[Attention]:
    return shape.description.bodies(Attention) if shape.description else []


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
    return (share.device, share.kernels) == ("cpu", "auto")
