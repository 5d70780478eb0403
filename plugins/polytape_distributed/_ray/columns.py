"""Converts a batch's columns to a model's inputs, and checks the outputs' rows."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np

import polytape as pt
from polytape_distributed._ray.signature import Input

# A column converts only to a dtype of the same rank or a higher one. NumPy gives bfloat16 the kind
# V.
_KIND_RANKS = {"b": 0, "u": 1, "i": 1, "f": 2, "V": 2, "c": 3}
# Above any rounding error, even that of activations quantized by the range of their batch.
_TOLERANCE = 0.1


def convert_column(batch: Mapping[str, Any], expected: Input) -> np.ndarray:
    """Return the column for an input, converted to the input's dtype."""
    if expected.name not in batch:
        raise pt.ArgumentError(
            f"the batch has no column {expected.name!r}, which the model takes; it has "
            f"{list(batch)}"
        )
    array = _stack_rows(batch[expected.name], expected.name)
    if not array.ndim or (
        expected.shape is not None and not _shape_matches(array.shape, expected.shape)
    ):
        raise pt.ShapeError(
            f"the column {expected.name!r} has the shape {array.shape}, but the model takes "
            f"{'at least one axis' if expected.shape is None else ('rows', *expected.shape[1:])}"
        )
    if array.dtype == expected.dtype:
        return array
    if _KIND_RANKS.get(array.dtype.kind, len(_KIND_RANKS)) > _KIND_RANKS[expected.dtype.kind]:
        raise pt.DTypeError(
            f"the column {expected.name!r} holds {array.dtype}, but the model takes "
            f"{expected.dtype}"
        )
    with np.errstate(over="ignore"):
        converted = array.astype(expected.dtype)
    if expected.dtype.kind in "ui":
        lost = array[converted != array]
    else:
        lost = array[np.isfinite(array) & ~np.isfinite(converted)]
    if lost.size:
        raise pt.DTypeError(
            f"the column {expected.name!r} holds {lost[0]}, which does not fit in the model's "
            f"{expected.dtype}"
        )
    return converted


def pad_rows(array: np.ndarray, rows: int) -> np.ndarray:
    """Pad an array to `rows` rows by repeating the last, because zeros may not be valid input."""
    if len(array) == rows:
        return array
    if not len(array):
        return np.zeros((rows, *array.shape[1:]), array.dtype)
    return array[np.minimum(np.arange(rows), len(array) - 1)]


def check_rows_independent(name: str, first: np.ndarray, second: np.ndarray) -> None:
    """Raise if the same rows gave different results in another order and another batch."""
    if first.dtype.kind in "bui":
        differ = bool(np.count_nonzero(first != second) > first.size / 2)
    else:
        first, second = (x.astype(np.promote_types(x.dtype, np.float64)) for x in (first, second))
        finite = np.isfinite(first) & np.isfinite(second)
        first, second = first[finite], second[finite]
        differ = bool(np.linalg.norm(first - second) > _TOLERANCE * np.linalg.norm(first))
    if differ:
        raise pt.ArgumentError(
            f"a row of the output {name!r} depends on the other rows of its batch, or its first "
            "axis is not the batch axis. Fix the model, or leave this output out with outputs="
        )


def _stack_rows(values: Any, name: str) -> np.ndarray:
    """Stack a column of lists, which Ray passes as an array of objects."""
    try:
        array = np.asarray(values)
        return np.array(array.tolist()) if array.dtype == object else array
    except ValueError:
        raise pt.ShapeError(
            f"the rows of the column {name!r} differ in shape, or some are missing: pad them"
        ) from None


def _shape_matches(shape: tuple[int, ...], expected: tuple[int | str, ...]) -> bool:
    pairs = zip(shape[1:], expected[1:], strict=False)
    return len(shape) == len(expected) and all(isinstance(b, str) or a == b for a, b in pairs)
