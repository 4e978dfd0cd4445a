"""`fleetserve usage`: requests and tokens by day, client and model."""

import csv
import io
import re
from datetime import date, datetime
from typing import Annotated, Any

import typer
from rich.table import Table
from rich.text import Text

from deployments.errors import FleetError
from serve_app.cli.options import ApiKey, AsJson, CaFile, Url
from serve_app.cli.terminal import at_full_width, console, print_json, printable

_NAMES = ("day", "client", "model")
_COUNTS = {
    "requests": "Requests",
    "errors": "Errors",
    "prompt_tokens": "Prompt",
    "cached_tokens": "Cached",
    "completion_tokens": "Completion",
    "audio_seconds": "Audio s",
}
_MONTH = "(jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*"
# What a spreadsheet would take for a formula, a number, a date, a time or a truth value.
_NOT_TEXT = re.compile(
    rf"[=+\-@'\s].*|([\d.,:/ -]|e[+-]?\d)+([ap]m?)?|[\d./ -]*{_MONTH}[\d./ -]+|[\d./ -]+{_MONTH}"
    "|true|false",
    re.IGNORECASE | re.DOTALL,
)


def _day_option(text: str) -> Any:
    return typer.Option(formats=["%Y-%m-%d"], metavar="YYYY-MM-DD", help=text)


def usage(
    url: Url = None,
    since: Annotated[datetime | None, _day_option("The first day, in UTC.")] = None,
    until: Annotated[datetime | None, _day_option("The last day, in UTC.")] = None,
    as_csv: Annotated[bool, typer.Option("--csv", help="Print CSV.")] = False,
    as_json: AsJson = False,
    api_key: ApiKey = None,
    ca_file: CaFile = None,
) -> None:
    """Show requests and tokens by day, client and model. An admin's key sees every client."""
    from serve_app.cli.target import NoFleet, find_target

    if as_csv and as_json:
        raise FleetError("choose one of --csv and --json")
    period = {"since": since.date() if since else date.min}
    period |= {"until": until.date()} if until else {}
    target = find_target(url, ca_file, api_key)
    match target.get_json("/usage", **{key: day.isoformat() for key, day in period.items()}):
        case {"days": list(days)} if as_json:
            print_json(days)
        case {"days": list(days)} if as_csv:
            typer.echo(to_csv(days), nl=False)
        case {"days": list(days)}:
            console.print(_table(days) if days else "Nothing was used on those days.")
        case _:
            raise NoFleet(f"no fleet that keeps its usage answers at {target.url}")


def to_csv(days: list[dict[str, Any]]) -> bytes:
    """Excel reads UTF-8 only after a BOM, which other programs would rather not have."""
    file = io.StringIO()
    writer = csv.writer(file)
    writer.writerow([*_NAMES, *_COUNTS])
    for row in days:
        day = date.fromisoformat(row["day"])
        names = (_as_text(row["client"] or ""), _as_text(row["model"]))
        writer.writerow([day, *names, *(int(row[field]) for field in _COUNTS)])
    return file.getvalue().encode("ascii" if file.getvalue().isascii() else "utf-8-sig")


def _as_text(name: str) -> str:
    name = printable(name)
    return f"'{name}" if _NOT_TEXT.fullmatch(name) else name


def _table(days: list[dict[str, Any]]) -> Table:
    table = Table(box=None, pad_edge=False, show_footer=True)
    for name in _NAMES:
        table.add_column(name.title(), "Total" if name == "day" else "")
    for field, heading in _COUNTS.items():
        total = sum(row[field] for row in days)
        table.add_column(heading, f"{total:,}", justify="right")
    for row in days:
        names = (Text(printable(row[name] or "-")) for name in _NAMES)
        table.add_row(*names, *(f"{row[field]:,}" for field in _COUNTS))
    return at_full_width(table)
