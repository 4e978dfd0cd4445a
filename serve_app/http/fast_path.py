"""The variables that Serve's replicas and proxies get, so that a config need not list them.

Ray reads them as it is imported, so they go into each actor's `runtime_env`. One that the config
or the node sets stays as it is.
"""

import os
from typing import Any

from serve_app.config import FAST_PATH, HAPROXY_VARIABLE

# Serve has no setting for these. It writes the balancing algorithm as the last line of HAProxy's
# `defaults` section, so they can follow it there.
_BALANCE_AND_MORE = """\
leastconn
timeout http-request 10s
option http-buffer-request
option http-ignore-probes
global
maxconn 16384
no strict-limits
nosplice
resolvers default
"""
# `http-buffer-request` brings a body's first 16 KiB under that timeout. After it has spliced a
# body, HAProxy 2.8 can miss that the client has hung up. Without a `resolvers` section, it opens a
# socket to each of the machine's name servers.

WITH_HAPROXY = {
    # HAProxy is restarted when the ingress scales, and the old one still has its streams.
    "RAY_SERVE_HAPROXY_HARD_STOP_AFTER_S": "86400",
    "RAY_SERVE_HAPROXY_METRICS_ENABLED": "0",  # they cost a datagram to Python for each request
    "RAY_SERVE_HAPROXY_BALANCE_ALGORITHM": _BALANCE_AND_MORE,
}


def actor_options() -> dict[str, Any]:
    """For an actor that inherits this process's variables."""
    wanted = FAST_PATH | (WITH_HAPROXY if os.environ.get(HAPROXY_VARIABLE) == "1" else {})
    unset = {name: value for name, value in wanted.items() if name not in os.environ}
    return {"runtime_env": {"env_vars": unset}} if unset else {}
