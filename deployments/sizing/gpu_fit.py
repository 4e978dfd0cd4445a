"""What a model's config tells of how it runs on a GPU: in which 16 bits, and what slows it."""

from deployments.files.model_config import Config
from deployments.files.transformers_catalog import has_head
from deployments.protocol.specs import Dtype
from deployments.sizing.model_shape import ModelShape

_OVERFLOW_FLOAT16 = ("gemma2", "gemma3", "gemma4", "t5", "mt5", "umt5", "glm4", "gpt_oss")


def half_precision(shape: ModelShape) -> Dtype:
    """For a float32 checkpoint. bfloat16 has its range, so it is the safe one.

    Encoders and GPT-2 stay within float16's range, and need its three further bits: GPT-2's logits
    lie near -100, where bfloat16 moves in steps of 0.5.
    """
    is_gpt2 = shape.is_bare_gpt or shape.model_type == "gpt2"
    return "float16" if is_gpt2 or has_head(shape.model_type, "MASKED_LM") else "bfloat16"


def without_bfloat16(shape: ModelShape) -> Dtype:
    """What takes its place on a GPU before sm_80. Some models' activations overflow float16."""
    return "float32" if shape.model_type.startswith(_OVERFLOW_FLOAT16) else "float16"


def graph_obstacle(shape: ModelShape, is_described: bool) -> str | None:
    """Why its description, or else transformers' modules, cannot be captured as a CUDA graph."""
    if shape.state_elements:
        return "its recurrent layers handle each sequence in Python"
    if not is_described and _rope_types(shape.config) & {"dynamic", "longrope", "su"}:
        return "its rotary embedding waits for the GPU in each step"
    if shape.model_type.startswith("gemma3n"):
        return "its layers wait for the GPU in each step"
    return None


def _rope_types(config: Config) -> set[str | None]:
    rope = config.get("rope_parameters") or config.get("rope_scaling") or {}
    by_layer_type = [each for each in rope.values() if isinstance(each, dict)]
    return {each.get("rope_type", each.get("type")) for each in (rope, *by_layer_type)}
