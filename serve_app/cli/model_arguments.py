"""`[CONFIG | MODEL...]`: the config of the fleet that the command line names."""

import re
from collections.abc import Collection, Sequence
from itertools import count
from pathlib import Path
from typing import Any

from deployments.errors import FleetError, LoadError
from deployments.files.hub import silence_client
from deployments.sizing.model_kind import read_kind
from serve_app.cli.options import DEFAULT_CONFIG
from serve_app.config import IMPORT_PATH, INGRESS, read_document
from serve_app.http import https

CONFIG_SUFFIXES = (".yaml", ".yml", ".json")
_WEIGHT_SUFFIXES = (".gguf", ".onnx", ".safetensors", ".bin", ".pt", ".pth")


def read_fleet(words: Sequence[str]) -> dict[str, Any]:
    silence_client()
    if path := config_in(words):
        return read_local(path)
    args = {"models": models_of(words)}
    return {"applications": [{"name": "fleet", "import_path": IMPORT_PATH, "args": args}]}


def config_in(words: Sequence[str]) -> Path | None:
    """None if the words are models."""
    if not words:
        return Path("config.yaml") if Path("config.yaml").exists() else DEFAULT_CONFIG
    config = next(filter(_is_config, words), None)
    if config and len(words) > 1:
        raise FleetError(f"{config} is a config: give one config, or only models")
    return Path(config).expanduser() if config else None


def read_local(path: Path) -> dict[str, Any]:
    """A config for this machine's fleet."""
    document = read_document(path)
    http_options = https.with_absolute_paths(document.get("http_options") or {}, path.parent)
    return document | {"http_options": http_options}


def models_of(sources: Sequence[str]) -> dict[str, dict[str, str]]:
    """For `args.models`. A model's kind is read from its files, and its name ends its source."""
    models: dict[str, dict[str, str]] = {}
    for source in dict.fromkeys(map(_absolute, sources)):
        try:
            kind = read_kind(source)
        except LoadError as error:
            raise FleetError(f"cannot serve {source}: {error}") from None
        models[_free_name(source, {*models, INGRESS})] = {"kind": kind, "source": source}
    return models


def _is_config(word: str) -> bool:
    path = Path(word).expanduser()
    is_file = path.exists() and not path.is_dir()
    return path.suffix.lower() in CONFIG_SUFFIXES or (
        is_file and path.suffix not in _WEIGHT_SUFFIXES
    )


def _absolute(source: str) -> str:
    if not source.strip():
        raise FleetError("a model's name is empty")
    path = Path(source).expanduser()
    folder, _, _gguf_type = str(path).rpartition(":")
    return str(path.absolute()) if path.exists() or (folder and Path(folder).is_dir()) else source


def _free_name(source: str, taken: Collection[str]) -> str:
    end = Path(source.removeprefix("builtin:")).name
    name = re.sub(r"[^\w.:-]+", "-", end, flags=re.ASCII).strip("_.:-") or "model"
    candidates = (name if number == 1 else f"{name}-{number}" for number in count(1))
    return next(candidate for candidate in candidates if candidate not in taken)
