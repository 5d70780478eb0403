"""How guards tell Python values apart: by value, by structure or by identity."""

from __future__ import annotations

import collections
import datetime
import decimal
import enum
import fractions
import pathlib
import types
from typing import Any

import numpy as np

MISSING: Any = object()  # In a slot that holds nothing.
UNKNOWN: Any = object()  # On the shadow stack, for a value that the tracer has not seen.

_PLAIN = frozenset({type(None), bool, int, str, bytes})
_ATOMS = (
    *(int, float, complex, str, bytes, range, types.EllipsisType, types.CodeType, enum.Enum),
    *(np.dtype, np.number, np.bool_, decimal.Decimal, fractions.Fraction, pathlib.PurePath),
    *(datetime.date, datetime.time, datetime.timedelta),
)
SEQUENCES = (list, tuple, collections.deque)
BOUND_NATIVE = (types.BuiltinMethodType, types.MethodWrapperType)
FEW = 32  # A longer container of atoms gets one guard, and its floats stay constants.
SETS = (set, frozenset)
# Compared by what was read of them, so a guard need not keep one, or what it holds, alive.
STRUCTURES = (*SEQUENCES, *SETS, dict, np.ndarray, types.SimpleNamespace, types.MethodType)


def is_a(value: object, kinds: Any) -> bool:
    """`isinstance`, without running a proxy's code or believing its `__class__`."""
    return issubclass(type(value), kinds)


def is_atom(value: Any) -> bool:
    """Whether it is immutable all the way down, and so is compared by value."""
    kind = type(value)
    if kind in _PLAIN or issubclass(kind, _ATOMS) or value is MISSING:
        return True
    if kind is slice:
        return is_atom((value.start, value.stop, value.step))
    if not issubclass(kind, tuple | frozenset) or (kind.__dictoffset__ and vars(value)):
        return False
    return all(map(is_atom, value))


def has_identity_hash(value: Any) -> bool:
    kind: Any = type(value)
    return kind.__hash__ is object.__hash__


def has_plain_new(kind: Any) -> bool:
    return kind.__new__ is object.__new__


def same(a: Any, b: Any) -> bool:
    """Whether code cannot tell the two apart. So 1 is not 1.0, 0.0 is not -0.0, and NaN is NaN."""
    if a is b:
        return True
    kind = type(a)
    if kind is not type(b):
        return False
    if kind in _PLAIN or kind is types.MethodType:
        return a == b
    if issubclass(kind, tuple | list):
        return len(a) == len(b) and all(map(same, a, b))
    if issubclass(kind, dict):
        return same(list(a.items()), list(b.items()))
    if issubclass(kind, float | complex | np.inexact):
        return repr(a) == repr(b)
    return is_atom(a) and is_atom(b) and bool(a == b)


def class_attribute(kind: type, name: str) -> Any:
    """What the class or a base defines, with no descriptor run."""
    for base in kind.__mro__:
        if (found := base.__dict__.get(name, MISSING)) is not MISSING:
            return found
    return MISSING
