"""The size of a replica's pool of adapters. It does not depend on which adapters there are."""

from deployments.protocol.budgets import MIB
from deployments.protocol.specs import BaseSpec, Share
from deployments.sizing.model_shape import ModelShape

_USUAL_RANK = 16
_FEWEST, _MOST = 8, 32  # adapters of that rank on all linear layers
_LEAST_BYTES, _AMPLE_BYTES = 64 * MIB, 2048 * MIB


def adapter_bytes(shape: ModelShape, share: Share, rank: int = _USUAL_RANK) -> int:
    """One that is on all the attention and MLP layers."""
    sides = shape.layers * (11 * shape.hidden_size + 3 * shape.intermediate_size)
    in_float32 = share.dtype == "float32" or (share.device, share.dtype) == ("cpu", "float16")
    return rank * sides * (4 if in_float32 else 2)


def pool_bytes(spec: BaseSpec, shape: ModelShape, share: Share) -> int:
    one = adapter_bytes(shape, share)
    usual = max(_FEWEST * one, min(_MOST * one, _AMPLE_BYTES), _LEAST_BYTES)
    return int(spec.adapter_memory or usual)
