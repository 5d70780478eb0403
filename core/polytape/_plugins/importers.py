"""Loads a tape from a file, through a plugin's importer if one claims the suffix."""

from __future__ import annotations

import inspect
import os
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from polytape._base.errors import ArgumentError
from polytape._plugins.loader import installed
from polytape._tape import tape


def load(path: str | os.PathLike[str], inputs: Mapping[str, Any] | None = None) -> tape.Tape:
    """Read and verify a tape file, or import a model such as an `.onnx` file.

    Args:
        path: The file. Its suffix selects a plugin's importer. Any other file must be a tape.
        inputs: For a model with dynamic shapes, an example array or a shape for each input name.

    Raises:
        TapeError: If the file is not a valid tape.
        ArgumentError: If `inputs` is given for a format whose shapes are fixed.

    Example:
        >>> pt.jit(lambda x: x + 1).tape(pt.ones(2)).save("add.tape")
        >>> pt.current_engine().run(pt.load("add.tape"), [1.0, 2.0]).tolist()
        [2.0, 3.0]
    """
    importer = _importer(path)
    if takes_inputs(path):
        return importer(Path(path), inputs=dict(inputs or {}))
    if inputs:
        raise ArgumentError(
            f"{os.fspath(path)} has fixed shapes: leave out the inputs and shapes, which are only "
            "for a model with dynamic shapes"
        )
    return importer(Path(path))


def takes_inputs(path: str | os.PathLike[str]) -> bool:
    """Return whether the file's importer takes example inputs, which it then validates itself."""
    return "inputs" in inspect.signature(_importer(path)).parameters


def _importer(path: str | os.PathLike[str]) -> Callable[..., tape.Tape]:
    return dict(installed().found["importers"]).get(Path(path).suffix.lower(), tape.load)
