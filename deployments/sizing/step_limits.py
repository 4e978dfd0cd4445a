"""Sizes a generator's steps on a GPU from its KV budget.

Only the KV beyond one longest sequence counts. So wider steps, and the memory that they work in,
come out of room that was to spare, and never decide whether a model fits.
"""

from dataclasses import replace

from deployments.engine.interfaces import STEP_TOKENS
from deployments.protocol.specs import ModelSpec, Share

CONCURRENCY = {"cpu": 32, "cuda": 64}
"""The sequences in a step, unless the config says otherwise or there is room for more."""

KV_TOKENS_PER_REQUEST = {"cpu": 256, "cuda": 512}

_KV_TOKENS_PER_STEP_TOKEN = 16
_MOST_STEP_TOKENS = 8192  # as vLLM serves on an H100. More would only delay the running streams


def with_step_limits(spec: ModelSpec, share: Share, most_sequences: int) -> Share:
    """Both limits are powers of two, and neither falls as the KV budget grows."""
    spare_tokens = share.kv_tokens - share.max_context
    requests = 1 + spare_tokens // min(share.max_context, KV_TOKENS_PER_REQUEST[share.device])
    sequences = _power_of_two(requests, CONCURRENCY[share.device], most_sequences)
    tokens = spare_tokens // _KV_TOKENS_PER_STEP_TOKEN
    return replace(
        share,
        max_concurrency=spec.max_concurrency or sequences,
        step_tokens=_power_of_two(tokens, STEP_TOKENS[share.device], _MOST_STEP_TOKENS),
    )


def _power_of_two(count: int, least: int, most: int) -> int:
    """The largest that is not above `count`, within the bounds."""
    return min(most, 1 << max(least, count).bit_length() - 1)
