"""Has llama.cpp choose LongRoPE's factors as engine/longrope.py needs.

llama.cpp takes the long ones throughout if its context, which is our whole pool, is over the
original length. So that length is overridden with the pool's size: a pool then has the short
factors, and a slightly larger pool has the long ones.
"""

from collections.abc import Sequence
from pathlib import Path

from deployments.files.gguf_types import LONG_FACTORS, ORIGINAL_LENGTH, longrope_length
from deployments.files.sources import Source
from deployments.files.tensor_headers import read_header

_MOST_HEADER_BYTES = 32 * 2**20  # twice that of a vocabulary of 262,144 tokens


def read_longrope(paths: Sequence[Path], pool_tokens: int) -> tuple[int | None, dict[str, int]]:
    """The original length if the model has LongRoPE, and the metadata to override."""
    if not any(map(_names_long_factors, paths)):
        return None, {}
    headers = [read_header(Source(path.parent), path.name) for path in paths]
    metadata = headers[0].metadata
    length = longrope_length(metadata, [name for header in headers for name in header.tensors])
    key = f"{metadata['general.architecture']}.{ORIGINAL_LENGTH}"
    return length, {key: pool_tokens} if length else {}


def _names_long_factors(path: Path) -> bool:
    """Parsing a header, with its vocabulary, would slow the start of every other model."""
    with path.open("rb") as file:
        return LONG_FACTORS.encode() in file.read(_MOST_HEADER_BYTES)
