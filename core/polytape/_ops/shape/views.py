"""Views that change the shape of a tensor or the order of its axes."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence

import numpy as np

from polytape import op
from polytape._base.dtypes import DType, Shape, Spec
from polytape._base.errors import ShapeError
from polytape._base.op import IndexMap
from polytape._base.symbolic.bounds import identical
from polytape._base.symbolic.sizes import is_size
from polytape._ops.arguments import as_axes, as_integers, check_integers, check_shape
from polytape._tensor.dispatch import as_tensor, as_tensors
from polytape._tensor.tensor import ArrayLike, Axes, Tensor, alias
from polytape.kernel import Index


def view_samples(*cases: tuple[Shape, dict]) -> op.Samples:
    """Return a sample generator with one random operand for each (shape, attributes) pair."""

    def samples(rng: np.random.Generator, dtype: DType) -> Iterator[op.Sample]:
        for i, (shape, attrs) in enumerate(cases):
            name = f"{i}-{'x'.join(map(str, shape))}"
            yield op.Sample(
                name, (op.random_array(rng, shape, dtype),), attrs, smooth=True, exact=True
            )

    return samples


def _infer_reshape(x: Spec, *, shape: Shape) -> Spec:
    check_shape(shape)
    if math.prod(shape) != x.size:
        raise ShapeError(f"{x.shape} has {x.size} elements, but {shape} has {math.prod(shape)}")
    return Spec(shape, x.dtype)


_reshape = op.Op(
    "reshape",
    _infer_reshape,
    lambda x, *, shape: x.reshape(shape),
    IndexMap(None),
    view_samples(((6, 4), {"shape": (3, 8)}), ((1,), {"shape": ()}), ((0, 3), {"shape": (0,)})),
    "buifc",
)


@_reshape.function
def reshape(x: ArrayLike, /, shape: int | Sequence[int], *, copy: bool | None = None) -> Tensor:
    """Return the elements of `x`, in row-major order, in another shape.

    Args:
        x: The tensor to reshape.
        shape: The new shape. One size may be -1, and is then inferred.
        copy: Accepted for the array API. It has no effect, because tensors are values.

    Example:
        >>> pt.reshape(pt.arange(6), (2, -1)).tolist()
        [[0, 1, 2], [3, 4, 5]]
    """
    x, sizes = as_tensor(x), as_integers(shape, "reshape: the shape")
    unknown = [axis for axis, size in enumerate(sizes) if identical(size, -1)]
    if len(unknown) == 1:
        total, known = _cancelled(x.shape, [size for size in sizes if not identical(size, -1)])
        if math.prod(sizes) >= 0 or total % known:
            raise ShapeError(f"reshape: no size in place of -1 makes {sizes} hold {x.shape}")
        sizes = replace_axis(sizes, unknown[0], total // known)
    if identical(sizes, x.shape):
        return alias(x)
    return _reshape.apply(x, shape=sizes)


def _cancelled(shape: Shape, sizes: Sequence[int]) -> tuple[int, int]:
    """Return both products without the dynamic sizes that they share, for a simpler ratio."""
    left, known = list(shape), 1
    for size in sizes:
        shared = [i for i, other in enumerate(left) if is_size(size) and identical(size, other)]
        if shared:
            del left[shared[0]]
        else:
            known *= size
    return math.prod(left), known


@_reshape.gradient
def _reshape_vjp(grad: Tensor, x: Tensor, *, shape: Shape) -> Tensor:
    return grad.reshape(x.shape)


def _infer_broadcast(x: Spec, *, shape: Shape) -> Spec:
    check_shape(shape)
    if len(x.shape) > len(shape) or op.broadcast_shapes(shape, x.shape) != shape:
        raise ShapeError(f"{x.shape} does not broadcast to {shape}")
    return Spec(shape, x.dtype)


@op.index_map(
    rule=_infer_broadcast,
    reference=np.broadcast_to,
    samples=view_samples(((3, 1), {"shape": (2, 3, 5)}), ((), {"shape": (4, 4)})),
)
def _broadcast_to(index: list[Index], operand: Shape, *, shape: Shape) -> list[Index]:
    return index[len(shape) - len(operand) :]  # The index of an axis of size 1 is ignored.


@_broadcast_to.function
def broadcast_to(x: ArrayLike, /, shape: int | Sequence[int]) -> Tensor:
    """Broadcast `x` to `shape`, by repeating it along new leading axes and axes of size 1."""
    sizes = as_integers(shape, "broadcast_to: the shape")
    if isinstance(x, Tensor) and identical(x.shape, sizes):
        return alias(x)
    return _broadcast_to.apply(x, shape=sizes)


@_broadcast_to.gradient
def _broadcast_to_vjp(grad: Tensor, x: Tensor, *, shape: Shape) -> Tensor:
    return grad


def _infer_permute(x: Spec, *, axes: tuple[int, ...]) -> Spec:
    check_integers(axes)
    if sorted(axes) != list(range(len(x.shape))):
        raise ShapeError(f"{axes} does not name each axis of {x.shape} once")
    return Spec(tuple(x.shape[axis] for axis in axes), x.dtype)


@op.index_map(
    rule=_infer_permute,
    reference=np.transpose,
    samples=view_samples(((5, 8), {"axes": (1, 0)}), ((2, 3, 1, 4), {"axes": (1, 2, 0, 3)})),
)
def _permute_dims(index: list[Index], operand: Shape, *, axes: tuple[int, ...]) -> list[Index]:
    return [index[axes.index(axis)] for axis in range(len(axes))]


@_permute_dims.function
def permute_dims(x: ArrayLike, /, axes: Sequence[int]) -> Tensor:
    """Reorder the axes of `x`, so that axis `i` of the result is axis `axes[i]` of `x`."""
    x = as_tensor(x)
    order = as_axes(axes, x.shape, "permute_dims")
    return alias(x) if order == tuple(range(x.ndim)) else _permute_dims.apply(x, axes=order)


@_permute_dims.gradient
def _permute_dims_vjp(grad: Tensor, x: Tensor, *, axes: tuple[int, ...]) -> Tensor:
    return permute_dims(grad, [axes.index(axis) for axis in range(len(axes))])


def matrix_transpose(x: ArrayLike, /) -> Tensor:
    """Swap the last two axes of `x`, like `x.mT`."""
    return as_tensor(x).mT


def moveaxis(
    x: ArrayLike, source: int | Sequence[int], destination: int | Sequence[int], /
) -> Tensor:
    """Move the axes `source` to the positions `destination`. The other axes keep their order."""
    x = as_tensor(x)
    old, new = (as_axes(axes, x.shape, "moveaxis") for axes in (source, destination))
    if len(old) != len(new):
        raise ShapeError(f"moveaxis: the axes {source} and {destination} differ in number")
    others, moved = (a for a in range(x.ndim) if a not in old), dict(zip(new, old, strict=True))
    return permute_dims(x, [moved[a] if a in moved else next(others) for a in range(x.ndim)])


def expand_dims(x: ArrayLike, /, axis: int | Sequence[int] = 0) -> Tensor:
    """Insert axes of size 1, at the positions in the result that `axis` gives."""
    x, count = as_tensor(x), len(as_integers(axis, "expand_dims: the axis"))
    axes, sizes = as_axes(axis, (*x.shape, *[1] * count), "expand_dims"), iter(x.shape)
    return reshape(x, [1 if a in axes else next(sizes) for a in range(x.ndim + count)])


def squeeze(x: ArrayLike, /, axis: Axes = None) -> Tensor:
    """Remove the given axes, which must have size 1. By default, remove all axes of size 1."""
    x = as_tensor(x)
    axes = [a for a in as_axes(axis, x.shape, "squeeze") if axis is not None or x.shape[a] == 1]
    if any(x.shape[a] != 1 for a in axes):
        raise ShapeError(f"squeeze: the axis {axis} of {x.shape} does not have one element")
    return reshape(x, [size for a, size in enumerate(x.shape) if a not in axes])


def broadcast_shapes(*shapes: Sequence[int]) -> Shape:
    """Return the shape to which the given shapes broadcast."""
    found = [as_integers(shape, "broadcast_shapes: a shape") for shape in shapes or [()]]
    for shape in found:
        check_shape(shape)
    return op.broadcast_shapes(*found)


def broadcast_arrays(*arrays: ArrayLike) -> tuple[Tensor, ...]:
    """Broadcast the given tensors to their common shape."""
    tensors = as_tensors(*arrays)
    shape = broadcast_shapes(*(x.shape for x in tensors))
    return tuple(broadcast_to(x, shape) for x in tensors)


def along_axis(x: Tensor, axis: int, rank: int) -> Tensor:
    """Reshape a vector so that it broadcasts along `axis` of a tensor with `rank` axes."""
    return reshape(x, (x.size, *[1] * (rank - 1 - axis)))


def replace_axis(shape: Shape, axis: int, *sizes: int) -> Shape:
    """Return `shape` with one axis replaced by any number of sizes."""
    return (*shape[:axis], *sizes, *shape[axis + 1 :])
