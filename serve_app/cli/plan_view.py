"""The plan for a terminal: a table of deployments, and a picture of how each GPU is divided."""

from collections.abc import Iterator, Mapping
from itertools import accumulate, cycle, groupby

from rich import box
from rich.console import Group, RenderableType
from rich.filesize import decimal
from rich.table import Table
from rich.text import Text

from deployments.adapters.listing import describe_local
from deployments.files.downloads import free_cache_bytes
from deployments.protocol.budgets import MIB
from deployments.protocol.specs import ModelSpec
from serve_app.deploying.changes import ModelChange
from serve_app.planning.model_needs import gib
from serve_app.planning.plan import ModelPlan, Plan, PoolPlan

_BAR_COLUMNS = 56
_COLOURS = ("cyan", "green", "yellow", "magenta", "blue", "red")
_ACTION_STYLES = {
    "start": "green",
    "restart": "yellow",
    "update": "cyan",
    "stay": "dim",
    "go": "red",
}


def render_plan(plan: Plan) -> RenderableType:
    colours = dict(zip(plan.models, cycle(_COLOURS)))
    parts: list[RenderableType] = [_table(plan, colours)]
    for name, pool in plan.pools.items():
        models = {key: model for key, model in plan.models.items() if model.pool == name}
        parts += _picture(pool, models, colours)
    for name, model in plan.models.items():
        parts += [Text(f"{name}: {note}", "yellow") for note in model.notes]
        if model.kernels_reason:
            parts.append(Text(f"{name}: {model.kernels_reason}", "yellow"))
        if model.batches is False:
            parts.append(
                Text(f"{name}: runs one request at a time: {model.batches_reason}", "yellow")
            )
    parts += describe_turns(plan)
    parts += [Text(f"{name} cannot load: {why}", "red") for name, why in plan.failed.items()]
    return Group(*parts)


def render_adapters(plan: Plan, specs: Mapping[str, ModelSpec]) -> list[Text]:
    lines = []
    for name, model in plan.models.items():
        if specs[name].adapters is not None:
            count, problems = describe_local(name, specs[name])
            pool = f"a pool of {model.adapter_bytes / MIB:.0f} MiB in each replica"
            lines += [
                Text(f"{name}: {count} adapters, and {pool}"),
                *(Text(p, "red") for p in problems),
            ]
    return lines


def render_changes(changes: Mapping[str, ModelChange]) -> RenderableType:
    table = Table("Model", "Change", "", box=box.SIMPLE_HEAD, pad_edge=False, show_edge=False)
    for name, change in changes.items():
        table.add_row(name, Text(change.action, _ACTION_STYLES[change.action]), change.detail)
    return table


def render_verdict(plan: Plan, where: str, download_bytes: Mapping[str, int]) -> RenderableType:
    if not plan.models:
        return Text("Nothing can be served.", "red")
    subject = "The rest" if plan.failed else "It"
    return Group(Text(f"{subject} fits {where}.", "green"), describe_download(download_bytes))


def describe_download(sizes_bytes: Mapping[str, int]) -> Text:
    if not (total_bytes := sum(sizes_bytes.values())):
        return Text("Nothing is left to download.")
    free_bytes = free_cache_bytes()
    text = f"The download is {decimal(total_bytes)}, and the cache's disk has {decimal(free_bytes)}"
    return Text(f"{text} free.", "red" if total_bytes > free_bytes else "")


def describe_turns(plan: Plan) -> list[Text]:
    return [
        Text(f"These take turns, and reserve less than they use: {', '.join(group)}")
        for group in plan.turn_takers()
    ]


def _table(plan: Plan, colours: Mapping[str, str]) -> Table:
    table = Table(box=box.SIMPLE_HEAD, pad_edge=False, collapse_padding=True, show_edge=False)
    for title in ("Model", "Backend", "Device"):
        table.add_column(title, overflow="fold")
    for title in ("GPUs", "CPUs", "Memory", "Context", "KV", "Replicas"):
        table.add_column(title, justify="right", no_wrap=True)
    for name, model in plan.models.items():
        table.add_row(
            Text(name, colours[name]),
            model.backend + (f"\n{model.kernels} kernels" if model.kernels else ""),
            model.share.device,
            f"{model.num_gpus:g}",
            f"{model.num_cpus:.3g}",
            gib(model.memory_bytes),
            str(model.share.max_context),
            str(model.share.kv_tokens or ""),
            f"{model.min_replicas}-{model.max_replicas}",
        )
    ingress = plan.ingress
    replicas = f"{ingress.min_replicas}-{ingress.max_replicas}"
    table.add_row("ingress", "", "cpu", "0", f"{ingress.num_cpus:.3g}", "", "", "", replicas)
    return table


def _picture(
    pool: PoolPlan, models: Mapping[str, ModelPlan], colours: Mapping[str, str]
) -> Iterator[Text]:
    size = f" of {gib(pool.gpu_memory_bytes)}" if pool.gpu_memory_bytes else ""
    yield Text(f"\nGPUs{size}, at the minimum replicas (Ray may arrange them otherwise):")
    first = 0
    for placed, alike in groupby(_arrange(pool, models)):
        count = len(list(alike))
        label = f"{first}-{first + count - 1}" if count > 1 else str(first)
        first += count
        free = max(0, 1 - sum(fraction for _, fraction in placed))
        yield Text.assemble(f"GPU {label:<6}", _bar(placed, colours), f" {free:4.0%} free")


def _arrange(pool: PoolPlan, models: Mapping[str, ModelPlan]) -> list[list[tuple[str, float]]]:
    """One placement of the minimum replicas: largest first, each on the first node with room."""
    nodes: list[list[list[tuple[str, float]]]] = [
        [[] for _ in range(gpus)] for gpus in pool.gpus_per_node
    ]
    for name, model in sorted(models.items(), key=lambda item: -item[1].num_gpus):
        fraction, count = min(model.num_gpus, 1), max(1, int(model.num_gpus))
        for _ in range(model.min_replicas):
            for node in nodes:
                roomy = [gpu for gpu in node if sum(s for _, s in gpu) + fraction <= 1 + 1e-9]
                if len(roomy) >= count:
                    for gpu in sorted(roomy, key=lambda gpu: -sum(s for _, s in gpu))[:count]:
                        gpu.append((name, fraction))
                    break
    return [gpu for node in nodes for gpu in node]


def _bar(placed: list[tuple[str, float]], colours: Mapping[str, str]) -> Text:
    bar = Text()
    for (name, _), end in zip(placed, accumulate(fraction for _, fraction in placed), strict=True):
        if (width := round(end * _BAR_COLUMNS) - len(bar)) > 0:
            bar.append(f"|{name}".ljust(width, "=")[:width], f"reverse {colours[name]}")
    return Text.assemble(bar, ("." * (_BAR_COLUMNS - len(bar)), "dim"))
