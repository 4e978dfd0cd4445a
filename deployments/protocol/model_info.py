"""What a loader knows about its model, for `/health` and `/info`. One class for each task."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, fields


@dataclass(frozen=True, eq=False, kw_only=True)
class ModelInfo(Mapping[str, object]):
    """None is unknown or not applicable. As a mapping, it has the other fields, ready for JSON."""

    kernels: str | None = None  # `cpu` or `triton` for Fleetserve's own, `plain` for torch's
    kernels_reason: str | None = None  # why a part of it is not on the fastest path
    execution: Mapping[str, str] | None = None  # the path of its layers, products and attention
    batches: bool | None = None
    batches_reason: str | None = None  # why it runs one sequence at a time
    vision: bool | None = None  # whether it reads images
    vision_reason: str | None = None  # why not, if it has a vision tower

    # The replica fills these in.
    backend: str | None = None
    fallback_reason: str | None = None  # why the earlier backends were passed over
    wake_s: float | None = None  # what its latest wake from sleep took

    def __getitem__(self, name: str) -> object:
        if name not in self.__dataclass_fields__ or (value := getattr(self, name)) is None:
            raise KeyError(name)
        return value

    def __iter__(self) -> Iterator[str]:
        return (field.name for field in fields(self) if getattr(self, field.name) is not None)

    def __len__(self) -> int:
        return sum(1 for _ in self)


@dataclass(frozen=True, eq=False, kw_only=True)
class TextInfo(ModelInfo):
    n_layer: int | None = None
    n_head: int | None = None
    n_embd: int | None = None
    block_size: int | None = None  # the context that it was trained on
    parameters: int | None = None
    model_path: str | None = None

    # The replica fills these in.
    vocab_size: int | None = None
    reply_format: str | None = None  # how it writes tool calls and reasoning
    reply_format_reason: str | None = None  # why it gets the generic tool prompt
    test_generation: str | None = None  # the warm-up's reply
    cache_size: int | None = None  # entries in the response cache


@dataclass(frozen=True, eq=False, kw_only=True)
class RerankerInfo(ModelInfo):
    family: str
    query_max_length: int
    document_max_length: int
    encoder_chunk_size: int | None
    supported_encoder_chunk_sizes: Sequence[int]
    max_model_len: int
    batch_size: int
    dtype: str
    gpu_memory_utilization: float
    tensor_parallel_size: int = 1


@dataclass(frozen=True, eq=False, kw_only=True)
class EmbeddingInfo(ModelInfo):
    dimensions: int
    pooling: str
    max_input_length: int  # in tokens
    dtype: str
    prompt_names: Sequence[str] = ()


@dataclass(frozen=True, eq=False, kw_only=True)
class ClassifierInfo(ModelInfo):
    labels: Sequence[str]
    activation: str  # `softmax`, `sigmoid` or `none`
    max_input_length: int  # in tokens
    dtype: str


@dataclass(frozen=True, eq=False, kw_only=True)
class TranscriptionInfo(ModelInfo):
    languages: Sequence[str]
    batch_size: int  # in windows
    dtype: str
