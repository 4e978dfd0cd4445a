"""What the user asks of a model (a spec), and what the plan grants each replica (a share)."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Annotated, Any, ClassVar, Literal, Self, get_args

from pydantic import Discriminator, Field, PrivateAttr, Tag, field_validator, model_validator

from deployments.protocol.messages import Sampling
from deployments.protocol.settings import AnyCase, Bytes, Settings

Kind = Literal["chat", "reranker", "action", "gpt", "embedding", "classifier", "transcription"]
Task = Literal["generate", "score", "embed", "classify", "transcribe"]

BACKEND_PACKAGES = {
    "transformers": "deployments.backends.hf",
    "native": "deployments.backends.native",
    "llama_cpp": "deployments.backends.llama",
    "onnx": "deployments.backends.onnx",
    "vllm": "deployments.backends.vllm",
}
"""The registry of backends, in the order in which `backend: auto` tries them."""

if TYPE_CHECKING:
    Backend = str
    _BackendOrAuto = str
else:
    Backend = Literal[*BACKEND_PACKAGES]
    _BackendOrAuto = Literal["auto", Backend]

_Source = Annotated[str, Field(min_length=1)]

Device = Literal["cpu", "cuda"]
Dtype = Literal["float32", "float16", "bfloat16"]
Quantization = Literal["int8", "int4", "gptq", "awq", "q8_0", "q5_1", "q5_0", "q4_1", "q4_0"]
RerankerFamily = Literal["cross_encoder", "qwen3", "kalm"]
EncoderChunkSize = Literal[1, 2, 4, 8, 16, 32]

ALIAS = r"[A-Za-z0-9][\w.:/@-]*"
ALIAS_RULE = "may hold only letters, digits and . _ : / @ -, in ASCII"
"""Of an adapter's name too."""

_ACTION_CONTEXT = 512
_PAIR_TEMPLATE_TOKENS = 512  # a reranker's fixed text and instruction


class Replicas(Settings):
    min: int = Field(1, ge=0)
    """Replicas that always run. With 0 the model starts on its first request."""
    max: int | None = Field(None, ge=1)
    """The most replicas. By default, as many as the cluster can hold."""

    @model_validator(mode="after")
    def _check_order(self) -> Self:
        if self.max is not None and self.max < self.min:
            raise ValueError(f"max ({self.max}) is below min ({self.min})")
        return self


class BaseSpec(Settings):
    """Settings of every kind of model."""

    source: str = Field(min_length=1)
    """A hub id, one with a file (`org/repo/file.gguf`), a local path, or `builtin:sumobot`. With
    `fleetserve up`, a path may start with `~` or be relative to the config."""
    aliases: tuple[str, ...] = ()
    """More names for the model, such as `[gpt-4o]`. No two models may have the same."""
    adapters: dict[str, _Source] | _Source | None = None
    """LoRAs that a text generator's replicas serve too: `{NAME: SOURCE}`, or a folder whose
    subfolders are adapters."""
    adapter_memory: Bytes | None = None
    """Each replica's pool of loaded adapters. By default, sized from the model."""
    revision: str | None = None
    """The hub branch, tag or commit. A cached model is used as it is: name a commit to move on."""
    backend: Annotated[_BackendOrAuto, AnyCase] = "auto"
    """`auto` is the fastest runtime that runs the model."""
    fallback: tuple[Annotated[Backend, AnyCase], ...] = ()
    """Backends to try, in order, when the first cannot load."""
    device: Annotated[Literal["auto", Device], AnyCase] = "auto"
    """`auto` is a GPU when the cluster has one that can hold the model."""
    dtype: Annotated[Literal["auto", Dtype], AnyCase] = "auto"
    """`auto` is float32 on a CPU and 16 bits on a GPU."""
    quantization: Annotated[Quantization | None, AnyCase] = None
    """How to compress float weights. A checkpoint that is quantised already needs no setting."""
    kernels: Annotated[Literal["auto", "plain"], AnyCase] = "auto"
    """`plain` turns Fleetserve's own kernels and CUDA graphs off."""
    max_context: int | None = Field(None, ge=8)
    """Tokens of prompt plus reply. By default, the model's own limit."""
    max_concurrency: int | None = Field(None, ge=1)
    """Requests that one replica works on at once. By default, the plan chooses."""
    max_queue: int = Field(512, ge=0)
    """Requests that may wait for the model, at each ingress replica. More are refused."""
    deadline_ms: float | None = Field(None, gt=0)
    """The deadline of requests that carry none."""
    replicas: Replicas = Replicas()
    """Bounds for autoscaling."""
    sleep_after_s: float | None = Field(None, ge=0)
    """An idle replica gives back its weights and KV after this long, and keeps its process."""
    gpu_fraction: float | None = Field(None, ge=0)
    """GPUs per replica: part of one, or a whole number. By default, sized from the model."""
    cpus: float | None = Field(None, ge=0)
    """CPUs, and so threads, per replica."""
    memory: Bytes | None = None
    """Memory per replica, in place of the estimate."""
    priority: int = 0
    """When capacity is short, higher takes replicas from lower."""
    latency_target_ms: float | None = Field(None, gt=0)
    """Add replicas while requests wait longer than this for their first token or score."""
    trust_remote_code: bool = False
    """Run Python code that comes with the model."""
    local_files_only: bool = False
    """Never contact the hub."""
    load_retries: int = Field(2, ge=0)
    """Further attempts after a transient error, such as a hub timeout."""
    load_retry_delay_s: float = Field(5, ge=0)
    """The pause before each of them."""
    engine_args: dict[str, Any] = Field(default_factory=dict)
    """Passed to vLLM's engine."""
    providers: tuple[str, ...] = ()
    """ONNX Runtime's execution providers."""

    task: ClassVar[Task]
    kind_gguf_type: ClassVar[str | None] = None  # converted to this, unless the user names a type
    _base_commit: str | None = PrivateAttr(None)

    @property
    def base_commit(self) -> str | None:
        """That of an adapter's base model, once it is pinned."""
        return self._base_commit

    def at_commits(self, commit: str | None, base_commit: str | None) -> Self:
        pinned = self.model_copy(update={"revision": commit or self.revision})
        pinned._base_commit = base_commit
        return pinned

    def context_needed(self) -> int | None:
        """The most tokens that the kind puts to a model, if it has a bound."""
        return None


