"""An adapter's folder, which its owner may be changing: where it is, and whether it is whole."""

import os
import re
import time
import zipfile
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from deployments.errors import LoadError
from deployments.files import names
from deployments.files.sources import Source
from deployments.files.tensor_headers import Header, read_header
from deployments.protocol.specs import BaseSpec

TEXT_FILES = ("chat_template.jinja", "tokenizer_config.json", "generation_config.json")
# With the temporary names that rsync and others give them.
_WATCHED = re.compile(r"adapter_(config|model)|chat_template|(tokenizer|generation)_config")


class FileStamp(NamedTuple):
    name: str
    inode: int
    size_bytes: int
    changed_ns: int


Stamp = frozenset[FileStamp]
"""Differs after any change to an adapter's files. That of a missing folder is empty."""


def stamp_of(folder: Path) -> Stamp:
    stamps = set()
    with suppress(OSError), os.scandir(folder) as entries:
        for entry in (each for each in entries if _WATCHED.search(each.name)):
            with suppress(OSError):  # it was renamed meanwhile
                stat = entry.stat()
                stamps.add(FileStamp(entry.name, stat.st_ino, stat.st_size, stat.st_ctime_ns))
    return frozenset(stamps)


def unchanged_for_s(stamp: Stamp) -> float:
    """A time in the future, by a file server's clock, counts like one in the past."""
    return abs(time.time() - max((each.changed_ns for each in stamp), default=0) / 1e9)


def is_path(source: str) -> bool:
    return source.startswith(("/", "~", ".")) or Path(source).exists()


def fetch_adapter(source: str, revision: str | None, base: BaseSpec) -> Path:
    """Its local folder, or its snapshot of the hub. Raises LoadError."""
    if is_path(source):
        return Path(source).expanduser()
    spec = BaseSpec(source=source, revision=revision, local_files_only=base.local_files_only)
    return Source.of(spec).fetch_own()


def weights_name(folder: Path) -> str:
    """Raises a transient LoadError if the folder lacks the config or the weights."""
    try:
        found = [each.name for each in folder.iterdir()]
    except OSError as error:
        raise LoadError(f"its folder cannot be read: {error.strerror}", transient=True) from None
    if not (weights := names.adapter_weights(found)):
        has_config = names.ADAPTER_CONFIG in found
        missing = "adapter_model.safetensors" if has_config else names.ADAPTER_CONFIG
        raise LoadError(f"its folder has no {missing}", transient=True)
    return weights[0]


def read_whole(folder: Path) -> tuple[Header, dict[str, Any]]:
    """The header of its weights, and the other files' contents by name.

    A file that is cut short raises a transient LoadError, since its copy may still be going on.
    """
    source, name = Source(folder), weights_name(folder)
    try:
        header, size_bytes = read_header(source, name), (folder / name).stat().st_size
        if name.endswith(".safetensors"):
            tensors_bytes = sum(each.size_bytes for each in header.tensors.values())
            is_whole = size_bytes == header.data_offset_bytes + tensors_bytes
        else:
            is_whole = zipfile.is_zipfile(folder / name)
        if not is_whole:
            raise LoadError(f"{name} is cut short or damaged")
        present = [
            each for each in (names.ADAPTER_CONFIG, *TEXT_FILES) if (folder / each).is_file()
        ]
        return header, {each: _read(source, each) for each in present}
    except (LoadError, OSError, UnicodeDecodeError) as error:
        text = str(error).replace(f" in {folder}", "").replace(f"{folder}/", "")
        raise LoadError(text, transient=True) from None


def _read(source: Source, name: str) -> Any:
    if name.endswith(".json"):
        return source.read_json(name)
    return source.fetch_file(name).read_text("utf-8-sig")
