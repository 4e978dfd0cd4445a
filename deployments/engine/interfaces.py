"""What the engine offers (Engine), and what it needs from a backend (Runner, Tokenizer)."""

from __future__ import annotations

from collections.abc import AsyncGenerator, Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Protocol

from deployments.engine.sequence_input import SequenceInput
from deployments.protocol.messages import Activity, Delta, Image, Sampling
from deployments.protocol.model_info import TextInfo
from deployments.protocol.specs import Share

if TYPE_CHECKING:
    from llguidance import LLTokenizer
    from torch import Tensor

    from deployments.adapters.loader import AdapterHost
    from deployments.engine.distribution import NucleusSearch

STEP_TOKENS = {"cpu": 256, "cuda": 2048}
"""The most tokens in one forward step, unless more sequences than that are decoding."""

MARKERS = frozenset(
    {"<think>", "</think>", "<tool_call>", "</tool_call>", "<|python_tag|>"}
    | {"[TOOL_CALLS]", "[ARGS]"}
)
"""Control tokens that stay in decoded text, because reasoning and tool calls are found by them."""


def prefill_tokens(share: Share) -> int:
    """`STEP_TOKENS` for a share, which on a large GPU may have room for more."""
    return share.step_tokens or STEP_TOKENS[share.device]


@dataclass(frozen=True)
class Job:
    """A request that has been tokenised, checked against the context and given its defaults."""

    prompt_ids: Sequence[int]
    max_tokens: int  # counts `resume_ids`; 0 only reads the prompt
    sampling: Sampling = field(default_factory=Sampling)
    eos_ids: frozenset[int] = frozenset()
    stop: Sequence[str] = ()
    grammar: str | None = None  # in llguidance's Lark syntax
    logprobs: int | None = None
    prompt_logprobs: bool = False
    deadline: float | None = None  # seconds since the epoch
    resume_ids: Sequence[int] = ()  # continue after these, without repeating their text
    prefix_reuse: bool = True
    speculation: bool = True
    client: str = ""  # the unit of fairness
    background: bool = False  # it uses only what live jobs leave
    min_tokens: int = 0
    stop_ids: frozenset[int] = frozenset()  # the request's own; reported as `stop_reason`
    include_stop_text: bool = False
    shown_ids: frozenset[int] = frozenset()  # control tokens that stay in this reply's text
    input: SequenceInput | None = None

    @property
    def sequence_input(self) -> SequenceInput:
        """By default the tokens alone, cached for this client."""
        return self.input or SequenceInput(self.client)


class Engine(Protocol):
    def generate(self, job: Job) -> AsyncGenerator[Delta, None]:
        """Yield the reply. Closing the generator aborts the job.

        The first delta comes as soon as the job is accepted, and may be empty.
        """

    def activity(self) -> Activity: ...

    def hold_background(self, is_held: bool) -> None:
        """While another model on its device has live requests, background jobs all but stop."""

    def check_health(self) -> None:
        """Raise if the engine is dead or stalled."""

    def sleep(self) -> None:
        """Give back the KV cache's memory. Blocks: call it off the event loop, and while idle."""

    def wake(self) -> str | None:
        """Undo `sleep`, before the next job. Blocks likewise. Returns what it must do without."""

    def close(self) -> None: ...


@dataclass(frozen=True)
class Chunk:
    """Tokens to write into a sequence. What it held from `start` on is discarded first."""

    slot: int  # which sequence: from 0 to below max_concurrency plus the runner's `cache_slots`
    start: int  # never past the sequence's end
    tokens: Sequence[int]
    num_logits: int  # wanted for this many of the last tokens
    input: SequenceInput | None = None  # of the whole sequence
    # On the device, and for the whole step: in any of its chunks, a token `~i` means `picks[i]`.
    picks: Tensor | None = None


def fill_in_picks(token_ids: Tensor, chunks: Sequence[Chunk]) -> None:
    """Replace the negative ones among a step's token ids, in place and without reading any."""
    picks = next((chunk.picks for chunk in chunks if chunk.picks is not None), None)
    if picks is not None:
        picked = picks.to(token_ids.device).index_select(0, (~token_ids).clamp_(min=0))
        token_ids.copy_(picked.where(token_ids < 0, token_ids))


