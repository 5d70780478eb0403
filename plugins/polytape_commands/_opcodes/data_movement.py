"""Copying, slicing, concatenation and padding."""

import itertools

import polytape as pt
from polytape import Tensor
from polytape.nn import functional as F
from polytape_commands._operands import Bounded, Target, check_at_least, flat, with_rank, with_shape
from polytape_commands._registry import (
    BoundedInt,
    In,
    Ins,
    Out,
    Outs,
    Size,
    SpecializedFloat,
    opcode,
)


@opcode(6)
def copy(src: In, dest: Out) -> None:
    """dest = src, flat"""
    dest.flat(src.shape).set(src)


@opcode(8)
def fill(out: Out, value: SpecializedFloat) -> None:
    """out = value"""
    out.set(pt.broadcast_to(value, out.shape))


def _row_number(x: Tensor, row: Bounded) -> Tensor:
    if not x.ndim:
        raise pt.ShapeError(f"{x.name} has no rows: its shape is ()")
    return row.within(0, len(x) - 1)


def _take_row(x: Tensor, out: Target, row: Bounded) -> None:
    # The host has checked the row's range.
    taken = pt.take(x, _row_number(x, row), axis=0, mode="fill")
    out.flat(taken.shape).set(taken)


def _add_to_row(x: Tensor, dest: Target, row: Bounded) -> None:
    old = dest.old
    chosen = _row_number(old, row) == pt.arange(len(old)).reshape(len(old), *[1] * (old.ndim - 1))
    dest.add(pt.where(chosen, flat(x, old.shape[1:]), 0))


@opcode(2)
def load_sample(src: In, out: Out, index: BoundedInt) -> None:
    """out = src[index], flat"""
    _take_row(src, out, index)


@opcode(4)
def store_sample(src: In, dest: Out, index: BoundedInt) -> None:
    """dest[index] += src, flat"""
    _add_to_row(src, dest, index)


@opcode(700)
def slice_row(x: In, out: Out, row: BoundedInt) -> None:
    """out = x[row], flat"""
    _take_row(x, out, row)


@opcode(701)
def slice_row_backward(g: In, dx: Out, row: BoundedInt) -> None:
    """dx[row] += g, flat"""
    _add_to_row(g, dx, row)


def _check_columns(x: Tensor, start: int, end: int) -> Tensor:
    x = with_rank(x, 2)
    if start < 0 or start > end or end > x.shape[1]:
        raise pt.ShapeError(f"{x.name} of {x.shape} has no columns from {start} up to {end}")
    return x


@opcode(702)
def slice_column(x: In, out: Out, start: Size, end: Size) -> None:
    """out = x[:, start:end]"""
    out.set(_check_columns(x, start, end)[:, start:end])


@opcode(703)
def slice_column_backward(g: In, dx: Out, start: Size, end: Size) -> None:
    """dx[:, start:end] += g"""
    rows, columns = _check_columns(dx.old, start, end).shape
    dx.add(F.pad(with_shape(g, (rows, end - start)), (start, columns - end)))


def _concat_flat(parts: list[Tensor], out: Target) -> None:
    joined = pt.concat(parts, axis=None) if parts else pt.zeros(0)
    out.flat(joined.shape).set(joined)


def _split_flat(g: Tensor, targets: list[Target]) -> list[Tensor]:
    ends = [0, *itertools.accumulate(target.old.size for target in targets)]
    spans, g = itertools.pairwise(ends), flat(g, ends[-1:])
    return [g[a:b].reshape(target.shape) for (a, b), target in zip(spans, targets, strict=True)]


@opcode(704)
def stack_rows(inputs: Ins, out: Out, axis: Size) -> None:
    """out = the concatenation of the inputs, flat. `axis` is ignored"""
    _concat_flat(inputs, out)


@opcode(705)
def stack_rows_backward(g: In, grads: Outs, axis: Size) -> None:
    """Overwrites each of grads with its slice of g"""
    for grad, piece in zip(grads, _split_flat(g, grads), strict=True):
        grad.set(piece)


def _concat_columns(a: Tensor, b: Tensor, axis: int) -> Tensor:
    if axis != 1:
        raise pt.ArgumentError(f"axis must be 0 or 1, not {axis}")
    return pt.concat([with_rank(a, 2), with_rank(b, 2)], axis=1)


@opcode(706)
def concatenate(a: In, b: In, out: Out, axis: Size) -> None:
    """out = a followed by b: flat for axis 0, and as two matrices side by side for axis 1"""
    if axis:
        out.set(_concat_columns(a, b, axis))
    else:
        _concat_flat([a, b], out)


@opcode(707)
def concatenate_backward(g: In, da: Out, db: Out, axis: Size, split: Size) -> None:
    """da, db += their slices of g

    `split` is the number of elements of da, or its number of columns for axis 1.
    """
    if axis:
        g = with_shape(g, _concat_columns(da.old, db.old, axis).shape)
        valid_splits = with_rank(da.old, 2).shape[1:]
        parts = [g[:, : valid_splits[0]], g[:, valid_splits[0] :]]
    else:
        # For 3D tensors, flutter_ml itself passes the length of the first axis as `split`.
        valid_splits, parts = (da.old.size, *da.shape[:1]), _split_flat(g, [da, db])
    if split not in valid_splits:
        raise pt.ShapeError(f"split must be {valid_splits[0]} for da of {da.shape}, not {split}")
    da.add(parts[0])
    db.add(parts[1])


def _padding(inner: Tensor, outer: Tensor, top: int, left: int) -> tuple[int, int, int, int]:
    """Return the left, right, top and bottom padding that places `inner` in `outer`."""
    check_at_least(0, top=top, left=left)
    (height, width), (rows, columns) = with_rank(inner, 2).shape, with_rank(outer, 2).shape
    if top + height > rows or left + width > columns:
        raise pt.ShapeError(
            f"{outer.name} of {outer.shape} cannot hold {inner.shape} at ({top}, {left})"
        )
    return left, columns - left - width, top, rows - top - height


@opcode(708)
def pad2d(x: In, out: Out, top: Size, bottom: Size, left: Size, right: Size) -> None:
    """out = the matrix x, zero-padded to the shape of out. `bottom` and `right` are ignored"""
    out.set(F.pad(with_rank(x, 2), _padding(x, out.old, top, left)))


@opcode(709)
def pad2d_backward(g: In, dx: Out, top: Size, bottom: Size, left: Size, right: Size) -> None:
    """dx += g without its padding"""
    dx.add(F.pad(with_rank(g, 2), [-margin for margin in _padding(dx.old, g, top, left)]))
