"""The hooks. Every program loads these, so they import little."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from polytape.plugin import hookimpl

POLYTAPE_API = 1


@hookimpl
def polytape_importers() -> list[tuple[str, Callable[..., Any]]]:
    return []
