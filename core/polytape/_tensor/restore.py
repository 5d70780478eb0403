"""Loading a state dict: all of it or, if a key, a shape or a value does not fit, none."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from typing import Any

import numpy as np

from polytape._base.dtypes import as_array, is_plain
from polytape._base.errors import ArgumentError, DTypeError, ShapeError
from polytape._tensor.context import recording
from polytape._tensor.dispatch import Operand
from polytape._tensor.narrowing import stored_as
from polytape._tensor.tensor import ArrayLike, Tensor

_SHOWN = 8


def check_keys(
    given: Any,
    needed: Collection[Any],
    optional: Collection[Any] | None = None,
    what: str = "the state dict",
) -> None:
    """That a mapping has each needed key, and no other but the optional ones."""
    if not isinstance(given, Mapping):
        raise DTypeError(f"{what} must be a dict, and is a {type(given).__name__}")
    faults = {
        "lacks": [key for key in needed if key not in given],
        "has unexpected": [k for k in given if k not in needed and k not in (optional or ())],
    }
    if words := [f"{fault} {_some(keys)}" for fault, keys in faults.items() if keys]:
        raise ArgumentError(f"{what} {' and '.join(words)}")


def _some(keys: list[Any]) -> str:
    return f"{keys[:_SHOWN]}" + f" and {len(keys) - _SHOWN} more" * (len(keys) > _SHOWN)


def assign_all(pairs: Mapping[str, tuple[Tensor, ArrayLike]]) -> None:
    """Give each named tensor its value, in its own dtype, once all are known to fit."""
    fitted = [(target, _fitted(name, target, value)) for name, (target, value) in pairs.items()]
    for target, value in fitted:
        target.assign(value)


def _fitted(name: str, target: Tensor, value: ArrayLike) -> Operand:
    """Through the host, unless it is on the target's engine."""
    if isinstance(value, Tensor):
        value = value.detach()
    elif hasattr(value, "cpu"):  # PyTorch gives NumPy no bfloat16, and nothing with a history.
        other: Any = value
        other = other.detach().cpu()
        value = other.float() if str(other.dtype).endswith("bfloat16") else other
    try:
        if isinstance(value, Tensor) and value.device is target.device:
            found: Operand = _converted(value, target)
        else:
            found = stored_as(_on_host(value), target.dtype)
    except DTypeError as error:
        raise DTypeError(f"{name!r}: {error}") from None
    if found.shape != target.shape:
        raise ShapeError(f"{name!r} has the shape {target.shape}, and got {found.shape}")
    return found


def _converted(value: Tensor, target: Tensor) -> Tensor:
    """A load waits for the device's check, so that it changes nothing if that fails."""
    found = stored_as(value, target.dtype)
    if value.dtype != target.dtype and recording.get() is None:
        target.device._raise_faults(found)
    return found


def _on_host(value: ArrayLike) -> np.ndarray:
    """Python's numbers keep all their digits."""
    if isinstance(value, Tensor):
        return value.numpy()
    try:
        return as_array(np.asarray(value) if is_plain(value) else value)
    except ValueError as error:
        raise DTypeError(f"cannot make a tensor of this {type(value).__name__}: {error}") from None
