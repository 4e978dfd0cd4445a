"""Hands a transformers model's attention to the shared KV pool, through `AttentionInterface`."""

from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor
from transformers import AttentionInterface, PreTrainedModel

from deployments.executors.batch import Batch

_NAME = "fleetserve"
_PADDING_CHECK = "warn_if_padding_and_no_attention_mask"


def use_shared_attention(model: Any) -> ExitStack:
    """From now on, call the model through `forward_batch`. Closing the result undoes this."""
    undo = ExitStack()
    undo.callback(model.set_attn_implementation, model.config._attn_implementation)
    model.set_attn_implementation(_NAME)
    for module in model.modules():
        if isinstance(module, PreTrainedModel):  # it reads the ids, so it would wait for a GPU
            setattr(module, _PADDING_CHECK, lambda *_: None)
            undo.callback(delattr, module, _PADDING_CHECK)
        if getattr(module, "attn_temperature_tuning", False):  # it would take rows for positions
            module.attn_temperature_tuning = False
            undo.callback(setattr, module, "attn_temperature_tuning", True)
    return undo


def forward_batch(model: Any, batch: Batch, spans_gpus: bool = False) -> Tensor:
    return model(
        input_ids=batch.token_ids[None],
        position_ids=batch.positions[None],
        # The last layer may be on any GPU, and an index on the CPU suits them all.
        logits_to_keep=batch.logit_rows.cpu() if spans_gpus else batch.logit_rows,
        use_cache=False,
        kv_batch=batch,
    ).logits[0]


def _attend(
    module: Any,
    query: Tensor,  # [1, heads, tokens, head size]
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    *,
    kv_batch: Batch,
    scaling: float | None = None,
    **options: Any,
) -> tuple[Tensor, None]:
    config = module.config
    if attention_mask is not None or options.get("position_bias") is not None:
        raise NotImplementedError("its attention has a bias")
    if "sliding_window" not in options and getattr(config, "sliding_window", None):
        raise NotImplementedError("its sliding window is known only to its mask")
    query, key, value = (x[0].transpose(0, 1) for x in (query, key, value))
    if getattr(config, "attn_temperature_tuning", False) and not module.use_rope:
        query = _scale_by_position(module, query, kv_batch.positions)
    out = kv_batch.attend(
        _storing_layer(module),
        query,
        key,
        value,
        scaling,
        options.get("sliding_window"),
        chunk=_chunk_size(module),
        softcap=options.get("softcap"),
        sinks=options.get("s_aux"),
    )
    return out[None], None


AttentionInterface.register(_NAME, _attend)


def _scale_by_position(module: Any, query: Tensor, positions: Tensor) -> Tensor:
    """Llama 4's attention temperature, in the layers that have no rotary embedding."""
    steps = torch.floor((positions.to(query.device).float() + 1) / module.floor_scale)
    return (query * (torch.log1p(steps) * module.attn_scale + 1)[:, None, None]).to(query.dtype)


def _chunk_size(module: Any) -> int | None:
    size = getattr(module.config, "attention_chunk_size", None)
    is_chunked = size and module.config.layer_types[module.layer_idx] == "chunked_attention"
    return size if is_chunked else None


def _storing_layer(module: Any) -> int:
    """Gemma 4's last layers reuse the keys and values of the last earlier layer of their type."""
    if not getattr(module, "is_kv_shared_layer", False):
        return module.layer_idx
    kinds = module.config.layer_types
    storing = range(len(kinds) - module.config.num_kv_shared_layers)
    return max(index for index in storing if kinds[index] == kinds[module.layer_idx])
