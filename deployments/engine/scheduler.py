"""Decides what each forward step computes. It works on integers only and never sees a model.

A running sequence lives in one of the runner's slots. When it ends, the slot stays in the prefix
cache until the room is needed. Admission reserves KV for a whole prompt, so a prefill always ends.
The oldest running sequence advances in every step and is never preempted, so none starves.
"""

from dataclasses import dataclass, field
from typing import Self

from deployments.engine.image_queue import ImageQueue
from deployments.engine.interfaces import Chunk, Runner
from deployments.engine.prefix_cache import Match, PrefixCache, common_length
from deployments.engine.sequence import FairQueue, Sequence

__all__ = ["Fork", "Free", "Scheduler", "Sequence", "Step"]

_FEW_TOKENS = 16  # a saving of no more is worth neither a wait nor a snapshot
# A conversation's next turn often renders the generation prompt differently, so the state that it
# can continue from lies a little before the end of this turn's prompt.
_SNAPSHOT_MARGIN = 16
_OLDEST_DIVISOR = 4  # the oldest prefill gets at least one part in this many of the budget
_LOGITS_DIVISOR = 4  # prompt logprobs get this part of a step: they hold a few copies of their rows


@dataclass(frozen=True)
class Fork:
    source: int
    target: int
    length: int


@dataclass(frozen=True)
class Free:
    slot: int


@dataclass
class Step:
    moves: list[Fork | Free] = field(default_factory=list)  # in order, before the forward pass
    chunks: dict[Sequence, Chunk] = field(default_factory=dict)


