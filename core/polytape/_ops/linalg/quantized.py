"""Dequantization ops, which the compiler fuses into the kernels that read the weights."""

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
from polytape._kernel.packed import scaled, small_integer
from polytape._ops.arguments import check_type
from polytape._ops.linalg import packing
from polytape._ops.linalg.packing import FORMATS, Format
from polytape._ops.ranges import iota
from polytape._tensor.dispatch import as_tensors, promoted
from polytape._tensor.tensor import ArrayLike, Tensor

FLOAT16_FORMAT = "float16"  # A plain float16 tensor, without packed words or scales.


class Quantized:
    """The interface of a quantized weight, which layer functions accept in place of a tensor.

    The weight is stored as a matrix with one row for each index of its first axis.
    """

    format: str
    shape: Shape
    dtype: DType

    def parts(self) -> list[Tensor]:
        """Return the stored tensors: the codes and, if the format has them, the scales."""
        raise NotImplementedError


def weight_attrs(weight: Quantized) -> dict[str, Any]:
    """Return the attributes that `dequantize` and `quantized_linear` need for this weight."""
    return {"format": weight.format, "columns": math.prod(weight.shape[1:])}


def dequantize_weight(weight: Quantized, dtype: DType) -> Tensor:
    """Return the weight as an ordinary tensor of `dtype`."""
    matrix = dequantize.apply(*weight.parts(), **weight_attrs(weight), dtype=dtype)
    return matrix.reshape(weight.shape)


Weight: TypeAlias = "ArrayLike | Quantized"


def promote_for_weight(weight: Quantized, *operands: ArrayLike) -> list[Tensor]:
    """Promote the other operands to a common float dtype, and put them on the weight's engine."""
    tensors = promoted(*operands)
    if kind(tensors[0].dtype) in "bui":
        tensors = [x.astype(weight.dtype) for x in tensors]
    return as_tensors(weight.parts()[0], *tensors)[1:]


def _format(name: Any) -> Format:
    check_type(name, str)
    if name not in FORMATS:
        raise DTypeError(f"{name!r} is not a packed format; use one of: {', '.join(FORMATS)}")
    return FORMATS[name]


def _float(dtype: DType) -> DType:
    check_type(dtype, np.dtype)
    return op.check_kinds("f", Spec((), dtype))


def _infer_unpack(word: Spec, slot: Spec, scale: Spec, *, format: str, dtype: DType) -> Spec:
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
    reference=_unpack_reference, rule=_infer_unpack, samples=_unpack_samples, inline=True
)
def unpack(
    word: k.Scalar, slot: k.Scalar, scale: k.Scalar, *, format: str, dtype: DType
) -> k.Scalar:
    """Decode the code in one slot of a word, and multiply it by a scale."""
    packed, wide = FORMATS[format], widened(dtype)
    if packed.fraction:
        shift = (slot.astype(uint32) & (packed.per_word - 1)) * packed.bits
        number = _small_float(word >> shift, packed)
    else:
        number = small_integer(word, slot, packed.bits)
    return scaled(number.astype(wide), scale.astype(wide))


def _small_float(code: k.Scalar, format: Format) -> k.Scalar:
    """Decode a small float in the low bits, avoiding float32 subnormals, which GPUs may flush."""
    sign = 1 << (format.bits - 1)
    magnitude, bias = code & (sign - 1), (sign >> (format.fraction + 1)) - 1
    normal = ((magnitude << (23 - format.fraction)) + ((127 - bias) << 23)).as_float()
    subnormal = magnitude.astype(float32) * float(format.numbers[1])
    bits = k.where(magnitude < (1 << format.fraction), subnormal, normal).bits()
    if format.has_nan:
        bits = k.where(magnitude == sign - 1, 0x7FC00000, bits)
    return (bits | ((code & sign) << (32 - format.bits))).as_float()


@unpack.gradient
def _unpack_vjp(grad: Tensor, word: Tensor, slot: Tensor, scale: Tensor, **attrs: Any) -> Any:
    return None, None, lambda: grad * unpack.apply(word, slot, np.float32(1), **attrs)


def _half_samples(rng: np.random.Generator, dtype: DType) -> Iterator[op.Sample]:
    yield op.Sample("special", (op.special_values(float16),), {"dtype": dtype}, exact=True)
    yield op.Sample("odd", (op.random_array(rng, (7, 9), dtype),), {"dtype": dtype}, smooth=True)


def _infer_half(x: Spec, *, dtype: DType) -> Spec:
    op.check_kinds("f", x)
    return Spec(x.shape, _float(dtype))


@op.elementwise(
    reference=lambda x, *, dtype: x, rule=_infer_half, samples=_half_samples, inline=True
)
def unpack_float(x: k.Scalar, *, dtype: DType) -> k.Scalar:
    """A cast between floats whose result is never stored, so that the weight stays narrow."""
    return x.astype(dtype)


@unpack_float.gradient
def _unpack_float_vjp(grad: Tensor, x: Tensor, *, dtype: DType) -> Tensor:
    return grad


def dequantize_rule(codes: Spec, *scales: Spec, format: str, columns: int, dtype: DType) -> Spec:
    check_type(columns, int)
    check_type(format, str)
    if format == FLOAT16_FORMAT:
        op.check_kinds("f", codes)
        fits = not scales and codes.shape[-1:] == (columns,)
    else:
        if codes.dtype != uint32 or len(scales) != 1:
            raise DTypeError(f"{format!r} needs uint32 words and their scales, not {codes}")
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
    if format == FLOAT16_FORMAT:
        return codes
    return packing.unpack(codes, scales[0], FORMATS[format])[..., :columns]


def weight_samples(
    rng: np.random.Generator, rows: int, columns: int
) -> Iterator[tuple[tuple[np.ndarray, ...], dict[str, Any]]]:
    """Yield the stored tensors and attributes of one weight in each format, in groups of 16."""
    weight = op.random_array(rng, (rows, columns), float32)
    yield (weight.astype(float16),), {"format": FLOAT16_FORMAT, "columns": columns}
    for name, format in FORMATS.items():
        yield packing.pack(weight, format, 16), {"format": name, "columns": columns}


def _dequantize_samples(rng: np.random.Generator, dtype: DType) -> Iterator[op.Sample]:
    for parts, attrs in weight_samples(rng, 5, 43):
        yield op.Sample(attrs["format"], parts, attrs | {"dtype": dtype}, exact=True, smooth=True)


@op.composite(rule=dequantize_rule, reference=dequantize_reference, samples=_dequantize_samples)
def dequantize(codes: Tensor, *scales: Tensor, format: str, columns: int, dtype: DType) -> Tensor:
    """Decode rows of weights from their codes and the scales of equally sized groups."""
    if format == FLOAT16_FORMAT:
        return unpack_float.apply(codes, dtype=dtype)
    (scale,), slots = scales, FORMATS[format].per_word
    words = codes.reshape(*scale.shape, codes.shape[-1] // scale.shape[-1], 1)
    weights = unpack.apply(
        words, iota((slots,), 0, codes), scale[..., None, None], format=format, dtype=dtype
    )
    return weights.reshape(*codes.shape[:-1], codes.shape[-1] * slots)[..., :columns]
