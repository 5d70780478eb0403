"""Decides which axes of a call are dynamic: the declared ones, and those that have changed."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Any

from polytape._base.errors import ArgumentError, ShapeError
from polytape._base.symbolic.history import SizeHistory
from polytape._base.symbolic.polynomials import Variable
from polytape._base.tree import unflatten
from polytape._jit.call import Call, arguments_by_name, is_leaf, leaf_names, takes_argument
from polytape._tape.dimensions import SizeMismatch, check_bounds
from polytape._tape.origin import sanitize

_MAX_SIZE = 2**63 - 1


@dataclass(frozen=True)
class Dim:
    """A named size that may differ from call to call, for the `dynamic` option of `jit`.

    Axes that have the same name must have the same size. A plain string is a `Dim` without limits.

    Args:
        name: What tapes and errors call it.
        min: The smallest size.
        max: The largest size, if there is one.
        multiple_of: A number that divides every size.
        optional: If the function holds for only one size, fix that on a tape instead of raising.

    Example:
        >>> batch = pt.Dim("batch", min=1, max=64)
        >>> double = pt.jit(lambda x: x * 2, dynamic={"x": {0: batch}})
        >>> double.tape(pt.ones((8, 3))).dimensions
        ('batch',)
    """

    name: str
    min: int = 0
    max: int | None = None
    _: KW_ONLY
    multiple_of: int = 1
    optional: bool = False

    def __post_init__(self) -> None:
        if not (isinstance(self.name, str) and self.name and self.name == sanitize(self.name)):
            raise ArgumentError(f"a dimension's name is short, printable text, not {self.name!r}")
        high = _MAX_SIZE if self.max is None else self.max
        limits = self.min, high, self.multiple_of
        if not all(type(x) is int and 0 <= x <= _MAX_SIZE for x in limits) or not self.multiple_of:
            raise ArgumentError(
                f"{self!r}: min and max are integers from 0 on, and multiple_of from 1 on"
            )
        if self.min + -self.min % self.multiple_of > high:
            raise ArgumentError(f"{self!r} allows no size")


Dynamic = Mapping[str, Mapping[int, Dim | str | None] | Sequence[Dim | str | None]] | bool | None
Axes = list[tuple[Variable | None, ...]]  # For each of a call's tensors and arrays.


class Declared:
    """The `dynamic` option of a function.

    Attributes:
        generalizes: Whether other axes become dynamic when their sizes change.
    """

    def __init__(self, dynamic: Dynamic) -> None:
        if not (dynamic is None or dynamic is False or isinstance(dynamic, Mapping)):
            raise ArgumentError(
                "dynamic is None, False, or a dict such as {'x': {0: 'batch'}}, not "
                f"{dynamic!r:.200}"
            )
        self.generalizes = dynamic is not False
        self._by_argument = {name: _parse(name, axes) for name, axes in (dynamic or {}).items()}
        dims = [dim for axes in self._by_argument.values() for dim in axes.values()]
        # A plain name takes the limits that a `Dim` gives it elsewhere.
        self.dims = {x: Dim(x) for x in dims if isinstance(x, str)}
        self.dims |= {x.name: x for x in dims if isinstance(x, Dim)}
        for dim in dims:
            if isinstance(dim, Dim) and dim != self.dims[dim.name]:
                raise ArgumentError(f"dynamic has both {dim!r} and {self.dims[dim.name]!r}")

    def axes(self, function: Callable[..., Any], call: Call, history: SizeHistory | None) -> Axes:
        """Return the dimension of each dynamic axis. Raise if a declared one does not fit."""
        named = arguments_by_name(function, *unflatten(call.tree, iter(call.leaves)))
        parameters = [x for x, value in named.items() for _ in leaf_names({x: value}, is_leaf)]
        leaves = list(zip(leaf_names(named, is_leaf), parameters, strict=True))
        self._check_names(function, {*named, *(name for name, _ in leaves)})
        leaves = [leaf for position, leaf in enumerate(leaves) if call.is_argument(position)]
        leaders = iter(history.leaders) if history else itertools.repeat(None)
        flat: list[Variable | None] = []
        sources: dict[str, tuple[int, str]] = {}
        for (name, parameter), x in zip(leaves, call.arguments, strict=True):
            declared = self._of_argument(name, parameter, len(x.shape))
            for axis, (size, leader) in enumerate(zip(x.shape, leaders, strict=False)):
                if axis in declared:
                    flat.append(
                        _variable(declared[axis], size, f"axis {axis} of {name!r}", sources)
                    )
                elif leader is None:
                    flat.append(None)
                elif leader < len(flat):
                    flat.append(flat[leader])
                else:
                    flat.append(
                        Variable(self._unused_name(f"{name}.shape[{axis}]", flat), 0, None, size)
                    )
        found = iter(flat)
        return [tuple(itertools.islice(found, len(x.shape))) for x in call.arguments]

    def is_required(self, name: str) -> bool:
        return name in self.dims and not self.dims[name].optional

    def _unused_name(self, name: str, others: Sequence[Variable | None]) -> str:
        taken = {*self.dims, *(x.name for x in others if x)}
        names = itertools.chain([name], (f"{i}.{name}" for i in itertools.count(1)))
        return next(x for x in map(sanitize, names) if x not in taken)

    def _check_names(self, function: Callable[..., Any], given: set[str]) -> None:
        unknown = [name for name in self._by_argument if name not in given]
        if unknown := [name for name in unknown if not takes_argument(function, name)]:
            raise ArgumentError(
                f"dynamic names {unknown[0]!r}, and the arguments are: {', '.join(sorted(given))}"
            )

    def _of_argument(self, name: str, parameter: str, rank: int) -> dict[int, Dim]:
        axes = self._by_argument.get(name, self._by_argument.get(parameter, {}))
        for axis in axes:
            if not -rank <= axis < rank:
                raise ShapeError(f"dynamic names axis {axis} of {name!r}, which has {rank} axes")
        return {a % rank: self.dims[x if isinstance(x, str) else x.name] for a, x in axes.items()}


def _parse(name: object, axes: Any) -> dict[int, Dim | str]:
    if isinstance(axes, tuple | list):
        axes = dict(enumerate(axes))
    if not (
        isinstance(name, str)
        and isinstance(axes, Mapping)
        and all(type(a) is int and isinstance(x, Dim | str | None) for a, x in axes.items())
    ):
        raise ArgumentError(
            "dynamic maps an argument's name to its axes, such as {0: 'batch'} or ('batch', None), "
            f"and got {name!r}: {axes!r:.200}"
        )
    return {axis: dim for axis, dim in axes.items() if dim is not None}


def _variable(dim: Dim, size: int, where: str, sources: dict[str, tuple[int, str]]) -> Variable:
    variable = Variable(dim.name, dim.min, dim.max, size, dim.multiple_of)
    check_bounds(variable, size, where)
    first, source = sources.setdefault(dim.name, (size, where))
    if size != first:
        raise SizeMismatch(
            f"the dimension {dim.name!r} is {first} in {source}, and {size} in {where}"
        )
    return variable
