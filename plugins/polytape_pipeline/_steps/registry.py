"""The built-in tensor ops and CPU ops, and the registry that looks them up by name."""

from __future__ import annotations

import logging
import math
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

import numpy as np

import polytape as pt
from polytape.nn.functional import layer_norm
from polytape_pipeline._errors import check_name, is_number, to_python

log = logging.getLogger("polytape")

F = TypeVar("F", bound=Callable[..., Any])


def floats(x: pt.Tensor) -> pt.Tensor:
    return x.astype(pt.float32) if x.dtype.kind in "biu" else x


def _without_overflow(function: Callable[..., pt.Tensor]) -> Callable[..., pt.Tensor]:
    """Wrap an op to promote integer operands to a dtype in which no result can overflow.

    That is float32 for 8-bit frames and int64 for most wider integers. Beyond that, 64-bit integers
    are used, and an overflow raises at the next read.
    """

    def apply(*operands: pt.Tensor) -> pt.Tensor:
        if any(x.dtype.kind not in "biu" for x in operands):
            return function(*operands)
        largest = [_largest_magnitude(x.dtype) for x in operands]
        bound = math.prod(largest) if function is pt.multiply else sum(largest)
        if bound >= 2**63:
            return _with_overflow_check(function, *pt.broadcast_arrays(*operands))
        dtype = pt.float32 if bound <= 2**24 else pt.int64
        return function(*(x.astype(dtype) for x in operands))

    return apply


def _with_overflow_check(
    function: Callable[..., pt.Tensor], a: pt.Tensor, b: pt.Tensor
) -> pt.Tensor:
    """Compute the op as a reduction over a new axis, because reductions detect overflow."""
    if function is not pt.subtract and "i" not in (a.dtype.kind, b.dtype.kind):
        terms = [a.astype(pt.uint64), b.astype(pt.uint64)]
    elif function is pt.multiply:
        terms = [pt.sum(pt.stack(_signed_terms(x)), axis=0) for x in (a, b)]
    elif function is pt.add:
        terms = [*_signed_terms(a), *_signed_terms(b)]
    else:  # -x is ~x + 1, and unlike -x, ~x cannot overflow.
        inverted = [~x for x in _signed_terms(b)]
        terms = [*_signed_terms(a), *inverted, pt.full_like(inverted[0], len(inverted))]
    return (pt.prod if function is pt.multiply else pt.sum)(pt.stack(terms), axis=0)


def _signed_terms(x: pt.Tensor) -> list[pt.Tensor]:
    """Split `x` into int64 tensors that sum to it."""
    terms = [x >> 1, x >> 1, x & 1] if x.dtype == pt.uint64 else [x]
    return [term.astype(pt.int64) for term in terms]


def _largest_magnitude(dtype: np.dtype) -> int:
    return 1 if dtype.kind == "b" else max(np.iinfo(dtype).max, -np.iinfo(dtype).min)


def _abs(x: pt.Tensor) -> pt.Tensor:
    """Widen the result, since the magnitude of the most negative integer overflows its dtype."""
    if x.dtype.kind != "i":
        return pt.abs(x)
    unsigned = pt.abs(x).astype(np.dtype(f"uint{8 * x.dtype.itemsize}"))
    return unsigned.astype({4: pt.int64, 8: pt.uint64}.get(x.dtype.itemsize, pt.float32))


def _sum(x: pt.Tensor, axis: Any) -> pt.Tensor:
    return pt.sum(x, axis=axis, dtype=pt.int64 if x.dtype in (pt.int32, pt.uint32) else None)


def _with_number(function: Callable[..., pt.Tensor]) -> Callable[..., pt.Tensor]:
    """Wrap a scalar op. Integers become float32, so that `2` and `2.0` give the same result."""

    def apply(x: pt.Tensor, number: Any, /) -> pt.Tensor:
        x = floats(x)
        if isinstance(number, pt.Tensor):
            return function(x, floats(number)).astype(x.dtype)
        number = to_python(number)
        if not is_number(number):
            raise pt.DTypeError(f"the op takes a number, not {number!r:.60}")
        return function(x, float(number))

    return apply


def _with_tensor(function: Callable[..., pt.Tensor]) -> Callable[..., pt.Tensor]:
    def apply(x: pt.Tensor, other: Any, /) -> pt.Tensor:
        if not isinstance(other, pt.Tensor):
            raise pt.DTypeError(f'the op takes "tensor:KEY", not {other!r:.60}')
        return function(x, other)

    return apply


def _unary(function: Callable[..., pt.Tensor]) -> Callable[..., pt.Tensor]:
    return lambda x, /: function(x)


