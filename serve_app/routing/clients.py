"""Who is calling, and the limits of each named API key.

Each ingress replica enforces the whole of a limit, and learns once a second what the others used.
"""

import asyncio
import math
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from deployments.errors import FleetError, InvalidRequest, Overloaded, Unavailable
from serve_app.config import ClientLimits
from serve_app.routing.token_bucket import TokenBucket
from serve_app.telemetry.stats_actor import ClientLoad, StatsClient
from serve_app.telemetry.timeline import CallRecord

if TYPE_CHECKING:
    from serve_app.routing.routes import Routing

_EXCHANGE_PERIOD_S = 1.0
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
        self.tokens = TokenBucket()
        self.audio_s = TokenBucket()
        self._in_flight = 0
        self._in_flight_elsewhere = 0

    def set_limits(self, limits: ClientLimits) -> None:
        self.limits, self.tokens.per_minute = limits, limits.tokens_per_minute or 0
        self.audio_s.per_minute = limits.audio_seconds_per_minute or 0

    @property
    def in_flight(self) -> int:
        """On all ingresses. Batch lines are left out, so that they keep no live request out."""
        return self._in_flight + self._in_flight_elsewhere

    def may_use(self, name: str, aliases: Sequence[str] = ()) -> bool:
        """An adapter does not come with its base model, nor a route with its members."""
        allowed = self.limits.models
        return allowed is None or any(each in allowed for each in (name, *aliases))

    @contextmanager
    def admitted(self) -> Iterator[None]:
        most = self.limits.max_concurrency
        if most and self.in_flight >= most:
            raise RateLimited(f"client '{self.name}' is at its max_concurrency of {most}")
        self.check_room(1)
        self._in_flight += 1
        try:
            yield
        finally:
            self._in_flight -= 1

    def check_room(self, tokens: int) -> None:
        """Raises unless the client may use this many tokens now."""
        self._check_room(self.tokens, tokens, "tokens", "over_token_limit")

    def check_audio_room(self, audio_s: int) -> None:
        self._check_room(self.audio_s, audio_s, "audio_seconds", "over_audio_limit")

    def take_load(self) -> ClientLoad:
        return ClientLoad(self._in_flight, self.tokens.take_unshared(), self.tokens.reserved)

    def hear_of(self, elsewhere: ClientLoad) -> None:
        self._in_flight_elsewhere = elsewhere.in_flight
        self.tokens.hear_of(elsewhere.tokens, elsewhere.reserved_tokens)

    def _check_room(self, bucket: TokenBucket, amount: int, unit: str, code: str) -> None:
        if not (rate := bucket.per_minute):
            return
        if amount > rate:
            raise InvalidRequest(
                f"this request needs at least {amount} {unit.replace('_', ' ')}, and can never fit "
                f"the {unit}_per_minute of {rate} of client '{self.name}'. Split it, or ask for a "
                "higher limit",
                code=code,
            )
        if (excess := amount - bucket.room) > 0:
            message = f"client '{self.name}' would be over its {unit}_per_minute of {rate}"
            raise RateLimited(message, math.ceil(60 * excess / rate))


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
            self[name].set_limits(limits.get(name, _NO_LIMITS))

    async def keep_exchanging_loads(self, stats: StatsClient, ingress: str) -> None:
        """Without the stats actor, each ingress goes on with its own counts."""
        while True:
            await asyncio.sleep(_EXCHANGE_PERIOD_S)
            loads = {
                name: client.take_load()
                for name, client in self._by_name.items()
                if client.limits.max_concurrency or client.limits.tokens_per_minute
            }
            # Seconds of audio travel as the tokens of a name that no client can have.
            audio = {
                f"{n}/audio": c.audio_s for n, c in self._by_name.items() if c.audio_s.per_minute
            }
            own = loads | {
                n: ClientLoad(0, b.take_unshared(), b.reserved) for n, b in audio.items()
            }
            elsewhere = {}
            if own:
                with suppress(Unavailable):
                    elsewhere = await stats.call("exchange_client_loads", ingress, own)
            for name in loads:
                self[name].hear_of(elsewhere.get(name, ClientLoad()))
            for name, bucket in audio.items():
                load = elsewhere.get(name, ClientLoad())
                bucket.hear_of(load.tokens, load.reserved_tokens)


@dataclass
class Caller:
    """One HTTP request's client, and what its log line and its trace say of it."""

    client: Client = field(default_factory=Client)
    request_id: str = ""
    is_known: bool = False  # it sent a valid key, or the fleet has none
    is_admin: bool = False
    is_flex: bool = False  # it asked for `service_tier: flex`, or is a line of a batch
    is_batch_line: bool = False  # the batch worker sent it, and holds it to `max_concurrency`
    model: str = ""
    routing: "Routing | None" = None  # if it named a route
    goes_on: asyncio.Task[Any] | None = None  # its work after the response; its records wait for it
    has_output: bool = False  # its model has begun to answer, so no other may
    counts: Counter[str] = field(default_factory=Counter)  # by the names of a model's counters
    calls: list[CallRecord] = field(default_factory=list)
    failed: bool = False  # even if it was answered with 200, as a stream is
    _reserved_tokens: int = 0  # that it has not used yet

    @property
    def is_background(self) -> bool:
        return self.is_flex or self.client.limits.background

    def may_see(self, name: str, aliases: Sequence[str] = ()) -> bool:
        return self.is_admin or (self.is_known and self.client.may_use(name, aliases))

    def admitted(self) -> AbstractContextManager[None]:
        return nullcontext() if self.is_batch_line else self.client.admitted()

    @contextmanager
    def reserving(self, tokens: int) -> Iterator[None]:
        """Hold tokens of the client's limit until they are charged, or the work ends."""
        self._reserved_tokens += tokens
        self.client.tokens.reserved += tokens
        try:
            yield
        finally:
            self._release(tokens)

    def count(self, counter: str, amount: int) -> None:
        """Tokens are charged to the client's limit too."""
        self.counts[counter] += amount
        if counter in ("prompt_tokens", "generated_tokens"):
            self.client.tokens.charge(amount)
            self._release(amount)

    def _release(self, tokens: int) -> None:
        tokens = min(tokens, self._reserved_tokens)
        self._reserved_tokens -= tokens
        self.client.tokens.reserved -= tokens


CALLER: ContextVar[Caller] = ContextVar("caller")
CALLER_KEY = "fleetserve.caller"
"""In the ASGI scope of a request that the ingress sends itself: a `Caller` that needs no key."""


def current_caller() -> Caller:
    return CALLER.get(None) or Caller()
