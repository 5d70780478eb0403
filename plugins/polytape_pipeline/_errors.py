"""The errors of pipelines, and checks of arguments."""

from __future__ import annotations

import difflib
import itertools
import math
import numbers
from collections.abc import Collection, Iterable
from typing import Any

import numpy as np

import polytape as pt

# These keep a hint quick and short, however many names there are and however long.
_NAME, _COMPARED, _SHOWN = 60, 4000, 40


class PipelineError(pt.PolytapeError, RuntimeError):
    """A pipeline or a stream is in no state to do this, or a worker process has ended."""


class PortError(pt.PolytapeError, ValueError):
    """A value is missing or does not fit, or stages do not connect. `code` may say which."""

    def __init__(self, message: str, code: str | None = None) -> None:
        super().__init__(message)
        self.code = code


class ExpressionError(pt.PolytapeError, ValueError):
    """An expression or a shader's directive is malformed."""


class AssetError(pt.PolytapeError, RuntimeError):
    """An asset does not load, is refused, or is not of the form that it is read as."""


def listed(names: Iterable[object]) -> str:
    return ", ".join(map(str, names)) or "none"


def nearest(name: object, known: Iterable[str], cutoff: float = 0.6) -> list[str]:
    """The known name that is most like this one, if any of the first is."""
    compared, size = [], 0
    for other in known:
        compared.append(other)
        if (size := size + len(other) + 1) > _COMPARED:
            break
    is_short = isinstance(name, str) and len(name) <= _NAME
    return difflib.get_close_matches(str(name), compared, 1, cutoff) if is_short else []


def hint(name: object, known: Collection[str]) -> str:
    """For a name that is not among the known ones: the nearest, or else what there is."""
    if found := nearest(name, known):
        return f"did you mean {found[0]!r}?"
    shown = listed(other[:_NAME] for other in itertools.islice(known, _SHOWN))
    return f"there are: {shown}" + f" and {len(known) - _SHOWN} more" * (len(known) > _SHOWN)


def unknown(what: str, name: Any, known: Collection[str]) -> str:
    return f"no {what} is called {name!r:.60}; {hint(name, known)}"


def one_of(given: Any, known: Collection[str], what: str) -> str:
    if not isinstance(given, str) or given not in known:
        raise pt.ArgumentError(f"{what} is one of {listed(known)}, not {given!r:.60}")
    return given


def plain(given: Any) -> Any:
    """NumPy's numbers and vectors as Python's."""
    is_numpys = isinstance(given, np.generic | np.ndarray) and given.ndim < 2
    return given.tolist() if is_numpys else given


def is_integer(given: object) -> bool:
    return isinstance(given, numbers.Integral) and not isinstance(given, bool)


def is_number(given: object) -> bool:
    return isinstance(given, numbers.Real) and not isinstance(given, bool)


def count(given: Any, what: str, least: int = 1) -> int:
    if not is_integer(given) or given < least:
        raise pt.ArgumentError(f"{what} is an integer from {least} on, not {given!r:.60}")
    return int(given)


def duration(given: Any, what: str) -> float:
    if not is_number(given) or not 0 <= given < math.inf:
        raise pt.ArgumentError(f"{what} is a number of seconds from 0 on, not {given!r:.60}")
    return float(given)


def name_of(given: Any, what: str) -> str:
    if not isinstance(given, str):
        raise pt.DTypeError(f"{what} is a string, not {given!r:.60}")
    return given


def names_of(given: Any, what: str) -> tuple[str, ...]:
    """One name, or several."""
    several = isinstance(given, Iterable) and not isinstance(given, str)
    return tuple(name_of(x, what) for x in (given if several else [given]))
