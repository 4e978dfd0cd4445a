"""The runner's slots: which are empty, what the others hold, and which to give up next."""

from dataclasses import dataclass

from deployments.engine.prefix_cache import PrefixCache
from deployments.engine.sequence import Sequence


@dataclass(frozen=True)
class Fork:
    source: int
    target: int
    length: int


@dataclass(frozen=True)
class Free:
    slot: int


class Slots:
    def __init__(self, count: int, shares_cells: bool) -> None:
        self.count = count
        self.cache = PrefixCache()
        self.empty = list(range(count))[::-1]
        self.moves: list[Fork | Free] = []  # that the runner has yet to make, in order
        self._shares_cells = shares_cells
        self._expendable: dict[int, None] = {}  # idle slots of background work, the oldest first

    @property
    def idle_tokens(self) -> int:
        """What only idle slots hold."""
        return self.cache.tokens - self.cache.pinned_tokens

    def live_cache(self) -> tuple[int, int]:
        """The idle slots that live requests left, and at most how many tokens they keep."""
        slots = self.cache.idle.keys() - self._expendable.keys()
        return len(slots), min(self.idle_tokens, sum(map(self.cache.length, slots)))

    def next_victim(self) -> int:
        """The least recently used idle slot of background work, or else of any."""
        return next(iter(self._expendable or self.cache.idle))

    def can_spare(self, sequence: Sequence) -> bool:
        """Whether there is a slot for a snapshot. Background work evicts no live prefix for one."""
        return bool(self.empty or (self._expendable if sequence.background else self.cache.idle))

    def copy(self, source: int, sequence: Sequence, length: int) -> int:
        """An empty slot, given the first `length` tokens of the sequence from `source`."""
        slot = self.empty.pop()
        if length:
            self.moves.append(Fork(source, slot, length))
        if length and self._shares_cells:
            self.cache.share(source, slot, length)
        else:
            self.cache.open(slot, sequence.input.namespace if sequence.prefix_reuse else None)
            self.cache.extend(slot, sequence.prefill[:length])
        return slot

    def resume(self, slot: int, length: int) -> bool:
        """An idle slot runs again. Returns whether a live request had left it."""
        self.cache.resume(slot, length)
        was_live = slot not in self._expendable
        self._expendable.pop(slot, None)
        return was_live

    def touch(self, slot: int, by_background: bool) -> None:
        """An idle slot has been read, so it is evicted later."""
        is_expendable = by_background and slot in self._expendable
        self._expendable.pop(slot, None)
        self.release(slot, is_expendable)

    def release(self, slot: int, is_expendable: bool) -> None:
        """A slot becomes the most recently used of the idle ones."""
        self.cache.release(slot)
        if is_expendable:
            self._expendable[slot] = None

    def free(self, slot: int) -> None:
        self.cache.drop(slot)
        self._expendable.pop(slot, None)
        self.moves.append(Free(slot))
        self.empty.append(slot)
