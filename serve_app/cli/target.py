"""The fleet that a command talks to, and the certificates that it trusts there."""

import ssl
from pathlib import Path

import httpx

from deployments.errors import FleetError
from serve_app.local.launch_record import running_launches

_USUAL_PORT = 8000


def find_target(url: str | None, ca_file: Path | None) -> tuple[str, ssl.SSLContext]:
    """A `fleetserve up` of this user is known by its own certificate, and by its port alone."""
    launches = running_launches()
    if url is None:
        usual = (each.url for each in launches if each.http_options["port"] == _USUAL_PORT)
        url = next(usual, f"http://127.0.0.1:{_USUAL_PORT}")
    if ca_file:
        try:
            return url, ssl.create_default_context(cafile=ca_file)
        except OSError as error:
            cause = "it holds no PEM certificate" if isinstance(error, ssl.SSLError) else None
            raise FleetError(f"--ca-file {ca_file}: {cause or error.strerror}") from None
    address = url.rstrip("/").replace("://localhost:", "://127.0.0.1:", 1)
    own = next((each for each in launches if each.url == address), None)
    return url, own.tls_context() if own else httpx.create_ssl_context()
