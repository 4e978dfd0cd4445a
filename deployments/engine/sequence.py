"""A request as the scheduler sees it, and the queue in which it waits."""

from collections import Counter, deque
from collections.abc import Iterable
from dataclasses import dataclass, field

from deployments.engine.prefix_cache import Tokens
from deployments.engine.sequence_input import SequenceInput


@dataclass(eq=False)
class Sequence:
    tokens: list[
        int
    ]  # the prompt, then the reply so far. The last may be unread: see `Chunk.picks`
    logits_from: int  # the first position whose logits are still wanted
    prefix_reuse: bool = True
    client: str = ""  # the unit of fairness
    input: SequenceInput = field(default_factory=SequenceInput)
    background: bool = False
    slot: int = -1  # none while it waits in the queue, or for its leader
    has_live_slot: bool = False  # it goes on from all that a live request left in the slot
    computed: int = 0  # how many of the tokens the slot holds
    indexed: int = 0  # how many are counted by the prefix cache, or as its leader's
    reused: int | None = None  # how many a cached prefix saved at its first start
    draft: list[int] = field(default_factory=list)  # guesses at what follows, for the next step
    unconfirmed: list[int] = field(default_factory=list)  # the slot holds these after `computed`
    leader: "Sequence | None" = None  # it is computing a prefix that this one will fork
    leader_length: int = 0  # of that prefix
    snapshot_at: set[int] = field(default_factory=set)  # lengths at which to keep its state
    prefill: Tokens = field(init=False)  # the cache keys that it had when it joined the queue

    def __post_init__(self) -> None:
        self.reset()

    @property
    def pending(self) -> int:
        return len(self.tokens) - self.computed

    @property
    def own_tokens(self) -> int:
        """The KV that it holds or has reserved, besides what the prefix cache counts."""
        length = len(self.tokens) + len(self.draft)
        if self.background:  # it may sit out steps, and only its next chunk discards a wrong draft
            length = max(length, self.computed + len(self.unconfirmed))
        return length - self.indexed

    @property
    def has_unread(self) -> bool:
        return self.tokens[-1] < 0

    def reset(self) -> None:
        """Forget all that was computed."""
        self.computed = self.indexed = 0
        self.has_live_slot = False
        self.draft, self.unconfirmed, self.leader, self.snapshot_at = [], [], None, set()
        self.prefill = self.input.cache_keys(self.tokens[:-1] if self.has_unread else self.tokens)

    def append(self, token: int) -> bool:
        """Add a sampled token. Returns whether it was drafted, so that its logits are at hand."""
        if self.has_unread:
            self.tokens[-1] = token
            return False
        self.tokens.append(token)
        if not self.unconfirmed or self.unconfirmed[0] != token:
            return False
        del self.unconfirmed[0]
        self.computed = self.logits_from = len(self.tokens)
        return True


class FairQueue:
    """First come, first served within a client. The client with the fewest running goes first.

    Background sequences come after all the live ones.
    """

    def __init__(self) -> None:
        # By `_lane`. The client that was served longest ago is first.
        self._queues: dict[tuple[bool, str], deque[Sequence]] = {}

    def __len__(self) -> int:
        return sum(map(len, self._queues.values()))

    @property
    def live(self) -> int:
        return sum(len(queue) for (background, _), queue in self._queues.items() if not background)

    def append(self, sequence: Sequence) -> None:
        self._queues.setdefault(_lane(sequence), deque()).append(sequence)

    def appendleft(self, sequence: Sequence) -> None:
        self._queues.setdefault(_lane(sequence), deque()).appendleft(sequence)

    def peek(self, running: Iterable[Sequence]) -> Sequence:
        counts = Counter(map(_lane, running))
        return self._queues[min(self._queues, key=lambda lane: (lane[0], counts[lane]))][0]

    def end_turn(self, sequence: Sequence) -> None:
        """That of its client."""
        self._queues[_lane(sequence)] = self._queues.pop(_lane(sequence))

    def remove(self, sequence: Sequence) -> None:
        queue = self._queues.pop(_lane(sequence))
        queue.remove(sequence)
        if queue:
            self._queues[_lane(sequence)] = queue


def _lane(sequence: Sequence) -> tuple[bool, str]:
    return sequence.background, sequence.client
