"""`fleetserve up MODEL [MODEL ...]`: the config of a fleet that is named on the command line."""

import re
from collections.abc import Sequence
from itertools import count
from pathlib import Path
from typing import Any

from deployments.errors import FleetError, LoadError
from deployments.sizing.model_kind import read_kind
from serve_app.config import IMPORT_PATH, INGRESS

_CONFIG_SUFFIXES = (".yaml", ".yml", ".json")
_WEIGHT_SUFFIXES = (".gguf", ".onnx", ".safetensors", ".bin", ".pt", ".pth")


def is_config(word: str) -> bool:
    path = Path(word).expanduser()
    is_file = path.exists() and not path.is_dir()
    return path.suffix.lower() in _CONFIG_SUFFIXES or (
        is_file and path.suffix not in _WEIGHT_SUFFIXES
    )


def document_of(sources: Sequence[str]) -> dict[str, Any]:
    """Each model's kind is read from its files, and its name is the end of its source."""
    models: dict[str, dict[str, str]] = {}
    for source in dict.fromkeys(sources):
        if is_config(source):
            raise FleetError(f"{source} is a config: give one config, or only models")
        if (path := Path(source).expanduser()).exists():
            source = str(path.absolute())
        try:
            kind = read_kind(source)
        except LoadError as error:
            raise FleetError(f"cannot serve {source}: {error}") from None
        models[_free_name(source, {*models, INGRESS})] = {"kind": kind, "source": source}
    application = {"name": "fleet", "import_path": IMPORT_PATH, "args": {"models": models}}
    return {"applications": [application]}


def _free_name(source: str, taken: set[str]) -> str:
    end = Path(source.removeprefix("builtin:")).name
    name = re.sub(r"[^\w.:-]+", "-", end, flags=re.ASCII).strip("_.:-") or "model"
    candidates = (name if number == 1 else f"{name}-{number}" for number in count(1))
    return next(candidate for candidate in candidates if candidate not in taken)
