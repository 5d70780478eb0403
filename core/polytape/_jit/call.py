"""Takes a call's arguments apart: what selects a recording, and what a replay is given."""

from __future__ import annotations

import inspect
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from polytape._base.dtypes import as_array
from polytape._base.tree import LEAF, Tree, flatten
from polytape._engine import current
from polytape._jit.values import has_identity_hash, is_atom
from polytape._tensor import context
from polytape._tensor.autograd import FIRST_ORDER
from polytape._tensor.number import Number
from polytape._tensor.tensor import Tensor


def is_input(x: object) -> bool:
    """Whether it is a run-time input: a float, a tensor or an array."""
    return isinstance(x, float) or hasattr(type(x), "__array__")


def is_container(x: object) -> bool:
    return isinstance(x, tuple | list | dict) or hasattr(type(x), "tree_flatten")


def is_leaf(x: object) -> bool:
    """An input, or an object whose attributes the function may read."""
    return is_input(x) or not (is_container(x) or is_atom(x))


def is_weak_key(x: object) -> bool:
    """Whether a weak reference can stand for it in a dict."""
    return has_identity_hash(x) and bool(type(x).__weakrefoffset__)


class Call:
    """`leaves` are all the leaves of the `tree`: the `arguments` of the tape, and the `given` rest.

    `kinds` has what each contributes to the choice of a recording, and holds no model alive.
    """

    __slots__ = ("_nesting", "arguments", "engine", "given", "kinds", "leaves")

    def __init__(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        leaves: Any = args
        self._nesting = None  # The usual call, of leaves and no keywords, needs no tree.
        for x in args:
            if type(x) is not Tensor and not is_leaf(x):
                leaves = None
                break
        if kwargs or leaves is None:
            leaves = []
            self._nesting = flatten((args, kwargs), is_leaf, leaves, -2)
        engine = None
        arguments: list[Any] = []
        given: list[Any] = []
        kinds: list[object] = []
        first: dict[int, int] = {}
        for x in leaves:
            kind = type(x)
            if kind is Tensor or (kind is not Number and issubclass(kind, Tensor)):
                engine, history = x._data.executor, x._history and x._history is FIRST_ORDER
                same = first.setdefault(id(x), len(kinds))
                kinds.append((x.spec, engine, same, x._is_target, history))
                arguments.append(x)
            elif kind is float or kind is Number:
                kinds.append(float)
                given.append(float(x))
            elif kind is np.ndarray or is_input(x):
                arguments.append(array := as_array(x))
                kinds.append((array.shape, array.dtype))
            else:
                kinds.append(weakref.ref(x) if is_weak_key(x) else (kind, x))
                given.append(x)
        self.leaves: Sequence[Any] = leaves
        self.arguments, self.given, self.engine, self.kinds = arguments, given, engine, kinds

    @property
    def tree(self) -> Tree:
        """That of the positional arguments and the keywords."""
        return self._nesting or ("tuple", ("tuple", *[LEAF] * len(self.leaves)), ("dict", ()))

    def key(self) -> object:
        """Equal for the calls that may share a recording."""
        return self._nesting, context.modes(), self.engine or current.chosen(), *self.kinds

    def is_argument(self, position: int) -> bool:
        """Whether that leaf is among the `arguments`."""
        return self.kinds[position] is not float and is_input(self.leaves[position])


def by_name(
    function: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any]
) -> dict[str, Any]:
    """The arguments, under the names of the function's parameters."""
    try:
        parameters = inspect.signature(function).parameters.values()
        known = [
            p.name for p in parameters if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)
        ]
    except (TypeError, ValueError):
        known = []
    return {known[i] if i < len(known) else f"arg{i}": x for i, x in enumerate(args)} | kwargs


def leaf_names(named: dict[str, Any], is_named: Callable[[Any], bool]) -> tuple[str, ...]:
    """A name for each such leaf: its parameter's, numbered if that holds several."""
    names = []
    for name, value in named.items():
        leaves: list[Any] = []
        flatten(value, is_named, leaves)
        names += [name] if is_named(value) else [f"{name}.{i}" for i in range(len(leaves))]
    return tuple(names)
