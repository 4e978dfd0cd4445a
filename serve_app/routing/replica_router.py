"""Serve's request router for every model: which replica is next, and whose request it gets.

A replica has places for live calls and as many for background ones, which never count as its load
when a live call is routed.

The queue stays Serve's own, so that autoscaling sees it. Serve pickles this module by value, so it
can share no state with the rest of the ingress but through `Call`.
"""

import asyncio
import hashlib
import inspect
import logging
import random
from collections import Counter
from collections.abc import Collection
from typing import Any

import ray
from ray.exceptions import RayError
from ray.serve.request_router import PendingRequest, RequestRouter, RunningReplica

from deployments.errors import FleetError
from serve_app.routing.call import Call

logger = logging.getLogger("ray.serve")

# A replica is clearly busier than another when it has over this many times its requests, plus one.
_BUSIER_RATIO = 1.25
PING_PERIOD_S = 2.0
# Counted in periods and not by the clock, so that a pause of the ingress evicts no replica.
_FROZEN_AFTER_PERIODS = 10
# The private methods of Serve's router that ours overrides or calls, with their parameters.
_HOOKS = {
    "_fulfill_next_pending_request": ["replica", "request_metadata"],
    "_cancel_routing_task_for_pending_request": ["pending_request"],
    "_record_queue_wait_time": ["pending_request"],
    "_remove_pending_request_from_indices": ["pending_request"],
}

Held = Counter[tuple[str | None, bool]]  # this ingress's calls, by replica and `background`


def check_hooks() -> None:
    """Serve would ignore an override that it no longer calls, and requests would go unwatched."""
    for name, parameters in _HOOKS.items():
        method = getattr(RequestRouter, name, None)
        if not method or list(inspect.signature(method).parameters)[1:] != parameters:
            raise _unsupported_ray(f"{name}({', '.join(parameters)})")


def _unsupported_ray(hook: str) -> FleetError:
    return FleetError(
        f"Ray {ray.__version__} has no RequestRouter.{hook}, which Fleetserve routes with. Install "
        "the version of Ray that Fleetserve requires: `pip check` names it"
    )


