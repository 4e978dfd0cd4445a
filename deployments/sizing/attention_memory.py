"""What one layer's attention takes besides its inputs and its output.

A mask has a value for each pair of a query and a key, and the scores have one for each head too.
Fused kernels build no scores. The counts here round up what benchmarks/working_memory.py measures.
"""

from deployments.files.model_config import layer_kinds
from deployments.files.transformers_catalog import module_traits
from deployments.protocol.specs import Share
from deployments.scoring.schedule import BATCH_LIMITS
from deployments.sizing.model_shape import ModelShape

# Bytes for each pair, with what it takes to make the mask.
MASK_BYTES = 12
_DISTANCE_MASK_BYTES = 20  # from int64 distances: a window on both sides, or a position bias

EAGER_COPIES = 4  # the scores, a bias, their sum and its softmax
_DEBERTA_COPIES = 8  # it also scores positions against contents, both ways


def score_copies(shape: ModelShape) -> int:
    """How many tensors of scores transformers' own layers hold at a time."""
    traits, config = module_traits(shape.model_type), shape.config
    is_sparse = config.get("attention_window") or config.get("attention_type") == "block_sparse"
    if not traits or is_sparse:  # what the model's own code builds is not known
        return 1
    if shape.model_type.startswith("deberta"):
        return _DEBERTA_COPIES
    has_bias = traits.has_position_bias or config.get("alibi")
    return 0 if traits.runs_sdpa and not has_bias else EAGER_COPIES


def one_pass_bytes(shape: ModelShape, share: Share, score_bytes: int) -> int:
    """For a model that reads each text whole. `score_bytes` is for each pair and head."""
    batch_tokens, context = BATCH_LIMITS[share.device].tokens, share.max_context
    pairs = max(batch_tokens, context) * context
    if score_bytes:
        return pairs * (shape.heads * score_bytes + _DISTANCE_MASK_BYTES)
    if window_bytes := _window_mask_bytes(shape, context):
        return pairs * window_bytes
    # Only padding needs a mask, and a text that has over half of a batch's tokens runs alone.
    return batch_tokens * min(context, batch_tokens // 2) * MASK_BYTES


def step_bytes(
    shape: ModelShape, share: Share, tokens: int, kv_copy_bytes: int, score_bytes: int = 0
) -> int:
    """For a step of `tokens` over cached keys and values.

    `kv_copy_bytes` is what is copied for each element of one layer's cache.
    """
    layer_elements = share.kv_tokens * shape.kv_elements_per_token // shape.layers
    pairs = tokens * share.max_context
    return layer_elements * kv_copy_bytes + pairs * (shape.heads * score_bytes + MASK_BYTES)


def _window_mask_bytes(shape: ModelShape, context: int) -> int:
    config, kinds = shape.config, layer_kinds(shape.config)
    if config.get("local_attention") or config.get("use_bidirectional_attention"):
        return _DISTANCE_MASK_BYTES
    window = config.get("sliding_window") or config.get("attention_chunk_size")
    is_unused = config.get("use_sliding_window") is False or set(kinds) == {"full_attention"}
    if not window or window > context or is_unused:
        return 0
    return _DISTANCE_MASK_BYTES if config.get("is_causal") is False else MASK_BYTES
