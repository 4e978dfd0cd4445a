"""The plain data that crosses a deployment handle. No HTTP type gets this far."""

import math
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Literal, NamedTuple

from deployments.protocol.model_info import ModelInfo

FinishReason = Literal["stop", "length"]
PARSED_BY_REPLICA = "response_template"  # the reply's deltas carry `events`


@dataclass(frozen=True)
class Sampling:
    """How the next token is picked. The defaults leave the model's distribution alone."""

    temperature: float = 1.0  # 0 is greedy
    top_k: int = 0  # 0 is off
    top_p: float = 1.0
    min_p: float = 0.0
    repetition_penalty: float = 1.0  # over the prompt and the reply
    presence_penalty: float = 0.0  # over the reply
    frequency_penalty: float = 0.0  # over the reply
    logit_bias: Mapping[int, float] = field(default_factory=dict)
    seed: int | None = None


@dataclass(frozen=True)
class Image:
    """A picture as its file was saved. The replica that reads it decodes it."""

    data: bytes = field(repr=False)
    where: str = field(default="", compare=False)  # its place in the request, for errors


@dataclass(frozen=True)
class Conversation:
    """Messages and tools, in the shape that chat templates take.

    A message's `content` is a string. If it holds an image it is a list of parts, each
    `{"type": "text", "text": str}` or `{"type": "image", "image": Image}`.
    """

    messages: Sequence[Mapping[str, Any]]
    tools: Sequence[Mapping[str, Any]] = ()
    tool_required: bool = False  # the reply must be calls
    parallel_tool_calls: bool = True
    add_generation_prompt: bool = True
    continue_final_message: bool = False
    template_kwargs: Mapping[str, Any] = field(default_factory=dict)
    reasoning_effort: str | None = None  # `none` turns thinking off
    described_tools: frozenset[str] = frozenset()  # names of those that a message describes
    withheld_tools: frozenset[str] = frozenset()  # the client has these, and wants no call of them

    @property
    def listed_tools(self) -> list[Mapping[str, Any]]:
        """Those that the template is given."""
        return [tool for tool in self.tools if tool["function"]["name"] not in self.described_tools]

    @property
    def images(self) -> list[Image]:
        contents = (message.get("content") for message in self.messages)
        parts = (part for content in contents if isinstance(content, list) for part in content)
        return [part["image"] for part in parts if part["type"] == "image"]


@dataclass(frozen=True)
class GameState:
    """The text that an action model puts into its prompt template."""

    text: str


@dataclass(frozen=True)
class Constraint:
    """What the whole reply must match. `field` is the request field to blame if it is invalid."""

    kind: Literal["json_schema", "regex", "choice", "lark"]
    value: Any
    field: str


Prompt = str | Sequence[int] | Conversation | GameState


@dataclass(frozen=True)
class AdapterRef:
    name: str
    source: str  # a folder, or a hub id
    revision: str | None = None  # the commit of the second


@dataclass(frozen=True)
class GenerateRequest:
    prompt: Prompt
    sampling: Mapping[str, Any] = field(default_factory=dict)  # `Sampling` fields to override
    max_tokens: int | None = None  # never more than the room left in the context
    stop: Sequence[str] = ()
    constraint: Constraint | None = None
    ignore_eos: bool = False
    logprobs: int | None = None  # report each token's, and this many alternatives
    echo: bool = False  # report the prompt too, with its logprobs if those are asked for
    stream: bool = True  # if not, the replica joins its deltas, and sends a few a second
    deadline: float | None = None  # seconds since the epoch
    resume_ids: Sequence[int] = ()  # the start of the reply, which the client already has
    client: str = ""  # the name of its API key; clients share no cached prefix
    background: bool = False  # it uses only what live requests leave
    min_tokens: int = 0  # no token or string ends the reply before this many
    stop_token_ids: Sequence[int] = ()  # they end the reply even with `ignore_eos`
    include_stop_text: bool = False  # the stop string that matched stays in the reply
    skip_special_tokens: bool = True  # if not, control tokens stay in the reply's text
    add_special_tokens: bool | None = None  # None: before a bare prompt, and not before a template
    truncate_prompt_tokens: int | None = None  # keep this many of the last; -1 is all that fit
    adapter: AdapterRef | None = None
    adapter_digest: str | None = None  # of the weights that a resumed reply began with

    def samples(self, count: int) -> list["GenerateRequest"]:
        """Requests for independent replies. With a seed, each gets the next one."""
        if (seed := self.sampling.get("seed")) is None:
            return [self] * count
        return [replace(self, sampling={**self.sampling, "seed": seed + i}) for i in range(count)]


@dataclass(frozen=True)
class TokenLogprob:
    token_id: int
    piece: bytes  # may be part of a character
    logprob: float | None  # None for a prompt's first token
    top: tuple["TokenLogprob", ...] = ()


@dataclass(frozen=True)
class Opening:
    """What a replica knows about a reply once it has accepted the request."""

    worker: str
    prompt_text: str = ""  # with `echo`
    # A ReplyFormat or its name, or PARSED_BY_REPLICA. None: the prompt is no conversation.
    tool_format: Hashable = None
    in_reasoning: bool = False  # the prompt ends inside the reasoning
    from_cache: bool | None = None  # None: no response cache was asked
    version: str = ""  # of its deployment; a reply resumes only on the same
    adapter_digest: str | None = None  # likewise
    wake_s: float = 0.0  # that the request waited for its replica to wake


class ReplyEvent(NamedTuple):
    """A step in the parsing of a chat reply. A call's `arguments` events join to JSON."""

    kind: Literal[
        "reasoning_start",  # with the whitespace before it
        "reasoning",
        "reasoning_end",
        "content",
        "call_start",  # with the function's name
        "arguments",
        "call_end",
        "call_failed",  # the open call, if any, is malformed or cut short
    ]
    text: str = ""


