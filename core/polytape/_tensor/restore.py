"""Atomic loading of a state dict: if any key, shape or value does not fit, nothing changes."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from typing import Any

import numpy as np

from polytape._base.dtypes import as_array, is_plain
from polytape._base.errors import ArgumentError, DTypeError, ShapeError
from polytape._tensor.context import recording
from polytape._tensor.dispatch import Operand
from polytape._tensor.narrowing import checked_cast
from polytape._tensor.tensor import ArrayLike, Tensor

_MAX_KEYS_SHOWN = 8


def check_keys(
    given: Any,
    needed: Collection[Any],
    optional: Collection[Any] | None = None,
    what: str = "the state dict",
) -> None:
    """Raise unless a mapping has every `needed` key, and otherwise only `optional` ones."""
    if not isinstance(given, Mapping):
        raise DTypeError(f"{what} must be a dict, not a {type(given).__name__}")
    problems = {
        "lacks": [key for key in needed if key not in given],
        "has unexpected": [k for k in given if k not in needed and k not in (optional or ())],
    }
    if words := [f"{fault} {_abbreviate(keys)}" for fault, keys in problems.items() if keys]:
        raise ArgumentError(f"{what} {' and '.join(words)}")


def _abbreviate(keys: list[Any]) -> str:
    if len(keys) <= _MAX_KEYS_SHOWN:
        return str(keys)
    return f"{keys[:_MAX_KEYS_SHOWN]} and {len(keys) - _MAX_KEYS_SHOWN} more"


def assign_all(pairs: Mapping[str, tuple[Tensor, ArrayLike]]) -> None:
    """Assign each named tensor its value, after checking that all the values fit."""
    fitted = [(target, _prepare(name, target, value)) for name, (target, value) in pairs.items()]
    for target, value in fitted:
        target.assign(value)


def _prepare(name: str, target: Tensor, value: ArrayLike) -> Operand:
    """Convert a value for `target`, going through the host unless it is on the same engine."""
    if isinstance(value, Tensor):
        value = value.detach()
    # PyTorch converts neither bfloat16 nor a tensor that requires a gradient to NumPy.
    elif hasattr(value, "cpu"):
        other: Any = value
        other = other.detach().cpu()
        value = other.float() if str(other.dtype).endswith("bfloat16") else other
    try:
        if isinstance(value, Tensor) and value.device is target.device:
            found: Operand = _convert_on_device(value, target)
        else:
            found = checked_cast(_to_host(value), target.dtype)
    except DTypeError as error:
        raise DTypeError(f"{name!r}: {error}") from None
    if found.shape != target.shape:
        raise ShapeError(f"{name!r} must have the shape {target.shape}, not {found.shape}")
    return found


def _convert_on_device(value: Tensor, target: Tensor) -> Tensor:
    """Cast a tensor, and wait for the device's range check so that a failure changes nothing."""
    found = checked_cast(value, target.dtype)
    if value.dtype != target.dtype and recording.get() is None:
        target.device.context.raise_device_errors(found)
    return found


def _to_host(value: ArrayLike) -> np.ndarray:
    """Convert a value to an array. Python numbers keep their full precision."""
    if isinstance(value, Tensor):
        return value.numpy()
    try:
        return as_array(np.asarray(value) if is_plain(value) else value)
    except ValueError as error:
        raise DTypeError(f"cannot make a tensor of this {type(value).__name__}: {error}") from None
