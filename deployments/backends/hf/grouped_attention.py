"""Keeps a decoder that reads texts whole from building its attention scores on a GPU.

There, only SDPA's flash kernel takes fewer KV heads than query heads, and it needs 16 bits and a
recent GPU. Otherwise SDPA builds the scores: 64 GiB for 16 heads and 32,768 tokens. With a KV head
for each query head, it takes its memory-efficient kernel instead.
"""

from typing import Any

from torch import Tensor, nn
from transformers import AttentionInterface, AttentionMaskInterface
from transformers.integrations.sdpa_attention import (
    repeat_kv,
    sdpa_attention_forward,
    use_gqa_in_sdpa,
)
from transformers.masking_utils import sdpa_mask

from deployments.protocol.specs import Share

_NAME = "fleetserve_repeated_kv"


def avoid_scores(model: Any, share: Share) -> None:
    config = model.config.get_text_config()
    kv_heads = getattr(config, "num_key_value_heads", None)
    is_grouped = kv_heads and kv_heads != config.num_attention_heads
    may_lack_flash = share.device == "cuda" and share.dtype != "bfloat16"
    if is_grouped and may_lack_flash and config._attn_implementation == "sdpa":
        AttentionInterface.register(_NAME, _attend)
        AttentionMaskInterface.register(_NAME, sdpa_mask)
        model.set_attn_implementation(_NAME)


def _attend(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    **options: Any,
) -> tuple[Tensor, None]:
    if use_gqa_in_sdpa(attention_mask, key, value):  # if not, transformers repeats them
        key, value = (repeat_kv(each, query.shape[1] // key.shape[1]) for each in (key, value))
    return sdpa_attention_forward(module, query, key, value, attention_mask, **options)