@dataclass(frozen=True)
class Delta:
    """The next part of a reply. Counts are totals so far; the last delta has a finish reason.

    `text` can lag behind `token_ids`, which include an end-of-sequence token: the rest of a
    character, or the start of a stop string, is held back.
    """

    text: str = ""
    token_ids: tuple[int, ...] = ()
    logprobs: tuple[TokenLogprob, ...] = ()
    prompt_logprobs: tuple[TokenLogprob, ...] = ()
    prompt_tokens: int = 0
    cached_tokens: int = 0
    completion_tokens: int = 0
    finish_reason: FinishReason | None = None
    compute_s: float = 0.0  # since the engine started on the request
    decode_s: float = 0.0  # since its first token
    opening: Opening | None = None  # on a replica's first delta
    stop_reason: str | int | None = None  # the request's stop string or token that ended the reply
    events: tuple[ReplyEvent, ...] = ()  # `text` parsed, if the replica parses this reply


def merge(deltas: Sequence[Delta]) -> Delta:
    """Join consecutive deltas into one."""
    if len(deltas) == 1:
        return deltas[0]
    return replace(
        deltas[-1],
        text="".join(delta.text for delta in deltas),
        token_ids=tuple(token for delta in deltas for token in delta.token_ids),
        logprobs=tuple(entry for delta in deltas for entry in delta.logprobs),
        prompt_logprobs=tuple(entry for delta in deltas for entry in delta.prompt_logprobs),
        opening=deltas[0].opening,
        events=tuple(event for delta in deltas for event in delta.events),
    )


@dataclass(frozen=True)
class ScoreRequest:
    pairs: Sequence[tuple[str, str]]  # query, document
    instruction: str | None = None
    document_max_length: int | None = None  # lowers the model's setting
    deadline: float | None = None  # seconds since the epoch
    client: str = ""
    background: bool = False


@dataclass(frozen=True)
class PairScore:
    margin: float
    tokens: int
    query_truncated: bool = False
    document_truncated: bool = False
    instruction_unread: bool = False  # the request had one, and the model has no place for it

    @property
    def score(self) -> float:
        """The sigmoid of the margin, in a form that cannot overflow."""
        odds = math.exp(-abs(self.margin))
        return (1 if self.margin >= 0 else odds) / (1 + odds)

    def truncation(self) -> dict[str, bool]:
        """Which of the two texts were cut, if any."""
        cuts = {
            "query_truncated": self.query_truncated,
            "document_truncated": self.document_truncated,
        }
        return {name: True for name, cut in cuts.items() if cut}


def best_first(scores: Sequence[PairScore], top_n: int | None = None) -> list[int]:
    """Indexes, with ties in input order. Sorted by margin, since scores saturate."""
    return sorted(range(len(scores)), key=lambda index: -scores[index].margin)[:top_n]


TextRole = Literal["query", "document", "classification", "clustering"]


@dataclass(frozen=True)
class EmbedRequest:
    inputs: Sequence[str | Sequence[int]]  # texts, or the model's own token ids
    prompt_name: str | None = None  # one of the model's prompts; None is its default
    role: TextRole | None = None  # takes the prompt for this, if there is one
    # The end to cut, where `auto` is as the model's files say. None refuses a long input.
    truncate: Literal["left", "right", "auto"] | None = None
    normalize: bool | None = None  # None: as the model's files say
    dimensions: int | None = None
    deadline: float | None = None  # seconds since the epoch
    client: str = ""
    background: bool = False
    max_tokens: int | None = None  # lowers the model's limit for each input


@dataclass(frozen=True)
class TextVector:
    data: bytes  # float32, little-endian
    tokens: int
    truncated: bool = False


@dataclass(frozen=True)
class ClassifyRequest:
    inputs: Sequence[str | tuple[str, str] | list[int]]  # texts, pairs, or the model's token ids
    raw_scores: bool = False  # logits, whatever the model's config says
    truncate: Literal["left", "right", "auto"] | None = None  # as in EmbedRequest
    max_tokens: int | None = None  # lowers the model's limit for each input
    add_special_tokens: bool = True
    deadline: float | None = None  # seconds since the epoch
    client: str = ""
    background: bool = False


TextsRequest = ScoreRequest | EmbedRequest | ClassifyRequest


@dataclass(frozen=True)
class LabelScores:
    labels: Sequence[str]
    scores: Sequence[float]  # in the order of the labels
    tokens: int
    truncated: bool = False

    def ranked(self) -> list[tuple[str, float]]:
        """The best first, with ties in the model's order."""
        return sorted(zip(self.labels, self.scores, strict=True), key=lambda each: -each[1])


@dataclass(frozen=True)
class Activity:
    """What an engine or a scorer is doing now."""

    running: int = 0
    waiting: int = 0  # live requests
    batch_size: int = 0  # sequences or pairs in the latest step; 0 when idle
    kv_used_tokens: int = 0  # by running sequences
    kv_cached_tokens: int = 0  # kept for prefix reuse
    aborted: int = 0  # since start-up
    preempted: int = 0  # since start-up
    asleep: int = 0  # replicas that have given back their weights
    background_waiting: int = 0
    kv_background_tokens: int = 0  # among `kv_used_tokens`


@dataclass(frozen=True)
class ReplicaReport:
    """What a replica tells the rest of the fleet about itself."""

    model: str
    worker: str
    activity: Activity
    info: ModelInfo
    memory_percent: float  # of its node


def p90(values: Sequence[float]) -> float:
    """The 90th percentile by nearest rank, or 0 of nothing."""
    return sorted(values)[math.ceil(0.9 * len(values)) - 1] if values else 0.0
