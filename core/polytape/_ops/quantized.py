"""Unpacking quantized weights, which the compiler does inside the kernels that read them."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import Any, TypeAlias

import numpy as np

from polytape import kernel as k
from polytape import op
from polytape._base.dtypes import (
    DType,
    Shape,
    Spec,
    float16,
    float32,
    int32,
    kind,
    named,
    uint32,
    widened,
)
from polytape._base.errors import DTypeError, ShapeError
from polytape._ops import packing
from polytape._ops.arguments import check_type
from polytape._ops.packing import FORMATS, Format
from polytape._ops.ranges import coordinate
from polytape._tensor.dispatch import promoted, together
from polytape._tensor.tensor import ArrayLike, Tensor

HALF = "float16"  # The format with no words and no scales: a plain float16 tensor.


class Quantized:
    """A weight of some `shape` and `dtype`, held as a matrix with a row for each of the first axis.

    Layers' functions take one in place of a tensor.
    """

    format: str
    shape: Shape
    dtype: DType

    def _parts(self) -> list[Tensor]:
        """The codes and, if the format has them, the scales."""
        raise NotImplementedError

    def _attrs(self) -> dict[str, Any]:
        return {"format": self.format, "columns": math.prod(self.shape[1:])}

    def _unpacked(self, dtype: DType) -> Tensor:
        return dequantize.apply(*self._parts(), **self._attrs(), dtype=dtype).reshape(self.shape)


Weight: TypeAlias = "ArrayLike | Quantized"


def beside(weight: Quantized, *operands: ArrayLike) -> list[Tensor]:
    """The other operands on the weight's engine, in the dtype that it is unpacked to: theirs."""
    found = promoted(*operands)
    if kind(found[0].dtype) in "bui":
        found = [x.astype(weight.dtype) for x in found]
    return together(weight._parts()[0], *found)[1:]


def _format(name: Any) -> Format:
    check_type(name, str)
    if name not in FORMATS:
        raise DTypeError(f"{name!r} is not a packed format; there are: {', '.join(FORMATS)}")
    return FORMATS[name]


def _float(dtype: DType) -> DType:
    check_type(dtype, np.dtype)
    return op.check_kinds("f", Spec((), dtype))


def _unpack_rule(word: Spec, slot: Spec, scale: Spec, *, format: str, dtype: DType) -> Spec:
    _format(format)
    op.check_kinds("f", scale)
    if (word.dtype, slot.dtype) != (uint32, int32):
        raise DTypeError(f"takes uint32 words and int32 slots, not {word} and {slot}")
    return Spec(op.broadcast_shapes(word.shape, slot.shape, scale.shape), _float(dtype))


def _unpack_reference(
    word: np.ndarray, slot: np.ndarray, scale: np.ndarray, *, format: str, dtype: DType
) -> np.ndarray:
    packed = FORMATS[format]
    codes = word >> (slot % packed.per_word * packed.bits).astype(uint32) & (1 << packed.bits) - 1
    return packed.numbers[codes] * scale.astype(np.float64)


def _unpack_samples(rng: np.random.Generator, dtype: DType) -> Iterator[op.Sample]:
    every_byte = rng.permutation(256).astype(np.uint8).view(uint32)[:, None]
    for name, format in FORMATS.items():
        scales = op.random_array(rng, (64, 1), named("bfloat16"))
        operands = every_byte, np.arange(format.per_word, dtype=int32), scales
        yield op.Sample(name, operands, {"format": name, "dtype": dtype}, exact=True)
    operands = every_byte, np.arange(-3, 9, dtype=int32), op.random_array(rng, (12,), dtype)
    yield op.Sample("any-slot", operands, {"format": "fp4", "dtype": dtype}, smooth=True)


@op.elementwise(
    reference=_unpack_reference, rule=_unpack_rule, samples=_unpack_samples, inline=True
)
def unpack(
    word: k.Scalar, slot: k.Scalar, scale: k.Scalar, *, format: str, dtype: DType
) -> k.Scalar:
    """The number in one slot of a word, times a scale."""
    packed, wide = FORMATS[format], widened(dtype)
    shift = (slot.astype(uint32) & (packed.per_word - 1)) * packed.bits
    if packed.fraction:
        number = _small_float(word >> shift, packed)
    else:
        number = (word << (32 - packed.bits - shift)).astype(int32) >> (32 - packed.bits)
    return number.astype(wide) * scale.astype(wide)


