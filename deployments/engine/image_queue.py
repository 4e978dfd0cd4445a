"""Sequences that wait for their images, and the cache of the images that have been encoded.

A sequence comes here when it could run, and lacks the vectors of an image beyond its cached
prefix. One image is encoded at a time, in slices, and the clients take turns image by image. A live
sequence waits for no background one: it stops that one's encoding, and has room apart from it.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable
from concurrent.futures import Future
from typing import TYPE_CHECKING, Any

from cachetools import LRUCache

from deployments.engine.sequence import FairQueue, Sequence
from deployments.engine.sequence_input import Embedded, Encoding

if TYPE_CHECKING:
    from torch import Tensor


class ImageQueue:
    def __init__(self, requeue: Callable[[Sequence], None]) -> None:
        """`requeue` takes a sequence back."""
        self._requeue = requeue
        self.set_limits(0, 0)
        self._queue = FairQueue()
        self._starts: dict[Sequence, int] = {}  # of those in the queue: their cached prefix
        self._reserved: dict[Sequence, int] = {}  # tokens, until the prompt has been read
        self._current: tuple[bytes, Encoding] | None = None

    def set_limits(self, cache_bytes: int, held_tokens: int) -> None:
        """`held_tokens` bounds the vectors that wait to be read, unless one sequence has more."""
        self._cache = LRUCache[bytes, "Tensor"](cache_bytes, lambda vectors: vectors.nbytes)
        self._held_tokens = held_tokens

    def __len__(self) -> int:
        return len(self._starts)

    def __contains__(self, sequence: Sequence) -> bool:
        return sequence in self._starts

    @property
    def live(self) -> int:
        return self._queue.live

    def supply(self, sequence: Sequence, start: int) -> bool:
        """Give it the vectors that it needs from `start` on. False if some are yet to be made."""
        lacking = _lacking(sequence, start)
        found = {each.digest: self._cache[each.digest] for each in lacking if self._has(each)}
        is_complete = all(each.digest in found for each in lacking)
        if is_complete or sequence in self._reserved:
            sequence.input.vectors.update(found)
        return is_complete

    def add(self, sequence: Sequence, start: int) -> None:
        self._starts[sequence] = start
        self._queue.append(sequence)
        if not sequence.background and all(s.background for s in self.waiting_for_current()):
            self._current = None

    def remove(self, sequence: Sequence) -> None:
        """It has ended, or is preempted. An encoding that nobody waits for stops."""
        sequence.input.vectors.clear()
        self._reserved.pop(sequence, None)
        if self._starts.pop(sequence, None) is not None:
            self._queue.remove(sequence)
        if self._current and sequence.input.embedded and not self.waiting_for_current():
            self._current = None

    def release_read(self, sequences: Iterable[Sequence]) -> None:
        for each in sequences:
            if (images := each.input.embedded) and each.computed >= images[-1].end:
                each.input.vectors.clear()
                self._reserved.pop(each, None)

    def waiting_for_current(self) -> list[Sequence]:
        digest = self._current and self._current[0]
        lacking = ((each, _lacking(each, start)) for each, start in self._starts.items())
        return [each for each, images in lacking if any(i.digest == digest for i in images)]

    def advance(self) -> Future[Any] | None:
        """Do a slice of work. Returns what the next one waits for. Raises what an image does."""
        if not (current := self._current or self._start_next()):
            return None
        digest, encoding = current
        try:
            return next(encoding)
        except StopIteration as done:
            self._deliver(digest, done.value)
            return None

    def clear_cache(self) -> None:
        self._cache.clear()

    def _has(self, image: Embedded) -> bool:
        return image.digest in self._cache

    def _start_next(self) -> tuple[bytes, Encoding] | None:
        sequence = self._queue.peek(())
        tokens = sum(each.tokens for each in sequence.input.embedded)
        rivals = {s: n for s, n in self._reserved.items() if s.background <= sequence.background}
        if not rivals or sum(rivals.values()) + tokens <= self._held_tokens:
            self._reserved[sequence] = tokens
        elif begun := [each for each in rivals if each in self._starts]:
            sequence = sequence if sequence in begun else begun[0]
        else:
            return None
        if not self._requeue_if_supplied(sequence):
            image = _lacking(sequence, self._starts[sequence])[0]
            self._current = image.digest, image.encode()
            self._queue.end_turn(sequence)
        return self._current

    def _deliver(self, digest: bytes, vectors: Tensor) -> None:
        waiting, self._current = self.waiting_for_current(), None
        if vectors.nbytes <= self._cache.maxsize:
            self._cache[digest] = vectors
        for sequence in reversed(waiting):
            is_last = all(i.digest == digest for i in _lacking(sequence, self._starts[sequence]))
            if is_last or sequence in self._reserved:
                sequence.input.vectors[digest] = vectors
            self._requeue_if_supplied(sequence)

    def _requeue_if_supplied(self, sequence: Sequence) -> bool:
        if is_supplied := self.supply(sequence, self._starts[sequence]):
            del self._starts[sequence]
            self._queue.remove(sequence)
            self._requeue(sequence)
        return is_supplied


def _lacking(sequence: Sequence, start: int) -> list[Embedded]:
    given = sequence.input
    return [i for i in given.embedded if i.end > start and i.digest not in given.vectors]
