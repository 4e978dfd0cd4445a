"""Lists the tensors of a weight file from its first bytes, on disk or on the hub.

Each parser reads forward only and stops at the end of the header, so no weights are downloaded,
even from a mirror without range requests. The `gguf` package's reader needs the whole file.
"""

import io
import json
import math
import pickle
import struct
from collections import OrderedDict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from itertools import zip_longest
from operator import index
from typing import IO, Any

from gguf.constants import GGML_QUANT_SIZES, GGMLQuantizationType
from huggingface_hub import get_session, hf_hub_url
from huggingface_hub.utils import build_hf_headers, hf_raise_for_status

from deployments.errors import LoadError
from deployments.files.sources import Source

_MAX_HEADER_BYTES = 100_000_000  # the safetensors format's own limit
_GGUF_SCALARS = dict(zip((0, 1, 2, 3, 4, 5, 6, 7, 10, 11, 12), "BbHhIif?Qqd", strict=True))
_GGUF_STRING, _GGUF_ARRAY = 8, 9
_TORCH_STORAGES = {
    "FloatStorage": ("F32", 4),
    "HalfStorage": ("F16", 2),
    "BFloat16Storage": ("BF16", 2),
}


@dataclass(frozen=True)
class TensorInfo:
    shape: tuple[int, ...]  # slowest axis first, as in torch
    dtype: str  # the file's name for it, such as BF16 or Q8_0
    size_bytes: int
    offset_bytes: int = field(default=0, compare=False)  # from the start of the data

    @property
    def elements(self) -> int:
        return math.prod(self.shape)


@dataclass(frozen=True)
class Header:
    tensors: dict[str, TensorInfo]
    metadata: dict[str, Any] = field(default_factory=dict)
    data_offset_bytes: int = 0  # of a GGUF file, only if it is on disk


def has_shape(found: Sequence[int], wanted: Sequence[int]) -> bool:
    """Axes of size 1 do not count: formats differ in which they keep."""
    return [size for size in found if size != 1] == [size for size in wanted if size != 1]


def read_header(source: Source, name: str) -> Header:
    """The header of a safetensors, GGUF or `torch.save` file."""
    parse = {"safetensors": _parse_safetensors, "gguf": parse_gguf}.get(
        name.rpartition(".")[2], _parse_torch
    )
    with _open(source, name) as stream:
        try:
            return parse(stream)
        except (ValueError, LookupError, TypeError, EOFError, pickle.UnpicklingError) as error:
            raise LoadError(f"{name} in {source} is damaged: {error}") from error


@contextmanager
def _open(source: Source, name: str) -> Iterator[IO[bytes]]:
    if folder := source.on_disk():
        try:
            with (folder / name).open("rb") as file:
                yield file
        except OSError as error:
            raise LoadError(f"cannot read {name} in {source}: {error.strerror}") from error
        return
    url = hf_hub_url(source.repo_id, name, revision=source.revision)
    headers = build_hf_headers() | {"Range": f"bytes=0-{_MAX_HEADER_BYTES}"}
    with (
        source.explaining_errors(),
        get_session().stream("GET", url, headers=headers, follow_redirects=True, timeout=30) as r,
    ):
        hf_raise_for_status(r)
        yield io.BufferedReader(_ChunkStream(r.iter_bytes()))


class _ChunkStream(io.RawIOBase):
    """A response body as a file."""

    def __init__(self, chunks: Iterator[bytes]) -> None:
        self._chunks = chunks
        self._rest = b""

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        data = self._rest or next(self._chunks, b"")
        count = min(len(buffer), len(data))
        buffer[:count], self._rest = data[:count], data[count:]
        return count


def _take(stream: IO[bytes], count: int) -> bytes:
    if count > _MAX_HEADER_BYTES:
        raise ValueError("it does not start with a header")
    data = stream.read(count)
    if len(data) < count:
        raise EOFError("it ends within its header")
    return data


def _scalar(stream: IO[bytes], code: str) -> Any:
    return struct.unpack(f"<{code}", _take(stream, struct.calcsize(code)))[0]


def _parse_safetensors(stream: IO[bytes]) -> Header:
    entries, tensors = json.loads(_take(stream, size_bytes := _scalar(stream, "Q"))), {}
    for name, entry in dict(entries).items():
        if name != "__metadata__":
            start, end = map(index, entry["data_offsets"])
            shape = tuple(map(index, entry["shape"]))
            tensors[name] = TensorInfo(shape, str(entry["dtype"]), end - start, start)
    return Header(tensors, data_offset_bytes=8 + size_bytes)


