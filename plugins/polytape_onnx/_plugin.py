"""The hooks. Every program loads these, so they import little."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from polytape import Tape
from polytape.plugin import hookimpl
from polytape_onnx import _needing_onnx

POLYTAPE_API = 1
_SUFFIX = ".onnx"


def _import(path: Path, inputs: Mapping[str, Any]) -> Tape:
    return _needing_onnx("_importer").import_tape(path, inputs)


def onnx_model(path: Path) -> tuple[str, dict[str, Any]] | None:
    return _needing_onnx("_importer").summary(path) if path.suffix.lower() == _SUFFIX else None


@hookimpl
def polytape_importers() -> list[tuple[str, Callable[..., Tape]]]:
    return [(_SUFFIX, _import)]


@hookimpl
def polytape_inspectors() -> list[Callable[[Path], Any]]:
    return [onnx_model]