class ReplicaRouter(RequestRouter):
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        if not hasattr(self, "_pending_requests_to_fulfill"):  # only an instance has it
            raise _unsupported_ray("_pending_requests_to_fulfill")
        self._placed: set[str] = set()  # the ids of calls that were given a replica
        self._watches: dict[str, asyncio.Task[None]] = {}
        self._frozen: set[str] = set()

    async def choose_replicas(
        self,
        candidate_replicas: list[RunningReplica],
        pending_request: PendingRequest | None = None,
    ) -> list[list[RunningReplica]]:
        """Every replica, best first. Serve takes the first that has room."""
        call = None
        if pending_request:
            pending_request.routing_context.should_backoff = True
            call = _call_of(pending_request)
        usable = [each for each in candidate_replicas if _name(each) not in self._frozen]
        if call and call.version:
            same = [r for r in usable if r.replica_metadata.get("version") == call.version]
            usable = same or usable
        if call and call.adapter_digest:
            usable = [r for r in usable if _holds(r, call.adapter_digest)] or usable
        held = self._held_places()
        if call and not call.background:  # a background call is never left to block the queue
            usable = [each for each in usable if _has_place(call, _name(each), held)]
        if len(usable) > 1:
            order = self._order(usable, call, held)
            usable.sort(key=lambda replica: order.index(_name(replica)))
        return [[replica] for replica in usable]

    def update_replicas(self, replicas: list[RunningReplica]) -> None:
        """A replica that is stopping has left the list, and its room may be wanted at once."""
        super().update_replicas(replicas)
        staying = set(map(_name, replicas))
        for call in self._running():
            if call.is_movable and call.replica not in staying:
                call.give_way()

    def _order(self, usable: list[RunningReplica], call: Call | None, held: Held) -> list[str]:
        loads = {}
        for replica in usable:
            live, background = held[_name(replica), False], held[_name(replica), True]
            # Serve's count includes other ingresses' requests, but lags behind a burst.
            load = max(live + background, self.replica_queue_len_cache.get(replica.replica_id) or 0)
            loads[_name(replica)] = load if call and call.background else load - background
        asleep = {_name(r) for r in usable if r.routing_stats.get("asleep")}
        crowded = {_name(r) for r in usable if r.routing_stats.get("crowded")}
        if call and call.pack_to:
            order = pack_replicas(loads, asleep, call.pack_to, crowded)
        elif call and call.adapter:
            # One that none holds yet goes by its name, so that it is loaded once.
            holders = {_name(r) for r in usable if _holds(r, call.adapter)}
            key = (len(holders) > 1 and call.prefix) or call.adapter.encode()
            order = rank_replicas(loads, asleep, key, holders)
        else:
            order = rank_replicas(loads, asleep, call.prefix if call else b"")
        if call and call.background:
            order.sort(key=lambda name: (not _has_place(call, name, held), name in crowded))
        return order

    def _fulfill_next_pending_request(
        self, replica: RunningReplica, request_metadata: Any = None
    ) -> None:
        """Give a free place to the client that holds the fewest, in place of Serve's FIFO order.

        Live calls go first. The calls for cold adapters count as one more client.
        """
        if not (waiting := self._waiting()):
            return
        running, held = self._running(), self._held_places()
        by_client = Counter((call.client, call.background) for call in running)
        by_warmth = Counter((call.client, call.is_cold) for call in running)

        def turn(pair: tuple[PendingRequest, Call | None]) -> tuple[int, ...]:
            pending, call = pair
            is_other = pending.metadata is not request_metadata  # than the replica was chosen for
            if call is None:
                return 0, 0, 0, 0, is_other
            return (
                is_other and not _has_place(call, _name(replica), held),
                call.background,
                by_client[call.client, call.background],
                by_warmth[call.client, call.is_cold],
                is_other,
            )

        pending, call = min(waiting, key=turn)
        self._cancel_routing_task_for_pending_request(pending)
        self._record_queue_wait_time(pending)
        self._remove_pending_request_from_indices(pending)
        pending.future.set_result(replica)
        if call:
            call.replica = _name(replica)
            self._placed.add(call.id)
            if call.replica not in self._watches:
                self._watches[call.replica] = asyncio.create_task(self._watch(replica))

    def _held_places(self) -> Held:
        return Counter((call.replica, call.background) for call in self._running())

    def _waiting(self) -> list[tuple[PendingRequest, Call | None]]:
        queue = self._pending_requests_to_fulfill
        return [(pending, _call_of(pending)) for pending in queue if not pending.future.done()]

    def _running(self) -> list[Call]:
        for _, call in self._waiting():
            if call:  # Serve puts a call back if its replica was full, or already dead
                call.replica = None
        calls = [call for call in map(Call.find, self._placed) if call and call.replica]
        self._placed = {call.id for call in calls}
        return calls

    def _calls_on(self, replica: RunningReplica) -> list[Call]:
        return [call for call in self._running() if call.replica == _name(replica)]

    async def _watch(self, replica: RunningReplica) -> None:
        """Ping the replica's event loop, which a step or a load leaves free, while it has calls."""
        ping: asyncio.Task[bool] | None = None
        silent_periods = 0
        try:
            while silent_periods < _FROZEN_AFTER_PERIODS:
                await asyncio.sleep(PING_PERIOD_S)
                answered = ping is None or (ping.done() and ping.result())
                silent_periods = 0 if answered else silent_periods + 1
                if ping is None or ping.done():
                    if not self._calls_on(replica):
                        return
                    ping = asyncio.create_task(_answers(replica))
            await self._evict(replica)
        finally:
            del self._watches[_name(replica)]
            if ping:
                ping.cancel()

    async def _evict(self, replica: RunningReplica) -> None:
        logger.warning("%s answers no ping, so it is being replaced", replica.replica_id)
        self._frozen.add(_name(replica))
        for call in self._calls_on(replica):
            call.lose_replica()
        try:  # Serve would try to drain it, and keep its GPU fraction for `drain_timeout_s`
            await asyncio.to_thread(_kill, replica)
        except (RayError, ValueError):  # it is gone already, or it may yet recover
            self._frozen.discard(_name(replica))


def rank_replicas(
    loads: dict[str, int], asleep: set[str], prefix: bytes, holders: Collection[str] = ()
) -> list[str]:
    """Awake replicas first, in the order of the prefix's hash, with the clearly busier ones last.

    This is rendezvous hashing with bounded loads, so every ingress comes to the same order.
    `holders` have the call's adapter, and come before the others that are no busier.
    """
    least = min((load for name, load in loads.items() if name not in asleep), default=0)

    def rank(name: str) -> tuple[bool, int, bool, bytes]:
        if not prefix:
            return name in asleep, loads[name], False, random.randbytes(4)
        is_busier = loads[name] > _BUSIER_RATIO * least + 1
        weight = hashlib.blake2b(prefix + name.encode(), digest_size=8).digest()
        return name in asleep, loads[name] if is_busier else 0, name not in holders, weight

    return sorted(loads, key=rank)


def pack_replicas(
    loads: dict[str, int], asleep: set[str], slots: int, crowded: Collection[str] = ()
) -> list[str]:
    """Those with a free slot, awake ones first, in a fixed order. Then the least loaded."""
    return sorted(loads, key=lambda n: (max(0, loads[n] + 1 - slots), n in asleep, n in crowded, n))


def _name(replica: RunningReplica) -> str:
    return replica.replica_id.unique_id


def _has_place(call: Call, replica: str, held: Held) -> bool:
    return held[replica, call.background] < call.places


def _holds(replica: RunningReplica, adapter: str) -> bool:
    """By its name or its digest, as of the replica's last report."""
    return adapter in replica.routing_stats.get("adapters", ())


def _call_of(pending: PendingRequest) -> Call | None:
    return Call.find(pending.metadata.session_id)


async def _answers(replica: RunningReplica) -> bool:
    try:
        await replica.get_queue_len(deadline_s=PING_PERIOD_S)
    except RayError:
        return False
    return True


def _kill(replica: RunningReplica) -> None:
    ray.kill(ray.get_actor(replica.replica_id.to_full_id_str(), namespace="serve"))
