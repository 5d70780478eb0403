"""Arithmetic on quantized weights, in forms that templates can take apart again.

    scaled(small_integer(word, 8, 4), scale)       one weight, as a float32
    factors(weights)                               a GEMV multiplies a run's sum by the scale once
    packed_pair(low, high, float16)                a matrix unit's operand, two weights at a time

The builder's cache remembers how each weight was made, so an op stays a scalar expression.
"""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from polytape._base.dtypes import DType, uint16, uint32
from polytape._kernel import narrow
from polytape._kernel.builder import current
from polytape._kernel.folding import known
from polytape._kernel.instructions import fma_words
from polytape._kernel.scalar import Scalar, compute, constant

_BOTH_HALVES = 0x00010001


def small_integer(word: Scalar, slot: Scalar, bits: int) -> Scalar:
    """Decode a signed field by making it part of a float's mantissa. Conversions are far slower."""
    fixed, sign, ones = known(slot.term), 1 << (bits - 1), (1 << bits) - 1
    if fixed is None:
        shift = slot.astype(uint32) * bits & 31
        field, offset = word >> shift & ones, constant((127 + 23) << 23 | sign, uint32)
    else:
        coarse, position = divmod(fixed * bits & 31, 16)
        field = (word >> 16 if coarse else word) & ones << position
        offset = constant((127 + 23 - position) << 23 | sign << position, uint32)
    # The field's lowest bit is worth 1 in this float, and flipping its sign bit adds `sign`.
    number = (field ^ compute("in_register", "u", offset)).as_float() - offset.as_float()
    if fixed is not None and bits == 4:
        current().keep(("nibble", number.term), (word, fixed * bits & 31))
    return number


def scaled(x: Scalar, scale: Scalar) -> Scalar:
    """Return `x * scale`."""
    product = x * scale
    current().keep(("factors", product.term), (x, scale))
    return product


def _factors(value: Scalar, dtype: DType) -> tuple[Scalar, Scalar] | None:
    return current().recall(("factors", narrow.unrounded(value.term, dtype) or value.term))


def factors(values: Sequence[Scalar], dtype: DType) -> tuple[list[Scalar], Scalar | None]:
    """Return weights without their scale, and that scale, if all have the same one.

    Their products are then no longer rounded to `dtype`.
    """
    found = [pair for value in values if (pair := _factors(value, dtype)) is not None]
    if len(found) < len(values) or len({scale.term for _, scale in found}) > 1:
        return list(values), None
    return [x for x, _ in found], found[0][1]


def packed_pair(low: Scalar, high: Scalar, dtype: DType) -> Scalar | None:
    """Return two 4-bit weights as a word of 16-bit floats, if they are 16 bits apart in a word."""
    numbers, scale = factors([low, high], dtype)
    first, second = (current().recall(("nibble", number.term)) for number in numbers)
    if scale is None or first is None or second is None or not narrow.is_exact(scale.term, dtype):
        return None
    (word, shift), (other_word, other_shift) = first, second
    if word.term is not other_word.term or other_shift != shift + 16:
        return None

    def twice(number: float) -> Scalar:
        return constant(int(np.array(number, dtype).view(uint16)) * _BOTH_HALVES, uint32)

    offset = (1024 if dtype.name == "float16" else 128) + 8  # Its lowest bit is worth 1.
    fields = (word >> shift & 15 * _BOTH_HALVES) ^ compute("in_register", "u", twice(offset))
    integers = fma_words(fields, twice(1), twice(-offset), dtype)
    return fma_words(
        integers, Scalar(narrow.pack(scale.term, dtype)) * _BOTH_HALVES, twice(-0.0), dtype
    )
