"""`fleetserve pull` and `convert`: getting a model's files ahead of time."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from deployments.errors import FleetError, LoadError
from serve_app.cli.options import ConfigOrModels, Revision
from serve_app.cli.terminal import console, print_error, print_warning, stderr

if TYPE_CHECKING:
    from deployments.protocol.specs import BaseSpec


def pull(config: ConfigOrModels = None, revision: Revision = None) -> None:
    """Download all that the models need, so that `up` needs no network. It resumes."""
    from deployments.files.hub import silence_client
    from deployments.protocol.specs import BaseSpec
    from serve_app.cli.model_arguments import config_in, read_local
    from serve_app.config import fleet_application, parse_args

    silence_client()
    words, specs = config or [], list[BaseSpec]()
    if path := config_in(words):
        if revision:
            raise typer.BadParameter("--revision goes with a MODEL. In a config, set `revision`")
        specs += parse_args(fleet_application(read_local(path))["args"]).models.values()
    elif all(word.strip() for word in words):
        specs += (BaseSpec(source=word, revision=revision) for word in dict.fromkeys(words))
    else:
        raise FleetError("a model's name is empty")
    outcomes = [_pull(spec) for spec in specs]
    raise typer.Exit(0 if all(outcomes) else 1)


def convert(
    source: Annotated[str, typer.Argument(help="A hub id or a folder of safetensors.")],
    out: Annotated[Path, typer.Argument(help="The .gguf file to write.")],
    quantization: Annotated[str, typer.Option(help="Such as q8_0, q4_0 or f16.")] = "q8_0",
    revision: Revision = None,
) -> None:
    """Convert a Llama or Qwen2 family model to GGUF."""
    from deployments.backends.llama import convert as gguf_convert
    from deployments.files.hub import silence_client
    from deployments.files.sources import Source
    from deployments.protocol.specs import BaseSpec
    from serve_app.local.progress import showing_progress

    silence_client()
    if not source.strip():
        raise FleetError("a model's name is empty")
    files = Source.of(BaseSpec(source=source, revision=revision))
    with showing_progress(stderr) as progress:
        gguf_convert.convert(files, out, quantization.lower(), progress)
    console.print(f"Wrote {out} ({out.stat().st_size / 2**20:.0f} MiB)", markup=False)


def _pull(spec: "BaseSpec") -> bool:
    """Whether it succeeded. A failure does not keep the next model from being pulled."""
    from rich.filesize import decimal

    from serve_app.local import pulling
    from serve_app.local.progress import showing_progress

    try:
        with showing_progress(stderr) as progress:
            size_bytes = pulling.pull(spec, progress, print_warning)
    except LoadError as error:
        print_error(str(error))
        return False
    console.print(f"{spec.source} is ready ({decimal(size_bytes)})", markup=False)
    return True
