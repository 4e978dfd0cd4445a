"""Who may call. Keys are read where they are used, so no config, plan or log holds them.

A deploy is checked strictly, by `check_access`. A fleet that runs never stops for its keys: what
cannot be read grants nothing, and the rest takes effect.
"""

import asyncio
import difflib
import hashlib
import logging
import os
import time
from collections.abc import Collection, Mapping
from contextlib import suppress
from pathlib import Path

from starlette.datastructures import Headers

from serve_app.access.hosts import is_loopback
from serve_app.access.keys_file import Keys
from serve_app.config import DEFAULT_KEYS_ENV, ConfigError, FleetConfig

logger = logging.getLogger("ray.serve")

_REREAD_PERIOD_S = 1.0  # for an edit that leaves the file's size and times as they were
_SAVING_S = 0.1  # an editor may empty or move the file for this long
_MAX_LINES_NAMED = 10


class ApiKeys:
    """An edit of the keys file holds from the next request on."""

    def __init__(
        self,
        config: FleetConfig,
        env: Mapping[str, str] = os.environ,
        required: bool = False,
        replacing: "ApiKeys | None" = None,
    ) -> None:
        """With `required`, a process that finds no source of keys lets nobody in."""
        self._variable = config.api_keys_env or DEFAULT_KEYS_ENV
        self._variable_text = env.get(self._variable)
        self._path = Path(config.api_keys_file).expanduser() if config.api_keys_file else None
        self._clients = config.clients
        sources = config.api_keys_env, self._variable_text, self._path
        self._are_on = required or any(source is not None for source in sources)
        self._limited: dict[str, str] = {} if replacing is None else replacing._limited
        self._file: tuple[str, str | None] | None = None
        self._stamp: tuple[int, ...] | None = None
        self._read_s = self._edited_s = -_REREAD_PERIOD_S
        self._refresh()
        self._edited_s = -_SAVING_S

    def __bool__(self) -> bool:
        """Whether a request needs a key, even if there is no valid one just now."""
        return self._are_on

    @property
    def problem(self) -> str | None:
        """What grants nothing, and why. It holds no key or path."""
        self._refresh()
        return self._problem

    async def name_of(self, headers: Headers) -> str | None:
        """The name of the request's key: "" if it has none or needs none, None if it is refused."""
        if not self._are_on:
            return ""
        scheme, _, token = headers.get("authorization", "").partition(" ")
        key = token.strip() if scheme.lower() == "bearer" else headers.get("x-api-key", "")
        digest = _digest(key)  # only digests are compared, so the time taken tells nothing of a key
        self._refresh()
        if digest not in self._names and time.monotonic() - self._edited_s < _SAVING_S:
            await asyncio.sleep(_SAVING_S)
            self._refresh()
        return self._names.get(digest)

    def lets_in(self, name: str) -> bool:
        """Whether some key has this name now, for work that goes on after its request."""
        if not self._are_on:
            return not name
        self._refresh()
        return name in self._names.values()

    def is_admin(self, name: str) -> bool:
        if name:
            return name in self._clients and self._clients[name].admin
        return not (self._clients or self._has_names)

    def check(self, known_clients: Collection[str]) -> None:
        """Raises ConfigError unless these keys are what the config means."""
        if self._source_problems:
            path = f" ({self._path})" if self._file and self._file[1] else ""
            raise ConfigError("; ".join(self._source_problems) + path)
        if self._clients and not self._are_on:
            raise ConfigError(
                "args.clients: nobody can be limited without API keys. Set `api_keys_file`, or "
                "remove `clients`"
            )
        names = {*self._listed_names, *self._keys.mentioned, *known_clients}
        for client in self._clients.keys() - names:
            nearest = difflib.get_close_matches(client, self._listed_names - {""}, 1, 0)
            hint = f"the nearest is '{nearest[0]}'" if nearest else "write `NAME: KEY`"
            raise ConfigError(f"args.clients.{client}: no API key has that name; {hint}")
        if self._are_on and not self._names:
            raise ConfigError(f"no API key is valid: {self._problem}")

    def _refresh(self) -> None:
        stamp, now_s = _stamp(self._path), time.monotonic()
        if stamp == self._stamp and now_s - self._read_s < _REREAD_PERIOD_S:
            return
        self._stamp, self._read_s = stamp, now_s
        if (file := _read(self._path)) != self._file:
            self._file, self._edited_s = file, now_s
            self._load(*file)

    def _load(self, text: str, unreadable: str | None) -> None:
        keys = self._keys = Keys(self._clients)
        self._source_problems = []
        if self._variable_text is not None or self._variable != DEFAULT_KEYS_ENV:
            keys.read(self._variable_text or "", self._variable)
            if not (keys.entries or keys.refusals):
                state = "is not set" if self._variable_text is None else "is set, and holds no key"
                self._source_problems.append(f"the variable {self._variable} {state}")
        keys.read(text, "the keys file")
        if unreadable:
            self._source_problems.append(f"args.api_keys_file cannot be read: {unreadable}")
        self._listed_names = {entry.name for entry in keys.entries}
        self._has_names = any(self._listed_names)
        keys.refuse_slips(self._limited)
        names = keys.names
        self._limited |= {key: name for key, name in names.items() if name in self._clients}
        self._names = {_digest(key): name for key, name in names.items()}

        lines = [f"{where} grants nothing: {why}" for where, why in keys.refusals.items()]
        if (more := len(lines) - _MAX_LINES_NAMED) > 0:
            lines[_MAX_LINES_NAMED:] = [f"so do {more} more lines"]
        problems = [*self._source_problems, *lines]
        if self._are_on and not (names or problems):
            problems = ["args.api_keys_file holds no key" if self._path else "no key is set here"]
        self._problem = "; ".join(problems) or None
        for message in (*problems, *keys.doubts[:_MAX_LINES_NAMED]):
            logger.warning("API keys: %s", message)


def check_access(
    config: FleetConfig,
    host: str,
    env: Mapping[str, str] = os.environ,
    running: FleetConfig | None = None,
) -> ApiKeys:
    """Raises ConfigError for a deploy that would let in more callers than it means to.

    `running` is the config of the fleet that it would change, if that has keys.
    """
    keys, had_keys = ApiKeys(config, env), running is not None
    # A client whose key has left the same file was revoked on purpose.
    is_same_file = running and running.api_keys_file == config.api_keys_file
    keys.check(running.clients if running and is_same_file else ())
    if not (keys or config.allow_anonymous) and (had_keys or not is_loopback(host)):
        danger = "this drops the fleet's API keys" if had_keys else f"{host} is beyond loopback"
        raise ConfigError(
            f"{danger}, so anyone could use it. Give it keys, in {DEFAULT_KEYS_ENV} or "
            "`args.api_keys_file`, or set `args.allow_anonymous: true`"
            + ("" if had_keys else " (`up --allow-anonymous`), or listen on 127.0.0.1")
        )
    return keys


def _stamp(path: Path | None) -> tuple[int, ...] | None:
    if path:
        with suppress(OSError):
            found = path.stat()
            return found.st_ino, found.st_size, found.st_mtime_ns, found.st_ctime_ns
    return None


def _read(path: Path | None) -> tuple[str, str | None]:
    """The text, or why there is none. A byte that is not UTF-8 spoils only its own line."""
    try:
        return path.read_text("utf-8-sig", "replace") if path else "", None
    except OSError as error:
        return "", error.strerror


def _digest(key: str) -> bytes:
    return hashlib.sha256(key.encode()).digest()
