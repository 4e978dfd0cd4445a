"""`fleetserve up`: fetch the models, start a private Ray, deploy the config and report on it."""

import os
import shlex
import signal
import time
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any

import httpx
from rich.console import Console
from rich.markup import escape

from deployments.errors import FleetError, LoadError
from deployments.files import in_use
from deployments.files.sources import Source
from deployments.sizing import hardware
from serve_app.access.api_keys import check_access
from serve_app.config import (
    HAPROXY_VARIABLE,
    INGRESS,
    FleetConfig,
    fleet_application,
    parse_args,
    with_defaults,
)
from serve_app.deploying.statuses import last_error, load_failure
from serve_app.http import https
from serve_app.local import banner, doctor, haproxy, systemd
from serve_app.local.fork_server import modules_for
from serve_app.local.launch_record import Flags, LaunchRecord
from serve_app.local.local_ray import LocalRay, env_vars_of
from serve_app.local.machine import HOST, LaunchError, claim_port
from serve_app.local.progress import showing_progress
from serve_app.local.pulling import hold_downloads
from serve_app.local.run_logs import INGRESS_LOGS, RunLogs, refused_adapters
from serve_app.planning.nodes import local_cluster
from serve_app.planning.planner import make_plan
from serve_app.store.location import claim_fleet_folder

_USUAL_DASHBOARD_PORT = 8265
_WATCH_PERIOD_S = 10
_ABORT_TIMEOUT_S = 3
_NO_CLIENT_CERTIFICATES = (
    "ssl_ca_certs keeps nobody out: Ray Serve asks no client for a certificate. Use API keys"
)
_STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)


class _Terminated(KeyboardInterrupt):
    """SIGTERM, which lets open requests finish."""


def up(document: dict[str, Any], flags: Flags, console: Console, origin: str) -> None:
    """Serve until Ctrl-C or SIGTERM. Raises a FleetError if the fleet cannot serve at all.

    `origin` is the config's path, or what stands for it. It chooses the fleet's own folder.
    """
    for number in _STOP_SIGNALS:
        signal.signal(number, _stop_at_once)
    with suppress(KeyboardInterrupt), ExitStack() as held:
        _Launch(with_defaults(document), flags, console, origin).run(held)
    console.print("Stopped.")


def _stop_at_once(*_: object) -> None:
    _ignore_signals()
    raise KeyboardInterrupt


def _stop_after_draining(*_: object) -> None:
    signal.signal(signal.SIGTERM, _stop_at_once)
    raise _Terminated


def _ignore_signals() -> None:
    for number in _STOP_SIGNALS:  # another Ctrl-C must not cut the clean-up short
        signal.signal(number, signal.SIG_IGN)


