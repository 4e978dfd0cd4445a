"""`fleetserve cache`: what is on the disk, and getting rid of it."""

from collections.abc import Iterable
from typing import TYPE_CHECKING, Annotated

import typer

from serve_app.cli.options import AsJson
from serve_app.cli.terminal import console, print_json, printable

if TYPE_CHECKING:
    from deployments.files.cache_entries import Entry

commands = typer.Typer()


@commands.callback(invoke_without_command=True)
def cache(context: typer.Context, as_json: AsJson = False) -> None:
    """List the downloaded models and the files derived from them, or remove some."""
    if not context.invoked_subcommand:
        list_entries(as_json)


@commands.command("list")
def list_entries(as_json: AsJson = False) -> None:
    """List each entry with its size. So does `fleetserve cache` alone."""
    from rich import box
    from rich.filesize import decimal
    from rich.table import Column, Table
    from rich.text import Text

    from deployments.files.cache_entries import derived_entries, downloaded_entries

    rows = _add_up([*downloaded_entries(), *derived_entries()])
    if as_json:
        return print_json(rows)
    columns = Column("Model", overflow="fold"), "Files", Column("Size", justify="right"), ""
    table = Table(*columns, box=box.SIMPLE_HEAD, pad_edge=False, show_edge=False)
    for row in rows:
        model = Text(printable(row["model"] or "-"))
        note = "in use" if row["in_use"] else ""
        table.add_row(model, Text(printable(row["kind"])), decimal(row["size_bytes"]), note)
    table.add_row("Total", "", decimal(sum(row["size_bytes"] for row in rows)), style="bold")
    console.print(table, soft_wrap=False)


@commands.command()
def rm(
    models: Annotated[
        list[str], typer.Argument(metavar="MODEL...", help="As listed, or one GGUF file of it.")
    ],
) -> None:
    """Remove these downloaded models, and what was derived from them."""
    from deployments.errors import FleetError
    from deployments.files.cache_entries import entries_of

    named = {model: entries_of(model) for model in models}  # a wrong name removes nothing
    for model, entries in named.items():
        if any(entry.is_in_use() for entry in entries):
            raise FleetError(f"{model} is in use. Stop its fleet, or take it out of that, first")
    _remove(dict.fromkeys(entry for entries in named.values() for entry in entries))


@commands.command()
def clean() -> None:
    """Remove the files that Fleetserve derived, and makes again. Downloads stay."""
    from deployments.files.cache_entries import derived_entries

    _remove(derived_entries())


def _add_up(entries: Iterable["Entry"]) -> list[dict]:
    """One row for each model and kind of file."""
    rows: dict[tuple[str | None, str], dict] = {}
    for entry in entries:
        blank = {"model": entry.model, "kind": entry.kind, "size_bytes": 0, "in_use": False}
        row = rows.setdefault((entry.model, entry.kind), blank)
        row["size_bytes"] += entry.size_bytes()
        row["in_use"] |= entry.is_in_use()
    return sorted(rows.values(), key=lambda row: (not row["model"], (row["model"] or "").lower()))


def _remove(entries: Iterable["Entry"]) -> None:
    from rich.filesize import decimal

    removed_bytes = kept_bytes = 0
    for entry in entries:
        size_bytes = entry.size_bytes()
        if entry.remove():
            removed_bytes += size_bytes
        else:
            kept_bytes += size_bytes
    kept = f" Kept {decimal(kept_bytes)} that is in use." if kept_bytes else ""
    console.print(f"Removed {decimal(removed_bytes)}.{kept}")