class SamplingDefaults(Settings):
    """Sampling for requests that do not set their own."""

    temperature: float | None = Field(None, ge=0)
    """0 is greedy. The default is 0.6 for `chat`, 0.7 for `gpt` and 0.1 for `action`."""
    top_k: int | None = Field(None, ge=0)
    """Draw from this many tokens, or with 0 from all. The default is 40 for `gpt`, and else 0."""
    top_p: float | None = Field(None, gt=0, le=1)
    """Draw from this much of the probability. The default is 0.9 for `gpt`, and else 0.95."""
    min_p: float | None = Field(None, ge=0, le=1)
    """Leave out tokens with less than this part of the best one's probability."""
    repetition_penalty: float | None = Field(None, gt=0)
    """On the tokens of the prompt and the reply. 1 is none."""
    presence_penalty: float | None = Field(None, ge=-2, le=2)
    """Taken from the logit of each token that is in the reply."""
    frequency_penalty: float | None = Field(None, ge=-2, le=2)
    """The same, for each time that it is there."""


class GenerativeSpec(BaseSpec):
    """Settings of the kinds that generate text."""

    sampling: SamplingDefaults = SamplingDefaults()
    """Sampling for requests that do not set their own."""
    eos_token_ids: tuple[int, ...] = ()
    """Tokens that end a reply, besides the model's own."""
    max_input_tokens: int | None = Field(None, ge=1)
    """Longer prompts are refused."""
    max_output_tokens: int | None = Field(None, ge=1)
    """Replies end here, with the finish reason `length`."""
    chat_template: str | None = None
    """A Jinja chat template, in place of the model's own."""
    prefix_reuse: bool = True
    """Skip the part of a prompt that an earlier request has computed."""
    speculation: bool = True
    """Check guessed tokens several at a time, where that is faster. The reply is the same. Not
    on vLLM."""

    task = "generate"
    kind_sampling: ClassVar[Sampling]

    def default_sampling(self, model_defaults: Mapping[str, Any] | None = None) -> Sampling:
        """The kind's defaults, under the model's own if they are given, under the config's."""
        chosen = {**(model_defaults or {}), **self.sampling.model_dump(exclude_none=True)}
        return replace(self.kind_sampling, **chosen)


class ChatSpec(GenerativeSpec):
    kind: Annotated[Literal["chat"], AnyCase] = "chat"
    kind_sampling = Sampling(temperature=0.6, top_p=0.95)
    vision: bool = True
    """Read images, if the model can. `false` leaves its vision tower out."""
    max_images: int = Field(32, ge=1)
    """The most images in one request."""


class GptSpec(GenerativeSpec):
    kind: Annotated[Literal["gpt"], AnyCase] = "gpt"
    kind_sampling = Sampling(temperature=0.7, top_k=40, top_p=0.9)
    cache_size: int = Field(1000, ge=0)
    """Greedy or seeded replies that each replica remembers."""


class Action(Settings):
    name: str = Field(min_length=1)
    """The key in the answer."""
    timed: bool = False
    """Whether the code is followed by seconds."""


