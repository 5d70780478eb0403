"""Converts dtypes of 8 and 16 bits, which exist only in memory. Kernels compute in 32 bits.

The builder caches the bits that each value was loaded from, so that a value which is only moved or
selected is stored again without a conversion.
"""

from __future__ import annotations

import numpy as np

from polytape._base.dtypes import (
    DType,
    bool_,
    float16,
    float32,
    is_half,
    kind,
    uint16,
    uint32,
    widened,
)
from polytape._kernel import ir
from polytape._kernel.builder import current, literal


def stored_as(dtype: DType) -> DType:
    """Return the dtype that a dialect sees in memory. For fp16 and bf16 it is uint16."""
    return uint16 if is_half(dtype) else dtype


def unpack(loaded: ir.Term, dtype: DType) -> ir.Term:
    """Convert what a load returned to the 32-bit value that it stands for."""
    if dtype == widened(dtype):
        return loaded
    value = loaded
    if dtype == float16:
        value = current().pure("from_half", float32, loaded)
    elif is_half(dtype):
        value = current().pure("bitcast", float32, _apply("shift_left", loaded, 16))
    current().keep(("packed", dtype, value), loaded)
    current().keep(("exact", dtype, value), True)
    return value


def pack(value: ir.Term, dtype: DType) -> ir.Term:
    """Return what to store: a float's bits after rounding to nearest even, or a wrapped integer."""
    if dtype == widened(dtype):
        return value
    return current().remember(("packed", dtype, value), lambda: _packed(value, dtype))


def rounded(value: ir.Term, dtype: DType) -> ir.Term:
    """Return the value that storing and loading it again would give."""
    if is_exact(value, dtype):
        return value
    choice = current().recall(("choice", value))
    if choice and all(is_exact(side, dtype) for side in choice[1:]):
        current().keep(("exact", dtype, value), True)
        return value  # If it is stored later, `pack` selects between the bits of both sides.
    result = unpack(pack(value, dtype), dtype)
    if not isinstance(value, ir.Literal):
        current().keep(("unrounded", dtype, result), value)
    return result


def unrounded(value: ir.Term, dtype: DType) -> ir.Term | None:
    """Return the float32 that rounds to this value, or None if the value's bits come for free."""
    source = current().recall(("unrounded", dtype, value))
    return source if source is not None or _has_bits(value, dtype) else value


def is_exact(value: ir.Term, dtype: DType) -> bool:
    """Return whether the value is known to be representable in this dtype."""
    is_zero = isinstance(value, ir.Literal) and not any(value.bits)
    return is_zero or bool(current().recall(("exact", dtype, value)))


def _packed(value: ir.Term, dtype: DType) -> ir.Term:
    builder, bits = current(), 8 * dtype.itemsize
    if kind(dtype) != "f":
        bias = 1 << (bits - 1) if kind(dtype) == "i" else 0
        low = _apply("and", _apply("add", value, bias), (1 << bits) - 1)
        return _apply("subtract", low, bias)
    if isinstance(value, ir.Literal):
        with np.errstate(over="ignore"):
            return literal(np.frombuffer(value.bits, float32).astype(dtype).view(uint16), uint32)
    condition, *sides = builder.recall(("choice", value)) or (None, value)
    if condition and all(_has_bits(side, dtype) for side in sides):
        return builder.pure("select", uint32, condition, *(pack(side, dtype) for side in sides))
    if dtype == float16:
        return builder.pure("to_half", uint32, value)
    word = builder.pure("bitcast", uint32, value)
    odd = _apply("and", _apply("shift_right", word, 16), 1)
    nearest = _apply("add", builder.pure("add", uint32, word, odd), 0x7FFF)
    is_nan = builder.pure("isnan", bool_, value)
    top = _apply("shift_right", nearest, 16)
    emulated = builder.pure("select", uint32, is_nan, literal(0x7FC0, uint32), top)
    return builder.pure("to_bfloat16", uint32, value, emulated)


def _has_bits(value: ir.Term, dtype: DType) -> bool:
    is_packed = current().recall(("packed", dtype, value)) is not None
    return isinstance(value, ir.Literal) or is_packed or is_exact(value, dtype)


def _apply(op: str, term: ir.Term, number: int) -> ir.Term:
    return current().pure(op, term.dtype, term, literal(number, term.dtype)) if number else term
