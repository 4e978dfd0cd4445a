"""`/usage`: what the caller has asked of each model, in all and by day."""

from collections import Counter, defaultdict
from collections.abc import Iterable
from contextlib import suppress
from datetime import date, timedelta
from typing import Any

from fastapi import Request

from deployments.errors import InvalidRequest, Unavailable
from serve_app.http.dialect import dialect, fleet_of
from serve_app.http.errors import Json
from serve_app.routing.clients import current_caller
from serve_app.routing.model_table import Fleet
from serve_app.store.errors import StoreUnavailable
from serve_app.store.usage import FIELDS, Selection, Usage, today, usage_of
from serve_app.telemetry.stats_actor import Counts

routes = dialect("Fleet")

_USUAL_DAYS = 30
_ROUTE_FIELDS = tuple(FIELDS.values())
_MODEL_FIELDS = tuple(field for field in _ROUTE_FIELDS if field != "fallbacks")


@routes.get("/usage", summary="Count the caller's requests and tokens")
async def usage(request: Request, since: date | None = None, until: date | None = None) -> Json:
    """By model and by route since the fleet was first deployed, and under `days` by day too.

    `days` goes from `since` to `until`, in UTC, and by default has the last 30. It is null if the
    fleet has no store to read; the other counts then start with the cluster.
    Keys without a name share one count. An admin also gets every client's counts.
    """
    fleet, caller = fleet_of(request), current_caller()
    selection = _selection(since, until)
    names = [name for name in fleet.visible() if name in fleet.models]
    names += fleet.visible_adapters()
    with suppress(Unavailable):  # the ledger hears of them before the stats actor does
        await fleet.post_counts()
    try:
        found = await request.app.state.usage.read(selection)
        days = _days(found)
    except StoreUnavailable:
        if since or until:
            raise
        found, days = await _from_memory(fleet, names), None
    totals = _totals(found)
    own = totals[caller.client.name]
    body: dict[str, Any] = {
        "client": caller.client.name or None,
        "limits": caller.client.limits.model_dump(exclude={"admin"}),
        "models": _by_model(own[""], names),
        "routes": {name: _of_route(own[name]) for name in (*fleet.visible_routes(), *own) if name},
        "since": selection.since,
        "until": selection.until,
        "days": days,
    }
    if caller.is_admin:
        clients = sorted({key.client for key in found})
        body["clients"] = {client: _by_model(totals[client][""], names) for client in clients}
    return Json(body)


def _selection(since: date | None, until: date | None) -> Selection:
    caller, last = current_caller(), until or date.fromisoformat(today())
    first = since or last - min(timedelta(_USUAL_DAYS - 1), last - date.min)
    if until and first > until:
        raise InvalidRequest("is later than `until`", "since")
    client = None if caller.is_admin else caller.client.name
    return Selection(client, first.isoformat(), last.isoformat())


async def _from_memory(fleet: Fleet, names: list[str]) -> Usage:
    views = zip(names, await fleet.views(names), strict=True)
    counts = {name: Counts(by_client=view.by_client) for name, view in views}
    return usage_of(counts, await fleet.route_counts(), day="")


def _totals(found: Usage) -> dict[str, dict[str, dict[str, Counter[str]]]]:
    """By client, route and model."""
    totals: Any = defaultdict(lambda: defaultdict(lambda: defaultdict(Counter)))
    for key, counts in sorted(found.items()):
        totals[key.client][key.route][key.model].update(counts)
    return totals


def _days(found: Usage) -> list[dict[str, Any]]:
    keys = sorted((key for key in found if key.day and not key.route), key=lambda k: (k.day, k))
    return [
        {"day": key.day, "client": key.client or None, "model": key.model}
        | _fields(found[key], _MODEL_FIELDS)
        for key in keys
    ]


def _by_model(counts: dict[str, Counter[str]], names: list[str]) -> dict[str, Any]:
    """`names` are listed even if they were never used, and others only if they were."""
    return {n: _fields(counts.get(n, Counter()), _MODEL_FIELDS) for n in (*names, *counts)}


def _of_route(counts: dict[str, Counter[str]]) -> dict[str, Any]:
    models = {name: _fields(each, _ROUTE_FIELDS) for name, each in counts.items() if name}
    return _fields(sum(counts.values(), Counter()), _ROUTE_FIELDS) | {"models": models}


def _fields(counts: Counter[str], fields: Iterable[str]) -> dict[str, int]:
    return {field: counts[field] for field in fields}
