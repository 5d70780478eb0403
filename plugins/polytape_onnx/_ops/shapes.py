"""Data movement ops whose indices are known while recording."""

from __future__ import annotations

import itertools
import math
from typing import Literal

import polytape as pt
from polytape import Tensor
from polytape.nn import functional as F
from polytape_onnx._limits import check_index_table
from polytape_onnx._ops.common import index_axis, normalize_axes, normalize_axis
from polytape_onnx._registry import Ints, converts
from polytape_onnx._values import Item

_Order = Literal["DCR", "CRD"]
_MAX_STEP = 2**31 - 1


@converts("Identity")
def identity(x: Item) -> Item:
    return x


@converts("Reshape")
def reshape(x: Tensor, shape: Ints, *, allowzero: int = 0) -> Tensor:
    return x.reshape(
        [x.shape[a] if not allowzero and a < x.ndim and n == 0 else n for a, n in enumerate(shape)]
    )


@converts("Flatten")
def flatten(x: Tensor, *, axis: int = 1) -> Tensor:
    axis = axis if axis == x.ndim else normalize_axis(axis, x.ndim)
    return x.reshape(math.prod(x.shape[:axis]), math.prod(x.shape[axis:]))


@converts("Squeeze")
def squeeze(x: Tensor, axes: Ints | None = None) -> Tensor:
    if axes is None:
        return x.reshape([size for size in x.shape if size != 1])
    if not axes and 1 in x.shape:
        raise pt.UnsupportedError(
            "an empty list of axes is not supported, because it means no axes in ONNX's "
            "specification and all axes in onnxruntime"
        )
    return pt.squeeze(x, tuple({normalize_axis(axis, x.ndim) for axis in axes}))


@converts("Unsqueeze")
def unsqueeze(x: Tensor, axes: Ints) -> Tensor:
    rank, sizes = x.ndim + len(axes), iter(x.shape)
    new = normalize_axes(axes, rank)
    return x.reshape([1 if axis in new else next(sizes) for axis in range(rank)])


@converts("Transpose")
def transpose(x: Tensor, *, perm: Ints | None = None) -> Tensor:
    return pt.permute_dims(x, tuple(range(x.ndim))[::-1] if perm is None else perm)


@converts("Expand")
def expand(x: Tensor, shape: Ints) -> Tensor:
    return pt.broadcast_to(x, pt.broadcast_shapes(x.shape, shape))


@converts("Tile")
def tile(x: Tensor, repeats: Ints) -> Tensor:
    if len(repeats) != x.ndim:
        raise pt.ShapeError(f"the repeats {repeats} must have one entry for each axis of {x.shape}")
    return pt.tile(x, repeats)


@converts("Concat")
def concat(*xs: Tensor, axis: int) -> Tensor:
    return pt.concat(xs, axis=axis)


def split_axis(x: Tensor, axis: int, sizes: Ints) -> list[Tensor]:
    if sum(sizes) != x.shape[axis] or min(sizes, default=0) < 0:
        raise pt.ShapeError(f"the axis {axis} of {x.shape} does not split into {sizes}")
    ends = itertools.accumulate(sizes, initial=0)
    return [index_axis(x, axis, slice(*span)) for span in itertools.pairwise(ends)]


@converts("Split")
def split(
    x: Tensor,
    split: Ints | None = None,
    *,
    axis: int = 0,
    num_outputs: int | None = None,
    outputs: int,
) -> tuple[Tensor, ...]:
    axis = normalize_axis(axis, x.ndim)
    if not split:
        chunk_size = (
            x.shape[axis] // outputs if num_outputs is None else -(-x.shape[axis] // outputs)
        )
        last = chunk_size if num_outputs is None else x.shape[axis] - chunk_size * (outputs - 1)
        split = (*[chunk_size] * (outputs - 1), last)
    if len(split) != outputs or num_outputs not in (None, outputs):
        raise pt.ShapeError(f"it has {outputs} outputs for {num_outputs or len(split)} parts")
    return tuple(split_axis(x, axis, split))


@converts("Slice")
def slice_(
    x: Tensor, starts: Ints, ends: Ints, axes: Ints | None = None, steps: Ints | None = None
) -> Tensor:
    index = [slice(None)] * x.ndim
    axes = normalize_axes(axes or range(len(starts)), x.ndim)
    for axis, start, end, step in zip(axes, starts, ends, steps or (1,) * len(axes), strict=True):
        if step < 0 and end in (2**31 - 1, 2**63 - 1):
            raise pt.UnsupportedError(
                "a negative step up to INT_MAX is not supported, because it selects nothing in "
                "ONNX's specification and the rest of the axis in onnxruntime"
            )
        # A backward slice that starts before the first element includes it in ONNX, but not in
        # Python.
        size = x.shape[axis]
        start = max(start, -size) if step < 0 else start
        index[axis] = slice(start, end, min(max(step, -_MAX_STEP), _MAX_STEP))
    return x[tuple(index)]


@converts("Pad")
def pad(
    x: Tensor,
    pads: Ints,
    value: Tensor | None = None,
    axes: Ints | None = None,
    *,
    mode: Literal["constant", "reflect", "edge", "wrap"] = "constant",
) -> Tensor:
    axes = normalize_axes(range(x.ndim) if axes is None else axes, x.ndim)
    widths = [(0, 0)] * x.ndim
    if len(pads) != 2 * len(axes):
        raise pt.ShapeError(f"the pads {pads} must have two entries for each of {len(axes)} axes")
    for axis, before, after in zip(axes, pads, pads[len(axes) :], strict=False):
        widths[axis] = (before, after)
    if mode == "constant":
        fill = False if value is None or not value.size else value.reshape(())
        return F.pad(x, [n for pair in widths[::-1] for n in pair], value=fill)  # type: ignore[arg-type]
    # The other modes gather through an index table for each axis.
    check_index_table(
        max(
            (n + abs(a) + abs(b) for n, (a, b) in zip(x.shape, widths, strict=True) if a or b),
            default=0,
        )
    )
    cropped = F.pad(x, [min(n, 0) for pair in widths[::-1] for n in pair])
    return pt.pad(cropped, [(max(a, 0), max(b, 0)) for a, b in widths], mode) if widths else x


@converts("DepthToSpace")
def depth_to_space(x: Tensor, *, blocksize: int, mode: _Order = "DCR") -> Tensor:
    (batch, channels, height, width), n = x.shape, blocksize
    depth = channels // (n * n)
    if mode == "DCR":
        blocks = pt.permute_dims(x.reshape(batch, n, n, depth, height, width), (0, 3, 4, 1, 5, 2))
    else:
        blocks = pt.permute_dims(x.reshape(batch, depth, n, n, height, width), (0, 1, 4, 2, 5, 3))
    return blocks.reshape(batch, depth, height * n, width * n)


@converts("SpaceToDepth")
def space_to_depth(x: Tensor, *, blocksize: int, mode: _Order = "DCR") -> Tensor:
    (batch, channels, height, width), n = x.shape, blocksize
    blocks = x.reshape(batch, channels, height // n, n, width // n, n)
    order = (0, 3, 5, 1, 2, 4) if mode == "DCR" else (0, 1, 3, 5, 2, 4)
    return pt.permute_dims(blocks, order).reshape(batch, channels * n * n, height // n, width // n)
