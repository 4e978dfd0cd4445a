"""Decides what each forward step computes. It works on integers only and never sees a model.

A sequence lives in one of the runner's slots. When it finishes, the slot keeps its tokens as a
cached prefix until the room is needed. A prefix shared by two slots counts twice against the KV
budget, so the budget holds whether a runner forks by sharing or by copying.
"""

from collections import deque
from dataclasses import dataclass, field

from deployments.engine.interfaces import Chunk


@dataclass(eq=False)
class Sequence:
    tokens: list[int]  # the prompt, then the reply so far
    logits_from: int  # the first position whose logits are still wanted
    prefix_reuse: bool = True
    slot: int = -1
    computed: int = 0  # how many of the tokens the slot holds
    reused: int | None = None  # how many a cached prefix saved at the first admission
    draft: list[int] = field(default_factory=list)  # guesses at what follows, for the next step
    unconfirmed: list[int] = field(default_factory=list)  # the slot holds these after `computed`

    @property
    def pending(self) -> int:
        return len(self.tokens) - self.computed

    def append(self, token: int) -> bool:
        """Add a sampled token. Returns whether it was drafted, so that its logits are at hand."""
        self.tokens.append(token)
        if self.unconfirmed[:1] != [token]:
            return False
        del self.unconfirmed[0]
        self.computed = self.logits_from = len(self.tokens)
        return True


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


class Scheduler:
    """First come, first served: the oldest sequence is never preempted, so none starves."""

    def __init__(self, slots: int, kv_tokens: int, step_tokens: int, rewinds: bool) -> None:
        self.slots = slots
        self.kv_tokens = kv_tokens
        self.step_tokens = step_tokens
        self.rewinds = rewinds
        self.waiting: deque[Sequence] = deque()
        self.running: list[Sequence] = []  # oldest first
        self.cached: dict[int, list[int]] = {}  # by slot, least recently used first
        self.preempted = 0
        self._empty = list(range(slots))[::-1]
        self._moves: list[Fork | Free] = []

    @property
    def running_tokens(self) -> int:
        """Counts whole prompts, so an admitted sequence always has room to finish its prefill."""
        return sum(len(sequence.tokens) + len(sequence.draft) for sequence in self.running)

    @property
    def cached_tokens(self) -> int:
        return sum(map(len, self.cached.values()))

    def add(self, sequence: Sequence) -> None:
        self.waiting.append(sequence)

    def remove(self, sequence: Sequence, keep_prefix: bool = True) -> None:
        """Take out a finished or aborted sequence."""
        if sequence.slot < 0:
            self.waiting.remove(sequence)
            return
        self.running.remove(sequence)
        if keep_prefix and sequence.prefix_reuse and sequence.computed:
            self.cached[sequence.slot] = sequence.tokens[: sequence.computed] + sequence.unconfirmed
        else:
            self._free(sequence.slot)
        sequence.slot = -1

    def schedule(self) -> Step:
        """Give each decoding sequence its token, then spend a token budget on prefill."""
        drafted = sum(len(sequence.draft) for sequence in self.running)
        if self.running_tokens > self.kv_tokens or drafted > self.step_tokens // 2:
            for sequence in self.running:
                sequence.draft = []
        while self.running_tokens > self.kv_tokens:
            self._preempt(self.running[-1])
        self._evict(room_tokens=0)

        chunks = {seq: self._chunk(seq, 1) for seq in self.running if seq.pending == 1}
        # Prefill delays the next token of every stream, so it gets less while there are any.
        budget = max(1, self.step_tokens // 2) if chunks else self.step_tokens
        prefilling = deque(seq for seq in self.running if seq.pending > 1)
        while budget and (seq := prefilling.popleft() if prefilling else self._admit()):
            chunks[seq] = self._chunk(seq, budget)
            budget -= len(chunks[seq].tokens)

        moves, self._moves = self._moves, []
        return Step(moves, chunks)

    def advance(self, step: Step) -> None:
        """Record that the runner has computed the step."""
        for sequence, chunk in step.chunks.items():
            sequence.computed = chunk.start + len(chunk.tokens) - len(sequence.draft)
            sequence.unconfirmed, sequence.draft = sequence.draft, []
            sequence.logits_from = max(sequence.logits_from, sequence.computed)

    @staticmethod
    def _chunk(sequence: Sequence, most_tokens: int) -> Chunk:
        start = sequence.computed
        end = start + min(sequence.pending, most_tokens)
        num_logits = max(0, end - max(start, sequence.logits_from)) + len(sequence.draft)
        return Chunk(sequence.slot, start, sequence.tokens[start:end] + sequence.draft, num_logits)

    def _admit(self) -> Sequence | None:
        if not self.waiting or len(self.running) == self.slots:
            return None
        sequence = self.waiting[0]
        room = self.kv_tokens - self.running_tokens - len(sequence.tokens)
        if room < len(self.running):  # no token to spare: it would be preempted straight away
            return None

        donor, shared = self._longest_prefix(sequence) if sequence.prefix_reuse else (-1, 0)
        held = self.cached.pop(donor, None)
        last_slot = len(self.running) + 1 == self.slots
        if held and (2 * shared >= len(held) or last_slot or len(held) > room):
            sequence.slot = donor  # little is lost by writing over the rest, or there is no choice
            self._evict(len(sequence.tokens))
        else:
            if held:
                self.cached[donor] = held  # now the most recently used, so eviction spares it
            self._evict(len(sequence.tokens), need_slot=True)
            sequence.slot = self._empty.pop()
            if shared:
                self._moves.append(Fork(donor, sequence.slot, shared))

        sequence.computed = shared
        if sequence.reused is None:
            sequence.reused = shared
        self.running.append(self.waiting.popleft())
        return sequence

    def _longest_prefix(self, sequence: Sequence) -> tuple[int, int]:
        """The slot that holds most of the sequence's opening, and how much; (-1, 0) if none."""
        candidates = [(slot, held, len(held)) for slot, held in self.cached.items()]
        if self.rewinds:
            candidates += [(other.slot, other.tokens, other.computed) for other in self.running]
        best = (-1, 0)
        for slot, tokens, length in candidates:
            limit = min(length, sequence.logits_from)
            shared = next((i for i in range(limit) if tokens[i] != sequence.tokens[i]), limit)
            if shared > best[1] and (self.rewinds or shared == length):
                best = (slot, shared)
        return best

    def _evict(self, room_tokens: int, need_slot: bool = False) -> None:
        excess = self.running_tokens + self.cached_tokens + room_tokens - self.kv_tokens
        while excess > 0 or (need_slot and not self._empty):
            slot = next(iter(self.cached))
            excess -= len(self.cached.pop(slot))
            self._free(slot)

    def _preempt(self, sequence: Sequence) -> None:
        self.remove(sequence, keep_prefix=False)
        sequence.computed, sequence.unconfirmed = 0, []
        self.waiting.appendleft(sequence)
        self.preempted += 1

    def _free(self, slot: int) -> None:
        self._moves.append(Free(slot))
        self._empty.append(slot)
