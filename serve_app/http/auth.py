"""Optional API keys. They are read where the ingress runs, so no config, plan or log holds them."""

import hashlib
import hmac
import ipaddress
import logging
import os
from collections.abc import Mapping
from pathlib import Path

from fastapi import HTTPException, Request

from serve_app.config import DEFAULT_KEYS_ENV, ConfigError, FleetConfig

logger = logging.getLogger("ray.serve")

OPEN_WARNING = f"The API is open beyond this machine without API keys. Set {DEFAULT_KEYS_ENV}"


class ApiKeys:
    def __init__(self, config: FleetConfig, env: Mapping[str, str] = os.environ) -> None:
        keys = env.get(config.api_keys_env or DEFAULT_KEYS_ENV, "").replace(",", " ").split()
        if config.api_keys_env and not keys:
            raise ConfigError(f"args.api_keys_env: the variable {config.api_keys_env} is not set")
        if config.api_keys_file:
            keys += _read_keys(Path(config.api_keys_file).expanduser())
        self._digests = [_digest(key) for key in keys]
        self._warned = False

    def __bool__(self) -> bool:
        return bool(self._digests)

    def check(self, request: Request) -> None:
        if not self._digests:
            if not self._warned and request.client and not is_loopback(request.client.host):
                self._warned = True
                logger.warning(OPEN_WARNING)
            return
        scheme, _, token = request.headers.get("authorization", "").partition(" ")
        key = token.strip() if scheme.lower() == "bearer" else request.headers.get("x-api-key", "")
        offered = _digest(key)  # equal lengths, and no early exit: the time tells nothing
        if not sum(hmac.compare_digest(offered, digest) for digest in self._digests):
            raise HTTPException(401, "send a valid API key as `Authorization: Bearer KEY`")


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


def _read_keys(path: Path) -> list[str]:
    try:
        lines = map(str.strip, path.read_text("utf-8-sig").splitlines())
    except (OSError, UnicodeError) as error:
        cause = getattr(error, "strerror", "it is not UTF-8")
        raise ConfigError(f"args.api_keys_file: cannot read {path}: {cause}") from None
    if keys := [line for line in lines if line and not line.startswith("#")]:
        return keys
    raise ConfigError(f"args.api_keys_file: {path} holds no key")


def _digest(key: str) -> bytes:
    return hashlib.sha256(key.encode()).digest()
