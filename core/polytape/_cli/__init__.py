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
from polytape._plugins.loader import command_name, installed

_BUILT_IN: list[Callable[..., None]] = [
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
    built_in = {command.__name__: command for command in _BUILT_IN}
    for command in (*_BUILT_IN, *installed().commands()):
        if built_in.get(name := command_name(command), command) is not command:
            logging.getLogger("polytape").warning(
                "a plugin's command %r is ignored, because a built-in one has that name", name
            )
        elif isinstance(command, typer.Typer):
            app.add_typer(command)
        else:
            app.command()(command)
    return app


def main() -> None:
    logging.basicConfig(format="%(levelname)s: %(message)s")
    if isinstance(sys.stdout, io.TextIOWrapper):  # A pipe on Windows may use a legacy code page.
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        application()(prog_name="polytape")
    except (PolytapeError, OSError) as error:
        sys.exit("\n".join([f"{type(error).__name__}: {error}", *getattr(error, "__notes__", ())]))
