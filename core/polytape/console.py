"""Options and output helpers for subcommands of `polytape`, including those of plugins."""

from __future__ import annotations

import json
from collections.abc import Iterable, Sequence
from typing import Annotated, Any

import typer
from rich.console import Console
from rich.table import Table
from rich.text import Text

__all__ = ["DeviceOption", "JsonOption", "print_json", "print_table"]

DeviceOption = Annotated[
    str | None,
    typer.Option("--device", help="A backend, backend:index or backend:part-of-its-name."),
]
JsonOption = Annotated[bool, typer.Option("--json", help="Print JSON instead of text.")]


def print_json(data: Any) -> None:
    """Print data as strict JSON. NaN and infinity raise ValueError."""
    typer.echo(json.dumps(data, indent=2, allow_nan=False))


def print_table(columns: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """Print a table. Cells are plain text, and long ones are wrapped instead of truncated."""
    table = Table(box=None, pad_edge=False)
    for column in columns:
        table.add_column(column, overflow="fold")
    for row in rows:
        table.add_row(*(Text(str(cell)) for cell in row))
    console = Console()
    if not console.is_terminal:
        console.width = 200
    console.print(table)
