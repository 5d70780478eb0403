"""Fits a batch's columns to a model's inputs."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np

import polytape as pt
from polytape_distributed._ray.signature import Input

# A column goes into a dtype of its own level or a higher one. To NumPy, bfloat16 is of the kind V.
_LEVELS = {"b": 0, "u": 1, "i": 1, "f": 2, "V": 2, "c": 3}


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
    converted = array.astype(wanted.dtype)
    if wanted.dtype.kind in "ui" and (lost := array[converted != array]).size:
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