class _Launch:
    def __init__(
        self, document: dict[str, Any], flags: Flags, console: Console, origin: str
    ) -> None:
        self._document, self._flags, self._origin = document, flags, origin
        self._console = console
        application = fleet_application(document)
        self._app_name = application.get("name", "default")
        self._config: FleetConfig = parse_args(application["args"])
        self._http_options = document["http_options"]
        self._host, self._port = self._http_options["host"], self._http_options["port"]
        self._has_tls = https.is_on(self._http_options)
        scheme = "https" if self._has_tls else "http"
        host = HOST if self._host in ("0.0.0.0", "::") else self._host
        prefix = (application.get("route_prefix") or "").rstrip("/")
        self._url = f"{scheme}://{f'[{host}]' if ':' in host else host}:{self._port}{prefix}"
        self._env_vars = env_vars_of(document)
        self._keys = check_access(self._config, self._host, os.environ | self._env_vars)
        self._drain_timeout_s = self._config.drain_timeout_s
        self._is_serving = False
        self._logs: RunLogs | None = None
        self._ready: set[str] = set()
        self._failed: set[str] = set()
        self._held_models: object = None

    def run(self, held: ExitStack) -> None:
        https.check(self._http_options)
        if self._http_options.get("ssl_ca_certs"):
            self._warn(_NO_CLIENT_CERTIFICATES)
        if problem := claim_port(self._host, self._port, held):
            where = f"port {self._port} of {self._host}"
            raise LaunchError(f"cannot listen on {where}: {problem}. Choose another with --port")
        if self._keys.problem:
            self._warn(self._keys.problem)
        store = self._open_folders(held)
        is_taken = claim_port(HOST, _USUAL_DASHBOARD_PORT, held)
        obstacle = haproxy.obstacle(self._host, self._has_tls)
        if os.environ.get(HAPROXY_VARIABLE) == "0":
            obstacle = f"{HAPROXY_VARIABLE} is 0"
        if obstacle:
            self._console.print(f"[dim]Using Ray's slower HTTP proxy: {escape(obstacle)}[/]")
        overrides = {HAPROXY_VARIABLE: "0"} if obstacle else {}
        with LocalRay(
            dashboard_port=0 if is_taken else _USUAL_DASHBOARD_PORT,
            with_haproxy=not obstacle,
            env_vars=self._env_vars | overrides,
            wait=False,
            serve_logs=self._logs.folder if self._logs else None,
        ) as ray:
            ray.on_stopped = lambda: self._tidy_logs(ray)
            try:
                self._plan_and_fetch(ray)
            except FleetError:
                ray.keeps_logs = False  # the fault is the config's
                raise
            self._start(ray, overrides, store)
            self._serve(ray)

    def _open_folders(self, held: ExitStack) -> Path | None:
        """Begins this run's logs, and returns the folder for the store."""
        own, log_dir = None, self._flags.log_dir
        try:
            own = claim_fleet_folder(self._origin, self._app_name, self._port, held)
            if not log_dir:
                self._logs = held.enter_context(RunLogs(own / "logs"))
        except OSError as error:
            self._warn(f"{error}. So nothing outlives this run there; XDG_STATE_HOME moves it")
        if log_dir:
            try:
                self._logs = held.enter_context(RunLogs(log_dir.expanduser().absolute()))
            except OSError as error:
                raise LaunchError(f"cannot keep logs in {log_dir}: {error.strerror}") from None
        return own and own / "store"

    def _start(self, ray: LocalRay, env_vars: dict[str, str], store: Path | None) -> None:
        self._console.print("Starting Ray")
        record = LaunchRecord(
            origin=self._origin,
            url=self._url,
            app_name=self._app_name,
            http_options=self._http_options,
            flags=self._flags,
            dashboard_url=ray.dashboard_url,
            token_path=ray.token_path,
            store=store,
            env_vars=env_vars,
        )
        record.save()
        self._document = record.adapt(self._document)
        ray.deploy(self._document)
        with self._console.status("") as spinner:
            while loading := self._look(ray) or ([] if self._answers() else [INGRESS]):
                spinner.update(f"Loading {', '.join(loading)}")
                time.sleep(0.5)

    def _serve(self, ray: LocalRay) -> None:
        self._is_serving = True
        try:
            signal.signal(signal.SIGTERM, _stop_after_draining)
            self._tidy_logs(ray)
            self._announce(ray)
            systemd.report_ready()
            while True:
                time.sleep(_WATCH_PERIOD_S)
                self._look(ray)
                self._tidy_logs(ray)
        except _Terminated:
            systemd.report_stopping(self._drain_timeout_s)
            self._console.print("Finishing the open requests. Another signal stops at once.")
            ray.ingresses.drain(self._drain_timeout_s)
        finally:
            _ignore_signals()
            ray.ingresses.abort(_ABORT_TIMEOUT_S)

    def _plan_and_fetch(self, ray: LocalRay) -> None:
        """While Ray starts. Here the user sees the downloads, and a refusal comes at once."""
        for line in doctor.quick_warnings():
            self._warn(line)
        plan = make_plan(self._config.models, local_cluster())
        if not hardware.gpus():  # a runtime's import may open a CUDA context
            ray.preload(modules_for(plan))
        for name, cause in plan.failed.items():
            self._fail(name, cause)
        for name, model in plan.models.items():
            # After a failure its replica tries again, and reports the cause.
            with showing_progress(self._console) as progress, suppress(LoadError):
                Source.of(self._config.models[name]).fetch(progress)
            for note in model.notes:
                self._console.print(f"[dim]{name}: {escape(note)}[/]")
        self._check_any_left()

    def _look(self, ray: LocalRay) -> list[str]:
        """Report what has changed, and return the deployments that are still starting."""
        try:
            application = ray.applications().get(self._app_name)
        except httpx.HTTPError:  # a busy dashboard is no reason to stop serving
            application = None
        if application is None:
            return [INGRESS]
        deployments = application["deployments"]
        if application["status"] == "DEPLOY_FAILED" and not deployments and not self._is_serving:
            raise LaunchError(f"the fleet cannot be built: {last_error(application['message'])}")
        if ingress := deployments.get(INGRESS):  # `fleetserve apply` may have changed it
            args = ingress["deployment_config"]["user_config"]["config"]
            self._drain_timeout_s = args["drain_timeout_s"]
            self._hold_files(args["models"])
        for name, deployment in deployments.items():
            if cause := load_failure(deployment["status"], deployment["message"]):
                if deployment["status"] in ("DEPLOY_FAILED", "UNHEALTHY"):
                    self._fail(name, cause)
            elif deployment["status"] == "HEALTHY" and name not in self._ready:
                self._ready.add(name)
                if name != INGRESS:
                    state = "is loaded" if deployment["replicas"] else "starts on its first request"
                    self._console.print(f"[green]✓[/] {name} {state}")
        if not self._is_serving:  # later, a deploy can mend it
            self._check_any_left()
        starting = [name for name in deployments if name not in self._ready | self._failed]
        return starting if deployments else [INGRESS]

    def _hold_files(self, models: dict[str, Any]) -> None:
        """Keep `fleetserve cache` off the fleet's models, those with no replica too."""
        if models != self._held_models:
            self._held_models = models
            in_use.release_all()
            for spec in parse_args({"models": models}).models.values():
                hold_downloads(spec)

    def _tidy_logs(self, ray: LocalRay) -> None:
        if self._logs:
            self._logs.tidy(ray.error_streams())

    def _answers(self) -> bool:
        """Whether the ingress, whose probes answer from memory, has seen the start end."""
        with suppress(httpx.HTTPError, ValueError):  # no secret is sent, so any certificate will do
            health = httpx.get(f"{self._url}/health", trust_env=False, verify=False).json()
            return health.get("status") in ("healthy", "degraded")
        return False

    def _fail(self, name: str, cause: str) -> None:
        if name not in self._failed:
            self._failed.add(name)
            self._console.print(f"[red]✗[/] {name} cannot load: {escape(cause)}")

    def _warn(self, text: str) -> None:
        self._console.print(f"[yellow]Warning:[/] {escape(text)}")

    def _check_any_left(self) -> None:
        never_served = self._failed - self._ready
        if INGRESS in never_served or (never_served and never_served >= set(self._config.models)):
            raise LaunchError("nothing is left to serve")

    def _announce(self, ray: LocalRay) -> None:
        logs = self._logs.folder if self._logs else ray.logs / "serve"
        for warning in refused_adapters(logs):
            self._warn(warning)
        places = {
            "API": self._url,
            "Dashboard": ray.dashboard_url,
            "Its token": f"cat {ray.token_path}",
            "Store": fleet_application(self._document)["args"].get("store"),
            "Logs": logs,
            "Requests": f"tail -F {shlex.quote(str(logs))}/{INGRESS_LOGS}",
        }
        kinds = {spec.kind: name for name, spec in reversed(self._config.models.items())}
        ready = [kind for kind, name in kinds.items() if name in self._ready]
        self._console.print(banner.render(places, self._url, ready, bool(self._keys)))
