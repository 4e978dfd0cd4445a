"""Bounds the images that an ingress holds. A request keeps its own until it ends, for a resume."""

from collections.abc import Iterator
from contextlib import contextmanager

from fastapi import Request
from starlette.types import ASGIApp, Receive, Scope, Send

from deployments.errors import Overloaded

HELD_IMAGES_BYTES = 2**30
_KEY = "fleetserve.image_memory"


class ImageMemory:
    """ASGI middleware."""

    def __init__(self, app: ASGIApp) -> None:
        self._app = app
        self.held_bytes = 0

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        scope[_KEY] = hold = Hold(self)
        try:
            await self._app(scope, receive, send)
        finally:
            self.held_bytes -= hold.size_bytes


class Hold:
    """One request's part."""

    def __init__(self, memory: ImageMemory) -> None:
        self._memory = memory
        self.size_bytes = 0

    @staticmethod
    def of(request: Request) -> "Hold":
        return request.scope[_KEY]

    @contextmanager
    def extended(self) -> Iterator[None]:
        """For work that goes on with the images after the request has ended."""
        size_bytes, self.size_bytes = self.size_bytes, 0
        try:
            yield
        finally:
            self._memory.held_bytes -= size_bytes

    def grow_to(self, size_bytes: int) -> None:
        if (more := size_bytes - self.size_bytes) <= 0:
            return
        if self._memory.held_bytes + more > HELD_IMAGES_BYTES:
            raise Overloaded("the server holds as many images as it can. Try again")
        self._memory.held_bytes += more
        self.size_bytes = size_bytes
