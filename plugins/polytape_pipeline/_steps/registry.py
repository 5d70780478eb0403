"""The functions that a network calls by name: tensor ops, and CPU functions."""

from __future__ import annotations

import logging
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

import numpy as np

import polytape as pt
from polytape_pipeline._errors import is_number, name_of, plain

log = logging.getLogger("polytape")

F = TypeVar("F", bound=Callable[..., Any])


def floats(x: pt.Tensor) -> pt.Tensor:
    return x.astype(pt.float32) if x.dtype.kind in "biu" else x


def _with_number(function: Callable[..., pt.Tensor]) -> Callable[..., pt.Tensor]:
    """Integers become float32, and so neither wrap nor depend on how the number is written."""

    def apply(x: pt.Tensor, number: Any, /) -> pt.Tensor:
        x = floats(x)
        if isinstance(number, pt.Tensor):
            return function(x, floats(number)).astype(x.dtype)
        if not is_number(number := plain(number)):
            raise pt.DTypeError(f"it takes a number, not {number!r:.60}")
        return function(x, float(number))

    return apply


def _with_tensor(function: Callable[..., pt.Tensor]) -> Callable[..., pt.Tensor]:
    def apply(x: pt.Tensor, other: Any, /) -> pt.Tensor:
        if not isinstance(other, pt.Tensor):
            raise pt.DTypeError(f'it takes "tensor:KEY", not {other!r:.60}')
        return function(x, other)

    return apply


def _alone(function: Callable[..., pt.Tensor]) -> Callable[..., pt.Tensor]:
    return lambda x, /: function(x)


def _along(function: Callable[..., pt.Tensor]) -> Callable[..., pt.Tensor]:
    return lambda x, /, *, axis=-1: function(x, axis=-1 if axis is None else axis)


def _normalize(x: pt.Tensor) -> pt.Tensor:
    centred = floats(x) - pt.mean(floats(x), axis=-1, keepdims=True)
    return centred / pt.sqrt(pt.mean(centred * centred, axis=-1, keepdims=True))


def _fft(x: pt.Tensor, /, *, isRealInput: bool = False) -> pt.Tensor:
    """Over all axes. Complex numbers are pairs: interleaved in one axis, or else the last axis."""
    x, is_flat = floats(x), x.ndim == 1
    if x.dtype.kind != "c" and isRealInput is not True and not (is_flat and x.size % 2):
        if not is_flat and x.shape[-1:] != (2,):
            raise pt.ShapeError(
                f"the last axis of {x.shape} is no pair of a real and an imaginary part: "
                "set isRealInput"
            )
        pairs = x.reshape(-1, 2) if is_flat else x
        x = pairs[..., 0] + pairs[..., 1] * 1j
    spectrum = pt.fft.fftn(x)
    pairs = pt.stack([pt.real(spectrum), pt.imag(spectrum)], axis=-1)
    return pairs.reshape(-1) if is_flat else pairs


_ARITHMETIC = ("add", "subtract", "multiply", "divide")
TENSOR_OPS: dict[str, Callable[..., Any]] = {
    **{f"{name}Scalar": _with_number(getattr(pt, name)) for name in _ARITHMETIC},
    **{name: _with_tensor(getattr(pt, name)) for name in _ARITHMETIC},
    "max": _with_tensor(pt.maximum),
    "min": _with_tensor(pt.minimum),
    **{x: _alone(getattr(pt, x)) for x in ("abs", "sqrt", "exp", "log", "sin", "cos", "tanh")},
    "normalize": _alone(_normalize),
    "sum": _along(pt.sum),
    "mean": _along(pt.mean),
    "fft": _fft,
}

Arrays = Mapping[str, np.ndarray]


def _passthrough(
    arrays: Arrays, shapes: Mapping[str, Any], parameters: Mapping[str, Any]
) -> Arrays:
    return {"output": next(iter(arrays.values()))} if arrays else {}


def _debug_info(arrays: Arrays, shapes: Mapping[str, Any], parameters: Mapping[str, Any]) -> Arrays:
    for key, x in arrays.items():
        span = f", from {x.min()} to {x.max()}" if x.size else ""
        log.info("%s is %s of %s%s", key, x.dtype, x.shape, span)
    return _passthrough(arrays, shapes, parameters)


CPU_OPS: dict[str, Callable[..., Any]] = {"passthrough": _passthrough, "debug_info": _debug_info}


def register_tensor_op(name: str) -> Callable[[F], F]:
    """Decorates `function(x, *arguments, **named)` of tensors, for `op` and for networks."""
    return _registering(TENSOR_OPS, name)


def register_cpu_op(name: str) -> Callable[[F], F]:
    """Decorates `function(arrays, shapes, parameters)`, which gives arrays by key, for networks."""
    return _registering(CPU_OPS, name)


def _registering(table: dict[str, Callable[..., Any]], name: str) -> Callable[[F], F]:
    name_of(name, "an op's name")

    def register(function: F) -> F:
        if getattr(table.get(name), "__module__", None) == __name__:
            raise pt.ArgumentError(f"{name!r} is built in: choose another name")
        table[name] = function
        return function

    return register
