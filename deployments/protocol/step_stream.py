"""Carries deltas from a replica to an ingress: one message for each engine step.

A request still makes one Serve call, which gives it routing, a place in the load count, draining,
cancellation and errors. Its deltas travel beside that call, with those of every other reply, on one
TCP connection from the replica to the ingress. Serve does not count that connection, so it keeps
no replica from scaling to zero.

A connection opens with the receiver's secret, which only a Serve call can tell. Each message after
that is a length and a pickled list of (stream id, delta). With Ray's TLS on, so is this.
"""

import asyncio
import hmac
import logging
import os
import pickle
import secrets
import ssl
import struct
from collections.abc import AsyncGenerator, Callable
from contextlib import aclosing
from dataclasses import dataclass
from typing import cast

from deployments.errors import Unavailable
from deployments.protocol.messages import Delta

logger = logging.getLogger(__name__)

_LENGTH = struct.Struct("<Q")
_SECRET_BYTES = 32
_CONNECT_TIMEOUT_S = 20


@dataclass(frozen=True)
class Endpoint:
    host: str
    port: int
    secret: bytes


@dataclass(frozen=True)
class StreamAddress:
    """Where one reply's deltas go."""

    endpoint: Endpoint
    stream_id: str


class StepSender:
    """The replica's end."""

    def __init__(self) -> None:
        self._links: dict[Endpoint, asyncio.Task[_Outgoing]] = {}

    async def deliver(self, deltas: AsyncGenerator[Delta, None], address: StreamAddress) -> None:
        async with aclosing(deltas):
            endpoint = address.endpoint
            if endpoint not in self._links:
                self._links[endpoint] = asyncio.create_task(self._connect(endpoint))
            link = await asyncio.shield(self._links[endpoint])
            async for delta in deltas:
                link.put(address.stream_id, delta)

    async def _connect(self, endpoint: Endpoint) -> "_Outgoing":
        def forget() -> None:
            self._links.pop(endpoint, None)

        try:
            async with asyncio.timeout(_CONNECT_TIMEOUT_S):
                _, link = await asyncio.get_running_loop().create_connection(
                    lambda: _Outgoing(endpoint.secret, forget),
                    endpoint.host,
                    endpoint.port,
                    ssl=_tls(ssl.PROTOCOL_TLS_CLIENT),
                )
        except OSError as error:
            forget()
            logger.error("Cannot connect to %s:%d: %r", endpoint.host, endpoint.port, error)
            raise Unavailable("the model's node cannot connect to the ingress's node") from None
        return link


class _Outgoing(asyncio.Protocol):
    def __init__(self, secret: bytes, on_lost: Callable[[], None]) -> None:
        self._secret = secret
        self._on_lost = on_lost
        self._batch: list[tuple[str, Delta]] = []
        self._loop = asyncio.get_running_loop()

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)
        self._transport.write(self._secret)

    def connection_lost(self, exc: Exception | None) -> None:
        self._on_lost()

    def put(self, stream_id: str, delta: Delta) -> None:
        if self._transport.is_closing():
            raise ConnectionResetError("the step stream has closed")
        if not self._batch:  # a step wakes all its replies at once, so they run before this does
            self._loop.call_soon(self._flush)
        self._batch.append((stream_id, delta))

    def _flush(self) -> None:
        message, self._batch = pickle.dumps(self._batch), []
        if not self._transport.is_closing():
            self._transport.write(_LENGTH.pack(len(message)) + message)


class StepReceiver:
    """The ingress's end. It listens from its first use, and never waits for a reader."""

    def __init__(self, host: str, on_delta: Callable[[str, Delta], None]) -> None:
        self.on_delta = on_delta
        self.secret = secrets.token_bytes(_SECRET_BYTES)
        self.transports: set[asyncio.BaseTransport] = set()
        self._host = host
        self._server: asyncio.Server | None = None
        self._endpoint: Endpoint | None = None
        self._starting = asyncio.Lock()

    async def endpoint(self) -> Endpoint:
        async with self._starting:
            if self._endpoint is None:
                self._server = await asyncio.get_running_loop().create_server(
                    lambda: _Incoming(self), self._host, 0, ssl=_tls(ssl.PROTOCOL_TLS_SERVER)
                )
                port = self._server.sockets[0].getsockname()[1]
                self._endpoint = Endpoint(self._host, port, self.secret)
            return self._endpoint

    def close(self) -> None:
        if self._server:
            self._server.close()
        for transport in list(self.transports):
            transport.close()
        self._server = self._endpoint = None


class _Incoming(asyncio.Protocol):
    def __init__(self, receiver: StepReceiver) -> None:
        self._receiver = receiver
        self._buffer = bytearray()
        self._trusted = False

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = transport
        self._receiver.transports.add(transport)
        self._expiry = asyncio.get_running_loop().call_later(_CONNECT_TIMEOUT_S, transport.close)

    def connection_lost(self, exc: Exception | None) -> None:
        self._receiver.transports.discard(self._transport)
        self._expiry.cancel()

    def data_received(self, data: bytes) -> None:
        buffer = self._buffer
        buffer += data
        if not (self._trusted or self._check_secret()):
            return
        while len(buffer) >= _LENGTH.size:
            end = _LENGTH.size + _LENGTH.unpack_from(buffer)[0]
            if len(buffer) < end:
                return
            for stream_id, delta in pickle.loads(buffer[_LENGTH.size : end]):
                self._receiver.on_delta(stream_id, delta)
            del buffer[:end]

    def _check_secret(self) -> bool:
        if len(self._buffer) < _SECRET_BYTES:
            return False
        if hmac.compare_digest(self._buffer[:_SECRET_BYTES], self._receiver.secret):
            self._trusted = True
            self._expiry.cancel()
            del self._buffer[:_SECRET_BYTES]
        else:
            self._transport.close()
        return self._trusted


def _tls(protocol: int) -> ssl.SSLContext | None:
    """Mutual TLS with the cluster's own certificates, if Ray uses them."""
    if os.environ.get("RAY_USE_TLS", "0").lower() not in ("1", "true"):
        return None
    context = ssl.SSLContext(protocol)
    context.verify_mode = ssl.CERT_REQUIRED
    context.load_verify_locations(os.environ["RAY_TLS_CA_CERT"])
    context.load_cert_chain(os.environ["RAY_TLS_SERVER_CERT"], os.environ["RAY_TLS_SERVER_KEY"])
    return context
