"""`fleetserve status` and `bench`: how a running fleet is doing."""

from typing import Annotated

import typer

from serve_app.cli.options import ApiKey, AsJson, CaFile, Url
from serve_app.cli.terminal import console, print_json


def status(
    url: Url = None, as_json: AsJson = False, api_key: ApiKey = None, ca_file: CaFile = None
) -> None:
    """Show the replicas, load and latency of each model of a running fleet."""
    from serve_app.cli.status_view import fetch_plan, render_status
    from serve_app.cli.target import find_target

    plan = fetch_plan(find_target(url, ca_file, api_key))
    if as_json:
        print_json(plan)
    else:
        console.print(render_status(plan))


def bench(
    url: Url = None,
    model: Annotated[list[str] | None, typer.Option(help="Only this one. Repeatable.")] = None,
    streams: Annotated[int, typer.Option(min=1, help="Requests in flight.")] = 16,
    requests: Annotated[int, typer.Option(min=1, help="That each stream sends in turn.")] = 2,
    tokens: Annotated[int, typer.Option(min=1, help="New tokens in each reply.")] = 48,
    as_json: AsJson = False,
    api_key: ApiKey = None,
    ca_file: CaFile = None,
) -> None:
    """Load each model of a running fleet in turn, and report its throughput and latency."""
    import asyncio

    from serve_app.bench.fleet import Load, choose_models, measure_models, render_figures
    from serve_app.cli.status_view import fetch_plan
    from serve_app.cli.target import find_target

    target, load = find_target(url, ca_file, api_key), Load(streams, requests, tokens)
    kinds = choose_models(fetch_plan(target), model or [])
    figures = asyncio.run(measure_models(target.url, target.api_key, kinds, load, target.tls))
    if as_json:
        print_json(figures)
    else:
        console.print(render_figures(figures), soft_wrap=False)
    raise typer.Exit(1 if any("error" in each for each in figures.values()) else 0)
