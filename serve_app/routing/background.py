"""Where a model's background calls wait: in the ingress, until its replicas have places for them.

In Serve's queue they would stand before live calls, and count as demand that takes replicas from
other models. The few that are in Serve's hands are reported to the fleet's policy as such.
"""

import asyncio
import math
import time
from collections import Counter
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager

from deployments.errors import Yielded
from deployments.protocol.places import replica_places
from serve_app.autoscaling.reported_load import ReportedLoad
from serve_app.planning.plan import ModelPlan

_HEARD_AFTER_S = 6.0  # Serve samples a report, pushes it, and then the policy reads it
_SAMPLE_PERIOD_S = 2.5  # at least one of Serve's samples falls within this
_REPORTED_FOR_S = 15.0  # after the last call, until Serve's own average has forgotten it
_RECOUNT_PERIOD_S = 0.5  # of the places, which change with the replicas
_PAUSE_AFTER_YIELD_S = 0.25


class BackgroundQueue:
    def __init__(self, plan: Callable[[], ModelPlan], replicas: Callable[[], int]) -> None:
        self.isolation = asyncio.Lock()  # as that of Losses, which a slow retry would hold up
        self._plan, self._replicas = plan, replicas
        self._waiting: dict[asyncio.Future[None], str] = {}  # each one's client, oldest first
        self._placed = Counter[str]()  # by client
        self._reported_from_s = self._last_call_s = -math.inf

    @asynccontextmanager
    async def turn(self, client: str) -> AsyncIterator[None]:
        """Holds a place for one call. The client with the fewest gets the next."""
        if self._quiet_s > _REPORTED_FOR_S:
            self._reported_from_s = time.monotonic()
        granted = asyncio.get_running_loop().create_future()
        self._waiting[granted] = client
        try:
            self._grant()
            while not granted.done():
                await asyncio.wait([granted], timeout=_RECOUNT_PERIOD_S)
                self._grant()
            yield
        except Yielded:
            await asyncio.sleep(_PAUSE_AFTER_YIELD_S)
            raise
        finally:
            if self._waiting.pop(granted, None) is None:
                self._placed -= Counter([client])
            self._last_call_s = time.monotonic()
            self._grant()

    def report(self, live: int) -> ReportedLoad | None:
        """None if there has been no background work lately: Serve's count is then all live."""
        if (quiet_s := self._quiet_s) > _REPORTED_FOR_S:
            return None
        calls = len(self._waiting) + self._placed.total()
        return ReportedLoad(live, max(calls, quiet_s < _SAMPLE_PERIOD_S))

    @property
    def _quiet_s(self) -> float:
        return 0 if self._waiting or self._placed else time.monotonic() - self._last_call_s

    def _places(self) -> int:
        """Until the policy has heard of them, too few to look like a need for another replica."""
        plan = self._plan()
        if time.monotonic() - self._reported_from_s < _HEARD_AFTER_S:
            return max(1, int(plan.target_ongoing_requests)) * self._replicas()
        # With no replica, they show Serve's own policy that one is wanted, if the fleet has none.
        return replica_places(plan.share.max_concurrency) * max(1, self._replicas())

    def _grant(self) -> None:
        for _ in range(min(len(self._waiting), self._places() - self._placed.total())):
            granted = min(self._waiting, key=lambda each: self._placed[self._waiting[each]])
            self._placed[self._waiting.pop(granted)] += 1
            granted.set_result(None)
