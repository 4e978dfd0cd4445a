"""Counts a model's requests as they pass the ingress, for Prometheus and for the stats actor."""

import math
import time
from collections.abc import Callable
from functools import cache
from typing import Self

from ray.serve import metrics

from deployments.protocol.messages import Delta
from serve_app.telemetry.stats_actor import BOUNDARIES_S, Counts

COUNTERS = {
    "requests": "Calls to the model: one per reply, recording or set of texts",
    "errors": "Calls that were refused or failed",
    "resumes": "Calls that moved to another replica",
    "prompt_tokens": "Tokens read",
    "generated_tokens": "Tokens written",
    "audio_seconds": "Audio transcribed, with each recording rounded up to a second",
    "prefix_hit_tokens": "Prompt tokens found in the prefix cache",
    "cache_hits": "Replies from the response cache",
    "cache_misses": "Replies that the response cache lacked",
}
ROUTE_COUNTERS = {
    "requests": "Requests that named the route, by the model that answered",
    "errors": "Requests that ended in an error, whatever models they tried",
    "fallbacks": "Requests that another model than their first choice answered",
    **{
        name: COUNTERS[name]
        for name in ("prompt_tokens", "prefix_hit_tokens", "generated_tokens", "audio_seconds")
    },
}
HISTOGRAMS = {
    "queue_seconds": "Wait before the model starts on a request",
    "first_token_seconds": "Time to the first token or score",
    "token_seconds": "Mean time per later token of a reply",
}


@cache
def _instruments() -> tuple[dict[str, metrics.Counter], dict[str, metrics.Histogram]]:
    tags = ("model",)
    return (
        {
            name: metrics.Counter(f"fleetserve_{name}", text, tags)
            for name, text in COUNTERS.items()
        },
        {
            name: metrics.Histogram(f"fleetserve_{name}", text, BOUNDARIES_S, tags)
            for name, text in HISTOGRAMS.items()
        },
    )


class Meter:
    def __init__(self, model: str) -> None:
        self.open_calls = 0
        self.answered_s = -math.inf  # when it last counted a generated token
        self.model = model
        self._counts = Counts()

    @property
    def has_news(self) -> bool:
        return bool(self._counts.by_client)

    def add(self, name: str, amount: int = 1, client: str = "") -> None:
        self._counts.by_client[client, name] += amount

    def refused(self, client: str) -> None:
        self.add("requests", 1, client)
        self.add("errors", 1, client)

    def observe(self, name: str, seconds: float) -> None:
        self._counts.observations_s.setdefault(name, []).append(seconds)

    def take(self, in_flight: int) -> Counts:
        """All since the last call. Ray's metrics are fed here, to keep that off the token path."""
        counts, self._counts = self._counts, Counts()
        counts.in_flight = in_flight
        for (_, name), amount in counts.by_client.items():
            counts.totals[name] += amount
        counters, histograms = _instruments()
        for name, counter in counters.items():
            if counts.totals[name]:
                counter.inc(counts.totals[name], {"model": self.model})
        for name, observations_s in counts.observations_s.items():
            for seconds in observations_s:
                histograms[name].observe(seconds, {"model": self.model})
        return counts


class Timing:
    """Counts and times one call. `count` is told of all that it adds to a counter."""

    def __init__(
        self, meter: Meter, client: str, count: Callable[[str, int], None], background: bool
    ) -> None:
        self._background = background
        self._meter = meter
        self._client = client
        self._count = count
        self._started_s = time.monotonic()
        self._prompt_is_counted = False
        self._generated_tokens = 0

    def __enter__(self) -> Self:
        self._add("requests")
        self._meter.open_calls += 1
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if isinstance(error, Exception):  # a client that hangs up is no error, and raises none
            self._add("errors")
        self._meter.open_calls -= 1
        self._add("busy_us", round(1e6 * self.elapsed_s))

    @property
    def elapsed_s(self) -> float:
        return time.monotonic() - self._started_s

    def scored(self, tokens: int) -> None:
        self._count_prompt(tokens)
        self._observe("first_token_seconds", self.elapsed_s)

    def abandoned(self, tokens: int) -> None:
        """A replica had begun on these texts."""
        self._count_prompt(tokens)

    def transcribed(self, audio_s: int, tokens: int) -> None:
        """One more window of a recording."""
        self._add("audio_seconds", audio_s)
        self._add("generated_tokens", tokens)
        if not self._prompt_is_counted:
            self.scored(0)

    def saw(self, delta: Delta) -> None:
        """A reply that starts again on another replica counts each of its tokens once."""
        tokens = max(0, delta.completion_tokens - self._generated_tokens)
        self._generated_tokens += tokens
        self._add("generated_tokens", tokens)
        if tokens:
            self._meter.answered_s = time.monotonic()
        if not self._prompt_is_counted and delta.prompt_tokens:
            self._count_prompt(delta.prompt_tokens)
        if delta.opening and delta.opening.from_cache is not None:
            self._add("cache_hits" if delta.opening.from_cache else "cache_misses")
        if tokens and tokens == delta.completion_tokens:  # the first tokens
            # All before the engine's own work is waiting: in Ray's queue, then in the engine's.
            self._observe("queue_seconds", max(0, self.elapsed_s - delta.compute_s))
            self._observe("first_token_seconds", max(0, self.elapsed_s - delta.decode_s))
            self._add("prefix_hit_tokens", delta.cached_tokens)
        if delta.finish_reason and delta.decode_s and delta.completion_tokens > 1:
            self._observe("token_seconds", delta.decode_s / (delta.completion_tokens - 1))

    def _count_prompt(self, tokens: int) -> None:
        self._prompt_is_counted = True
        self._add("prompt_tokens", tokens)

    def _observe(self, name: str, seconds: float) -> None:
        if not self._background:  # which waits on purpose
            self._meter.observe(name, seconds)

    def _add(self, name: str, amount: int = 1) -> None:
        self._meter.add(name, amount, self._client)
        self._count(name, amount)