def _small_float(code: k.Scalar, format: Format) -> k.Scalar:
    """From the low bits. No step gives a subnormal float32, which a GPU may flush."""
    sign = 1 << (format.bits - 1)
    size, bias = code & (sign - 1), (sign >> (format.fraction + 1)) - 1
    normal = ((size << (23 - format.fraction)) + ((127 - bias) << 23)).as_float()
    tiny = size.astype(float32) * float(format.numbers[1])
    bits = k.where(size < (1 << format.fraction), tiny, normal).bits()
    if format.has_nan:
        bits = k.where(size == sign - 1, 0x7FC00000, bits)
    return (bits | ((code & sign) << (32 - format.bits))).as_float()


@unpack.gradient
def _(grad: Tensor, word: Tensor, slot: Tensor, scale: Tensor, **attrs: Any) -> Any:
    return None, None, lambda: grad * unpack.apply(word, slot, np.float32(1), **attrs)


def _half_samples(rng: np.random.Generator, dtype: DType) -> Iterator[op.Sample]:
    yield op.Sample("special", (op.special_values(float16),), {"dtype": dtype}, exact=True)
    yield op.Sample("odd", (op.random_array(rng, (7, 9), dtype),), {"dtype": dtype}, smooth=True)


def _half_rule(x: Spec, *, dtype: DType) -> Spec:
    op.check_kinds("f", x)
    return Spec(x.shape, _float(dtype))


@op.elementwise(
    reference=lambda x, *, dtype: x, rule=_half_rule, samples=_half_samples, inline=True
)
def unpack_float(x: k.Scalar, *, dtype: DType) -> k.Scalar:
    """`astype` between floats, for a weight that is never to be stored converted."""
    return x.astype(dtype)


@unpack_float.gradient
def _(grad: Tensor, x: Tensor, *, dtype: DType) -> Tensor:
    return grad


def dequantize_rule(codes: Spec, *scales: Spec, format: str, columns: int, dtype: DType) -> Spec:
    check_type(columns, int)
    check_type(format, str)
    if format == HALF:
        op.check_kinds("f", codes)
        fits = not scales and codes.shape[-1:] == (columns,)
    else:
        if codes.dtype != uint32 or len(scales) != 1:
            raise DTypeError(f"{format!r} takes uint32 words and their scales, and got {codes}")
        op.check_kinds("f", *scales)
        (*rows, words), (*scaled, groups) = (x.shape or (0,) for x in (codes, *scales))
        fits = rows == scaled and 0 < groups <= words and words % groups == 0
        fits = fits and 0 <= columns <= words * _format(format).per_word
    if not fits:
        given = " and ".join(str(x.shape) for x in (codes, *scales))
        raise ShapeError(f"{given} are not rows of {columns} weights in {format}")
    return Spec((*codes.shape[:-1], columns), _float(dtype))


def dequantize_reference(
    codes: np.ndarray, *scales: np.ndarray, format: str, columns: int, dtype: DType
) -> np.ndarray:
    if format == HALF:
        return codes
    return packing.unpack(codes, scales[0], FORMATS[format])[..., :columns]


def weight_samples(
    rng: np.random.Generator, rows: int, columns: int
) -> Iterator[tuple[tuple[np.ndarray, ...], dict[str, Any]]]:
    """A weight's parts and attributes in each format, with groups of 16."""
    weight = op.random_array(rng, (rows, columns), float32)
    yield (weight.astype(float16),), {"format": HALF, "columns": columns}
    for name, format in FORMATS.items():
        yield packing.pack(weight, format, 16), {"format": name, "columns": columns}


def _dequantize_samples(rng: np.random.Generator, dtype: DType) -> Iterator[op.Sample]:
    for parts, attrs in weight_samples(rng, 5, 43):
        yield op.Sample(attrs["format"], parts, attrs | {"dtype": dtype}, exact=True, smooth=True)


@op.composite(rule=dequantize_rule, reference=dequantize_reference, samples=_dequantize_samples)
def dequantize(codes: Tensor, *scales: Tensor, format: str, columns: int, dtype: DType) -> Tensor:
    """Rows of weights, from their codes and the scales of equal groups of them."""
    if format == HALF:
        return unpack_float.apply(codes, dtype=dtype)
    (scale,), slots = scales, FORMATS[format].per_word
    words = codes.reshape(*scale.shape, codes.shape[-1] // scale.shape[-1], 1)
    weights = unpack.apply(
        words, coordinate((slots,), 0, codes), scale[..., None, None], format=format, dtype=dtype
    )
    return weights.reshape(*codes.shape[:-1], codes.shape[-1] * slots)[..., :columns]
