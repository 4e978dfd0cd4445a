"""The `fleetserve` command. Each subcommand imports what it needs, so that `--help` is quick."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.metadata import version
from pathlib import Path
from typing import Annotated, Any

import typer
from pydantic import TypeAdapter, ValidationError
from rich.console import Console
from rich.markup import escape

from deployments.errors import FleetError
from deployments.protocol.settings import Bytes

app = typer.Typer(no_args_is_help=True, add_completion=False)
console = Console(highlight=False, soft_wrap=True)

DEFAULT_CONFIG = Path(__file__).parents[1] / "default_config.yaml"
Config = Annotated[
    Path | None, typer.Argument(help="By default ./config.yaml, or without one the default fleet.")
]
Port = Annotated[int | None, typer.Option(min=1, max=65535, help="Of the API.")]
Url = Annotated[str | None, typer.Argument(help="The fleet's API. By default port 8000 here.")]
CaFile = Annotated[Path | None, typer.Option(help="The certificate to trust over HTTPS, as PEM.")]
ApiKey = Annotated[str | None, typer.Option(envvar="FLEETSERVE_API_KEY", help="If it needs one.")]


def _print_version(is_asked: bool) -> None:
    if is_asked:
        typer.echo(f"fleetserve {version('fleetserve')}")
        raise typer.Exit


@app.callback()
def _options(
    _: Annotated[
        bool,
        typer.Option(
            "--version", callback=_print_version, is_eager=True, help="Print the version."
        ),
    ] = False,
) -> None:
    """One URL in front of a mixed fleet of models."""


@app.command()
def up(
    config: Annotated[
        list[str] | None,
        typer.Argument(
            metavar="[CONFIG | MODEL...]",
            help="A config, or models by hub id or path. By default ./config.yaml, or without one "
            "the default fleet.",
        ),
    ] = None,
    port: Port = None,
    host: Annotated[str | None, typer.Option(help="The address that the API listens on.")] = None,
    allow_anonymous: Annotated[
        bool, typer.Option("--allow-anonymous", help="Serve beyond loopback with no API keys.")
    ] = False,
) -> None:
    """Start a private local Ray and serve the fleet on it, until Ctrl-C."""
    from serve_app.cli.model_arguments import document_of, is_config
    from serve_app.local import launcher
    from serve_app.local.launch_record import Flags

    words, path = config or [], None
    with _reporting_errors():
        if not words or (len(words) == 1 and is_config(words[0])):
            path = _or_default(Path(words[0]) if words else None).expanduser()
        document = _read_local(path) if path else document_of(words)
        flags = Flags(port=port, host=host or None, allow_anonymous=allow_anonymous)
        launcher.up(flags.over(document), flags, console, path and path.resolve())


@app.command()
def apply(
    config: Annotated[Path, typer.Argument()] = Path("config.yaml"), port: Port = None
) -> None:
    """Send an edited config to the running local fleet, and follow it until it is done."""
    from serve_app.cli.plan_view import render_changes
    from serve_app.config import with_defaults
    from serve_app.local import apply as local
    from serve_app.local.launch_record import find_launch

    path = config.expanduser()
    with _reporting_errors():
        document = _read_local(path)
        fleet = find_launch(path.resolve(), with_defaults(document)["http_options"]["port"], port)
        with console.status(f"Changing the fleet at {fleet.url}"):
            local.apply(document, fleet, lambda changes: console.print(render_changes(changes)))
    console.print("Applied.")


@app.command()
def doctor() -> None:
    """Check whether this machine can serve, and name the remedy for each problem."""
    from serve_app.local.doctor import report

    raise typer.Exit(report(console))


@app.command()
def init(path: Annotated[Path, typer.Argument()] = Path("config.yaml")) -> None:
    """Write a commented config of the default fleet."""
    with _reporting_errors():
        try:
            with path.open("x") as file:
                file.write(DEFAULT_CONFIG.read_text())
        except OSError as error:
            raise FleetError(f"cannot write {path}: {error.strerror}") from None
    console.print(f"Wrote {escape(str(path))}")


@app.command()
def schema() -> None:
    """Print the JSON Schema of the config, for an editor."""
    from serve_app.config import json_schema

    typer.echo(json.dumps(json_schema(), indent=2))


@app.command()
def plan(
    config: Config = None,
    gpus: Annotated[int | None, typer.Option(min=0, help="Plan for this many GPUs.")] = None,
    gpu_memory: Annotated[str | None, typer.Option(help="Of each, such as 24GiB.")] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON.")] = False,
    against: Annotated[
        str | None,
        typer.Option(metavar="URL", help="Say what a deploy would change in this fleet."),
    ] = None,
    api_key: ApiKey = None,
    ca_file: CaFile = None,
) -> None:
    """Print what each model would get, without loading any weights."""
    from serve_app.cli.plan_against import plan_against
    from serve_app.cli.plan_view import render_adapters, render_changes, render_plan
    from serve_app.cli.status_view import fetch_plan
    from serve_app.cli.target import find_target
    from serve_app.config import fleet_application, parse_args, read_document
    from serve_app.planning import nodes
    from serve_app.planning.planner import make_plan

    if bool(gpus) != bool(gpu_memory):
        raise typer.BadParameter("--gpus and --gpu-memory go together")
    if against and gpus is not None:
        raise typer.BadParameter("--against plans for that fleet's own GPUs: leave out --gpus")
    with _reporting_errors():
        application = fleet_application(read_document(_or_default(config)))
        fleet, changes = parse_args(application["args"]), None
        if against:
            url, tls = find_target(against, ca_file)
            made, changes = plan_against(application, fetch_plan(url, api_key, tls))
        elif gpus is not None:
            memory_bytes = _parse_size(gpu_memory) if gpu_memory else 0
            made = make_plan(fleet.models, nodes.described_cluster(gpus, memory_bytes))
        elif fleet.cluster:
            made = make_plan(fleet.models, nodes.declared_cluster(fleet.cluster))
        else:
            made = make_plan(fleet.models, nodes.local_cluster())
    if as_json:
        extra = {} if changes is None else {"changes": {n: vars(c) for n, c in changes.items()}}
        typer.echo(json.dumps(made.model_dump(mode="json") | extra, indent=2))
    else:
        console.print(
            render_plan(made), *render_adapters(made, fleet.models), sep="\n", soft_wrap=False
        )
        if changes:
            console.print("", render_changes(changes), soft_wrap=False)
    raise typer.Exit(1 if made.failed else 0)


@app.command()
def status(url: Url = None, api_key: ApiKey = None, ca_file: CaFile = None) -> None:
    """Show the replicas, load and latency of each model of a running fleet."""
    from serve_app.cli.status_view import fetch_plan, render_status
    from serve_app.cli.target import find_target

    with _reporting_errors():
        url, tls = find_target(url, ca_file)
        console.print(render_status(fetch_plan(url, api_key, tls)), soft_wrap=False)


@app.command()
def bench(
    url: Url = None,
    model: Annotated[list[str] | None, typer.Option(help="Only this one. Repeatable.")] = None,
    streams: Annotated[int, typer.Option(min=1, help="Requests in flight.")] = 16,
    requests: Annotated[int, typer.Option(min=1, help="That each stream sends in turn.")] = 2,
    tokens: Annotated[int, typer.Option(min=1, help="New tokens in each reply.")] = 48,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON.")] = False,
    api_key: ApiKey = None,
    ca_file: CaFile = None,
) -> None:
    """Load each model of a running fleet in turn, and report its throughput and latency."""
    import asyncio
    import json

    from serve_app.bench.fleet import Load, choose_models, measure_models, render_figures
    from serve_app.cli.status_view import fetch_plan
    from serve_app.cli.target import find_target

    with _reporting_errors():
        url, tls = find_target(url, ca_file)
        kinds = choose_models(fetch_plan(url, api_key, tls), model or [])
    figures = asyncio.run(measure_models(url, api_key, kinds, Load(streams, requests, tokens), tls))
    if as_json:
        typer.echo(json.dumps(figures, indent=2))
    else:
        console.print(render_figures(figures), soft_wrap=False)
    raise typer.Exit(1 if any("error" in each for each in figures.values()) else 0)


@app.command()
def convert(
    source: Annotated[str, typer.Argument(help="A hub id or a folder of safetensors.")],
    out: Annotated[Path, typer.Argument(help="The .gguf file to write.")],
    quantization: Annotated[str, typer.Option(help="Such as q8_0, q4_0 or f16.")] = "q8_0",
    revision: Annotated[str | None, typer.Option(help="A hub branch, tag or commit.")] = None,
) -> None:
    """Convert a Llama or Qwen2 family model to GGUF."""
    from deployments.backends.llama import convert as gguf_convert
    from deployments.files.sources import Source
    from deployments.protocol.specs import BaseSpec

    with _reporting_errors():
        files = Source.of(BaseSpec(source=source, revision=revision))
        gguf_convert.convert(files, out, quantization.lower())
    console.print(f"Wrote {escape(str(out))} ({out.stat().st_size / 2**20:.0f} MiB)")


def _read_local(path: Path) -> dict[str, Any]:
    """A config for this machine's fleet."""
    from serve_app.config import read_document
    from serve_app.http import https

    document = read_document(path)
    http_options = https.with_absolute_paths(document.get("http_options") or {}, path.parent)
    return document | {"http_options": http_options}


def _or_default(config: Path | None) -> Path:
    return config or (Path("config.yaml") if Path("config.yaml").exists() else DEFAULT_CONFIG)


def _parse_size(text: str) -> int:
    try:
        return int(TypeAdapter(Bytes).validate_python(text))
    except ValidationError:
        raise typer.BadParameter(f"--gpu-memory: '{text}' is not a size such as 24GiB") from None


@contextmanager
def _reporting_errors() -> Iterator[None]:
    try:
        yield
    except FleetError as error:
        Console(stderr=True, highlight=False, soft_wrap=True).print(
            f"[red]Error:[/] {escape(str(error))}"
        )
        raise typer.Exit(1) from None
