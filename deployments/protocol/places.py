"""How many calls a replica holds at once. The ingress, Serve and the replica must agree on it."""

import math

# A few requests wait inside the replica, so that a freed slot is refilled on the very next step.
_OVERBOOKING = 1.25


def replica_places(max_concurrency: int) -> int:
    """For live calls. Background calls have as many again, of their own."""
    return math.ceil(max_concurrency * _OVERBOOKING)
