"""Fetches an image's URL, from the hosts that the config lists and from no other.

It uses httpx's transport and not its client, so there is no proxy from the environment, no cookie,
no `.netrc`, no decompression, no redirect that is not checked, and no URL in the log.
"""

import asyncio
import ssl
from collections.abc import AsyncGenerator, Sequence
from contextlib import aclosing
from functools import cache

import httpx

from deployments.media.images import MAX_IMAGE_BYTES, refusal, too_many_bytes
from serve_app.config import split_host

MAX_REDIRECTS = 5
SEND_DATA = "Send it as a data URL, `data:image/png;base64,...`, or in Messages as a base64 source"
_PORTS = {"http": 80, "https": 443}
_HEADERS = {
    "Accept": "image/jpeg, image/png, image/webp, image/gif, */*;q=0.1",
    "Accept-Encoding": "identity",
    "User-Agent": "Fleetserve",
}


def allowed_url(text: str, hosts: Sequence[str], where: str, verb: str = "is at") -> httpx.URL:
    try:
        url = httpx.URL(text)
        host = url.raw_host.decode().removesuffix(".")
    except (httpx.InvalidURL, ValueError):
        raise refusal(where, f"{verb} a URL that is not valid. {SEND_DATA}") from None
    if url.scheme not in _PORTS or not host:
        raise refusal(where, f"{verb} no http or https URL. {SEND_DATA}")
    if not hosts:
        cause = "is a URL, and this server fetches none, since `image_hosts` is empty"
        raise refusal(where, f"{cause}. {SEND_DATA}")
    port = _PORTS[url.scheme] if url.port is None else url.port
    if not 0 < port < 2**16 or not any(_matches(each, host, port) for each in hosts):
        cause = f"{verb} '{host[:100]}', port {port}, which is not among the server's `image_hosts`"
        raise refusal(where, f"{cause}. {SEND_DATA}")
    if url.userinfo:
        raise refusal(where, f"{verb} a URL with a user name or password. {SEND_DATA}")
    return url


async def fetch(url: httpx.URL, hosts: Sequence[str], where: str) -> AsyncGenerator[bytes, None]:
    """The file, in chunks. The caller limits their time and their size."""
    try:
        async with httpx.AsyncHTTPTransport(await asyncio.to_thread(_tls)) as transport:
            for _ in range(MAX_REDIRECTS + 1):
                request = httpx.Request("GET", url, headers=_HEADERS)
                async with aclosing(await transport.handle_async_request(request)) as response:
                    if not response.has_redirect_location:
                        _check_response(response, where)
                        async for chunk in response.aiter_raw():
                            yield chunk
                        return
                target = str(url.join(response.headers["location"]))
                url = allowed_url(target, hosts, where, "was redirected to")
    except (httpx.TransportError, httpx.InvalidURL, ValueError, OSError) as error:
        raise refusal(where, f"could not be fetched: {_cause_of(error)}") from None
    raise refusal(where, f"was redirected more than {MAX_REDIRECTS} times")


def _matches(entry: str, host: str, port: int) -> bool:
    name, only_port = split_host(entry)
    is_named = host.endswith(name[1:]) if name.startswith("*") else host == name
    return is_named and only_port in (None, port)


def _check_response(response: httpx.Response, where: str) -> None:
    if response.status_code != 200:
        raise refusal(where, f"could not be fetched: its host answered {response.status_code}")
    if response.headers.get("content-encoding", "").lower() not in ("", "identity"):
        raise refusal(where, f"came with a Content-Encoding that was not asked for. {SEND_DATA}")
    if int(response.headers.get("content-length", 0)) > MAX_IMAGE_BYTES:
        raise too_many_bytes(where)


def _cause_of(error: Exception) -> str:
    """An error's own text may quote the answer."""
    if not isinstance(error, httpx.ConnectError):
        return "its host's answer was cut short or malformed"
    if "CERTIFICATE_VERIFY_FAILED" in str(error):
        return "its host's certificate is not trusted"
    return "there is no connection to its host"


@cache
def _tls() -> ssl.SSLContext:
    return ssl.create_default_context()
