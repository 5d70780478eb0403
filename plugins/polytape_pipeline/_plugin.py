"""The plugin hooks. Every program loads this module, so it imports little."""

from __future__ import annotations

from typing import Any

from polytape.plugin import hookimpl

POLYTAPE_API = 1


@hookimpl
def polytape_commands() -> list[Any]:
    from polytape_pipeline._commands import group  # Typer and Rich are slow to import.

    return [group]
