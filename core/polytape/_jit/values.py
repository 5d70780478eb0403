"""How guards compare Python values: by value, by structure or by identity."""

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

from polytape._base.symbolic.sizes import Symbolic

MISSING: Any = object()  # The value of an empty slot.
UNKNOWN: Any = object()  # On the shadow stack, a value that the tracer has not seen.

_PLAIN = frozenset({type(None), bool, int, str, bytes})
_IMMUTABLE_TYPES = (
    *(int, float, complex, str, bytes, range, types.EllipsisType, types.CodeType, enum.Enum),
    *(np.dtype, np.number, np.bool_, decimal.Decimal, fractions.Fraction, pathlib.PurePath),
    *(datetime.date, datetime.time, datetime.timedelta, Symbolic),
)
SEQUENCES = (list, tuple, collections.deque)
BOUND_NATIVE = (types.BuiltinMethodType, types.MethodWrapperType)
# A longer container of immutable values gets a single guard, and its floats stay constants.
MAX_ITEM_GUARDS = 32
SETS = (set, frozenset)
# These are compared by the parts that were read, so a guard need not keep them alive.
STRUCTURAL_TYPES = (*SEQUENCES, *SETS, dict, np.ndarray, types.SimpleNamespace, types.MethodType)


def is_a(value: object, kinds: Any) -> bool:
    """Like `isinstance`, but without running a proxy's code or trusting its `__class__`."""
    return issubclass(type(value), kinds)


def is_immutable(value: Any) -> bool:
    """Return whether the value is deeply immutable, so that guards can compare it by value."""
    kind = type(value)
    if kind in _PLAIN or issubclass(kind, _IMMUTABLE_TYPES) or value is MISSING:
        return True
    if kind is slice:
        return is_immutable((value.start, value.stop, value.step))
    if not issubclass(kind, tuple | frozenset) or (kind.__dictoffset__ and vars(value)):
        return False
    return all(map(is_immutable, value))


def has_identity_hash(value: Any) -> bool:
    kind: Any = type(value)
    return kind.__hash__ is object.__hash__


def has_plain_new(kind: Any) -> bool:
    return kind.__new__ is object.__new__


def same(a: Any, b: Any) -> bool:
    """Return whether the values are indistinguishable: 1 is not 1.0, 0.0 not -0.0, NaN is NaN."""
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
    return is_immutable(a) and is_immutable(b) and bool(a == b)


def class_attribute(kind: type, name: str) -> Any:
    """Look a name up in the class and its bases, without running descriptors."""
    for base in kind.__mro__:
        if (found := base.__dict__.get(name, MISSING)) is not MISSING:
            return found
    return MISSING
