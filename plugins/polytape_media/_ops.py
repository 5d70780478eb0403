"""The ops behind frames. Two are views and the third is inlined, so all fuse into one kernel."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

import polytape as pt
from polytape import kernel as k
from polytape import op

Shape = tuple[int, ...]
Weights = tuple[tuple[int, int, int, int], ...]

# Colour conversion uses fixed point, so that every backend rounds identically.
FRACTION_BITS = 20
_WHITE = 255 << FRACTION_BITS
_INT32 = 2**31


def _check_integers(*attributes: Any) -> None:
    if any(not isinstance(x, int) or isinstance(x, bool) or abs(x) >= _INT32 for x in attributes):
        raise pt.DTypeError(f"the attributes must be 32-bit integers, not {attributes}")


def _rows_rule(x: op.Spec, *, offset: int, stride: int, shape: Shape) -> op.Spec:
    _check_integers(offset, stride, *shape)
    rows, columns, channels = shape
    end = offset + (rows - 1) * stride + columns * channels
    if len(x.shape) != 1 or min(shape) < 1 or min(offset, stride) < 0 or end > x.size:
        raise pt.ShapeError(
            f"the shape {shape} with offset {offset} and stride {stride} does not fit in {x}"
        )
    return op.Spec(tuple(shape), x.dtype)


def rows_of(x: np.ndarray, *, offset: int, stride: int, shape: Shape) -> np.ndarray:
    (step,) = x.strides
    strides = stride * step, shape[2] * step, step
    return np.lib.stride_tricks.as_strided(x[offset:], shape, strides, writeable=False)


def _rows_samples(rng: np.random.Generator, dtype: np.dtype) -> Iterator[op.Sample]:
    cases = {"padded": (3, 17, (4, 5, 3)), "tight": (0, 16, (4, 4, 4))}
    for name, (offset, stride, shape) in cases.items():
        attrs = {"offset": offset, "stride": stride, "shape": shape}
        yield op.Sample(
            name, (op.random_array(rng, (69 if offset else 64,), dtype),), attrs, exact=True
        )


@op.index_map(rule=_rows_rule, reference=rows_of, samples=_rows_samples, kinds="u")
def strided_rows(
    index: list[k.Index], operand: Shape, *, offset: int, stride: int, shape: Shape
) -> list[k.Index]:
    """View a vector as (rows, columns, channels), with a row every `stride` elements."""
    row, column, channel = index
    return [row * stride + column * shape[2] + channel + offset]


def _resample_rule(x: op.Spec, *, axis: int, count: int, line: Sequence[int]) -> op.Spec:
    scale, shift, divisor = line
    _check_integers(axis, count, scale, shift, divisor, count * abs(scale) + abs(shift) + divisor)
    if not 0 <= axis < len(x.shape) or min(x.shape[axis], count, divisor) < 1:
        raise pt.ShapeError(f"cannot take {count} elements by {line} from axis {axis} of {x}")
    return op.Spec((*x.shape[:axis], count, *x.shape[axis + 1 :]), x.dtype)


def _source_indices(size: int, count: int, line: Sequence[int]) -> np.ndarray:
    scale, shift, divisor = line
    return np.clip((np.arange(count) * scale + shift) // divisor, 0, size - 1)


def _resample_reference(x: np.ndarray, *, axis: int, count: int, line: Sequence[int]) -> np.ndarray:
    return np.take(x, _source_indices(x.shape[axis], count, line), axis)


def _resample_samples(rng: np.random.Generator, dtype: np.dtype) -> Iterator[op.Sample]:
    cases = {"up": (0, 12, (10, -7, 24)), "down": (1, 3, (3, 1, 1)), "beyond": (1, 16, (7, -20, 9))}
    for name, (axis, count, line) in cases.items():
        x = op.random_array(rng, (5, 7, 3), dtype)
        attrs = {"axis": axis, "count": count, "line": line}
        yield op.Sample(name, (x,), attrs, smooth=True, exact=True)


@op.index_map(
    rule=_resample_rule, reference=_resample_reference, samples=_resample_samples, kinds="uf"
)
def resample(
    index: list[k.Index], operand: Shape, *, axis: int, count: int, line: Sequence[int]
) -> list[k.Index]:
    """Gather along an axis: element `i` is source element `(i * scale + shift) // divisor`.

    `line` is `(scale, shift, divisor)`. The source index is clamped to the axis.
    """
    scale, shift, divisor = line
    source = ((index[axis] * scale + shift) // divisor).clamp(operand[axis])
    return [*index[:axis], source, *index[axis + 1 :]]


@resample.gradient
def _(grad: pt.Tensor, x: pt.Tensor, *, axis: int, count: int, line: Sequence[int]) -> pt.Tensor:
    return pt.scatter_add(
        pt.zeros_like(x), _source_indices(x.shape[axis], count, line), grad, axis=axis
    )


def _mix_rule(*operands: op.Spec, weights: Weights, rounded: bool) -> op.Spec:
    *colours, channel = operands
    dtype = op.check_kinds("u", *colours)
    if len(colours) != 3 or dtype.itemsize > 2 or channel.dtype != pt.int32:
        raise pt.DTypeError("takes three tensors of uint8 or uint16, and channels of int32")
    if not 1 <= len(weights) <= 4 or {*map(len, weights)} != {4} or type(rounded) is not bool:
        raise pt.ShapeError(f"takes up to four rows of four weights, not {weights}")
    _check_integers(*(weight for row in weights for weight in row))
    shape = op.broadcast_shapes(*(x.shape for x in operands))
    return op.Spec(shape, pt.uint8 if rounded else pt.float32)


def _mix_reference(*operands: np.ndarray, weights: Weights, rounded: bool) -> np.ndarray:
    *colours, channel = operands
    table = np.array(weights, np.int32)
    own = table[np.where((channel >= 0) & (channel < len(table)), channel, -1)]
    if channel.ndim == 1 and all(x.shape[-1:] == (1,) for x in colours):
        # Compute one channel at a time, because NumPy is slow over a short last axis.
        wide = [x[..., 0].astype(np.int32) for x in colours]
        return np.stack([_weighted_sum(wide, row, rounded) for row in own], -1)
    return _weighted_sum([x.astype(np.int32) for x in colours], np.moveaxis(own, -1, 0), rounded)


def _weighted_sum(colours: Sequence[np.ndarray], weights: np.ndarray, rounded: bool) -> np.ndarray:
    total = colours[0] * weights[0] + colours[1] * weights[1] + colours[2] * weights[2] + weights[3]
    total = np.clip(total, 0, _WHITE)
    if rounded:
        return ((total + (1 << FRACTION_BITS - 1)) >> FRACTION_BITS).astype(np.uint8)
    return total.astype(np.float32) / (1 << FRACTION_BITS)


def _mix_samples(rng: np.random.Generator, dtype: np.dtype) -> Iterator[op.Sample]:
    if dtype.itemsize > 2:
        return
    colours = [rng.integers(256, size=(6, 7, 1)).astype(dtype) for _ in range(3)]
    for channels, rounded in ((4, True), (3, False), (1, True)):
        table = rng.uniform(-1, 2, (channels, 4)) * [1, 1, 1, -100] * (1 << FRACTION_BITS)
        attrs = {"weights": tuple(map(tuple, table.astype(int).tolist())), "rounded": rounded}
        yield op.Sample(f"{channels}-channels", (*colours, np.arange(4, dtype=np.int32)), attrs)


@op.elementwise(
    reference=_mix_reference, rule=_mix_rule, samples=_mix_samples, kinds="u", inline=True
)
def mix_colours(
    p: k.Scalar, q: k.Scalar, r: k.Scalar, channel: k.Scalar, *, weights: Weights, rounded: bool
) -> k.Scalar:
    """Multiply `(p, q, r, 1)` by the row `channel` of `weights`, and clamp to 0 to 255.

    A channel that is out of range selects the last row.
    """

    def weight(column: int) -> k.Scalar:
        chosen = k.constant(weights[-1][column], pt.int32)
        for i, row in enumerate(weights[:-1]):
            if row[column] != weights[-1][column]:
                chosen = k.where(channel == i, row[column], chosen)
        return chosen

    total = weight(3)
    for column, colour in enumerate((p, q, r)):
        total = total + colour.astype(pt.int32) * weight(column)
    total = k.minimum(k.maximum(total, 0), _WHITE)
    if rounded:
        return ((total + (1 << FRACTION_BITS - 1)) >> FRACTION_BITS).astype(pt.uint32)
    return total.astype(pt.float32) * 2.0**-FRACTION_BITS
