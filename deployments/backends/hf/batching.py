"""Whether a transformers model can batch, as far as its config and classes tell.

The plan and the loader both ask here. At load, a check has the last word.
"""

from deployments.files.model_config import (
    RECURRENT_LAYER,
    Config,
    layer_kinds,
    longrope_original_length,
)
from deployments.files.transformers_catalog import module_traits

_SUPPORTED_LAYERS = frozenset(
    {"full_attention", "sliding_attention", "chunked_attention", "attention", "hybrid"}
    | {"mlp", "moe", "*", "-", "E"}  # Nemotron-H's
)
# Their classes declare that they batch. The check refuses them, but in 16 bits it might not.
_OWN_ATTENTION = frozenset({"diffllama", "doge", "hrm_text", "moshi", "nemotron"})


def config_obstacle(config: Config, max_context: int) -> str | None:
    """What rules batching out, of the things that a short check would not show."""
    model_type = config.get("model_type") or ""
    traits = module_traits(model_type)  # None for remote code, which is asked once it is loaded
    if model_type in _OWN_ATTENTION or (traits and not traits.has_replaceable_mixers):
        return "its attention cannot be replaced"
    kinds = {*layer_kinds(config), *(config.get("block_types") or ())}
    if traits and traits.caches_states:
        kinds = {kind for kind in kinds if not RECURRENT_LAYER.search(kind)}
    if others := kinds - _SUPPORTED_LAYERS:
        return f"it has {', '.join(sorted(others))} layers"
    if config.get("alibi"):
        return "its attention has a position bias"
    if max_context > (longrope_original_length(config) or max_context):
        return "its rotary embedding changes with the length; a lower max_context avoids that"
    return None
