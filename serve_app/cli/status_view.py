"""`fleetserve status`: a running fleet's `/plan` as a table."""

import time
from collections.abc import Iterator, Mapping
from typing import Any

from rich import box
from rich.console import Group, RenderableType
from rich.table import Table
from rich.text import Text

from deployments.adapters.listing import adapter_problem
from serve_app.cli.target import NoFleet, Target
from serve_app.cli.terminal import at_full_width, printable


def fetch_plan(target: Target) -> dict[str, Any]:
    plan = target.get_json("/plan")
    if not isinstance(plan, dict) or not plan.keys() >= {"models", "failed"}:
        raise NoFleet(f"no fleet answers at {target.url}: its answer is not a plan")
    return plan


def is_whole(plan: dict[str, Any]) -> bool:
    """Whether the key that asked may see the whole fleet."""
    return (plan.get("client") or {}).get("admin", True)


def list_problems(plan: dict[str, Any]) -> list[str]:
    problems = [f"{name} cannot load: {why}" for name, why in plan["failed"].items()]
    for name, model in plan["models"].items():
        if why := model.get("update_error"):
            problems.append(
                f"{name} serves its old version, because the new one cannot load: {why}"
            )
        for adapter, why in model.get("adapters", {}).get("errors", {}).items():
            problems.append(adapter_problem(name, adapter, why))
    leads = {
        "deploy_error": "The latest deploy failed",
        "keys_error": "API keys",
        "tracing_error": "Tracing",
        "warning": "Warning",
    }
    return problems + [f"{lead}: {plan[key]}" for key, lead in leads.items() if plan.get(key)]


def render_status(plan: dict[str, Any]) -> RenderableType:
    figures = ("Replicas", "Running", "Queued", "Tokens/s", "p50 ms", "p90 ms", "Errors")
    table = Table(
        "Model", "Status", *figures, box=box.SIMPLE_HEAD, pad_edge=False, padding=(0, 0, 0, 1)
    )
    notes = [Text(printable(problem), "red") for problem in list_problems(plan)]
    if not is_whole(plan):
        notes.append(Text("These are one client's models and counts. An admin's key shows all."))
    for name, model in plan["models"].items():
        load = model.get("load", {})
        queued = max(0, load["in_flight"] - load["running"]) if "running" in load else None
        values = [load.get("running"), queued]
        values += map(load.get, ("tokens_per_s", "latency_p50_ms", "latency_p90_ms", "errors"))
        replicas = f"{model['replicas']} ({model['min_replicas']}-{model['max_replicas']})"
        cells = ("-" if value is None else f"{value:.0f}" for value in values)
        status = model["status"] + (", updating" if model.get("updating") else "")
        table.add_row(name, status, replicas, *cells)
        if "adapters" in model:
            notes.append(Text(f"{name}: {model['adapters']['served']} adapters"))
        if model.get("sleep_after_s") is not None:
            notes.append(Text(f"{name}: {_describe_sleep(model)}"))
    notes += describe_routes(plan.get("routes", {}))
    for name, each in {**plan["models"], "ingress": plan.get("ingress", {})}.items():
        if change := each.get("last_scaling"):
            when = time.strftime("%H:%M:%S", time.localtime(change["at"]))
            notes.append(Text(f"{when} {name} to {change['replicas']}: {change['reason']}"))
    return Group(at_full_width(table), *notes)


def describe_routes(routes: Mapping[str, Mapping[str, Any]]) -> Iterator[Text]:
    for name, route in routes.items():
        total = sum(route["models"].values())
        split = ", ".join(f"{to} {100 * part / total:.3g}%" for to, part in route["models"].items())
        fallback = f"; falls back to {', '.join(route['fallback'])}" if route["fallback"] else ""
        yield Text(f"Route {name}: {split}{fallback}")


def _describe_sleep(model: dict[str, Any]) -> str:
    awake = max(0, model["replicas"] - model.get("load", {}).get("asleep", 0))
    parts = [f"{awake} of {model['replicas']} awake"]
    if "wake_s" in model:
        parts.append(f"wakes in {model['wake_s']:.1f} s")
    if (model["claim"] or {}).get("releasable"):
        parts.append(f"takes turns in {model['pool'] or 'RAM'}")
    return ", ".join(parts)
