"""The `polytape` command."""

from __future__ import annotations

import io
import logging
import sys
from collections.abc import Callable
from importlib.metadata import version
from typing import Annotated

import typer

from polytape._base.errors import PolytapeError
from polytape._cli import reports, running, tapes
from polytape._engine.plugins import command_name, installed

_OWN: list[Callable[..., None]] = [
    reports.devices,
    reports.plugins,
    reports.cache,
    tapes.inspect,
    running.run,
    running.convert,
]


def _print_version(wanted: bool) -> None:
    if wanted:
        typer.echo(f"polytape {version('polytape')}")
        raise typer.Exit


def _options(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, help="Print the version.")
    ] = False,
) -> None:
    pass


def application() -> typer.Typer:
    app = typer.Typer(
        help="Record tensor work once, and replay it on any GPU.",
        no_args_is_help=True,
        add_completion=False,
        pretty_exceptions_enable=False,
    )
    app.callback()(_options)
    own = {command.__name__: command for command in _OWN}
    for command in (*_OWN, *installed().commands()):
        if own.get(name := command_name(command), command) is not command:
            logging.getLogger("polytape").warning("a plugin's %r is left out", name)
        elif isinstance(command, typer.Typer):
            app.add_typer(command)
        else:
            app.command()(command)
    return app


def main() -> None:
    logging.basicConfig(format="%(levelname)s: %(message)s")
    if isinstance(sys.stdout, io.TextIOWrapper):  # A pipe on Windows has a narrow code page.
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        application()(prog_name="polytape")
    except (PolytapeError, OSError) as error:
        sys.exit("\n".join([f"{type(error).__name__}: {error}", *getattr(error, "__notes__", ())]))
