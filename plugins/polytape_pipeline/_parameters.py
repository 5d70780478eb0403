"""A stage's typed parameters, which can change while frames are in flight."""

from __future__ import annotations

import copy
import enum
import logging
import math
import threading
from collections.abc import Callable, Collection, Hashable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from types import MappingProxyType
from typing import Any

import numpy as np

import polytape as pt
from polytape_pipeline._errors import is_integer, is_number, join_names, to_python, unknown_name

log = logging.getLogger("polytape")

Watcher = Callable[[str, Any, Any], object]
update_lock = threading.Lock()  # A run takes its snapshot of all parameters under this lock.


def _are_numbers(candidate: object) -> bool:
    return isinstance(candidate, list | tuple) and all(map(is_number, candidate))


# For each kind: its description in error messages, a type check, and a conversion to the stored
# form.
_KINDS: dict[str, tuple[str, Callable[[Any], bool], Callable[[Any], Any]]] = {
    "bool": ("True or False", lambda x: isinstance(x, bool), bool),
    "enum": ("a member of its enum", lambda x: isinstance(x, enum.Enum), lambda x: x),
    "int": ("an integer", is_integer, int),
    "float": ("a number", is_number, float),
    "string": ("a string", lambda x: isinstance(x, str), str),
    "vector": ("a sequence of numbers", _are_numbers, lambda x: tuple(map(float, x))),
    "list": ("a sequence of numbers", _are_numbers, tuple),
    "any": ("anything", lambda x: True, copy.copy),
}
_NUMERIC = ("bool", "int", "float", "vector", "list")


class Parameter:
    """A parameter's declaration. The default fixes its kind, and a tuple also fixes its length."""

    def __init__(
        self,
        name: str,
        default: Any,
        *,
        min: float | None = None,
        max: float | None = None,
        choices: Collection[Any] | None = None,
        constant: bool = False,
    ) -> None:
        self.name, self.min, self.max = name, min, max
        default = to_python(default)
        self.kind = next(kind for kind, (_, accepts, _) in _KINDS.items() if accepts(default))
        if self.kind == "vector" and isinstance(default, list):
            self.kind = "list"
        if (min, max) != (None, None) and self.kind not in _NUMERIC[1:]:
            raise pt.ArgumentError(
                f"{name!r} cannot have a min or max, because it is {_KINDS[self.kind][0]}"
            )
        if choices is None and self.kind == "enum":
            choices = list(default.__class__)
        self.choices = None if choices is None else tuple(choices)
        self.constant = constant or self.kind not in _NUMERIC
        self._length = len(default) if self.kind == "vector" else None
        self.default = self.checked(default)

    def checked(self, candidate: Any) -> ParameterValue:
        description, accepts, convert = _KINDS[self.kind]
        value = candidate if self.kind == "any" else to_python(candidate)
        if self.kind == "enum" and not isinstance(value, enum.Enum):
            value = next((x for x in self.choices or () if x.name == value), value)
        if self.choices is not None and value not in self.choices:
            raise pt.ArgumentError(
                f"{self.name!r} must be one of {join_names(self.choices)}, not {candidate!r:.60}"
            )
        if not accepts(value):
            raise pt.DTypeError(f"{self.name!r} must be {description}, not {candidate!r:.60}")
        if self._length is not None and len(value) != self._length:
            raise pt.ShapeError(
                f"{self.name!r} must have {self._length} numbers, not {candidate!r:.60}"
            )
        if self.kind in _NUMERIC:
            for number in value if isinstance(value, list | tuple) else [value]:
                self._check_range(number)
        return ParameterValue(convert(value), self.kind)

    def _check_range(self, number: float) -> None:
        minimum = -math.inf if self.min is None else self.min
        maximum = math.inf if self.max is None else self.max
        if not minimum <= number <= maximum:  # This also rejects NaN.
            raise pt.ArgumentError(
                f"{self.name!r} must be from {minimum} to {maximum}, not {number}"
            )
        if isinstance(number, int) and not -(2**63) <= number < 2**63:
            raise pt.ArgumentError(f"{self.name!r} does not fit in 64 bits")


