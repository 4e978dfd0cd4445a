"""The one deployment that speaks HTTP. It mounts every dialect, and loads no model."""

import asyncio
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from fastapi import FastAPI
from ray import serve
from ray.serve.handle import DeploymentHandle

from deployments.files.replica_log import log_at_once
from serve_app.config import FleetConfig
from serve_app.deploying.stop_channel import obey_launcher
from serve_app.deploying.table import FleetTable
from serve_app.dialects import AT_ROOT, PER_MODEL
from serve_app.http.app import apply_config, create_app
from serve_app.http.heap import keep_heap_trimmed
from serve_app.routing.model_table import Fleet

_SCAN_WAIT_S = 20  # for the adapters, before a new ingress takes requests


@serve.ingress()
class Ingress:
    async def __init__(  # type: ignore[misc]
        self, table: FleetTable, handles: Mapping[str, DeploymentHandle]
    ) -> None:
        log_at_once()
        keep_heap_trimmed()
        self._api = build_api(table.config)
        self._fleet = self._api.state.fleet = fleet = Fleet(table, handles)
        self._stopping = asyncio.create_task(
            obey_launcher(fleet.stop_admitting, fleet.abort, fleet.count_in_flight)
        )

    async def reconfigure(self, user_config: Mapping[str, Any]) -> None:
        """Serve calls this after the constructor and on each deploy. Raising would end it."""
        table = FleetTable.model_validate(user_config)
        apply_config(self._api, table.config, table.has_keys)
        self._fleet.update(table)
        with suppress(TimeoutError):  # the scan goes on
            await asyncio.wait_for(asyncio.shield(self._fleet.adapters.refresh()), _SCAN_WAIT_S)

    def __serve_build_asgi_app__(self) -> FastAPI:
        return self._api


def build_api(config: FleetConfig) -> FastAPI:
    return create_app(config, AT_ROOT, PER_MODEL)
