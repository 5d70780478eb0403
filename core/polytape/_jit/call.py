"""Splits a call's arguments into the cache key and the inputs of a replay."""

from __future__ import annotations

import inspect
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from polytape._base.dtypes import Spec, as_array
from polytape._base.symbolic.sizes import is_symbolic
from polytape._base.tree import LEAF, Tree, flatten
from polytape._engine.engine import chosen_engine
from polytape._jit.values import has_identity_hash, is_immutable
from polytape._tensor import context
from polytape._tensor.autograd import FIRST_ORDER
from polytape._tensor.number import Number
from polytape._tensor.tensor import Tensor

# The usual types, since a `hasattr` that fails takes longer than the rest of `is_leaf`.
_IS_LEAF = {Tensor: True, np.ndarray: True, float: True, tuple: False, list: False, dict: False}
_NO_KEYWORDS: Tree = ("dict", ())


def is_input(x: object) -> bool:
    """Return whether the value is a run-time input: a float, a tensor or an array."""
    return not is_symbolic(x) and (isinstance(x, float) or hasattr(type(x), "__array__"))


def is_container(x: object) -> bool:
    return isinstance(x, tuple | list | dict) or hasattr(type(x), "tree_flatten")


def is_leaf(x: object) -> bool:
    """Return whether the value is an input, or an object whose attributes the function may read."""
    known = _IS_LEAF.get(type(x))
    return is_input(x) or not (is_container(x) or is_immutable(x)) if known is None else known


def is_weak_key(x: object) -> bool:
    """Return whether a weak reference can replace the value as a dict key."""
    return has_identity_hash(x) and bool(type(x).__weakrefoffset__)


class Call:
    """The flattened arguments of one call.

    Attributes:
        leaves: All leaves of the argument `tree`.
        arguments: The leaves that are tensors or arrays, which become the tape's arguments.
        python_values: The other leaves, floats and objects, which are passed to the guards.
        signature: Each leaf's part of the cache key. It keeps no model alive.
        executor: The executor of the tensor arguments, if there are any.
    """

    __slots__ = ("_tree", "arguments", "executor", "leaves", "python_values", "signature")

    def __init__(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        leaves: Any = args
        self._tree: Tree | None = (
            None  # The usual call, with only positional leaves, needs no tree.
        )
        for x in args:
            if type(x) is not Tensor and not is_leaf(x):
                leaves = None
                break
        if kwargs or leaves is None:
            leaves = []
            positional = ("tuple", *[flatten(x, is_leaf, leaves) for x in args])
            keywords = flatten(kwargs, is_leaf, leaves, -1) if kwargs else _NO_KEYWORDS
            self._tree = "tuple", positional, keywords
        executor = None
        arguments: list[Any] = []
        python_values: list[Any] = []
        signature: list[object] = []
        first_position: dict[int, int] = {}
        for x in leaves:
            kind = type(x)
            if kind is Tensor or (kind is not Number and issubclass(kind, Tensor)):
                executor = x.impl.executor
                first_order = x.grad_node and x.grad_node is FIRST_ORDER
                alias = first_position.setdefault(id(x), len(signature))
                signature.append((x.spec, executor, alias, x.is_grad_leaf, first_order))
                arguments.append(x)
            elif kind is float or kind is Number:
                signature.append(float)
                python_values.append(float(x))
            elif kind is np.ndarray or is_input(x):
                arguments.append(array := as_array(x))
                signature.append((array.shape, array.dtype))
            else:
                signature.append(weakref.ref(x) if is_weak_key(x) else (kind, x))
                python_values.append(x)
        self.leaves: Sequence[Any] = leaves
        self.arguments, self.python_values, self.executor, self.signature = (
            arguments,
            python_values,
            executor,
            signature,
        )

    @property
    def tree(self) -> Tree:
        """The structure of `(args, kwargs)`."""
        return self._tree or ("tuple", ("tuple", *[LEAF] * len(self.leaves)), _NO_KEYWORDS)

    def key(self) -> object:
        """Return a cache key that is equal for calls that may share a recording."""
        return self._tree, context.modes(), self.executor or chosen_engine(), *self.signature

    def key_without_sizes(self) -> object:
        """Return a key that is also equal for calls that differ in the sizes of their arguments."""
        parts = map(_without_sizes, self.signature)
        return self._tree, context.modes(), self.executor or chosen_engine(), *parts

    @property
    def sizes(self) -> list[int]:
        """The sizes of all axes of the arguments."""
        return [size for x in self.arguments for size in x.shape]

    def is_argument(self, position: int) -> bool:
        """Return whether the leaf at this position is among the `arguments`."""
        return self.signature[position] is not float and is_input(self.leaves[position])


def _without_sizes(entry: Any) -> object:
    if type(entry) is not tuple or not isinstance(entry[0], tuple):
        return entry
    (shape, dtype), rest = (entry[0], entry[1:]) if type(entry[0]) is Spec else (entry, ())
    return len(shape), dtype, *rest


def takes_argument(function: Callable[..., Any], name: str) -> bool:
    try:
        parameters = inspect.signature(function).parameters.values()
    except (TypeError, ValueError):
        return False
    return any(name == p.name or p.kind == p.VAR_KEYWORD for p in parameters)


def arguments_by_name(
    function: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any]
) -> dict[str, Any]:
    """Return the arguments keyed by the names of the function's parameters."""
    try:
        parameters = inspect.signature(function).parameters.values()
        known = [
            p.name for p in parameters if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)
        ]
    except (TypeError, ValueError):
        known = []
    return {known[i] if i < len(known) else f"arg{i}": x for i, x in enumerate(args)} | kwargs


def leaf_names(named: dict[str, Any], is_named: Callable[[Any], bool]) -> tuple[str, ...]:
    """Name each leaf after its parameter, with a number if the parameter holds several."""
    names = []
    for name, value in named.items():
        leaves: list[Any] = []
        flatten(value, is_named, leaves)
        names += [name] if is_named(value) else [f"{name}.{i}" for i in range(len(leaves))]
    return tuple(names)
