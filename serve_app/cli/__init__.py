"""The `fleetserve` command. Each subcommand imports what it needs, so that `--help` is quick.

A subcommand just raises: an expected failure and Ctrl-C each end in one line, printed here.
"""

import os
import signal
import sys
from importlib.metadata import version
from typing import Annotated, Any

import typer
from typer.core import TyperGroup

from deployments.errors import FleetError
from serve_app.cli import cache, chat, configs, models, planning, serving, usage, watching
from serve_app.cli.terminal import print_error, stderr

_SIGNALLED = 128  # plus the number of the signal, as an exit status


class _Commands(TyperGroup):
    def invoke(self, ctx: Any) -> Any:
        try:
            return super().invoke(ctx)
        except BrokenPipeError:  # as in `| head`, which typer ends in silence
            raise
        except FleetError as error:
            print_error(str(error))
        except OSError as error:  # such as a full disk
            where = f"{error.filename}: " if error.filename else ""
            print_error(f"{where}{error.strerror or error}")
        except KeyboardInterrupt as interrupt:
            stderr.print(" ".join(["Interrupted.", *getattr(interrupt, "__notes__", ())]))
            raise
        raise typer.Exit(1)


class _Program(typer.Typer):
    """Sets up what belongs to the whole process."""

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        for number in (signal.SIGTERM, signal.SIGHUP):
            if signal.getsignal(number) is not signal.SIG_IGN:  # as under nohup
                signal.signal(number, _exit_cleanly)
        sys.stdout.reconfigure(errors="replace")  # type: ignore[union-attr]
        try:
            return super().__call__(*args, **kwargs)
        except SystemExit as end:
            try:
                sys.stdout.flush()
            except OSError:  # it was reported, and Python would do so again
                os._exit(1)
            if isinstance(end.code, int) and end.code > _SIGNALLED:
                os._exit(end.code)  # Python would wait for each thread that asks the hub
            raise


def _exit_cleanly(number: int, _: object) -> None:
    sys.exit(_SIGNALLED + number)


app = _Program(cls=_Commands, no_args_is_help=True, add_completion=False)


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


for _command in (
    *(serving.up, serving.apply, chat.chat, watching.status, usage.usage, watching.bench),
    *(planning.plan, models.pull, models.convert, configs.init, configs.schema, serving.doctor),
):
    app.command()(_command)
app.add_typer(cache.commands, name="cache")
