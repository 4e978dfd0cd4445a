"""A request as the scheduler sees it, and the queue in which it waits."""

from collections import Counter, deque
from collections.abc import Iterable
from dataclasses import dataclass, field

from deployments.engine.prefix_cache import Tokens
from deployments.engine.sequence_input import SequenceInput


@dataclass(eq=False)
class Sequence:
    tokens: list[int]  # the prompt, then the reply so far
    logits_from: int  # the first position whose logits are still wanted
    prefix_reuse: bool = True
    client: str = ""  # the unit of fairness
    input: SequenceInput = field(default_factory=SequenceInput)
    slot: int = -1  # none while it waits in the queue, or for its leader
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

    def reset(self) -> None:
        """Forget all that was computed."""
        self.computed = self.indexed = 0
        self.draft, self.unconfirmed, self.leader, self.snapshot_at = [], [], None, set()
        self.prefill = self.input.cache_keys(self.tokens)

    def append(self, token: int) -> bool:
        """Add a sampled token. Returns whether it was drafted, so that its logits are at hand."""
        self.tokens.append(token)
        if not self.unconfirmed or self.unconfirmed[0] != token:
            return False
        del self.unconfirmed[0]
        self.computed = self.logits_from = len(self.tokens)
        return True


class FairQueue:
    """First come, first served within a client. The client with the fewest running goes first."""

    def __init__(self) -> None:
        self._queues: dict[str, deque[Sequence]] = {}  # the client served longest ago is first

    def __len__(self) -> int:
        return sum(map(len, self._queues.values()))

    def append(self, sequence: Sequence) -> None:
        self._queues.setdefault(sequence.client, deque()).append(sequence)

    def appendleft(self, sequence: Sequence) -> None:
        self._queues.setdefault(sequence.client, deque()).appendleft(sequence)

    def peek(self, running: Iterable[Sequence]) -> Sequence:
        counts = Counter(sequence.client for sequence in running)
        return self._queues[min(self._queues, key=counts.__getitem__)][0]

    def end_turn(self, client: str) -> None:
        self._queues[client] = self._queues.pop(client)

    def remove(self, sequence: Sequence) -> None:
        queue = self._queues.pop(sequence.client)
        queue.remove(sequence)
        if queue:
            self._queues[sequence.client] = queue