def parse_gguf(stream: IO[bytes]) -> Header:
    def value(kind: int) -> Any:
        if kind == _GGUF_STRING:
            return _take(stream, _scalar(stream, "Q")).decode(errors="replace")
        if kind == _GGUF_ARRAY:
            item_kind = _scalar(stream, "I")
            return [value(item_kind) for _ in range(_scalar(stream, "Q"))]
        return _scalar(stream, _GGUF_SCALARS[kind])

    if _take(stream, 4) != b"GGUF" or _scalar(stream, "I") < 2:
        raise ValueError("it is not GGUF of version 2 or later")
    num_tensors, num_keys = _scalar(stream, "Q"), _scalar(stream, "Q")
    metadata = {value(_GGUF_STRING): value(_scalar(stream, "I")) for _ in range(num_keys)}
    tensors = {}
    for _ in range(num_tensors):
        name = value(_GGUF_STRING)
        shape = [_scalar(stream, "Q") for _ in range(_scalar(stream, "I"))]
        type_id, offset_bytes = _scalar(stream, "I"), _scalar(stream, "Q")
        dtype, size_bytes = f"TYPE_{type_id}", 0
        if type_id in GGML_QUANT_SIZES:
            block_elements, block_bytes = GGML_QUANT_SIZES[type_id]
            dtype = GGMLQuantizationType(type_id).name
            size_bytes = math.prod(shape) // block_elements * block_bytes
        tensors[name] = TensorInfo(tuple(reversed(shape)), dtype, size_bytes, offset_bytes)
    end = stream.tell() if stream.seekable() else 0
    start = end + -end % max(1, metadata.get("general.alignment", 32))
    return Header(_with_sizes_from_offsets(tensors), metadata, start)


def _with_sizes_from_offsets(tensors: dict[str, TensorInfo]) -> dict[str, TensorInfo]:
    """For the types that llama.cpp has gained since the `gguf` package was released.

    Such a tensor ends where the next begins. The last is as dense as others of its type.
    """
    ordered = sorted(tensors, key=lambda name: tensors[name].offset_bytes)
    element_bytes: dict[str, float] = {}
    sized = dict(tensors)
    for name, following in zip_longest(ordered, ordered[1:]):
        info = tensors[name]
        if info.size_bytes or not info.elements:
            continue
        if following is not None:
            size_bytes = tensors[following].offset_bytes - info.offset_bytes
            element_bytes[info.dtype] = size_bytes / info.elements
        sized[name] = replace(
            info, size_bytes=round(info.elements * element_bytes.get(info.dtype, 2))
        )
    return sized


class _Inert:
    """Stands in for every class and function that a pickle names."""

    def __init__(self, *args: Any, **kwargs: Any) -> None: ...

    def __setstate__(self, state: Any) -> None: ...


class _ShapeUnpickler(pickle.Unpickler):
    """Turns tensors into TensorInfo. It imports and runs nothing that the file names."""

    def find_class(self, module: str, name: str) -> Any:
        if name == "_rebuild_tensor_v2":
            return lambda storage, _offset, shape, *_: TensorInfo(
                tuple(shape), storage[0], math.prod(shape) * storage[1]
            )
        if name == "_rebuild_parameter":
            return lambda tensor, *_: tensor
        if name.endswith("Storage"):
            return _TORCH_STORAGES.get(name, (name, 1))
        return OrderedDict if name == "OrderedDict" else _Inert

    def persistent_load(self, key: Any) -> Any:
        return key[1]  # of ("storage", its class, its name, its device, its length)


def _parse_torch(stream: IO[bytes]) -> Header:
    """`torch.save` writes a zip whose first member is the pickle, not compressed."""
    zip_header = _take(stream, 30)
    if not zip_header.startswith(b"PK"):
        return Header({})  # the format before torch 1.6: the config has to do
    _take(stream, sum(struct.unpack("<HH", zip_header[26:])))  # the member's name and padding
    saved = _ShapeUnpickler(stream).load()
    if not isinstance(saved, dict):
        raise ValueError("it holds no state dict")
    state = saved.get("model_state_dict") or saved.get("model") or saved
    settings = saved.get("model_args") or saved.get("config")
    return Header(
        {name: tensor for name, tensor in dict(state).items() if isinstance(tensor, TensorInfo)},
        settings if isinstance(settings, dict) else {},
    )
