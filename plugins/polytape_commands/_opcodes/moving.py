"""Copying, slicing, joining and padding."""

import itertools

import polytape as pt
from polytape import Tensor
from polytape.nn import functional as F
from polytape_commands._operands import Bounded, Target, at_least, flat, ranked, shaped
from polytape_commands._table import Count, Factor, In, Ins, Out, Outs, Size, opcode


@opcode(6)
def copy(src: In, dest: Out) -> None:
    """dest = src, flat"""
    dest.flat(src.shape).set(src)


@opcode(8)
def fill(out: Out, value: Factor) -> None:
    """out = value"""
    out.set(pt.broadcast_to(value, out.shape))


def _row_number(x: Tensor, row: Bounded) -> Tensor:
    if not x.ndim:
        raise pt.ShapeError(f"{x.name} has no rows: its shape is ()")
    return row.within(0, len(x) - 1)


def _take_row(x: Tensor, out: Target, row: Bounded) -> None:
    taken = pt.take(x, _row_number(x, row), axis=0, mode="fill")  # The host checks the row.
    out.flat(taken.shape).set(taken)


def _add_to_row(x: Tensor, dest: Target, row: Bounded) -> None:
    old = dest.old
    chosen = _row_number(old, row) == pt.arange(len(old)).reshape(len(old), *[1] * (old.ndim - 1))
    dest.add(pt.where(chosen, flat(x, old.shape[1:]), 0))


@opcode(2)
def load_sample(src: In, out: Out, index: Count) -> None:
    """out = src[index], flat"""
    _take_row(src, out, index)


@opcode(4)
def store_sample(src: In, dest: Out, index: Count) -> None:
    """dest[index] += src, flat"""
    _add_to_row(src, dest, index)


@opcode(700)
def slice_row(x: In, out: Out, row: Count) -> None:
    """out = x[row], flat"""
    _take_row(x, out, row)


@opcode(701)
def slice_row_backward(g: In, dx: Out, row: Count) -> None:
    """dx[row] += g, flat"""
    _add_to_row(g, dx, row)


def _with_columns(x: Tensor, start: int, end: int) -> Tensor:
    if not 0 <= start <= end <= (x := ranked(x, 2)).shape[1]:
        raise pt.ShapeError(f"{x.name} of {x.shape} has no columns from {start} up to {end}")
    return x


@opcode(702)
def slice_column(x: In, out: Out, start: Size, end: Size) -> None:
    """out = x[:, start:end]"""
    out.set(_with_columns(x, start, end)[:, start:end])


@opcode(703)
def slice_column_backward(g: In, dx: Out, start: Size, end: Size) -> None:
    """dx[:, start:end] += g"""
    rows, columns = _with_columns(dx.old, start, end).shape
    dx.add(F.pad(shaped(g, (rows, end - start)), (start, columns - end)))


def _append(parts: list[Tensor], out: Target) -> None:
    joined = pt.concat(parts, axis=None) if parts else pt.zeros(0)
    out.flat(joined.shape).set(joined)


def _cut(g: Tensor, targets: list[Target]) -> list[Tensor]:
    ends = [0, *itertools.accumulate(target.old.size for target in targets)]
    spans, g = itertools.pairwise(ends), flat(g, ends[-1:])
    return [g[a:b].reshape(target.shape) for (a, b), target in zip(spans, targets, strict=True)]


@opcode(704)
def stack_rows(inputs: Ins, out: Out, axis: Size) -> None:
    """out = the inputs one after another, flat. `axis` is ignored"""
    _append(inputs, out)


@opcode(705)
def stack_rows_backward(g: In, grads: Outs, axis: Size) -> None:
    """Each of grads = its piece of g, which overwrites it"""
    for grad, piece in zip(grads, _cut(g, grads), strict=True):
        grad.set(piece)


def _side_by_side(a: Tensor, b: Tensor, axis: int) -> Tensor:
    if axis != 1:
        raise pt.ArgumentError(f"axis is 0 or 1, not {axis}")
    return pt.concat([ranked(a, 2), ranked(b, 2)], axis=1)


@opcode(706)
def concatenate(a: In, b: In, out: Out, axis: Size) -> None:
    """out = a and then b, flat, for axis 0; the two matrices side by side for axis 1"""
    if axis:
        out.set(_side_by_side(a, b, axis))
    else:
        _append([a, b], out)


@opcode(707)
def concatenate_backward(g: In, da: Out, db: Out, axis: Size, split: Size) -> None:
    """da and db += their parts of g

    `split` counts the elements of da, or for axis 1 its columns.
    """
    if axis:
        g = shaped(g, _side_by_side(da.old, db.old, axis).shape)
        fitting = ranked(da.old, 2).shape[1:]
        parts = [g[:, : fitting[0]], g[:, fitting[0] :]]
    else:  # flutter_ml itself gives the length of the first axis for tensors of three.
        fitting, parts = (da.old.size, *da.shape[:1]), _cut(g, [da, db])
    if split not in fitting:
        raise pt.ShapeError(f"split must be {fitting[0]} for da of {da.shape}, and is {split}")
    da.add(parts[0])
    db.add(parts[1])


def _margins(inner: Tensor, outer: Tensor, top: int, left: int) -> tuple[int, int, int, int]:
    """Left, right, top and bottom."""
    at_least(0, top=top, left=left)
    (height, width), (rows, columns) = ranked(inner, 2).shape, ranked(outer, 2).shape
    if top + height > rows or left + width > columns:
        raise pt.ShapeError(
            f"{outer.name} of {outer.shape} cannot hold {inner.shape} at ({top}, {left})"
        )
    return left, columns - left - width, top, rows - top - height


@opcode(708)
def pad2d(x: In, out: Out, top: Size, bottom: Size, left: Size, right: Size) -> None:
    """out = the matrix x among zeros. The shapes decide, and `bottom` and `right` are ignored"""
    out.set(F.pad(ranked(x, 2), _margins(x, out.old, top, left)))


@opcode(709)
def pad2d_backward(g: In, dx: Out, top: Size, bottom: Size, left: Size, right: Size) -> None:
    """dx += the inside of g"""
    dx.add(F.pad(ranked(g, 2), [-margin for margin in _margins(dx.old, g, top, left)]))