SUMO_PROMPT = (
    "<|im_start|>system\nSumobot assistant.<|im_end|>\n"
    "<|im_start|>user\n{state}<|im_end|>\n<|im_start|>assistant\naction:"
)
SUMO_ACTIONS = {
    "SK": Action(name="Skill"),
    "DS": Action(name="Dash"),
    "FWD": Action(name="Accelerate", timed=True),
    "TL": Action(name="TurnLeft", timed=True),
    "TR": Action(name="TurnRight", timed=True),
}


class ActionSpec(GenerativeSpec):
    kind: Annotated[Literal["action"], AnyCase] = "action"
    kind_sampling = Sampling(temperature=0.1, top_p=0.95)
    kind_gguf_type = "q8_0"
    prompt_template: str = SUMO_PROMPT
    """The prompt, with `{state}` where the game state goes. By default, the sumo game's."""
    actions: dict[str, Action] = Field(SUMO_ACTIONS, min_length=1)
    """The codes that the model may write. By default, the sumo game's."""
    max_actions: int = Field(3, ge=1)
    """The most codes in one answer."""

    def context_needed(self) -> int:
        return _ACTION_CONTEXT

    @field_validator("prompt_template")
    @classmethod
    def _check_template(cls, template: str) -> str:
        if "{state}" not in template:
            raise ValueError("must contain {state}")
        return template

    @field_validator("actions")
    @classmethod
    def _check_codes(cls, actions: dict[str, Action]) -> dict[str, Action]:
        for code in actions:
            if not re.fullmatch(r"[A-Za-z_]+", code):
                raise ValueError(f"code '{code}' must be made of letters and underscores")
        if len({code.upper() for code in actions}) < len(actions):
            raise ValueError("codes must differ by more than letter case")
        return actions


class RerankerSpec(BaseSpec):
    kind: Annotated[Literal["reranker"], AnyCase] = "reranker"
    task = "score"
    family: Annotated[Literal["auto", RerankerFamily], AnyCase] = "auto"
    """How a pair is put to the model. `auto` reads it from the architecture."""
    query_max_length: int = Field(512, ge=1)
    """Tokens of a query that are read."""
    document_max_length: int = Field(1024, ge=1)
    """Tokens of a document that are read."""
    encoder_chunk_size: EncoderChunkSize = 4
    """KaLM: encoder states are averaged over runs of this many tokens."""

    def context_needed(self) -> int:
        return self.query_max_length + self.document_max_length + _PAIR_TEMPLATE_TOKENS


class EmbeddingSpec(BaseSpec):
    kind: Annotated[Literal["embedding"], AnyCase] = "embedding"
    task = "embed"

    matryoshka: bool = False
    """Whether the model was trained so that a request may ask for fewer `dimensions`."""
    prompts: dict[str, str] | None = None
    """Prompts by name, such as `query` and `document`, over those in the model's files."""


class ClassifierSpec(BaseSpec):
    kind: Annotated[Literal["classifier"], AnyCase] = "classifier"
    task = "classify"


class TranscriptionSpec(BaseSpec):
    kind: Annotated[Literal["transcription"], AnyCase] = "transcription"
    task = "transcribe"

    language: str | None = None
    """That of requests which name none, such as `de`. By default, it is detected."""
    max_audio_s: float = Field(4 * 3600, gt=0, le=24 * 3600)
    """Longer recordings are refused."""
    timestamps: bool = True
    """`false` for a model that was tuned without timestamps. Each window is then one segment."""


def _kind_of(spec: Any) -> str | None:
    kind = spec.get("kind") if isinstance(spec, dict) else getattr(spec, "kind", None)
    return kind.strip().lower() if isinstance(kind, str) else None


ModelSpec = Annotated[
    Annotated[ChatSpec, Tag("chat")]
    | Annotated[RerankerSpec, Tag("reranker")]
    | Annotated[ActionSpec, Tag("action")]
    | Annotated[GptSpec, Tag("gpt")]
    | Annotated[EmbeddingSpec, Tag("embedding")]
    | Annotated[ClassifierSpec, Tag("classifier")]
    | Annotated[TranscriptionSpec, Tag("transcription")],
    Discriminator(
        _kind_of,
        custom_error_type="kind",
        custom_error_message=f"needs a 'kind' that is one of {', '.join(get_args(Kind))}",
    ),
]
TextSpec = ChatSpec | ActionSpec | GptSpec


@dataclass(frozen=True)
class Share:
    """What one replica runs with. Every `auto` of its spec is resolved."""

    backend: Backend
    device: Device
    dtype: Dtype
    max_context: int
    max_concurrency: int
    kv_tokens: int  # the KV budget of all sequences together; at least max_context if generative
    kv_bytes: int = 0
    memory_bytes: int = 0  # the estimate for the whole replica
    num_gpus: float = 0
    threads: int | None = None  # None: every core of the node
    kernels: Literal["auto", "plain"] = "auto"
    tower_fits: bool = True  # if not, a vision tower is left out for want of memory
    step_tokens: int | None = None  # of prefill in one step. None: the device's STEP_TOKENS
