"""`fleetserve init` and `schema`: writing a config."""

import re
from pathlib import Path
from typing import Annotated

import typer

from deployments.errors import FleetError
from serve_app.cli.options import DEFAULT_CONFIG
from serve_app.cli.terminal import console, print_json

_MODEL_INDENT = " " * 8
_MODEL_LINES = re.compile(rf"(^{_MODEL_INDENT}.*\n)+", re.MULTILINE)


def init(
    words: Annotated[
        list[str] | None,
        typer.Argument(
            metavar="[MODEL...] [FILE.yaml]",
            help="Models by hub id or path, or else the default ones; and the file, or else "
            "./config.yaml.",
            show_default=False,
        ),
    ] = None,
) -> None:
    """Write a config that both `fleetserve up` and `serve deploy` take."""
    from serve_app.cli.model_arguments import CONFIG_SUFFIXES

    files = [word for word in words or () if word.lower().endswith(CONFIG_SUFFIXES)]
    if len(files) > 1:
        raise FleetError(f"name one file to write, not {' and '.join(files)}")
    path = Path(files[0] if files else "config.yaml").expanduser()
    sources = [word for word in words or () if word not in files]
    try:
        _write_new(path, _config_of(sources) if sources else DEFAULT_CONFIG.read_text())
    except OSError as error:
        raise FleetError(f"cannot write {path}: {error.strerror}") from None
    console.print(f"Wrote {path}", markup=False)


def schema() -> None:
    """Print the JSON Schema of the config, for an editor."""
    from serve_app.config import json_schema

    print_json(json_schema())


def _config_of(sources: list[str]) -> str:
    """The default config, with these models in place of its own."""
    import yaml

    from deployments.files.hub import silence_client
    from serve_app.cli.model_arguments import models_of

    silence_client()
    models = models_of(sources)
    text = yaml.safe_dump(models, default_flow_style=None, width=1 << 20, sort_keys=False)
    lines = "".join(_MODEL_INDENT + line for line in text.splitlines(keepends=True))
    return _MODEL_LINES.sub(lambda _: lines, DEFAULT_CONFIG.read_text(), count=1)


def _write_new(path: Path, text: str) -> None:
    """Whole or not at all, and over no other file."""
    file = path.open("x", encoding="utf-8")
    try:
        with file:
            file.write(text)
    except BaseException:
        path.unlink()
        raise
