"""Who is calling, and the limits of each named API key.

Each ingress replica enforces the whole of a limit, and learns once a second what the others used.
"""

import asyncio
import math
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from dataclasses import dataclass, field

from deployments.errors import FleetError, Overloaded, Unavailable
from deployments.specs import ModelSpec
from serve_app.config import ClientLimits
from serve_app.telemetry.stats_actor import ClientLoad, StatsClient

_SHARE_PERIOD_S = 1.0
_NO_LIMITS = ClientLimits()


class Forbidden(FleetError):
    """The client's key is valid, but not for this model."""


class RateLimited(Overloaded):
    """The client is over one of its own limits."""

    def __init__(self, message: str, retry_after_s: int = 1) -> None:
        super().__init__(message)
        self.retry_after_s = retry_after_s


class Client:
    """The holder of a named key. Callers with an unnamed key, or none, are the client ""."""

    def __init__(self, name: str = "") -> None:
        self.name = name
        self.limits = _NO_LIMITS
        self._in_flight = 0
        self._in_flight_elsewhere = 0
        self._unshared_tokens = 0
        self._debt_tokens = 0.0  # a leaky bucket, which drains at `tokens_per_minute`
        self._drained_s = time.monotonic()

    def may_use(self, name: str, spec: ModelSpec) -> bool:
        allowed = self.limits.models
        return allowed is None or any(each in allowed for each in (name, *spec.aliases))

    @contextmanager
    def admitted(self) -> Iterator[None]:
        most, rate = self.limits.max_concurrency, self.limits.tokens_per_minute
        if most and self._in_flight + self._in_flight_elsewhere >= most:
            raise RateLimited(f"client '{self.name}' is at its max_concurrency of {most}")
        if rate and (excess := self._add_debt(0) - rate) > 0:
            message = f"client '{self.name}' is over its tokens_per_minute of {rate}"
            raise RateLimited(message, math.ceil(60 * excess / rate))
        self._in_flight += 1
        try:
            yield
        finally:
            self._in_flight -= 1

    def charge(self, tokens: int) -> None:
        if self.limits.tokens_per_minute:
            self._unshared_tokens += tokens
            self._add_debt(tokens)

    def take_load(self) -> ClientLoad:
        tokens, self._unshared_tokens = self._unshared_tokens, 0
        return ClientLoad(self._in_flight, tokens)

    def hear_of(self, elsewhere: ClientLoad) -> None:
        self._in_flight_elsewhere = elsewhere.in_flight
        self._add_debt(elsewhere.tokens)

    def _add_debt(self, tokens: int) -> float:
        now_s = time.monotonic()
        drained = (now_s - self._drained_s) / 60 * (self.limits.tokens_per_minute or 0)
        self._debt_tokens, self._drained_s = max(0, self._debt_tokens - drained) + tokens, now_s
        return self._debt_tokens


class Clients:
    def __init__(self) -> None:
        self._by_name: dict[str, Client] = {}

    def __getitem__(self, name: str) -> Client:
        if name not in self._by_name:
            self._by_name[name] = Client(name)
        return self._by_name[name]

    def set_limits(self, limits: Mapping[str, ClientLimits]) -> None:
        """What each client has used so far still counts."""
        for name in {*self._by_name, *limits}:
            self[name].limits = limits.get(name, _NO_LIMITS)

    async def keep_sharing(self, stats: StatsClient, ingress: str) -> None:
        """Without the stats actor, each ingress goes on with its own counts."""
        while True:
            await asyncio.sleep(_SHARE_PERIOD_S)
            loads = {
                name: client.take_load()
                for name, client in self._by_name.items()
                if client.limits.max_concurrency or client.limits.tokens_per_minute
            }
            elsewhere = {}
            if loads:
                with suppress(Unavailable):
                    elsewhere = await stats.call("share_client_loads", ingress, loads)
            for name in loads:
                self[name].hear_of(elsewhere.get(name, ClientLoad()))


@dataclass
class Caller:
    """One HTTP request's client, and what the access log says of the request."""

    client: Client = field(default_factory=Client)
    request_id: str = ""
    is_known: bool = False  # it sent a valid key, or the fleet has none
    model: str = ""
    prompt_tokens: int = 0
    generated_tokens: int = 0
    failed: bool = False  # even if it was answered with 200, as a stream is

    def charge(self, prompt_tokens: int, generated_tokens: int) -> None:
        self.prompt_tokens += prompt_tokens
        self.generated_tokens += generated_tokens
        self.client.charge(prompt_tokens + generated_tokens)


CALLER: ContextVar[Caller] = ContextVar("caller")


def current_caller() -> Caller:
    return CALLER.get(None) or Caller()