def _reduction(function: Callable[..., pt.Tensor]) -> Callable[..., pt.Tensor]:
    return lambda x, /, *, axis=-1: function(x, axis=-1 if axis is None else axis)


def _normalize(x: pt.Tensor) -> pt.Tensor:
    return layer_norm(floats(x), x.shape[-1:], eps=0.0)


def _fft(x: pt.Tensor, /, *, isRealInput: bool = False) -> pt.Tensor:
    """Transform all axes. Complex pairs are interleaved in a vector, or else on the last axis."""
    if not isinstance(isRealInput, bool):
        raise pt.DTypeError(f"isRealInput must be true or false, not {isRealInput!r:.60}")
    x, is_flat = floats(x), x.ndim == 1
    if x.dtype.kind != "c" and not isRealInput and not (is_flat and x.size % 2):
        if not is_flat and x.shape[-1:] != (2,):
            raise pt.ShapeError(
                f"the last axis of {x.shape} must have size 2, for the real and imaginary parts: "
                "set isRealInput for real data"
            )
        pairs = x.reshape(-1, 2) if is_flat else x
        x = pairs[..., 0] + pairs[..., 1] * 1j
    spectrum = pt.fft.fftn(x)
    pairs = pt.stack([pt.real(spectrum), pt.imag(spectrum)], axis=-1)
    return pairs.reshape(-1) if is_flat else pairs


_ARITHMETIC = ("add", "subtract", "multiply", "divide")
TENSOR_OPS: dict[str, Callable[..., Any]] = {
    **{f"{name}Scalar": _with_number(getattr(pt, name)) for name in _ARITHMETIC},
    **{
        name: _with_tensor(_without_overflow(getattr(pt, name)))
        for name in ("add", "subtract", "multiply")
    },
    "divide": _with_tensor(pt.divide),
    "max": _with_tensor(pt.maximum),
    "min": _with_tensor(pt.minimum),
    "abs": _unary(_abs),
    **{x: _unary(getattr(pt, x)) for x in ("sqrt", "exp", "log", "sin", "cos", "tanh")},
    "normalize": _unary(_normalize),
    "sum": _reduction(_sum),
    "mean": _reduction(pt.mean),
    "fft": _fft,
}
BUILT_IN_OPS = frozenset(TENSOR_OPS)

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
PASSTHROUGH_OPS = frozenset(CPU_OPS)  # These return their first input as `output`.


def register_tensor_op(name: str) -> Callable[[F], F]:
    """Return a decorator that registers a tensor op for `StageBuilder.op` and JSON networks.

    The op is called as `function(x, *arguments, **named)` for each input tensor. Register it before
    loading a network that uses it. Built-in names cannot be replaced.

    Example:
        >>> from polytape_pipeline import Pipeline, StageBuilder, register_tensor_op
        >>> @register_tensor_op("square")
        ... def square(x):
        ...     return x * x
        >>> with Pipeline("demo", [StageBuilder("s").op("square").build()]) as pipeline:
        ...     pipeline.run_once([3.0]).numpy().tolist()
        [9.0]
    """
    return _registrar(TENSOR_OPS, name)


def register_cpu_op(name: str) -> Callable[[F], F]:
    """Return a decorator that registers a function for the `cpu` operations of JSON networks.

    The function is called as `function(arrays, shapes, parameters)`. The first two are dicts by
    key, and hold every value in the stage if the operation has no `input_keys`. `parameters` merges
    the operation's `arguments`, its `named_arguments` and the stage's parameters, with later ones
    taking precedence. Register it before loading the network.

    It returns a dict of arrays by key, which keep their dtypes:

    - It must return each of the `output_keys`, except that a lone `output` fills a single key.
    - An entry `KEY_shape` sets the shape of the result `KEY`. Otherwise a flat result takes the
      shape of an input with the same number of elements.
    - A result called `input` with a different shape is stored under a name such as
      `derived_input_2x3`, unless `input` is one of the `output_keys`.

    Example:
        >>> from polytape_pipeline import register_cpu_op
        >>> @register_cpu_op("mirror")
        ... def mirror(arrays, shapes, parameters):
        ...     return {"output": arrays["input"][:, ::-1]}
    """
    return _registrar(CPU_OPS, name)


def _registrar(table: dict[str, Callable[..., Any]], name: str) -> Callable[[F], F]:
    check_name(name, "an op's name")

    def register(function: F) -> F:
        if getattr(table.get(name), "__module__", None) == __name__:
            raise pt.ArgumentError(f"{name!r} is built in: choose another name")
        table[name] = function
        return function

    return register
