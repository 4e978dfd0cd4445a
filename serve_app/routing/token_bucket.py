"""A client's limit for each minute: what it has used drains away, and what it holds does not."""

import time


class TokenBucket:
    def __init__(self) -> None:
        self.per_minute = 0  # 0 is no limit
        self.reserved = 0  # by this ingress's open requests
        self._reserved_elsewhere = 0
        self._used = 0.0
        self._unshared = 0
        self._drained_s = time.monotonic()

    @property
    def room(self) -> float:
        return self.per_minute - self._add(0) - self.reserved - self._reserved_elsewhere

    def charge(self, tokens: int) -> None:
        if self.per_minute:
            self._unshared += tokens
            self._add(tokens)

    def take_unshared(self) -> int:
        """What was charged since the other ingresses were last told."""
        tokens, self._unshared = self._unshared, 0
        return tokens

    def hear_of(self, used: int, reserved: int) -> None:
        """What the other ingresses have charged since the last time, and what they hold now."""
        self._reserved_elsewhere = reserved
        self._add(used)

    def _add(self, tokens: int) -> float:
        now_s = time.monotonic()
        drained = (now_s - self._drained_s) / 60 * self.per_minute
        self._used, self._drained_s = max(0, self._used - drained) + tokens, now_s
        return self._used
