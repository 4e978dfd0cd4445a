"""Keeps a node's ledger in a file, which each replica reads, settles and writes under a lock.

All the replicas that share a device are on one node, so no process has to serve the ledger, and a
wake waits for no RPC. A replica's entry goes when its process does. If the file is lost, the
replicas post their entries again, and nothing is granted until they have had time to.
"""

import os
import time
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

import psutil
from filelock import FileLock
from pydantic import TypeAdapter, ValidationError

from deployments.errors import Unavailable
from deployments.sleep.ledger import Amounts, Claim, Holder, Ledger, State

Phase = Literal["asleep", "waiting", "waking", "awake"]
"""What a replica says of itself."""

SLOWEST_POST_S = 0.5
"""Every replica posts at least this often."""

_RECOVERY_S = 6 * SLOWEST_POST_S


@dataclass
class _Contents:
    grants_from_s: float
    ledger: Ledger = field(default_factory=Ledger)


_FORMAT = TypeAdapter(_Contents)


class LedgerFile:
    """One replica's way to the ledger. Its calls block briefly."""

    def __init__(
        self, path: Path, claim: Claim, worker: str, measure_kept: Callable[[], Amounts] = dict
    ) -> None:
        """`measure_kept` tells, after each sleep, how much of `releasable` was not released."""
        self.has_room = True  # whether it could wake at once, as of its latest post
        self._path = path
        self._lock = FileLock(path.with_suffix(".lock"))
        self._claim = claim
        self._key = f"{os.getpid()}:{worker}"
        self._is_admitted = False
        self._measure_kept = measure_kept
        self._kept: Counter[str] = Counter()
        self._phase: Phase = "waiting"

    def post(
        self,
        phase: Phase,
        priority: int,
        idle_since_s: float | None,
        wake_s: float,
        is_background: bool = False,
    ) -> State:
        """Returns what the ledger now says of this replica.

        After a sleep, post `asleep` before `waiting`. Raises Unavailable to one that can never fit.
        """
        if (self._phase, phase) == ("awake", "asleep"):
            self._kept = Counter(self._measure_kept())
        self._phase = phase
        with self._lock.acquire(poll_interval=0.002):
            now_s, before = time.monotonic(), self._read()
            try:
                contents = _FORMAT.validate_json(before)
            except ValidationError:  # there is none yet, or it has been lost
                contents = _Contents(now_s + _RECOVERY_S)
            ledger = contents.ledger
            ledger.capacity.update(self._claim.capacity)
            ledger.holders = {k: each for k, each in ledger.holders.items() if _is_alive(k)}
            holder = ledger.holders.setdefault(self._key, Holder({}, {}, state="asleep"))
            holder.resident = Counter(self._claim.resident) + self._kept
            holder.releasable = Counter(self._claim.releasable) - self._kept
            holder.priority, holder.idle_since_s, holder.wake_s = priority, idle_since_s, wake_s
            holder.is_admitted |= self._is_admitted
            enter(holder, phase, now_s, is_background)
            if now_s >= contents.grants_from_s:
                ledger.settle(now_s)
            self._is_admitted = holder.is_admitted
            self.has_room = phase in ("waking", "awake") or ledger.has_room_for(holder, now_s)
            is_hopeless = holder.state == "waiting" and not ledger.can_ever_fit(holder)
            if is_hopeless:
                holder.state = "asleep"
            if (after := _FORMAT.dump_json(contents)) != before:
                partial = self._path.with_suffix(".partial")
                partial.write_bytes(after)
                partial.replace(self._path)
        if is_hopeless:
            raise Unavailable(
                "what other replicas keep, asleep or because they never sleep, leaves this one no "
                "room on its node"
            )
        return holder.state

    def _read(self) -> bytes:
        try:
            return self._path.read_bytes()
        except FileNotFoundError:
            return b""


def enter(holder: Holder, phase: Phase, now_s: float, is_background: bool = False) -> None:
    """Record what a replica says of itself. It is never wrong about holding memory."""
    match phase:
        case "asleep":
            holder.state = "asleep"
        case "waiting" if holder.state == "asleep":
            holder.state, holder.since_s = "waiting", now_s
        case "waiting" if holder.state == "waiting" and holder.is_background:
            holder.since_s = now_s  # only a live request's wait makes it overdue
        case "waking" | "awake":
            if holder.state in ("asleep", "waiting") or (holder.is_waking and phase == "awake"):
                holder.state, holder.since_s = "awake", now_s
            holder.is_waking = phase == "waking"
    holder.is_background = is_background


def _is_alive(key: str) -> bool:
    try:
        return psutil.Process(int(key.partition(":")[0])).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False
