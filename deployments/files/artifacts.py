"""The caches of derived files, such as a GGUF conversion or the compiled kernels.

An entry is a folder, keyed by all that it depends on. It appears whole or not at all, and processes
that want it at once build it once. What is derived from a model is in the Hugging Face assets
cache, which nodes may share. What holds for one machine is in the user's cache directory.
"""

import hashlib
import json
import logging
import os
import re
import shutil
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from filelock import FileLock

from deployments.errors import LoadError
from deployments.files.folders import check_owner, machine_cache, model_cache
from deployments.files.in_use import hold
from deployments.files.sources import Source

logger = logging.getLogger(__name__)

_SIDE_SUFFIXES = (".json", ".txt", ".model", ".jinja", ".tiktoken", ".py", ".onnx_data", ".data")


def cached_artifact(
    source: Source,
    kind: str,
    version: int,
    settings: Mapping[str, Any],
    build: Callable[[Path], object],
) -> Path:
    """The folder that `build` filled, now or earlier. Fetches the source.

    `kind` names the format, such as `gguf`. Raise `version` when `build` changes what it writes.
    `settings` is whatever else the result depends on, as JSON. `build` gets an empty folder,
    which is renamed afterwards.
    """
    key = _key([_revision(source), source.file, version, settings])
    try:
        entry = model_cache(kind, label_of(source)) / key
        _ensure(entry, build)
    except OSError as error:
        raise LoadError(
            f"cannot write {source} as {kind}: {error}. HF_ASSETS_CACHE moves the cache"
        ) from error
    return entry


def label_of(source: Source) -> str:
    """The name of the folder for what is derived from it."""
    label = re.sub(r"[^\w.-]+", "--", source.folder.name if source.folder else source.repo_id)
    return label if label.strip(".") else "model"


def cached_on_machine(kind: str, identity: object, build: Callable[[Path], object]) -> Path:
    """The folder that `build` filled for this JSON `identity`. Raises OSError if it cannot be."""
    entry = machine_cache(kind) / _key(identity)
    _ensure(entry, build)
    return entry


def file_identity(path: Path) -> list[object]:
    """Changes when the file is replaced or written to."""
    stat = path.stat()
    return [str(path.resolve()), stat.st_size, stat.st_mtime_ns]


def flush_to_disk(path: Path) -> None:
    """Call before a rename: a power cut could otherwise leave an empty file under the new name."""
    with path.open("rb") as file:
        os.fsync(file.fileno())


def _key(identity: object) -> str:
    return hashlib.sha256(json.dumps(identity, sort_keys=True).encode()).hexdigest()[:20]


def _ensure(entry: Path, build: Callable[[Path], object]) -> None:
    hold(entry)
    if not entry.is_dir():
        # The kernel releases the lock of a process that dies, so nobody waits for ever.
        with FileLock(entry.with_suffix(".lock")):
            if not entry.is_dir():
                logger.info("Writing %s", entry)
                _publish(entry, build)
            hold(entry)
    check_owner(entry)


def _revision(source: Source) -> object:
    folder = source.fetch()
    if source.folder is None:
        return [source.repo_id, folder.name]  # a snapshot is named after its commit
    # Other files, such as a training log or a conversion saved beside the model, do not count.
    names = source.list_files()
    read = [*source.weight_files(names), *(n for n in names if n.endswith(_SIDE_SUFFIXES))]
    stats = {name: (folder / name).stat() for name in read}
    return [str(folder.resolve()), {n: [s.st_size, s.st_mtime_ns] for n, s in stats.items()}]


def _publish(entry: Path, build: Callable[[Path], object]) -> None:
    partial = entry.with_suffix(".partial")
    shutil.rmtree(partial, ignore_errors=True)  # left by a builder that was killed
    partial.mkdir(0o700)
    try:
        build(partial)
        for path in partial.rglob("*"):
            if path.is_file():
                flush_to_disk(path)
        partial.rename(entry)
    finally:
        shutil.rmtree(partial, ignore_errors=True)
