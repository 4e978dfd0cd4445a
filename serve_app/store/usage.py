"""Usage by client, day and model. An ingress adds its counts once a second, and never twice.

Each addition has a number, which is written with it. One that may or may not have been committed
is sent again unchanged, so counts made while the store is away only arrive late.
"""

import asyncio
import secrets
import time
from collections import Counter, defaultdict
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from datetime import UTC, datetime
from typing import NamedTuple

from sqlalchemy import Connection, case, delete, func, select

from serve_app.store.errors import StoreUnavailable
from serve_app.store.store import Store
from serve_app.store.tables import upsert, usage, usage_writers
from serve_app.telemetry.stats_actor import Counts, RouteCounts

FIELDS = {
    "requests": "requests",
    "errors": "errors",
    "fallbacks": "fallbacks",
    "prompt_tokens": "prompt_tokens",
    "prefix_hit_tokens": "cached_tokens",
    "generated_tokens": "completion_tokens",
    "audio_seconds": "audio_seconds",
}
"""The counters that last, and the name of each in the store and in `/usage`."""

_WRITE_PERIOD_S = 1.0
_WRITER_KEPT_S = 90 * 86_400


class UsageKey(NamedTuple):
    client: str
    day: str  # "" for all the days that were not asked for
    route: str  # "" in a model's own row
    model: str


Usage = defaultdict[UsageKey, Counter[str]]


@dataclass(frozen=True)
class Selection:
    client: str | None  # None for all
    since: str
    until: str


def usage_of(counts: Mapping[str, Counts], route_counts: RouteCounts, day: str) -> Usage:
    own = {
        ("", model, client, counter): amount
        for model, each in counts.items()
        for (client, counter), amount in each.by_client.items()
    }
    found: Usage = defaultdict(Counter)
    for (route, model, client, counter), amount in (*own.items(), *route_counts.items()):
        if amount and counter in FIELDS:
            found[UsageKey(client, day, route, model)][FIELDS[counter]] += amount
    return found


def today() -> str:
    return datetime.now(UTC).date().isoformat()


class UsageLedger:
    def __init__(self, store: Store) -> None:
        self._store = store
        self._id = secrets.token_hex(12)
        self._number = 0
        self._sent: Usage = defaultdict(Counter)  # under `_number`, and not known to be committed
        self._unsent: Usage = defaultdict(Counter)
        self._writing = asyncio.Lock()
        store.sweeps.append(_forget_old_writers)

    def add(self, counts: Mapping[str, Counts], route_counts: RouteCounts) -> None:
        if not self._store.location.obstacle:
            _merge(self._unsent, usage_of(counts, route_counts, today()))

    async def keep_writing(self) -> None:
        while True:
            await asyncio.sleep(_WRITE_PERIOD_S)
            if not self._store.problem:
                await self.write()

    async def write(self) -> None:
        """All that it has. What the store does not take waits for the next time."""
        async with self._writing:
            with suppress(StoreUnavailable):
                await self._write_sent()
                if self._unsent and not self._sent:
                    self._sent, self._unsent = self._unsent, defaultdict(Counter)
                    self._number += 1
                    await self._write_sent()

    async def read(self, selection: Selection) -> Usage:
        """With what this ingress has yet to write. Raises StoreUnavailable."""
        async with self._writing:
            found, number = await self._store.read(_read, selection, self._id)
            for pending in (self._unsent, self._sent) if number < self._number else (self._unsent,):
                for key, counts in pending.items():
                    if selection.client in (None, key.client):
                        is_asked = selection.since <= key.day <= selection.until
                        found[key if is_asked else key._replace(day="")].update(counts)
        return found

    async def _write_sent(self) -> None:
        if self._sent:
            await self._store.write(_add_once, self._id, self._number, self._sent)
            self._sent = defaultdict(Counter)


def _merge(into: Usage, more: Usage) -> None:
    for key, counts in more.items():
        into[key].update(counts)


def _add_once(connection: Connection, writer: str, number: int, counts: Usage) -> None:
    latest = {"number": number, "written_at": time.time()}
    noting = upsert(connection, usage_writers).values(id=writer, **latest)
    noting = noting.on_conflict_do_update(
        index_elements=["id"], set_=latest, where=usage_writers.c.number < number
    )
    if not connection.execute(noting.returning(usage_writers.c.id)).first():
        return
    adding = upsert(connection, usage)
    sums = {field: usage.c[field] + adding.excluded[field] for field in FIELDS.values()}
    zeros = dict.fromkeys(FIELDS.values(), 0)
    connection.execute(
        adding.on_conflict_do_update(index_elements=UsageKey._fields, set_=sums),
        [key._asdict() | zeros | dict(counts[key]) for key in sorted(counts)],  # so no deadlock
    )


def _read(connection: Connection, selection: Selection, writer: str) -> tuple[Usage, int]:
    """And the number of that writer's latest addition."""
    is_asked = usage.c.day.between(selection.since, selection.until)
    day = case((is_asked, usage.c.day), else_="").label("asked_day")
    key = (usage.c.client, day, usage.c.route, usage.c.model)
    query = select(*key, *(func.sum(usage.c[field]) for field in FIELDS.values())).group_by(*key)
    if selection.client is not None:
        query = query.where(usage.c.client == selection.client)
    found: Usage = defaultdict(Counter)
    for row in connection.execute(query):
        amounts = map(int, row[len(key) :])
        found[UsageKey(*row[: len(key)])].update(dict(zip(FIELDS.values(), amounts, strict=True)))
    number = connection.scalar(select(usage_writers.c.number).where(usage_writers.c.id == writer))
    return found, number or 0


def _forget_old_writers(connection: Connection) -> int:
    is_old = usage_writers.c.written_at < time.time() - _WRITER_KEPT_S
    return connection.execute(delete(usage_writers).where(is_old)).rowcount
