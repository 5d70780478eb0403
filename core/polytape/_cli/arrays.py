"""The options that name arrays, and reading and writing NumPy files without pickle."""

from __future__ import annotations

import io
import zipfile
from collections.abc import Mapping
from pathlib import Path
from tokenize import TokenError
from typing import Annotated

import numpy as np
import typer

from polytape._base.dtypes import Shape, as_array, named
from polytape._base.errors import ArgumentError, DTypeError
from polytape._base.files import write_atomically

InputOption = Annotated[
    list[str] | None,
    typer.Option("--input", "-i", metavar="NAME=FILE.npy", help="An input. Give one for each."),
]
ShapeOption = Annotated[
    list[str] | None,
    typer.Option("--shape", metavar="NAME=1,2,3", help="An input's shape, in place of an example."),
]


def read_inputs(options: list[str] | None) -> dict[str, np.ndarray]:
    pairs = _pairs(options, "--input takes NAME=FILE.npy")
    return {name: _read(Path(path).expanduser()) for name, path in pairs.items()}


def examples(inputs: list[str] | None, shapes: list[str] | None) -> dict[str, np.ndarray | Shape]:
    """Parse `--input` and `--shape` into the `inputs` argument of `polytape.load`."""
    found: dict[str, np.ndarray | Shape] = {**read_inputs(inputs)}
    for name, text in _pairs(shapes, "--shape takes NAME=1,2,3").items():
        sizes = [size.strip() for size in text.split(",")] if text else []
        if not all(size.isdecimal() for size in sizes):
            raise ArgumentError(f"--shape takes sizes such as {name}=1,2,3, not {text!r}")
        if name in found:
            raise ArgumentError(f"the input {name!r} is given twice")
        found[name] = tuple(map(int, sizes))
    return found


def write_npz(path: Path, arrays: Mapping[str, np.ndarray]) -> None:
    """Write an .npz file atomically, with any names. bfloat16 is stored as float32."""
    data = io.BytesIO()
    with zipfile.ZipFile(data, "w") as archive:
        for name, array in arrays.items():
            plain = array.astype(np.float32) if array.dtype.name == "bfloat16" else array
            with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                np.lib.format.write_array(member, plain, allow_pickle=False)
    write_atomically(path, [data.getvalue()])


def _pairs(options: list[str] | None, usage: str) -> dict[str, str]:
    found: dict[str, str] = {}
    for option in options or ():
        name, equals, value = option.partition("=")
        if not name or not equals:
            raise ArgumentError(f"{usage}, not {option!r}")
        if name in found:
            raise ArgumentError(f"the input {name!r} is given twice")
        found[name] = value
    return found


def _read(path: Path) -> np.ndarray:
    with path.open("rb") as file:
        try:
            array = np.lib.format.read_array(file, allow_pickle=False)
        except (ValueError, EOFError, MemoryError, SyntaxError, TokenError) as error:
            reason = str(error).partition("\n")[0]
            raise ArgumentError(
                f"{path} is not a complete .npy file of numbers: {reason}"
            ) from None
    if array.dtype == np.dtype("V2"):  # NumPy saves bfloat16 as two bytes without a type.
        return array.view(named("bfloat16"))
    try:
        return as_array(array)
    except DTypeError:
        raise DTypeError(f"{path} holds {array.dtype}, which is not a tensor dtype") from None
