"""Checks Serve's own HTTPS settings. Serve reads their files in its proxy, and fails in silence."""

import ssl
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from serve_app.config import HAPROXY_VARIABLE, ConfigError

_FILE_KEYS = ("ssl_certfile", "ssl_keyfile", "ssl_ca_certs")


def is_on(http_options: Mapping[str, Any]) -> bool:
    return any(http_options.get(key) for key in _FILE_KEYS)


def with_absolute_paths(http_options: Mapping[str, Any], folder: Path) -> dict[str, Any]:
    """A file is looked for beside the config, in `folder`, and then in the working directory."""
    located = dict(http_options)
    for key in filter(http_options.get, _FILE_KEYS):
        path = Path(http_options[key]).expanduser()
        is_only_here = path.exists() and not (folder / path).exists()
        located[key] = str((path if is_only_here else folder / path).absolute())
    return located


def check(http_options: Mapping[str, Any], has_haproxy: bool = False) -> None:
    """Raises ConfigError if HTTPS is asked for and cannot be served."""
    if not is_on(http_options):
        return
    if has_haproxy:
        raise ConfigError(
            "http_options asks for HTTPS, and Ray's HAProxy has no TLS. Take Ray's Python proxy: "
            f"set {HAPROXY_VARIABLE} to \"0\" in the application's and the controller's "
            "env_vars"
        )
    certificate, key, _ = map(http_options.get, _FILE_KEYS)
    if not (certificate and key):
        raise ConfigError("http_options: HTTPS needs both ssl_certfile and ssl_keyfile")
    for name in filter(http_options.get, _FILE_KEYS):
        _check_file(name, http_options[name])
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    try:  # with a password of None, OpenSSL would prompt for one
        context.load_cert_chain(certificate, key, http_options.get("ssl_keyfile_password") or "")
    except ssl.SSLError as error:
        raise ConfigError(
            f"http_options.ssl_keyfile: {key} cannot be used with {certificate} "
            f"({error.reason or 'unreadable'}). It must be that certificate's private key in PEM "
            "form, with ssl_keyfile_password if it is encrypted"
        ) from None


def _check_file(name: str, path: str) -> None:
    try:
        Path(path).open("rb").close()
        if name != "ssl_keyfile":
            ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT).load_verify_locations(path)
    except ssl.SSLError:
        raise ConfigError(f"http_options.{name}: {path} holds no certificate in PEM form") from None
    except OSError as error:
        raise ConfigError(f"http_options.{name}: cannot read {path}: {error.strerror}") from None