@dataclass(frozen=True, eq=False)
class ParameterValue:
    """One value of a parameter."""

    value: Any
    kind: str

    @cached_property
    def array(self) -> np.ndarray:
        """The value as the array that is uploaded to the device."""
        if self.kind == "int":
            return np.array(self.value, np.int32 if -(2**31) <= self.value < 2**31 else np.int64)
        with np.errstate(over="ignore"):
            return np.array(self.value, bool if self.kind == "bool" else np.float32)

    def key(self, *, baked: bool) -> Hashable:
        """Return the tape cache key: the value if it is baked in, otherwise its shape and dtype."""
        if not baked:
            return self.array.shape, self.array.dtype
        return self if self.kind == "any" else repr(self.value)


class Snapshot:
    """A stage's parameters as one run sees them. `keys` caches each step's tape cache key."""

    def __init__(self, settings: Mapping[str, ParameterValue]) -> None:
        self.settings = settings
        self.values = MappingProxyType({name: x.value for name, x in settings.items()})
        self.keys: dict[object, Hashable] = {}

    def setting(self, name: str) -> ParameterValue:
        if name not in self.settings:
            raise pt.ArgumentError(unknown_name("parameter", name, self.settings))
        return self.settings[name]


class Parameters(Mapping[str, Any]):
    """A stage's parameter values by name, available as `stage.parameters`.

    Values can be set from any thread, and are checked against their declarations. A frame sees the
    values as they were when its run began.

    Example:
        >>> from polytape_pipeline import StageBuilder
        >>> parameters = StageBuilder("s").parameter("gain", 1.0, min=0).build().parameters
        >>> unwatch = parameters.watch(print)
        >>> parameters["gain"] = 2
        gain 1.0 2.0
    """

    def __init__(self, declared: Iterable[Parameter]) -> None:
        self._declared = {parameter.name: parameter for parameter in declared}
        self._snapshot = Snapshot({name: x.default for name, x in self._declared.items()})
        self._watchers: dict[object, Watcher] = {}

    def __getitem__(self, name: str) -> Any:
        return self._snapshot.values[self._parameter(name).name]

    def __setitem__(self, name: str, value: Any) -> None:
        self.update({name: value})

    def __iter__(self) -> Iterator[str]:
        return iter(self._declared)

    def __len__(self) -> int:
        return len(self._declared)

    def __repr__(self) -> str:
        return f"Parameters({dict(self)})"

    def update(self, values: Mapping[str, Any] | None = None, /, **named: Any) -> None:
        """Change several parameters atomically. If one value is invalid, none changes."""
        change([(self, name, value) for name, value in {**(values or {}), **named}.items()])

    def reset(self, *names: str) -> None:
        """Restore the defaults of the named parameters, or of all."""
        self.update({name: self._parameter(name).default.value for name in names or self})

    def watch(self, watcher: Watcher) -> Callable[[], object]:
        """Call `watcher(name, old, new)` after each change, and return a function to stop that."""
        token = object()
        self._watchers[token] = watcher
        return lambda: self._watchers.pop(token, None)

    def _parameter(self, name: str) -> Parameter:
        if name not in self._declared:
            raise pt.UnknownNameError(unknown_name("parameter", name, self))
        return self._declared[name]


def change(changes: Iterable[tuple[Parameters, str, Any]]) -> None:
    """Apply changes to the parameters of any number of stages atomically."""
    checked = [(owner, name, owner._parameter(name).checked(x)) for owner, name, x in changes]
    applied = []
    with update_lock:
        for owner, name, new in checked:
            old = owner._snapshot.settings[name]
            if old.key(baked=True) != new.key(baked=True):
                owner._snapshot = Snapshot({**owner._snapshot.settings, name: new})
                applied.append((owner, name, old.value, new.value))
    for owner, *event in applied:
        for watcher in list(owner._watchers.values()):
            try:
                watcher(*event)
            except Exception:
                log.exception("a watcher of the parameter %r failed", event[0])
