"""Decides what each forward step computes. It works on integers only and never sees a model.

A running sequence lives in one of the runner's slots. When it ends, the slot stays in the prefix
cache until the room is needed. Admission reserves KV for a whole prompt, so a prefill always ends.
The oldest live sequence advances in every step and is never preempted, so none starves.

Background sequences come after all live ones, in the queue and among those that run. A live one
that needs their slots or KV takes them in the same step, and it never waits for one's prefix.
"""

import math
from bisect import insort
from dataclasses import dataclass, field
from typing import Self

from deployments.engine.chunking import Chunking
from deployments.engine.image_queue import ImageQueue
from deployments.engine.interfaces import Chunk, Runner
from deployments.engine.prefix_cache import Match, common_length
from deployments.engine.sequence import FairQueue, Sequence
from deployments.engine.slots import Fork, Free, Slots

_FEW_TOKENS = 16  # a saving of no more is worth neither a wait nor a snapshot
# A conversation's next turn often renders the generation prompt differently, so the state that it
# can continue from lies a little before the end of this turn's prompt.
_SNAPSHOT_MARGIN = 16
_LIVE_CACHE_DIVISOR = 2  # background work leaves this part of the KV and slots to live prefixes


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
        self.running: list[Sequence] = []  # live, then background; each in the order of admission
        self.slots = Slots(self.max_running + self.cache_slots, self.shares_cells)
        self.cache = self.slots.cache
        self.preempted = 0
        self.spares_live_cache = True  # if not, background work may evict all of it
        self._rewound: list[Sequence] = []  # their slots hold more, until their next chunk

    @classmethod
    def for_runner(cls, runner: Runner, max_running: int, kv_tokens: int, step_tokens: int) -> Self:
        abilities = runner.rewinds, runner.cache_slots, runner.shares_cells, runner.snapshots
        return cls(max_running, kv_tokens, step_tokens, *abilities)

    @property
    def running_tokens(self) -> int:
        """What the running sequences hold or have reserved. A shared token counts once."""
        return self.cache.pinned_tokens + sum(each.own_tokens for each in self.running)

    @property
    def cached_tokens(self) -> int:
        return self.slots.idle_tokens

    def live_rows(self) -> int | None:
        """Those of the next step, as the Pacer takes them."""
        if self.waiting.live or self.images.live:
            return 0
        live = [each for each in self.running if not each.background]
        if any(each.pending > 1 or each.slot < 0 for each in live):
            return 0
        return sum(each.pending + len(each.draft) for each in live) if live else None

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
            self.slots.release(sequence.slot, sequence.background and not sequence.has_live_slot)
        else:
            self.slots.free(sequence.slot)
        sequence.slot = -1

    def schedule(self, background_tokens: float = math.inf) -> Step:
        """Background sequences get at most so many tokens, but for one each after a rewind."""
        self._fit()
        for follower in [each for each in self.running if each.leader]:
            self._check_leader(follower)
        self._fit()  # a follower whose leader has gone needs more than it reserved
        while self.waiting and self._admit(background_tokens):
            pass
        self._evict()
        chunks = Chunking(self.running, self._rewound, self.step_tokens).chunks(background_tokens)
        step = Step(self.slots.moves, chunks)
        self.slots.moves, self._rewound = [], []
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

    def retract(self, step: Step) -> None:
        """Record that the step was interrupted, and each of its slots cut where its chunk began."""
        for sequence in step.chunks:
            sequence.unconfirmed, sequence.draft = [], []

    def discard(self, step: Step) -> None:
        """After a failed step and the removal of its sequences: empty every slot that it moved."""
        moved = {move.target if isinstance(move, Fork) else move.slot for move in step.moves}
        self.slots.moves += [Free(slot) for slot in moved.intersection(self.slots.empty)]
        for slot in moved.intersection(self.cache.idle):
            self.slots.free(slot)
        for sequence in [each for each in reversed(self.running) if each.slot in moved]:
            self._requeue(sequence)

    def clear_cache(self) -> None:
        """Empty every idle slot, through the moves of the next step."""
        for slot in list(self.cache.idle):
            self.slots.free(slot)
        self.images.clear_cache()

    def _fit(self) -> None:
        """Give up drafts, then background work, then the newest sequences, until the rest fit."""
        if sum(len(sequence.draft) for sequence in self.running) > self.step_tokens // 2:
            self._drop_drafts()
        while self.running_tokens > self._limits(self.running[:-1])[1]:
            if not self._drop_drafts():
                self._preempt()

    def _drop_drafts(self) -> bool:
        drafting = [sequence for sequence in self.running if sequence.draft]
        for sequence in drafting:
            sequence.draft = []
        return bool(drafting)

    def _limits(self, earlier: list[Sequence]) -> tuple[int, int]:
        """The slots and KV that these and one more may fill.

        Background sequences leave room for live prefixes, but one of them can always run.
        """
        if not (earlier and earlier[-1].background and self.spares_live_cache):
            return self.max_running, self.kv_tokens
        slots, tokens = self.slots.live_cache()
        free_slots = self.slots.count - min(slots, self.slots.count // _LIVE_CACHE_DIVISOR)
        free_tokens = self.kv_tokens - min(tokens, self.kv_tokens // _LIVE_CACHE_DIVISOR)
        return min(self.max_running, free_slots), free_tokens

    def _admit(self, background_tokens: float) -> bool:
        """Start the next in the queue, or make way for it. False if there is no more to be done."""
        sequence = self.waiting.peek(self.running)
        most_running, most_tokens = self.max_running, self.kv_tokens
        if sequence.background:
            if sum(each.pending for each in self.running if each.background) >= background_tokens:
                return False
            most_running, most_tokens = self._limits(self.running)
        if len(self.running) >= most_running:
            return self._make_way_for(sequence)
        match, leader, length = self._find_prefix(sequence, self.running)
        if not self.images.supply(sequence, length if leader else match.length):
            self.waiting.remove(sequence)
            self.images.add(sequence, match.length)
            return True
        shared = (length if leader else match.pinned) if self.shares_cells else 0
        room = most_tokens - self.running_tokens - len(sequence.tokens) + shared
        if room < len(self.running):  # no token to spare: it would be preempted straight away
            return self._make_way_for(sequence)
        self.waiting.remove(sequence)
        insort(self.running, sequence, key=lambda each: each.background)
        self._place(sequence, match, leader, length)
        return True

    def _make_way_for(self, sequence: Sequence) -> bool:
        if sequence.background or not (self.running and self.running[-1].background):
            return False
        self._preempt()
        return True

    def _preempt(self) -> None:
        """The last that runs. Background work stays cached for as long as there is room."""
        sequence = self.running[-1]
        self._requeue(sequence, keep_prefix=sequence.background and sequence not in self._rewound)
        self.preempted += 1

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
            may_lead = prefilling and other.background <= sequence.background
            if may_lead and other.prefix_reuse and other.input.namespace == namespace:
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
            self.slots.touch(match.slot, sequence.background)
        if (match.whole and not self.snapshots) or not self._evict(slots=1, source=match.slot):
            sequence.slot = match.slot
            sequence.has_live_slot = self.slots.resume(match.slot, match.length) and match.whole
            self._rewound += [] if match.whole else [sequence]
        else:
            sequence.slot = self.slots.copy(match.slot, sequence, match.length)
        sequence.computed = sequence.indexed = match.length
        if sequence.reused is None:
            sequence.reused = match.length
        if self.snapshots and sequence.prefix_reuse:
            lengths = match.common, len(sequence.prefill) - _SNAPSHOT_MARGIN
            sequence.snapshot_at = {each for each in lengths if each > match.length + _FEW_TOKENS}

    def _snapshot(self, sequence: Sequence) -> None:
        cost = 0 if self.shares_cells else sequence.computed
        if self.slots.can_spare(sequence) and self.running_tokens + cost <= self.kv_tokens:
            self._evict(cost, slots=1)
            copy = self.slots.copy(sequence.slot, sequence, sequence.computed)
            self.slots.release(copy, sequence.background)

    def _evict(self, tokens: int = 0, slots: int = 0, source: int = -1) -> bool:
        """Free idle slots until there is room. False if the next victim is the fork's source."""
        room = self.kv_tokens - self.running_tokens - tokens
        while self.cache.idle and (self.cached_tokens > room or len(self.slots.empty) < slots):
            if (slot := self.slots.next_victim()) == source:
                return False
            self.slots.free(slot)
        return True

    def _requeue(self, sequence: Sequence, keep_prefix: bool = False) -> None:
        self.remove(sequence, keep_prefix)
        sequence.reset()
        self.waiting.appendleft(sequence)
