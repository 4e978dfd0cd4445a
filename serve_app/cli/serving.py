"""`fleetserve up`, `apply` and `doctor`: the fleet on this machine."""

from pathlib import Path
from typing import Annotated

import typer

from serve_app.cli.options import DEFAULT_CONFIG, ConfigOrModels, Port
from serve_app.cli.terminal import console


def up(
    config: ConfigOrModels = None,
    port: Port = None,
    host: Annotated[str | None, typer.Option(help="The address that the API listens on.")] = None,
    allow_anonymous: Annotated[
        bool, typer.Option("--allow-anonymous", help="Serve beyond loopback with no API keys.")
    ] = False,
    log_dir: Annotated[
        Path | None, typer.Option(help="Where each run gets a folder for its logs.")
    ] = None,
) -> None:
    """Start a private local Ray and serve the fleet on it, until Ctrl-C."""
    from serve_app.cli.model_arguments import config_in, read_fleet
    from serve_app.config import fleet_application
    from serve_app.local import launcher
    from serve_app.local.launch_record import Flags

    path, document = config_in(config or []), read_fleet(config or [])
    if path:
        origin = "" if path == DEFAULT_CONFIG else str(path.resolve())
    else:
        models = fleet_application(document)["args"]["models"]
        origin = " ".join(model["source"] for model in models.values())
    flags = Flags(port=port, host=host or None, allow_anonymous=allow_anonymous, log_dir=log_dir)
    launcher.up(flags.over(document), flags, console, origin)


def apply(
    config: Annotated[Path, typer.Argument()] = Path("config.yaml"), port: Port = None
) -> None:
    """Send an edited config to the running local fleet, and follow it until it is done."""
    from serve_app.cli.model_arguments import read_local
    from serve_app.cli.plan_view import render_changes
    from serve_app.config import with_defaults
    from serve_app.local import apply as local
    from serve_app.local.launch_record import find_launch

    path = config.expanduser()
    document = read_local(path)
    fleet = find_launch(path.resolve(), with_defaults(document)["http_options"]["port"], port)
    try:
        with console.status(f"Changing the fleet at {fleet.url}"):
            local.apply(document, fleet, lambda changes: console.print(render_changes(changes)))
    except KeyboardInterrupt as interrupt:
        interrupt.add_note("The change may go on: see `fleetserve status`.")
        raise
    console.print("Applied.")


def doctor() -> None:
    """Check whether this machine can serve, and name the remedy for each problem."""
    from serve_app.local.doctor import report

    raise typer.Exit(report(console))
