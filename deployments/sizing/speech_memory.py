"""What the plan knows of Whisper: the configs that it takes, and what its windows hold."""

from deployments.files.model_config import number
from deployments.protocol.budgets import DTYPE_BYTES, MIB
from deployments.protocol.specs import ModelSpec, Share
from deployments.protocol.speech import ENCODER_POSITIONS, batch_windows
from deployments.sizing.model_shape import ModelShape

_WINDOW_BYTES = 4 * MIB  # its samples as they arrive and as floats, and a step's logits
_ROW_COPIES = 3  # of one layer's queries and scores


def whisper_refusal(spec: ModelSpec, shape: ModelShape) -> str | None:
    if shape.model_type != "whisper":
        return f"{spec.source} is a {shape.model_type} model, and only Whisper is transcribed with"
    if number(shape.config, "max_source_positions", default=ENCODER_POSITIONS) != ENCODER_POSITIONS:
        return f"config.json sets max_source_positions, and only {ENCODER_POSITIONS} is supported"
    if shape.quant_method:
        return f"Whisper is not read from {shape.quant_method} weights. Use the original ones"
    if spec.max_context and spec.max_context < shape.context_limit:
        return "Whisper needs all of its context for a window's text. Remove `max_context`"
    return None


def cache_bytes(shape: ModelShape, share: Share) -> int:
    """For a full batch: each window's audio, which a CPU packs twice, and its text's KV."""
    layers = number(shape.config, "decoder_layers", default=shape.layers)
    elements = 2 * (ENCODER_POSITIONS + layers * share.max_context) * shape.hidden_size
    return batch_windows(share.max_concurrency) * elements * DTYPE_BYTES[share.dtype]


def window_bytes(spec: ModelSpec, shape: ModelShape, share: Share) -> int:
    """The windows that wait, a long prompt's attention, and the weights that are not quantised."""
    layers = number(shape.config, "decoder_layers", default=shape.layers)
    row = ENCODER_POSITIONS + shape.hidden_size
    elements = _ROW_COPIES * shape.heads * share.max_context * row
    elements += 2 * layers * shape.hidden_size**2 if spec.quantization else 0
    return share.max_concurrency * _WINDOW_BYTES + elements * 4
