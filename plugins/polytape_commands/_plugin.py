"""The plugin hooks. Every Polytape program loads this module, so it imports little."""

from __future__ import annotations

from collections.abc import Callable
from pathlib import Path
from typing import Any

from polytape.op import Op
from polytape.plugin import hookimpl
from polytape_commands import _markov

POLYTAPE_API = 1


@hookimpl
def polytape_ops() -> list[Op]:
    return _markov.OPS


def command_buffer(path: Path) -> tuple[str, dict[str, Any]] | None:
    from polytape_commands._listing import inspect_file

    return inspect_file(path)


@hookimpl
def polytape_inspectors() -> list[Callable[[Path], Any]]:
    return [command_buffer]
