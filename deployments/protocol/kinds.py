"""The registry of kinds. A kind is a preset of a task, and its spec class says which task."""

from collections.abc import Mapping
from dataclasses import dataclass

from deployments.protocol.specs import (
    ActionSpec,
    BaseSpec,
    ChatSpec,
    ClassifierSpec,
    EmbeddingSpec,
    GptSpec,
    Kind,
    RerankerSpec,
    Task,
    TranscriptionSpec,
)


@dataclass(frozen=True)
class KindEntry:
    spec: type[BaseSpec]
    deployment: str  # `module:Class`, so that this module imports no Ray
    routes: str  # named when a client sends the model to a route of another kind
    example: tuple[str, Mapping[str, object]]  # a route and a body, for `fleetserve up` to print
    unit: str  # what its throughput counts
    routes_by_prefix: bool = False  # a conversation returns to the replica that cached it
    takes_form: bool = False  # the example's body is a multipart form, as curl writes its fields


KINDS: dict[Kind, KindEntry] = {
    "chat": KindEntry(
        ChatSpec,
        "deployments.chat:Chat",
        "/v1/chat/completions or /chat",
        ("/chat", {"messages": [{"role": "user", "content": "Hello!"}]}),
        "tokens",
        routes_by_prefix=True,
    ),
    "gpt": KindEntry(
        GptSpec,
        "deployments.gpt:Gpt",
        "/v1/completions or /generate",
        ("/generate", {"prompt": "Once upon a time", "max_length": 32}),
        "tokens",
    ),
    "reranker": KindEntry(
        RerankerSpec,
        "deployments.reranker:Reranker",
        "/v1/rerank or /rerank",
        ("/rerank", {"query": "Capital of France?", "documents": ["London", "Paris"]}),
        "pairs",
    ),
    "action": KindEntry(
        ActionSpec,
        "deployments.action:Action",
        "/query",
        ("/query", {"state": "AngleToEnemy=8.11"}),
        "actions",
    ),
    "embedding": KindEntry(
        EmbeddingSpec,
        "deployments.embedding:Embedding",
        "/v1/embeddings",
        ("/v1/embeddings", {"input": "Hello!"}),
        "texts",
    ),
    "classifier": KindEntry(
        ClassifierSpec,
        "deployments.classifier:Classifier",
        "/classify or /predict",
        ("/predict", {"inputs": "What a lovely day!"}),
        "texts",
    ),
    "transcription": KindEntry(
        TranscriptionSpec,
        "deployments.transcription:Transcription",
        "/v1/audio/transcriptions",
        ("/v1/audio/transcriptions", {"file": "@speech.mp3"}),
        "audio seconds",
        takes_form=True,
    ),
}


def kinds_of(task: Task) -> tuple[Kind, ...]:
    return tuple(kind for kind, entry in KINDS.items() if entry.spec.task == task)
