"""The plugin hooks. Every Polytape program loads this module, so it imports little."""

from __future__ import annotations

from collections.abc import Callable

from polytape.plugin import hookimpl

POLYTAPE_API = 1


@hookimpl
def polytape_commands() -> list[Callable[..., None]]:
    # Typer and Rich are slow to import.
    from polytape_models._cli import classify, generate
    from polytape_models._demo import demo

    return [demo, generate, classify]
