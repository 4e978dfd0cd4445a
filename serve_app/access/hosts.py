"""Keeps web pages away from a fleet without keys, which their visitor's browser can reach.

A page can call across origins, or point a name of its own at the fleet's address (DNS rebinding).
"""

import ipaddress
import re
import socket
from fnmatch import fnmatchcase

from starlette.datastructures import Headers
from starlette.exceptions import HTTPException

from serve_app.config import FleetConfig

_PORT = re.compile(r":\d*$")


class OwnHosts:
    def __init__(self, config: FleetConfig) -> None:
        machine = socket.gethostname().lower()
        self._allowed = [_name_of(host) for host in config.allowed_hosts]
        self._names = ["localhost", "*.localhost", machine, f"{machine}.local", *self._allowed]
        self._any_address = config.allow_anonymous
        self._origins = config.cors_origins

    def check(self, headers: Headers) -> None:
        host, origin = headers.get("host", "localhost").lower(), headers.get("origin")
        if not self._is_own(_name_of(host)):
            raise HTTPException(
                403,
                "a fleet without API keys answers only its own host names. Add this one to "
                "`args.allowed_hosts`",
            )
        if origin is None:  # an image or a script on another site's page sends none
            is_foreign = headers.get("sec-fetch-site", "none") not in ("none", "same-origin")
            is_foreign &= headers.get("sec-fetch-dest") != "document"
        else:  # a proxy in front may have replaced Host
            page = origin.lower().partition("://")[2]
            is_foreign = page != host and page not in self._allowed
            is_foreign &= origin not in self._origins and "*" not in self._origins
        if is_foreign:
            raise HTTPException(
                403,
                "a fleet without API keys answers no page of another origin. Add this one to "
                "`args.cors_origins`",
            )

    def _is_own(self, name: str) -> bool:
        if any(fnmatchcase(name, pattern) for pattern in self._names):
            return True
        try:
            address = ipaddress.ip_address(name)
        except ValueError:
            return False
        return self._any_address or address.is_loopback or address.is_unspecified


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


def _name_of(host: str) -> str:
    """Without the port, and an IPv6 address without its brackets."""
    return _PORT.sub("", host.lower()).strip("[]").removesuffix(".")