class Runner(Protocol):
    """A model and its KV cache. One thread uses it at a time.

    The caller keeps the summed lengths of all sequences within the share's `kv_tokens`, counted
    after the discards of a step, and a step within `prefill_tokens` plus `max_concurrency` tokens.
    It may be longer by one image whose tokens attend both ways.
    """

    vocab_size: int  # the width of the logits
    rewinds: bool  # if not, `start` is 0 or the sequence's end, and only `snapshots` forks
    snapshots: bool = False  # though it cannot rewind, it can fork a slot at its whole length
    shares_cells: bool = False  # a fork shares memory, so the tokens that it copies count once
    cache_slots: int = 0  # beyond `max_concurrency`, for cached prefixes
    takes_embeddings: bool = False  # those of a chunk's `input`
    search_nucleus: NucleusSearch | None = None  # a faster `find_nucleus` for its device
    runs_ahead: bool = False  # `forward` takes `picks`, and does not wait for its device
    interruptible: bool = False  # `forward` heeds an Interrupt, and `truncate` then undoes it

    def forward(self, chunks: Sequence[Chunk]) -> Tensor:
        """Run one step, with at most one chunk per slot. Returns float32 [wanted rows, vocab].

        The caller may overwrite the result. After an exception, it frees the chunks' slots.
        """

    def fork(self, source: int, target: int, length: int) -> None:
        """Make the empty slot `target` a copy of the first `length` tokens of `source`."""

    def free(self, slot: int) -> None:
        """Empty a slot, which may be empty already."""

    def truncate(self, slot: int, length: int) -> None:
        """Discard what a slot holds after `length` tokens."""
        raise TypeError(f"{type(self).__name__} is not interruptible")

    def release(self) -> None:
        """Give back the KV cache's memory, if it can. All slots are empty."""
        return None

    def restore(self) -> str | None:
        """Undo `release`. Returns what it has no room for any more."""
        return None


class Tokenizer(Protocol):
    """Text to token ids and back. Safe to call from several threads."""

    eos_ids: frozenset[int]  # every token that the model ends a reply with
    control_tokens: Mapping[str, int]  # the special tokens, by their text
    added_tokens: frozenset[str]  # those, and the others that it matches before it splits words
    chat_template: str | Mapping[str, str] | None  # one, or several by name
    template_tokens: Mapping[str, str]  # `bos_token`, `eos_token` and so on, for the template

    def encode(self, text: str, *, add_bos: bool = False, controls: bool = True) -> list[int]:
        """Tokenise. `add_bos` adds what the model expects before a bare prompt, if anything.

        Without `controls`, the text of a control token is spelled out like any other text.
        """

    def decode(self, ids: Sequence[int], shown: Collection[int] = ()) -> str:
        """The text, with no control tokens but MARKERS and `shown`. Broken UTF-8 becomes U+FFFD."""

    def piece(self, token: int) -> bytes:
        """The bytes of one token; for a control token, its name."""

    def grammar_vocabulary(self, vocab_size: int, eos_ids: Sequence[int]) -> LLTokenizer:
        """The vocabulary for llguidance, padded to the width of the logits. Slow: keep it."""


@dataclass(frozen=True)
class ImagePrompt:
    """A rendered conversation, in which the template has written a placeholder for each image."""

    text: str
    images: Sequence[Image]  # in the order of their placeholders
    tokenize: Callable[[str], list[int]]  # for that text, or one made from it
    namespace: str = ""
    keep_tokens: int | None = None  # at most this many of the last, and no part of an image
    new_images: int = 0  # so many of the last are not answered yet, and may not be cut


class Vision(Protocol):
    """How a model reads images."""

    tokens: Collection[str]  # those that stand for an image, which a client's text must not become

    def place(self, prompt: ImagePrompt) -> tuple[list[int], SequenceInput]:
        """The prompt with each image's tokens. Blocks, but encodes nothing."""

    async def check(self, placed: SequenceInput) -> None:
        """Raise InvalidRequest if one of its images is damaged."""


@dataclass(frozen=True)
class LoadedModel:
    """What a generative backend's `load(spec, share)` returns."""

    engine: Engine
    tokenizer: Tokenizer
    vocab_size: int
    info: TextInfo = field(default_factory=TextInfo)
    held: Callable[[], Iterable[object]] = tuple  # the weights that sleep moves: see `Held`
    vision: Vision | None = None  # if None, `info` says why
    adapters: AdapterHost | None = None
