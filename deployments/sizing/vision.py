"""Whether a replica reads images, and what that takes. The plan and the loader both ask here."""

import math
from typing import Any

from deployments.media.images import MAX_PIXELS
from deployments.models.description import Matrix, parts
from deployments.models.tower import Tower
from deployments.protocol.budgets import DTYPE_BYTES, MIB
from deployments.protocol.specs import ChatSpec, ModelSpec, Share
from deployments.sizing.backend_descriptor import descriptor_of
from deployments.sizing.model_shape import ModelShape

PIECE_PATCHES = {"cpu": 1056, "cuda": 8192}
"""The most that go through a part of a tower's layer at a time."""
PREPARED_BYTES = 128 * MIB
"""The pixels that wait for the tower. An image that finds no room is decoded again in its turn."""

_LEAST_CACHE_BYTES = 128 * MIB
_DECODING_BYTES = 8 * MAX_PIXELS  # Pillow holds four bytes a pixel, and one copy
_UNKNOWN_TOWER_BYTES = 1024 * MIB  # the activations and vectors of one that has no description


def why_blind(spec: ModelSpec, shape: ModelShape, share: Share) -> str | None:
    """Why it reads no images, or None if it does."""
    if not shape.tower:
        return "it has no vision tower"
    if not isinstance(spec, ChatSpec):
        return "only the kind `chat` reads images"
    if not spec.vision:
        return "its config sets `vision: false`"
    if obstacle := descriptor_of(share.backend).vision_obstacle(spec, shape, share):
        return obstacle
    return None if share.tower_fits else "there is too little memory for its vision tower"


def vision_info(spec: ModelSpec, shape: ModelShape, reason: str | None) -> dict[str, Any]:
    """The fields of a ModelInfo, given why it reads no images."""
    if not isinstance(spec, ChatSpec):
        return {}
    return {"vision": reason is None, "vision_reason": reason if shape.tower else None}


def cache_bytes(tower: Tower, share: Share) -> int:
    """For encoded images. The largest one fits."""
    return max(_LEAST_CACHE_BYTES, _vector_bytes(tower, share, tower.most_tokens))


def vision_bytes(spec: ModelSpec, shape: ModelShape, share: Share) -> tuple[int, int]:
    """The tower's weights; and its activations, the vectors that wait, and the caches."""
    if not shape.tower or why_blind(spec, shape, share):
        return 0, 0
    weights_bytes = shape.tower.parameters * DTYPE_BYTES[share.dtype]
    host_bytes = PREPARED_BYTES + _DECODING_BYTES if share.device == "cpu" else 0
    if not (tower := shape.tower.description):
        return weights_bytes, host_bytes + _UNKNOWN_TOWER_BYTES
    patches = min(tower.most_patches, share.max_context * tower.merge**2)
    piece = min(PIECE_PATCHES[share.device], tower.most_tiles * patches)
    widest = max(each.outputs for each in parts(tower.layers, Matrix))
    # Of every patch: its state, query, key and value, and its angles. Of a piece: its products.
    elements = max(patches, piece) * 5 * tower.width + piece * 4 * (tower.width + widest)
    unread = _vector_bytes(tower, share, share.max_context)
    tower_bytes = elements * descriptor_of(share.backend).activation_width(share)
    return weights_bytes, host_bytes + tower_bytes + unread + cache_bytes(tower, share)


def _vector_bytes(tower: Tower, share: Share, tokens: int) -> int:
    width = descriptor_of(share.backend).activation_width(share)
    return min(tokens, share.max_context) * math.prod(tower.vector_shape) * width
