"""Serve's manager of a node's HAProxy, changed where Serve has no setting.

Serve's own keeps a world-writable admin socket in a fixed folder under /tmp, opens statistics on
every interface, and replaces a dead HAProxy late, with one that has no routes yet.

Serve's controller calls `install` when RAY_SERVE_CONTROLLER_CALLBACK_IMPORT_PATH names it. The
private names of Ray that are used here are tested on a real HAProxy.
"""

import asyncio
import logging
import os
import shutil
import tempfile
from pathlib import Path
from typing import Any

import ray
from ray._private.authentication.http_token_authentication import start_metrics_wsgi_server
from ray.serve._private import controller, haproxy, proxy, proxy_state

from serve_app.http import fast_path

logger = logging.getLogger("ray.serve")

_WATCH_PERIOD_S = 0.5
_HEALTH_CHECK_PERIOD_S = 1.0  # a proxy is replaced after three failures
_SERVES_PROXY: Any = proxy.ProxyActor.__ray_actor_class__  # type: ignore[attr-defined]
_SERVES_MANAGER: Any = haproxy.HAProxyManager.__ray_actor_class__  # type: ignore[attr-defined]


def install() -> None:
    """It also puts either proxy on the fast path."""
    as_actor = ray.remote(num_cpus=0, **fast_path.actor_options())
    _replace(controller, "HAProxyManager", as_actor(HAProxyManager))
    for module in (controller, proxy_state):
        _replace(module, "ProxyActor", as_actor(_SERVES_PROXY))
    if "RAY_SERVE_PROXY_HEALTH_CHECK_PERIOD_S" not in os.environ:
        _replace(proxy_state, "PROXY_HEALTH_CHECK_PERIOD_S", _HEALTH_CHECK_PERIOD_S)


class HAProxyManager(_SERVES_MANAGER):
    def __init__(self, http_options: Any, *args: Any, **kwargs: Any) -> None:
        def serve_statistics(port: int, app: Any, reuse_port: bool) -> Any:
            if "RAY_SERVE_HAPROXY_METRICS_PORT" in os.environ:
                return start_metrics_wsgi_server(port, app, http_options.host, reuse_port)
            return None

        _replace(haproxy, "HAProxyApi", HAProxyProcess)
        _replace(haproxy, "start_metrics_wsgi_server", serve_statistics)
        # So HAProxy itself opens no port for them, even on a Ray without a token.
        _replace(haproxy, "haproxy_metrics_auth_required", lambda: True)
        super().__init__(http_options, *args, **kwargs)
        self._watch = self.event_loop.create_task(self._restart_when_dead())

    async def shutdown(self) -> None:
        self._watch.cancel()
        await super().shutdown()

    async def _restart_when_dead(self) -> None:
        """If a restart fails, Serve's health check replaces this manager."""
        await asyncio.shield(self._haproxy_start_task)
        while True:
            await asyncio.sleep(_WATCH_PERIOD_S)
            async with self._reload_lock:
                if not self._haproxy._is_running():
                    logger.error("HAProxy has died, and is started again")
                    await self._haproxy.start()


class HAProxyProcess(haproxy.HAProxyApi):
    """Keeps its files in a private folder, and listens only once it knows the routes."""

    def __init__(self, cfg: haproxy.HAProxyConfig, config_file_path: str) -> None:
        self._folder = folder = Path(tempfile.mkdtemp(prefix="haproxy-"))
        self._has_routes = asyncio.Event()
        cfg.socket_path = str(folder / "admin")
        cfg.exporter_socket_path = str(folder / "exporter")
        cfg.metrics_socket_path = str(folder / "metrics")
        cfg.server_state_base, cfg.server_state_file = str(folder), str(folder / "servers")
        if "RAY_SERVE_HAPROXY_LOG_TARGET" not in os.environ:
            # Serve sends each request's URL to syslog's port. `#` hides the level that it appends.
            cfg.log_target = "stderr local0 warning #"
        super().__init__(cfg, config_file_path=str(folder / "haproxy.cfg"))

    def set_backend_configs(self, backend_configs: dict[str, haproxy.BackendConfig]) -> None:
        super().set_backend_configs(backend_configs)
        self._has_routes.set()

    async def start(self) -> None:
        await self._has_routes.wait()
        (self._folder / "servers").unlink(missing_ok=True)  # as old as the last reload
        await super().start()

    async def stop(self) -> None:
        await super().stop()
        shutil.rmtree(self._folder, ignore_errors=True)


def _replace(module: Any, name: str, value: object) -> None:
    getattr(module, name)  # a Ray that has renamed it must not go on without ours
    setattr(module, name, value)
