"""The plugin hooks. Every Polytape program loads this module, so it imports little."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from pathlib import Path
from types import ModuleType
from typing import Any

from polytape import Tape
from polytape.op import Op
from polytape.plugin import hookimpl, import_extra
from polytape_onnx._resize_tables import (
    onnx_resize_indices,
    onnx_resize_inside,
    onnx_resize_weights,
)

POLYTAPE_API = 1
_SUFFIX = ".onnx"


def _importer() -> ModuleType:
    import_extra("onnx", "onnx")
    from polytape_onnx import _importer

    return _importer


def _import(path: Path, inputs: Mapping[str, Any]) -> Tape:
    return _importer().import_tape(path, inputs)


def onnx_model(path: Path) -> tuple[str, dict[str, Any]] | None:
    return _importer().summary(path) if path.suffix.lower() == _SUFFIX else None


@hookimpl
def polytape_importers() -> list[tuple[str, Callable[..., Tape]]]:
    return [(_SUFFIX, _import)]


@hookimpl
def polytape_inspectors() -> list[Callable[[Path], Any]]:
    return [onnx_model]


@hookimpl
def polytape_ops() -> list[Op]:
    return [onnx_resize_indices, onnx_resize_inside, onnx_resize_weights]
