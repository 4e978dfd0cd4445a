"""The fleet that a command talks to: its URL, its key and the certificates that are trusted."""

import ssl
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import httpx

from deployments.errors import FleetError
from serve_app.local.launch_record import running_launches

_USUAL_PORT = 8000
_TIMEOUT_S = 30


class NoFleet(FleetError):
    """Nothing answers at the URL, or something that is no fleet."""


@dataclass(frozen=True)
class Target:
    url: str
    tls: ssl.SSLContext
    api_key: str | None = field(default=None, repr=False)

    def get_json(self, path: str, **params: Any) -> Any:
        with self.request("GET", path, params=params, timeout=_TIMEOUT_S) as response:
            response.read()
        try:
            return response.json()
        except ValueError:
            raise NoFleet(f"no fleet answers at {self.url}: its answer is not JSON") from None

    @contextmanager
    def request(
        self, method: str, path: str, headers: dict[str, str] | None = None, **options: Any
    ) -> Iterator[httpx.Response]:
        """A successful response, whose body is yet to be read. Raises FleetError."""
        if self.api_key:
            headers = (headers or {}) | {"Authorization": f"Bearer {self.api_key}"}
        failure = f"no fleet answers at {self.url}"
        try:
            with httpx.stream(
                method, f"{self.url}{path}", headers=headers, verify=self.tls, **options
            ) as response:
                if not response.is_success:
                    raise self._refusal(response)
                failure = f"the fleet at {self.url} has stopped answering"
                yield response
        except (httpx.HTTPError, httpx.InvalidURL) as error:
            cause = str(error).partition("\n")[0] or type(error).__name__
            if "CERTIFICATE_VERIFY_FAILED" in cause:
                cause += "; name the certificate to trust with --ca-file"
            raise NoFleet(f"{failure}: {cause}") from None

    def _refusal(self, response: httpx.Response) -> FleetError:
        if response.status_code == 401:
            return FleetError(f"{self.url} needs a valid API key: pass --api-key")
        response.read()
        with suppress(ValueError, LookupError, TypeError):
            body = response.json()
            return FleetError(body["error"]["message"] if "error" in body else body["detail"])
        return NoFleet(f"no fleet answers at {self.url}: status {response.status_code}")


def find_target(url: str | None, ca_file: Path | None, api_key: str | None = None) -> Target:
    """A `fleetserve up` of this user is known by its own certificate, and by its port alone."""
    api_key = api_key and api_key.strip()
    if api_key and not (api_key.isascii() and api_key.isprintable()):
        raise FleetError("the API key has a character that is not printable ASCII")
    launches = running_launches()
    if url is None:
        usual = (each.url for each in launches if each.http_options["port"] == _USUAL_PORT)
        url = next(usual, f"http://127.0.0.1:{_USUAL_PORT}")
    url = (url if "://" in url else f"http://{url}").rstrip("/").removesuffix("/v1")
    if ca_file:
        try:
            return Target(url, ssl.create_default_context(cafile=ca_file), api_key)
        except OSError as error:
            cause = "it holds no PEM certificate" if isinstance(error, ssl.SSLError) else None
            raise FleetError(f"--ca-file {ca_file}: {cause or error.strerror}") from None
    address = url.replace("://localhost:", "://127.0.0.1:", 1)
    own = next((each for each in launches if each.url == address), None)
    return Target(url, own.tls_context() if own else httpx.create_ssl_context(), api_key)
