"""`fleetserve plan`: what each model would get, whether it fits, and what is left to download."""

from typing import TYPE_CHECKING, Annotated

import typer

from serve_app.cli.options import ApiKey, AsJson, CaFile, ConfigOrModels
from serve_app.cli.terminal import console, print_json

if TYPE_CHECKING:
    from serve_app.config import FleetConfig
    from serve_app.planning.nodes import Cluster


def plan(
    config: ConfigOrModels = None,
    gpus: Annotated[int | None, typer.Option(min=0, help="Plan for this many GPUs.")] = None,
    gpu_memory: Annotated[str | None, typer.Option(help="Of each, such as 24GiB.")] = None,
    as_json: AsJson = False,
    against: Annotated[
        str | None,
        typer.Option(metavar="URL", help="Say what a deploy would change in this fleet."),
    ] = None,
    api_key: ApiKey = None,
    ca_file: CaFile = None,
) -> None:
    """Say whether the models fit, and what each would get. It downloads no weights."""
    from deployments.sizing.shares import PlanError
    from serve_app.cli import plan_view as view
    from serve_app.cli.model_arguments import read_fleet
    from serve_app.cli.plan_against import plan_against
    from serve_app.cli.status_view import describe_routes, fetch_plan
    from serve_app.cli.target import find_target
    from serve_app.config import fleet_application, parse_args
    from serve_app.local.pulling import download_sizes
    from serve_app.planning.planner import make_plan

    if bool(gpus) != bool(gpu_memory):
        raise typer.BadParameter("--gpus and --gpu-memory go together")
    if against and gpus is not None:
        raise typer.BadParameter("--against plans for that fleet's own GPUs: leave out --gpus")
    application = fleet_application(read_fleet(config or []))
    fleet = parse_args(application["args"])
    if against:
        running = fetch_plan(find_target(against, ca_file, api_key))
        made, changes = plan_against(application, running)
        extra: dict[str, object] = {
            "changes": {name: vars(change) for name, change in changes.items()}
        }
        ending = view.render_changes(changes)
    else:
        cluster, where = _cluster(fleet, gpus, gpu_memory)
        try:
            made = make_plan(fleet.models, cluster)
        except PlanError:
            if not as_json:
                console.print(view.describe_download(download_sizes(fleet.models)))
            raise
        sizes = download_sizes({name: fleet.models[name] for name in made.models})
        extra, ending = {"download_bytes": sizes}, view.render_verdict(made, where, sizes)
    if as_json:
        print_json(made.model_dump(mode="json") | extra)
    else:
        routes = describe_routes({name: vars(route) for name, route in fleet.routes.items()})
        parts = view.render_plan(made), *view.render_adapters(made, fleet.models), *routes
        for part in (*parts, "", ending):
            console.print(part, soft_wrap=False)
    raise typer.Exit(1 if made.failed else 0)


def _cluster(
    fleet: "FleetConfig", gpus: int | None, gpu_memory: str | None
) -> tuple["Cluster", str]:
    """The nodes to plan for, and what to call them."""
    from pydantic import TypeAdapter, ValidationError

    from deployments.protocol.settings import Bytes
    from serve_app.planning import nodes

    if gpus is None and fleet.cluster:
        return nodes.declared_cluster(fleet.cluster), "the nodes of args.cluster"
    if gpus is None:
        return nodes.local_cluster(), "this machine"
    try:
        memory_bytes = int(TypeAdapter(Bytes).validate_python(gpu_memory)) if gpu_memory else 0
    except ValidationError:
        message = f"--gpu-memory: '{gpu_memory}' is not a size such as 24GiB"
        raise typer.BadParameter(message) from None
    return nodes.described_cluster(gpus, memory_bytes), "such a machine"
