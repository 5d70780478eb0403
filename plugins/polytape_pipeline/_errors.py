"""The exception classes, argument checks and helpers for error messages."""

from __future__ import annotations

import difflib
import itertools
import math
import numbers
from collections.abc import Collection, Iterable
from typing import Any

import numpy as np

import polytape as pt

# These limits keep suggestions fast and short, however many and however long the names are.
_MAX_NAME_LENGTH = 60
_MAX_COMPARED_CHARACTERS = 4000
_MAX_LISTED = 40


class PipelineError(pt.PolytapeError, RuntimeError):
    """A pipeline or stream is in the wrong state for the call, or a worker process has died."""


class PortError(pt.PolytapeError, ValueError):
    """A value is missing or does not match its port, or stages are wired incorrectly.

    Attributes:
        code: The matching validation code, such as `"SHAPE_INCOMPATIBLE"`, or None.
    """

    def __init__(self, message: str, code: str | None = None) -> None:
        super().__init__(message)
        self.code = code


class ExpressionError(pt.PolytapeError, ValueError):
    """An expression or a shader's preprocessor directive is malformed."""


class AssetError(pt.PolytapeError, RuntimeError):
    """An asset failed to load, is not allowed, or is not in the format it was read as."""


def join_names(names: Iterable[object]) -> str:
    return ", ".join(map(str, names)) or "none"


def closest_names(name: object, known: Iterable[str], cutoff: float = 0.6) -> list[str]:
    """Return the known name most similar to `name`, as a list of at most one."""
    compared, size = [], 0
    for other in known:
        compared.append(other)
        size += len(other) + 1
        if size > _MAX_COMPARED_CHARACTERS:
            break
    is_short = isinstance(name, str) and len(name) <= _MAX_NAME_LENGTH
    return difflib.get_close_matches(str(name), compared, 1, cutoff) if is_short else []


def suggestion(name: object, known: Collection[str]) -> str:
    """Return advice for an unknown name: the closest known one, or else a list of them."""
    if found := closest_names(name, known):
        return f"did you mean {found[0]!r}?"
    shown = join_names(other[:_MAX_NAME_LENGTH] for other in itertools.islice(known, _MAX_LISTED))
    if len(known) > _MAX_LISTED:
        shown += f" and {len(known) - _MAX_LISTED} more"
    return f"available: {shown}"


def unknown_name(what: str, name: Any, known: Collection[str]) -> str:
    return f"unknown {what} {name!r:.60}; {suggestion(name, known)}"


def check_choice(value: Any, known: Collection[str], what: str) -> str:
    if not isinstance(value, str) or value not in known:
        raise pt.ArgumentError(f"{what} must be one of {join_names(known)}, not {value!r:.60}")
    return value


def to_python(value: Any) -> Any:
    """Convert a NumPy scalar or vector to a Python number or list."""
    is_numpy = isinstance(value, np.generic | np.ndarray) and value.ndim < 2
    return value.tolist() if is_numpy else value


def is_integer(value: object) -> bool:
    return isinstance(value, numbers.Integral) and not isinstance(value, bool)


def is_number(value: object) -> bool:
    return isinstance(value, numbers.Real) and not isinstance(value, bool)


def check_count(value: Any, what: str, minimum: int = 1) -> int:
    if not is_integer(value) or value < minimum:
        raise pt.ArgumentError(
            f"{what} must be an integer of at least {minimum}, not {value!r:.60}"
        )
    return int(value)


def check_seconds(value: Any, what: str) -> float:
    if not is_number(value) or not 0 <= value < math.inf:
        raise pt.ArgumentError(
            f"{what} must be a finite, non-negative number of seconds, not {value!r:.60}"
        )
    return float(value)


def check_name(value: Any, what: str) -> str:
    if not isinstance(value, str):
        raise pt.DTypeError(f"{what} must be a string, not {value!r:.60}")
    return value


def check_names(value: Any, what: str) -> tuple[str, ...]:
    """Check one name or an iterable of names, and return them as a tuple."""
    several = isinstance(value, Iterable) and not isinstance(value, str)
    return tuple(check_name(x, what) for x in (value if several else [value]))
