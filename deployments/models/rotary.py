"""A config's rotary embedding, as frequencies. They are computed in float32, as in transformers."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from deployments.models.config import ConfigReader
from deployments.models.description import Inexact, Rotary, require

Parameters = Mapping[str, Any]
Floats = NDArray[Any]

ORIGINAL_LENGTH = "original_max_position_embeddings"
DIVISORS = "rope_freqs.weight"
SHORT_DIVISORS, LONG_DIVISORS = "rope_factors_short.weight", "rope_factors_long.weight"


def rope_parameters(c: ConfigReader, theta: float = 1e4, **usual: Any) -> dict[str, Any]:
    """From `rope_parameters`, and from the keys that came before it."""
    stated, older = c["rope_parameters"], c["rope_scaling"]
    parameters = {"rope_theta": c["rope_theta"] or theta, **usual}
    if c["partial_rotary_factor"] is not None:
        parameters["partial_rotary_factor"] = c["partial_rotary_factor"]
    parameters |= older or stated or {}
    require(not any(isinstance(each, dict) for each in parameters.values()), "its RoPE is nested")
    if c[ORIGINAL_LENGTH]:
        parameters[ORIGINAL_LENGTH] = c[ORIGINAL_LENGTH]
    return parameters


def rotary(c: ConfigReader, parameters: Parameters, size: int, partial: bool = False) -> Rotary:
    """For heads of `size`. With `partial`, the family can leave a part of each unturned."""
    kind = parameters.get("rope_type", parameters.get("type", "default"))
    part, context = parameters.get("partial_rotary_factor", 1), c["max_position_embeddings"]
    require(partial or part == 1, f"its partial_rotary_factor is {part}")
    turned = size if kind == "proportional" else int(size * part)
    require(turned > 0 and not turned % 2, f"its RoPE turns {turned} elements of a head")
    exponents = np.arange(0, turned, 2, dtype=np.float32) / np.float32(turned)
    periods: Floats = np.float32(parameters["rope_theta"]) ** exponents  # in units of 2π
    original, scale = parameters.get(ORIGINAL_LENGTH, context), parameters.get("attention_factor")
    factor = parameters.get("factor") or context / original

    def build(frequencies: Floats, scale: float = 1, stored: str = DIVISORS, **more: Any) -> Rotary:
        divisors = c.vector(stored, turned // 2) if c.is_gguf and c.has(stored) else None
        interleaved = c.is_gguf and c.model_type in ("llama", "mixtral")
        return Rotary(tuple(frequencies.tolist()), scale, interleaved, divisors, **more)

    match kind:
        case "default" | "mrope":
            return build(1 / periods)
        case "linear":
            return build(1 / periods / parameters["factor"])
        case "proportional":
            is_turned = np.arange(turned // 2) < int(part * size // 2)
            return build(is_turned / periods / parameters.get("factor", 1))
        case "llama3":
            low, high = parameters["low_freq_factor"], parameters["high_freq_factor"]
            kept = np.clip((original / (2 * math.pi * periods) - low) / (high - low), 0, 1)
            return build((1 - kept) / periods / parameters["factor"] + kept / periods)
        case "yarn":
            stretched = _yarn_ramp(parameters, turned, original)
            frequencies = stretched / (factor * periods) + (1 - stretched) / periods
            return build(frequencies, _yarn_scale(parameters, factor) if scale is None else scale)
        case "longrope":
            if scale is None:
                scale = math.sqrt(1 + max(0, math.log(factor)) / math.log(original))
            short, long = (
                np.array(parameters[key], np.float32).reshape(turned // 2)
                for key in ("short_factor", "long_factor")
            )
            beyond = build(1 / (long * periods), scale, LONG_DIVISORS)
            within = 1 / (short * periods)
            return build(within, scale, SHORT_DIVISORS, long=beyond, short_tokens=original)
    raise Inexact(f"its RoPE is of the type {kind}")


def with_grid_axes(
    rope: Rotary, parameters: Parameters, usual_sections: Sequence[int], interleaved: bool
) -> Rotary:
    """M-RoPE. A text token has one position on all three axes, which makes it plain RoPE."""
    sections, pairs = parameters.get("mrope_section", usual_sections), len(rope.frequencies)
    if interleaved:
        axes = [i % 3 if i < 3 * sections[i % 3] else 0 for i in range(pairs)]
    else:
        require(sum(sections) == pairs, f"its mrope_section is {sections}")
        axes = [i % 3 for i, size in enumerate(sections) for _ in range(size)]
    return replace(rope, axes=tuple(axes))


def _yarn_ramp(parameters: Parameters, turned: int, original: int) -> Floats:
    """How far each pair is interpolated: from 0 for the fastest, to 1 for the slowest."""

    def pair_that_turns(times: float) -> float:
        periods = math.log(original / (times * 2 * math.pi))
        return turned * periods / (2 * math.log(parameters["rope_theta"]))

    low = pair_that_turns(parameters.get("beta_fast") or 32)
    high = pair_that_turns(parameters.get("beta_slow") or 1)
    if parameters.get("truncate", True):
        low, high = math.floor(low), math.ceil(high)
    low, high = max(low, 0), min(high, turned - 1)
    return np.clip((np.arange(turned // 2, dtype=np.float32) - low) / (high - low or 0.001), 0, 1)


def _yarn_scale(parameters: Parameters, factor: float) -> float:
    growth = 0.1 * max(0, math.log(factor))
    own, common = parameters.get("mscale"), parameters.get("mscale_all_dim")
    return float((1 + own * growth) / (1 + common * growth) if own and common else 1 + growth)


def rotary_by_layer_type(
    c: ConfigReader, size: int, thetas: Mapping[str, float], scaled: tuple[str, ...]
) -> dict[str, Rotary]:
    """`thetas` and `scaled` say how the older keys apply to full and to sliding layers."""
    stated, scaling = c["rope_parameters"] or {}, c["rope_scaling"] or {}
    require(stated.keys() <= thetas.keys(), "its rope_parameters are not by layer type")
    require(c["partial_rotary_factor"] in (None, 1), "it sets partial_rotary_factor")
    found = {}
    for kind, theta in thetas.items():
        parameters = {"rope_theta": theta, **(stated.get(kind) or {"rope_type": "default"})}
        parameters |= scaling if kind in scaled else {}
        require(parameters.get("truncate", True), "it sets truncate for one type of layer")
        found[kind] = rotary(c, parameters, size)
    return found
