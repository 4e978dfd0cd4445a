"""Counts a model's requests as they pass the ingress, for Prometheus and for the stats actor."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache

from ray.serve import metrics

from deployments.protocol import Delta
from serve_app.telemetry.stats_actor import Counts

_COUNTERS = {
    "requests": "Calls to the model: one per reply or set of pairs",
    "errors": "Calls that were refused or failed",
    "resumes": "Calls that moved to another replica",
    "prompt_tokens": "Tokens read",
    "generated_tokens": "Tokens written",
    "prefix_hit_tokens": "Prompt tokens found in the prefix cache",
    "cache_hits": "Replies from the response cache",
    "cache_misses": "Replies that the response cache lacked",
}
_HISTOGRAMS = {
    "queue_seconds": "Wait before the model starts on a request",
    "first_token_seconds": "Time to the first token or score",
    "token_seconds": "Mean time per later token of a reply",
}
_BOUNDARIES_S = [0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 300]


@cache
def _instruments() -> tuple[dict[str, metrics.Counter], dict[str, metrics.Histogram]]:
    tags = ("model",)
    return (
        {
            name: metrics.Counter(f"fleetserve_{name}", text, tags)
            for name, text in _COUNTERS.items()
        },
        {
            name: metrics.Histogram(f"fleetserve_{name}", text, _BOUNDARIES_S, tags)
            for name, text in _HISTOGRAMS.items()
        },
    )


class Meter:
    def __init__(self, model: str) -> None:
        self._model = model
        self._counts = Counts()

    def add(self, name: str, amount: int = 1) -> None:
        self._counts.totals[name] += amount

    def observe(self, name: str, seconds: float) -> None:
        _instruments()[1][name].observe(seconds, {"model": self._model})
        if name == "first_token_seconds":
            self._counts.latencies_s.append(seconds)

    def take(self, in_flight: int) -> Counts:
        """All since the last call. Counters are exported here, to keep that off the token path."""
        counts, self._counts = self._counts, Counts()
        counts.in_flight = in_flight
        for name, counter in _instruments()[0].items():
            if counts.totals[name]:
                counter.inc(counts.totals[name], {"model": self._model})
        return counts

    @contextmanager
    def timing(self) -> Iterator["Timing"]:
        self.add("requests")
        timing = Timing(self)
        try:
            yield timing
        except Exception:  # a client that hangs up is no error, and raises no Exception
            self.add("errors")
            raise
        finally:
            self.add("busy_us", round(1e6 * timing.elapsed_s))


class Timing:
    """The clock of one call."""

    def __init__(self, meter: Meter) -> None:
        self._meter = meter
        self._started_s = time.monotonic()

    @property
    def elapsed_s(self) -> float:
        return time.monotonic() - self._started_s

    def scored(self, tokens: int) -> None:
        self._meter.add("prompt_tokens", tokens)
        self._meter.observe("first_token_seconds", self.elapsed_s)

    def saw(self, delta: Delta) -> None:
        meter = self._meter
        meter.add("generated_tokens", len(delta.token_ids))
        if delta.opening and delta.opening.from_cache is not None:
            meter.add("cache_hits" if delta.opening.from_cache else "cache_misses")
        if delta.token_ids and len(delta.token_ids) == delta.completion_tokens:  # the first tokens
            # All before the engine's own work is waiting: in Ray's queue, then in the engine's.
            meter.observe("queue_seconds", max(0, self.elapsed_s - delta.compute_s))
            meter.observe("first_token_seconds", max(0, self.elapsed_s - delta.decode_s))
            meter.add("prompt_tokens", delta.prompt_tokens)
            meter.add("prefix_hit_tokens", delta.cached_tokens)
        if delta.finish_reason and delta.decode_s and delta.completion_tokens > 1:
            meter.observe("token_seconds", delta.decode_s / (delta.completion_tokens - 1))
