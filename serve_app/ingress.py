"""The one deployment that speaks HTTP. It mounts every dialect, and loads no model."""

import asyncio
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

import ray
from fastapi import FastAPI
from ray import serve
from ray.serve.handle import DeploymentHandle

from deployments.errors import Unavailable
from deployments.files.replica_log import log_at_once
from serve_app.api.responses.background import BackgroundResponses
from serve_app.batches.worker import BatchWorker
from serve_app.config import FleetConfig
from serve_app.deploying.stop_channel import obey_launcher
from serve_app.deploying.table import FleetTable
from serve_app.dialects import AT_ROOT, PER_MODEL
from serve_app.http.access_log import flush_records
from serve_app.http.app import apply_config, create_app
from serve_app.http.heap import keep_heap_trimmed
from serve_app.routing.model_table import Fleet
from serve_app.store import responses
from serve_app.store.location import Location, locate
from serve_app.store.store import Store
from serve_app.store.usage import UsageLedger

_SCAN_WAIT_S = 20  # for the adapters, before a new ingress takes requests
_LAST_WRITE_S = 1


@serve.ingress()
class Ingress:
    async def __init__(  # type: ignore[misc]
        self, table: FleetTable, handles: Mapping[str, DeploymentHandle]
    ) -> None:
        log_at_once()
        keep_heap_trimmed()
        self._api = build_api(table.config)
        self._fleet = self._api.state.fleet = fleet = Fleet(table, handles)
        self._store = _store_of(table)
        use_store(self._api, self._store)
        fleet.on_counts = self._api.state.usage.add
        await self._store.open()
        self._batches = self._api.state.batch_worker = BatchWorker(self._api)
        self._counting = asyncio.create_task(self._api.state.usage.keep_writing())
        self._stopping = asyncio.create_task(
            obey_launcher(fleet.stop_admitting, fleet.abort, fleet.count_in_flight, self._finish)
        )

    async def reconfigure(self, user_config: Mapping[str, Any]) -> None:
        """Serve calls this after the constructor and on each deploy. Raising would end it."""
        table = FleetTable.model_validate(user_config)
        apply_config(self._api, table.config, table.has_keys)
        self._fleet.update(table)
        self._store.config = table.config
        with suppress(TimeoutError):  # the scan goes on
            await asyncio.wait_for(asyncio.shield(self._fleet.adapters.refresh()), _SCAN_WAIT_S)

    async def record_autoscaling_stats(self) -> dict[str, float]:
        """Serve's hook. By this, the policy tells background work from live demand."""
        return self._fleet.autoscaling_stats()

    async def __del__(self) -> None:
        """Serve calls this once the requests have drained, and knows of no background response."""
        await self._api.state.background.drain(self._store.config.drain_timeout_s)
        await self._finish()

    async def _finish(self) -> None:
        """Write what is still in memory."""
        await self._batches.close()
        await self._api.state.background.drain(_LAST_WRITE_S)
        with suppress(Unavailable, TimeoutError):
            await asyncio.wait_for(self._fleet.post_counts(), _LAST_WRITE_S)
        await asyncio.gather(self._api.state.usage.write(), flush_records())

    def __serve_build_asgi_app__(self) -> FastAPI:
        return self._api


def build_api(config: FleetConfig) -> FastAPI:
    api = create_app(config, AT_ROOT, PER_MODEL)
    use_store(api, Store(Location(obstacle="it has none"), config))
    return api


def use_store(api: FastAPI, store: Store) -> None:
    store.sweeps.append(
        lambda connection: responses.remove_expired(connection, store.config.keep_responses_s)
    )
    api.state.store, api.state.usage = store, UsageLedger(store)
    api.state.background = BackgroundResponses(store)


def _store_of(table: FleetTable) -> Store:
    """A fleet that was deployed on one node may have grown. Its folder is then on the head."""
    app_name, context = serve.get_replica_context().app_name, ray.get_runtime_context()
    (node,) = (each for each in ray.nodes() if each["NodeID"] == context.get_node_id())
    is_local = table.has_one_node and "node:__internal_head__" in node["Resources"]
    location = locate(table.config.store, is_local, app_name, table.port)
    return Store(location, table.config, fleet_id=f"{context.get_session_name()} {app_name}")