@dataclass
class Scheduler:
    max_running: int
    kv_tokens: int
    step_tokens: int
    rewinds: bool  # this and the rest are the Runner's
    cache_slots: int = 0
    shares_cells: bool = False
    snapshots: bool = False

    def __post_init__(self) -> None:
        self.waiting = FairQueue()
        self.images = ImageQueue(self.waiting.appendleft)
        self.running: list[Sequence] = []  # in the order of admission
        self.cache = PrefixCache()
        self.preempted = 0
        self._empty = list(range(self.max_running + self.cache_slots))[::-1]
        self._moves: list[Fork | Free] = []
        self._rewound: list[Sequence] = []  # their slots hold more, until their next chunk

    @classmethod
    def for_runner(cls, runner: Runner, max_running: int, kv_tokens: int, step_tokens: int) -> Self:
        abilities = runner.rewinds, runner.cache_slots, runner.shares_cells, runner.snapshots
        return cls(max_running, kv_tokens, step_tokens, *abilities)

    @property
    def running_tokens(self) -> int:
        """What the running sequences hold or have reserved. A shared token counts once."""
        own = sum(len(each.tokens) + len(each.draft) - each.indexed for each in self.running)
        return self.cache.pinned_tokens + own

    @property
    def cached_tokens(self) -> int:
        """What only idle slots hold."""
        return self.cache.tokens - self.cache.pinned_tokens

    def add(self, sequence: Sequence) -> None:
        self.waiting.append(sequence)

    def remove(self, sequence: Sequence, keep_prefix: bool = True) -> None:
        """Take out a finished or aborted sequence."""
        if sequence not in self.images:
            (self.running if sequence in self.running else self.waiting).remove(sequence)
        self.images.remove(sequence)
        if sequence.slot < 0:
            return
        if keep_prefix and sequence.prefix_reuse and sequence.computed:
            held = sequence.tokens[: sequence.computed] + sequence.unconfirmed
            self.cache.extend(sequence.slot, sequence.input.cache_keys(held)[sequence.indexed :])
            self.cache.release(sequence.slot)
        else:
            self._free(sequence.slot)
        sequence.slot = -1

    def schedule(self) -> Step:
        """Give each decoding sequence its token, then divide a token budget among the prefills."""
        self._fit()
        for follower in [each for each in self.running if each.leader]:
            self._check_leader(follower)
        self._fit()  # a follower whose leader has gone needs more than it reserved
        while len(self.running) < self.max_running and self.waiting and self._admit():
            pass
        self._evict()

        started = [each for each in self.running if each.slot >= 0]
        sizes = {each: 1 for each in started if each.pending == 1}
        if prefilling := [each for each in started if each.pending > 1]:
            # Prefill delays the next token of every stream, so it gets less while there are any.
            budget = max(1, self.step_tokens // 2) if sizes else self.step_tokens
            sizes |= self._divide_prefill(prefilling, budget)
        step = Step(self._moves, {each: _chunk(each, size) for each, size in sizes.items() if size})
        self._moves, self._rewound = [], []
        return step

    def advance(self, step: Step) -> None:
        """Record that the runner has computed the step."""
        for sequence, chunk in step.chunks.items():
            end = sequence.computed = chunk.start + len(chunk.tokens) - len(sequence.draft)
            sequence.unconfirmed, sequence.draft = sequence.draft, []
            sequence.logits_from = max(sequence.logits_from, end)
            if end <= len(sequence.prefill):
                self.cache.extend(sequence.slot, sequence.prefill[sequence.indexed : end])
                sequence.indexed = end
                if end in sequence.snapshot_at:
                    self._snapshot(sequence)
        self.images.release_read(step.chunks)

    def discard(self, step: Step) -> None:
        """After a failed step and the removal of its sequences: empty every slot that it moved."""
        moved = {move.target if isinstance(move, Fork) else move.slot for move in step.moves}
        self._moves += [Free(slot) for slot in moved.intersection(self._empty)]
        for slot in moved.intersection(self.cache.idle):
            self._free(slot)
        for sequence in [each for each in reversed(self.running) if each.slot in moved]:
            self._requeue(sequence)

    def clear_cache(self) -> None:
        """Empty every idle slot, through the moves of the next step."""
        for slot in list(self.cache.idle):
            self._free(slot)
        self.images.clear_cache()

    def _fit(self) -> None:
        """Give up drafts, and then the newest sequences, until the rest fit the KV budget."""
        drafted = sum(len(sequence.draft) for sequence in self.running)
        if drafted > self.step_tokens // 2 or (drafted and self.running_tokens > self.kv_tokens):
            for sequence in self.running:
                sequence.draft = []
        while self.running_tokens > self.kv_tokens:
            self._requeue(self.running[-1])
            self.preempted += 1

    def _admit(self) -> bool:
        sequence = self.waiting.peek(self.running)
        match, leader, length = self._find_prefix(sequence, self.running)
        if not self.images.supply(sequence, length if leader else match.length):
            self.waiting.remove(sequence)
            self.images.add(sequence, match.length)
            return True
        shared = (length if leader else match.pinned) if self.shares_cells else 0
        room = self.kv_tokens - self.running_tokens - len(sequence.tokens) + shared
        if room < len(self.running):  # no token to spare: it would be preempted straight away
            return False
        self.waiting.remove(sequence)
        self.running.append(sequence)
        self._place(sequence, match, leader, length)
        return True

    def _check_leader(self, follower: Sequence) -> None:
        leader = follower.leader
        assert leader
        if leader.slot < 0 or leader.computed >= follower.leader_length:
            older = self.running[: self.running.index(follower)]
            match, leader, length = self._find_prefix(follower, older)
            if self.images.supply(follower, length if leader else match.length):
                self._place(follower, match, leader, length)
            else:  # it had counted on its leader to read an image
                self._requeue(follower)

    def _find_prefix(
        self, sequence: Sequence, older: list[Sequence]
    ) -> tuple[Match, Sequence | None, int]:
        """The best cached prefix; and who is still computing a longer one, with its length."""
        if not sequence.prefix_reuse:
            return Match(), None, 0
        wanted, namespace = sequence.prefill[: sequence.logits_from], sequence.input.namespace
        match = self.cache.match(namespace, wanted, whole_only=not self.rewinds)
        leader, length = None, match.length + _FEW_TOKENS
        for other in older if self.rewinds or self.snapshots else ():
            prefilling = other.slot >= 0 and other.computed < len(other.prefill)
            if prefilling and other.prefix_reuse and other.input.namespace == namespace:
                common = common_length(other.prefill, wanted)
                if common > max(length, other.computed):
                    leader, length = other, common
        return match, leader, length

    def _place(self, sequence: Sequence, match: Match, leader: Sequence | None, at: int) -> None:
        """Have an admitted sequence wait until its leader is `at` a length, or give it a slot."""
        sequence.leader, sequence.leader_length = leader, at
        sequence.indexed = (at if leader else match.length) if self.shares_cells else 0
        if leader:
            if self.snapshots:
                leader.snapshot_at.add(at)
            return
        # A snapshot at which prompts branch is read again. An end-of-turn snapshot is read once.
        if self.snapshots and match.whole and match.common == match.length:
            self.cache.release(match.slot)
        if (match.whole and not self.snapshots) or not self._evict(slots=1, source=match.slot):
            sequence.slot = match.slot
            self.cache.resume(match.slot, match.length)
            self._rewound += [] if match.whole else [sequence]
        else:
            sequence.slot = self._copy(match.slot, sequence, match.length)
        sequence.computed = sequence.indexed = match.length
        if sequence.reused is None:
            sequence.reused = match.length
        if self.snapshots and sequence.prefix_reuse:
            lengths = match.common, len(sequence.prefill) - _SNAPSHOT_MARGIN
            sequence.snapshot_at = {each for each in lengths if each > match.length + _FEW_TOKENS}

    def _copy(self, source: int, sequence: Sequence, length: int) -> int:
        """An empty slot, given the first `length` tokens of the sequence from `source`."""
        slot = self._empty.pop()
        if length:
            self._moves.append(Fork(source, slot, length))
        if length and self.shares_cells:
            self.cache.share(source, slot, length)
        else:
            self.cache.open(slot, sequence.input.namespace if sequence.prefix_reuse else None)
            self.cache.extend(slot, sequence.prefill[:length])
        return slot

    def _snapshot(self, sequence: Sequence) -> None:
        cost = 0 if self.shares_cells else sequence.computed
        if (self._empty or self.cache.idle) and self.running_tokens + cost <= self.kv_tokens:
            self._evict(cost, slots=1)
            self.cache.release(self._copy(sequence.slot, sequence, sequence.computed))

    def _divide_prefill(self, prefilling: list[Sequence], budget: int) -> dict[Sequence, int]:
        """A fixed part for the oldest; the rest goes to the shortest remaining prefill first."""
        remaining = {sequence: sequence.pending for sequence in prefilling}
        for follower in self.running:
            if (leader := follower.leader) in remaining:  # it takes on its followers' priority
                remaining[leader] = min(remaining[leader], len(follower.tokens) - leader.computed)
        sizes = {sequence: int(sequence in self._rewound) for sequence in prefilling}
        turns = [(prefilling[0], max(1, budget // _OLDEST_DIVISOR))]
        turns += [(each, budget) for each in sorted(prefilling, key=remaining.__getitem__)]
        logit_rows, whole_budget = max(1, self.step_tokens // _LOGITS_DIVISOR), budget
        for sequence, most in turns:
            stops = (at - sequence.computed for at in sequence.snapshot_at)
            wanted = min((each for each in stops if each > 0), default=sequence.pending)
            granted = min(wanted - sizes[sequence], most, budget)
            if sequence.logits_from < len(sequence.tokens) - 1:
                granted = min(granted, logit_rows)
                logit_rows -= granted
            at = sequence.computed + sizes[sequence]
            if run := sequence.input.whole_run_at(at + granted):
                # The first to be served takes it whole, even beyond the budget. Others stop short.
                granted = (run.stop if budget == whole_budget else run.start) - at
            sizes[sequence] += granted
            budget = max(0, budget - granted)
        return sizes

    def _evict(self, tokens: int = 0, slots: int = 0, source: int = -1) -> bool:
        """Free the least recently used slots. False if the next victim is the fork's source."""
        room = self.kv_tokens - self.running_tokens - tokens
        while self.cache.idle and (self.cached_tokens > room or len(self._empty) < slots):
            if (slot := next(iter(self.cache.idle))) == source:
                return False
            self._free(slot)
        return True

    def _requeue(self, sequence: Sequence) -> None:
        self.remove(sequence, keep_prefix=False)
        sequence.reset()
        self.waiting.appendleft(sequence)

    def _free(self, slot: int) -> None:
        self.cache.drop(slot)
        self._moves.append(Free(slot))
        self._empty.append(slot)


def _chunk(sequence: Sequence, size: int) -> Chunk:
    start, end = sequence.computed, sequence.computed + size
    num_logits = max(0, end - max(start, sequence.logits_from)) + len(sequence.draft)
    tokens = sequence.tokens[start:end] + sequence.draft
    return Chunk(sequence.slot, start, tokens, num_logits, sequence.input)
