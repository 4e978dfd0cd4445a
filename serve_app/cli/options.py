"""The arguments and flags that several commands take."""

from pathlib import Path
from typing import Annotated

import typer

DEFAULT_CONFIG = Path(__file__).parents[1] / "default_config.yaml"

ConfigOrModels = Annotated[
    list[str] | None,
    typer.Argument(
        metavar="[CONFIG | MODEL...]",
        help="A config, or models by hub id or path. By default ./config.yaml, or without one "
        "the default fleet.",
        show_default=False,
    ),
]
Port = Annotated[int | None, typer.Option(min=1, max=65535, help="Of the API.")]
Url = Annotated[str | None, typer.Argument(help="The fleet's API. By default port 8000 here.")]
CaFile = Annotated[Path | None, typer.Option(help="The certificate to trust over HTTPS, as PEM.")]
ApiKey = Annotated[str | None, typer.Option(envvar="FLEETSERVE_API_KEY", help="If it needs one.")]
AsJson = Annotated[bool, typer.Option("--json", help="Print JSON.")]
Revision = Annotated[str | None, typer.Option(help="A hub branch, tag or commit.")]
