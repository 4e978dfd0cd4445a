"""Optional API keys. They are read where the ingress runs, so no config, plan or log holds them."""

import hashlib
import ipaddress
import logging
import os
import time
from collections.abc import Mapping
from pathlib import Path

from fastapi import HTTPException, Request

from serve_app.config import DEFAULT_KEYS_ENV, ConfigError, FleetConfig
from serve_app.http.keys_file import Keys

logger = logging.getLogger("ray.serve")

OPEN_WARNING = f"The API is open beyond this machine without API keys. Set {DEFAULT_KEYS_ENV}"
RELOAD_PERIOD_S = 1.0


class ApiKeys:
    """The keys file is read again when a request comes, at most once in `RELOAD_PERIOD_S`."""

    def __init__(self, config: FleetConfig, env: Mapping[str, str] = os.environ) -> None:
        self._variable = config.api_keys_env or DEFAULT_KEYS_ENV
        self._variable_text = env.get(self._variable, "")
        if config.api_keys_env and not self._variable_text.replace(",", "").strip():
            raise ConfigError(f"args.api_keys_env: the variable {config.api_keys_env} is not set")
        self._path = Path(config.api_keys_file).expanduser() if config.api_keys_file else None
        self._clients = set(config.clients)
        self._file_text: str | None = None
        self._problem: str | None = None
        self._warned = False
        try:
            self._load()
        except ValueError as error:
            where = f"args.api_keys_file: {self._path}" if self._path else "API keys"
            raise ConfigError(f"{where}: {error}") from None

    def __bool__(self) -> bool:
        return bool(self._names)

    @property
    def problem(self) -> str | None:
        """Why the latest edit of the keys file was not taken, if so. It holds no key or path."""
        self._reload()
        return self._problem

    def name_of(self, request: Request) -> str | None:
        """The name of the request's key: "" if it has none or needs none, None if it is refused."""
        if not self._names:
            if not self._warned and request.client and not is_loopback(request.client.host):
                self._warned = True
                logger.warning(OPEN_WARNING)
            return ""
        self._reload()
        scheme, _, token = request.headers.get("authorization", "").partition(" ")
        key = token.strip() if scheme.lower() == "bearer" else request.headers.get("x-api-key", "")
        # Only digests are compared, so the time taken tells nothing of a key.
        name = self._names.get(_digest(key.encode("latin-1")))  # the bytes as they were sent
        return self._names.get(_digest(key.encode())) if name is None else name

    def check(self, request: Request) -> str:
        if (name := self.name_of(request)) is None:
            raise HTTPException(401, "send a valid API key as `Authorization: Bearer KEY`")
        return name

    def _reload(self) -> None:
        if self._path is None or time.monotonic() - self._read_s < RELOAD_PERIOD_S:
            return
        try:
            self._load()
            self._problem = None
        except ValueError as error:
            problem = f"the keys file was edited, but the old keys still apply: {error}"
            if problem != self._problem:
                logger.error("%s: %s", self._path, problem)
            self._problem = problem

    def _load(self) -> None:
        self._read_s = time.monotonic()
        text = _read_text(self._path) if self._path else ""
        if text == self._file_text:
            return
        keys = Keys()
        keys.read_variable(self._variable_text, self._variable)
        if self._path:
            keys.read_file(text, self._clients)
        self._names = {_digest(key.encode()): name for key, name in keys.names.items()}
        self._file_text = text
        for doubt in keys.doubts:
            logger.warning("%s: %s", self._path, doubt)
        for name in self._clients - set(keys.names.values()):
            logger.warning("args.clients.%s limits nobody: no API key has that name", name)


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


def _read_text(path: Path) -> str:
    try:
        return path.read_text("utf-8-sig")
    except (OSError, UnicodeError) as error:
        raise ValueError(f"cannot read it: {getattr(error, 'strerror', 'not UTF-8')}") from None


def _digest(key: bytes) -> bytes:
    return hashlib.sha256(key).digest()
