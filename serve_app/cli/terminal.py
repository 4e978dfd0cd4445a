"""Where commands print. Results go to stdout; errors and progress go to stderr."""

import json
import re

import typer
from rich.console import Console
from rich.table import Table
from rich.text import Text

console = Console(highlight=False, soft_wrap=True, emoji=False)
stderr = Console(highlight=False, soft_wrap=True, emoji=False, stderr=True)

# Control codes but tab and newline, overrides of the writing direction, and lone surrogates.
_UNPRINTABLE = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202d\u202e\ud800-\udfff]")


def printable(text: str) -> str:
    """Text of a model or a server, which must not steer the terminal."""
    return _UNPRINTABLE.sub("\N{REPLACEMENT CHARACTER}", text.replace("\r", ""))


def at_full_width(table: Table) -> Table:
    """So that a narrow terminal wraps its rows, and cuts no name."""
    table.width = console.measure(table, options=console.options.update_width(10_000)).maximum
    return table


def print_error(message: str) -> None:
    stderr.print(Text.assemble(("Error:", "red"), " ", printable(message)))


def print_warning(message: str) -> None:
    stderr.print(Text.assemble(("Warning:", "yellow"), " ", printable(message)))


def print_json(value: object) -> None:
    typer.echo(json.dumps(value, indent=2))
