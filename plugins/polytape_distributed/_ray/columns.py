"""Fits a batch's columns to a model's inputs, and checks that its outputs are columns."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np

import polytape as pt
from polytape_distributed._ray.signature import Input

# A column goes into a dtype of its own level or a higher one. To NumPy, bfloat16 is of the kind V.
_LEVELS = {"b": 0, "u": 1, "i": 1, "f": 2, "V": 2, "c": 3}
_NOISE = 0.1  # Above rounding, even that of activations which are quantized by a batch's range.


def column(batch: Mapping[str, Any], wanted: Input) -> np.ndarray:
    if wanted.name not in batch:
        raise pt.ArgumentError(
            f"the batch has no column {wanted.name!r}, which the model takes; it has {list(batch)}"
        )
    array = _stacked(batch[wanted.name], wanted.name)
    if not array.ndim or (wanted.shape is not None and not _fits(array.shape, wanted.shape)):
        raise pt.ShapeError(
            f"the column {wanted.name!r} has the shape {array.shape}, and the model takes "
            f"{'some axes' if wanted.shape is None else ('rows', *wanted.shape[1:])}"
        )
    if array.dtype == wanted.dtype:
        return array
    if _LEVELS.get(array.dtype.kind, len(_LEVELS)) > _LEVELS[wanted.dtype.kind]:
        raise pt.DTypeError(
            f"the column {wanted.name!r} holds {array.dtype}, and the model takes {wanted.dtype}"
        )
    with np.errstate(over="ignore"):
        converted = array.astype(wanted.dtype)
    if wanted.dtype.kind in "ui":
        lost = array[converted != array]
    else:
        lost = array[np.isfinite(array) & ~np.isfinite(converted)]
    if lost.size:
        raise pt.DTypeError(
            f"the column {wanted.name!r} holds {lost[0]}, which the model's {wanted.dtype} cannot"
        )
    return converted


def filled(array: np.ndarray, rows: int) -> np.ndarray:
    """With so many rows. The last is repeated, since zeros need not be valid input."""
    if len(array) == rows:
        return array
    if not len(array):
        return np.zeros((rows, *array.shape[1:]), array.dtype)
    return array[np.minimum(np.arange(rows), len(array) - 1)]


def check_independent(name: str, first: np.ndarray, again: np.ndarray) -> None:
    """That some rows' results are the same in another order, and beside other rows."""
    if first.dtype.kind in "bui":
        differ = bool(np.count_nonzero(first != again) > first.size / 2)
    else:
        first, again = (x.astype(np.promote_types(x.dtype, np.float64)) for x in (first, again))
        finite = np.isfinite(first) & np.isfinite(again)
        first, again = first[finite], again[finite]
        differ = bool(np.linalg.norm(first - again) > _NOISE * np.linalg.norm(first))
    if differ:
        raise pt.ArgumentError(
            f"a row of the output {name!r} depends on the other rows of its batch, or its first "
            "axis is not the batch's: mend the model, or leave it out by outputs="
        )


def _stacked(values: Any, name: str) -> np.ndarray:
    """Ray gives a column of lists as an array of objects."""
    try:
        array = np.asarray(values)
        return np.array(array.tolist()) if array.dtype == object else array
    except ValueError:
        raise pt.ShapeError(
            f"the rows of the column {name!r} differ in shape, or some are missing: pad them"
        ) from None


def _fits(shape: tuple[int, ...], wanted: tuple[int | str, ...]) -> bool:
    pairs = zip(shape[1:], wanted[1:], strict=False)
    return len(shape) == len(wanted) and all(isinstance(b, str) or a == b for a, b in pairs)
