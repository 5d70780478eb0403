"""The tensor's operators and methods, each of which stands for an array function."""

from __future__ import annotations

import sys
from collections.abc import Callable, Sequence
from types import ModuleType
from typing import TYPE_CHECKING, Any

import numpy as np

from polytape._base.dtypes import DType, Shape
from polytape._base.errors import ArgumentError, ShapeError
from polytape._base.registry import registry

if TYPE_CHECKING:
    from polytape._tensor.tensor import ArrayLike, Tensor

ARRAY_API_VERSIONS = ("2021.12", "2022.12", "2023.12", "2024.12", "2025.12")
PYTHON_NUMBERS = (bool, int, float, complex)


def call(name: str, *args: Any, **kwargs: Any) -> Tensor:
    """Call the function of the registered op of that name."""
    function: Any = registry[name]
    return function(*args, **kwargs)


def _operator(name: str, *, swap: bool = False) -> Callable[[Any, ArrayLike], Tensor]:
    def method(self: Methods, other: ArrayLike) -> Tensor:
        if not isinstance(other, _OPERANDS):
            return NotImplemented
        function: Any = registry[name]
        return function(other, self) if swap else function(self, other)

    return method


def _operators(name: str) -> tuple[Callable[[Any, ArrayLike], Tensor], ...]:
    """The plain, the reflected and the in-place form."""

    def in_place(self: Tensor, other: ArrayLike) -> Tensor:
        self._will_write()
        return self.assign(call(name, self, other))

    return _operator(name), _operator(name, swap=True), in_place


def _method(name: str) -> Callable[..., Tensor]:
    def method(self: Methods, *args: Any, **kwargs: Any) -> Tensor:
        return getattr(self.__array_namespace__(), name)(self, *args, **kwargs)

    method.__name__, method.__doc__ = name, f"`polytape.{name}` of this tensor."
    return method


class Methods:
    __slots__ = ()
    __array_ufunc__ = None  # So that `array + tensor` is ours to compute.

    if TYPE_CHECKING:

        @property
        def shape(self) -> Shape: ...

        @property
        def dtype(self) -> DType: ...

    def __array_namespace__(self, *, api_version: str | None = None) -> ModuleType:
        if api_version not in (None, *ARRAY_API_VERSIONS):
            known = ", ".join(ARRAY_API_VERSIONS)
            raise ArgumentError(f"the array API has no version {api_version!r} here: use {known}")
        return sys.modules["polytape"]

    __add__, __radd__, __iadd__ = _operators("add")
    __sub__, __rsub__, __isub__ = _operators("subtract")
    __mul__, __rmul__, __imul__ = _operators("multiply")
    __truediv__, __rtruediv__, __itruediv__ = _operators("divide")
    __floordiv__, __rfloordiv__, __ifloordiv__ = _operators("floor_divide")
    __mod__, __rmod__, __imod__ = _operators("remainder")
    __pow__, __rpow__, __ipow__ = _operators("pow")
    __matmul__, __rmatmul__, __imatmul__ = _operators("matmul")
    __and__, __rand__, __iand__ = _operators("bitwise_and")
    __or__, __ror__, __ior__ = _operators("bitwise_or")
    __xor__, __rxor__, __ixor__ = _operators("bitwise_xor")
    __lshift__, __rlshift__, __ilshift__ = _operators("bitwise_left_shift")
    __rshift__, __rrshift__, __irshift__ = _operators("bitwise_right_shift")
    __lt__, __le__ = _operator("less"), _operator("less_equal")
    __gt__, __ge__ = _operator("greater"), _operator("greater_equal")
    __eq__: Any = _operator("equal")
    __ne__: Any = _operator("not_equal")
    __hash__ = object.__hash__
    __pos__, __neg__ = _method("positive"), _method("negative")
    __abs__, __invert__ = _method("abs"), _method("bitwise_invert")

    sum, prod, mean, var, std = map(_method, ("sum", "prod", "mean", "var", "std"))
    max, min, argmax, argmin = map(_method, ("max", "min", "argmax", "argmin"))
    any, all, clip, squeeze = map(_method, ("any", "all", "clip", "squeeze"))
    conj, astype = _method("conj"), _method("astype")
    real, imag = property(_method("real")), property(_method("imag"))

    def __divmod__(self, other: ArrayLike) -> tuple[Tensor, Tensor]:
        return self // other, self % other

    def __rdivmod__(self, other: ArrayLike) -> tuple[Tensor, Tensor]:
        return call("floor_divide", other, self), call("remainder", other, self)

    def reshape(self, *shape: int | Sequence[int]) -> Tensor:
        """`polytape.reshape` of this tensor. The sizes need not be in a tuple."""
        return call("reshape", self, shape[0] if len(shape) == 1 else shape)

    @property
    def mT(self) -> Tensor:
        """The transpose of each matrix in the last two axes."""
        if len(self.shape) < 2:
            raise ShapeError(f"a matrix transpose needs two axes or more, and got {self.shape}")
        return call("permute_dims", self, (*range(len(self.shape) - 2), -1, -2))

    @property
    def T(self) -> Tensor:
        """The transpose of a matrix."""
        if len(self.shape) != 2:
            raise ShapeError(f".T needs a matrix, and got {self.shape}: use .mT or permute_dims")
        return self.mT


_OPERANDS = (Methods, *PYTHON_NUMBERS, np.ndarray, np.generic, list, tuple)
