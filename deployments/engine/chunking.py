"""Divides a step's tokens among the running sequences: live ones, then background ones."""

from collections.abc import Collection
from dataclasses import dataclass

from deployments.engine.interfaces import Chunk
from deployments.engine.sequence import Sequence

_OLDEST_DIVISOR = 4  # the oldest prefill gets at least one part in this many of the budget
_LOGITS_DIVISOR = 4  # prompt logprobs get this part of a step: they hold a few copies of their rows

Sizes = dict[Sequence, int]


@dataclass
class Chunking:
    """Of one step."""

    running: list[Sequence]
    rewound: Collection[Sequence]  # each needs a chunk, which discards the rest of its slot
    step_tokens: int

    def __post_init__(self) -> None:
        self._logit_rows = max(1, self.step_tokens // _LOGITS_DIVISOR)

    def chunks(self, background_tokens: float) -> dict[Sequence, Chunk]:
        started = [each for each in self.running if each.slot >= 0]
        sizes = self._live_sizes([each for each in started if not each.background])
        if background := [each for each in started if each.background]:
            sizes |= self._background_sizes(background, background_tokens, sizes)
        return {each: _chunk(each, size) for each, size in sizes.items() if size}

    def _live_sizes(self, live: list[Sequence]) -> Sizes:
        sizes = {each: 1 for each in live if each.pending == 1}
        # Prefill delays the next token of every stream, so it gets less while there are any.
        budget = max(1, self.step_tokens // 2) if sizes else self.step_tokens
        return sizes | self._prefill_sizes(live, budget, may_overrun=True)

    def _background_sizes(self, background: list[Sequence], allowance: float, live: Sizes) -> Sizes:
        """The oldest go first. Nobody minds their pauses, so their prefill may fill the step."""
        sizes = {}
        for each in background:
            if each.pending == 1 and (allowance > 0 or each in self.rewound):
                sizes[each] = 1
                allowance -= 1 + len(each.draft)
        taken = sum(size - 1 + len(each.draft) for each, size in (live | sizes).items())
        budget = int(max(0, min(allowance, self.step_tokens - taken)))
        return sizes | self._prefill_sizes(background, budget, may_overrun=not live and budget > 0)

    def _prefill_sizes(self, sequences: list[Sequence], budget: int, may_overrun: bool) -> Sizes:
        """A fixed part for the oldest; the rest goes to the shortest remaining prefill first."""
        remaining = {each: each.pending for each in sequences if each.pending > 1}
        if not remaining:
            return {}
        for follower in self.running:
            leader = follower.leader
            if leader in remaining and leader.background == follower.background:
                # It takes on its followers' priority.
                remaining[leader] = min(remaining[leader], len(follower.tokens) - leader.computed)
        sizes = {each: int(each in self.rewound) for each in remaining}
        turns = [(next(iter(remaining)), max(1, budget // _OLDEST_DIVISOR))]
        turns += [(each, budget) for each in sorted(remaining, key=remaining.__getitem__)]
        whole_budget = budget
        for sequence, most in turns:
            stops = (at - sequence.computed for at in sequence.snapshot_at)
            wanted = min((each for each in stops if each > 0), default=sequence.pending)
            granted = min(wanted - sizes[sequence], most, budget)
            if sequence.logits_from < len(sequence.tokens) - 1:
                granted = min(granted, self._logit_rows)
                self._logit_rows -= granted
            at = sequence.computed + sizes[sequence]
            if run := sequence.input.whole_run_at(at + granted):
                # The first to be served takes it whole, even beyond the budget. Others stop short.
                granted = (run.stop if may_overrun and budget == whole_budget else run.start) - at
            sizes[sequence] += granted
            budget = max(0, budget - granted)
        return sizes


def _chunk(sequence: Sequence, size: int) -> Chunk:
    start, end = sequence.computed, sequence.computed + size
    num_logits = max(0, end - max(start, sequence.logits_from)) + len(sequence.draft)
    tokens = sequence.tokens[start:end] + sequence.draft
    return Chunk(sequence.slot, start, tokens, num_logits, sequence.input)
