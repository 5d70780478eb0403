"""Convolution as an implicit GEMM: a matmul that reads its input through an im2col view."""

from __future__ import annotations

import dataclasses
import functools
import math
import operator
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from polytape import op
from polytape._base.dtypes import DType, Shape, Spec, is_half, kind
from polytape._base.errors import ArgumentError, ShapeError
from polytape._base.op import Decomposition
from polytape._ops.arguments import as_integer, check_choice, check_shape, check_type
from polytape._ops.elementwise.casts import laid_out, upcast_half
from polytape._ops.linalg.quantized import Quantized, Weight, dequantize_weight, promote_for_weight
from polytape._ops.nn import channels_last
from polytape._ops.nn.windows import (
    Sizes,
    WindowSpec,
    overlap_add,
    overlap_reference,
    per_axis,
    windows,
    with_batch,
)
from polytape._ops.overflow import with_overflow_check
from polytape._ops.shape.manipulation import flip
from polytape._ops.shape.views import along_axis, moveaxis, permute_dims
from polytape._tensor.autocast import casts_to_half
from polytape._tensor.dispatch import as_tensors, promoted
from polytape._tensor.tensor import ArrayLike, Tensor

_CHANNEL_MULTIPLE = 8  # K is ordered channels-last if the number of channels is a multiple of this.

# Each case has the input's shape, the output channels, the number of groups and the windows.
Cases = dict[str, tuple[Shape, int, int, WindowSpec]]
_CASES: Cases = {
    "padded": ((2, 3, 6, 8), 5, 1, WindowSpec((3, 3), (1, 1), (1, 1), (1, 1), (1, 1))),
    "grouped": ((1, 4, 9, 7), 6, 2, WindowSpec((2, 3), (2, 1), (1, 2), (1, 0), (0, 2))),
    "deep": ((1, 16, 5, 4), 16, 2, WindowSpec((2, 3), (1, 1), (2, 1), (1, 0), (2, 1))),
    "depthwise": ((2, 3, 20), 3, 3, WindowSpec((5,), (3,), (1,), (2,), (2,))),
    "no-batch": ((0, 2, 5), 3, 1, WindowSpec((2,), (1,), (1,), (0,), (0,))),
}
_CHANNELS_LAST_CASES: Cases = {
    "stem": ((2, 3, 7, 6), 8, 1, WindowSpec((3, 3), (2, 2), (1, 1), (1, 1), (1, 1))),
    "patches": ((1, 3, 5, 8), 10, 1, WindowSpec((2, 4), (2, 4), (1, 1), (0, 0), (0, 0))),
    "pointwise": ((2, 8, 3, 4), 8, 1, WindowSpec((1, 1), (1, 2), (1, 1), (0, 0), (0, 0))),
    "grouped": _CASES["grouped"],
    "depthwise": ((2, 8, 4, 9), 8, 8, WindowSpec((3, 3), (1, 1), (1, 1), (1, 1), (1, 1))),
    "multiplier": ((2, 3, 20), 6, 3, WindowSpec((5,), (3,), (2,), (2,), (2,))),
    "no-batch": _CASES["no-batch"],
}


def _check(x: Spec, weight: Spec, groups: int, window: WindowSpec) -> DType:
    check_type(groups, int)
    if not len(x.shape) == len(weight.shape) == window.rank + 2 or weight.shape[2:] != window.sizes:
        raise ShapeError(f"the input {x.shape} and the weight {weight.shape} do not fit {window}")
    if groups < 1 or weight.shape[0] % groups:
        raise ShapeError(f"the weight {weight.shape} cannot be divided into {groups} groups")
    return op.check_kinds("uifc", x, weight)


def _infer(x: Spec, weight: Spec, *, groups: int, **attrs: Any) -> Spec:
    window = WindowSpec(**attrs)
    counts, dtype = window.counts(x.shape), _check(x, weight, groups, window)
    if x.shape[1] != weight.shape[1] * groups:
        raise ShapeError(
            f"a weight of {weight.shape} in {groups} groups takes {weight.shape[1] * groups} "
            f"channels, and the input {x.shape} has {x.shape[1]}"
        )
    return Spec((x.shape[0], weight.shape[0], *counts), dtype)


def _grouped(x: Any, groups: int, rank: int) -> Any:
    """Reshape to one matrix for each sample and group, with a column for each spatial position."""
    rows, columns = math.prod(x.shape[1:-rank]), math.prod(x.shape[-rank:])
    return x.reshape(x.shape[0], groups, rows // groups, columns)


def _matrices(weight: Any, groups: int) -> Any:
    return weight.reshape(groups, weight.shape[0] // groups, math.prod(weight.shape[1:]))


def _upcast(x: np.ndarray) -> np.ndarray:
    return x.astype(np.float32) if is_half(x.dtype) else x


def _reference(x: np.ndarray, weight: np.ndarray, *, groups: int, **attrs: Any) -> np.ndarray:
    window = WindowSpec(**attrs)
    product = _matrices(_upcast(weight), groups) @ _grouped(
        window.host_windows(_upcast(x)), groups, window.rank
    )
    return product.reshape(len(x), len(weight), *window.counts(x.shape))


def _samples(*operands: str, cases: Cases = _CASES) -> op.Samples:
    """Return samples whose operands are two of "image", "weight" and "features"."""

    def samples(rng: np.random.Generator, dtype: DType) -> Iterator[op.Sample]:
        for name, (shape, channels, groups, window) in cases.items():
            shapes = {
                "image": shape,
                "weight": (channels, shape[1] // groups, *window.sizes),
                "features": (shape[0], channels, *window.counts(shape)),
            }
            attrs = {"groups": groups, **window.attrs}
            if "image" not in operands:
                attrs["shape"] = shape[2:]
            terms = math.prod(shapes["weight"]) // groups
            if "weight" not in operands:
                terms = math.prod(shapes["features"]) // channels
            arrays = tuple(op.random_array(rng, shapes[operand], dtype) for operand in operands)
            yield op.Sample(name, arrays, attrs, terms, smooth=True)

    return samples


@op.composite(rule=_infer, reference=_reference, samples=_samples("image", "weight"))
def convolution(x: Tensor, weight: Tensor, *, groups: int, **attrs: Any) -> Tensor:
    window = WindowSpec(**attrs)
    left, right = _matrices(weight, groups), _grouped(windows(x, window), groups, window.rank)
    channels, taps = weight.shape[1], math.prod(window.sizes)
    if taps > 1 and channels % _CHANNEL_MULTIPLE == 0:
        # With the channels innermost in K, consecutive elements share a pixel, and so share its
        # address and its padding test. A constant weight is reordered only once.
        left = laid_out(left.reshape(*left.shape[:2], channels, taps).mT.reshape(left.shape))
        unfolded = right.reshape(*right.shape[:2], channels, taps, right.shape[-1])
        right = permute_dims(unfolded, (0, 1, 3, 2, 4)).reshape(right.shape)
    return (left @ right).reshape(x.shape[0], weight.shape[0], *window.counts(x.shape))


def _infer_weight_gradient(image: Spec, features: Spec, *, groups: int, **attrs: Any) -> Spec:
    check_type(groups, int)
    window = WindowSpec(**attrs)
    counts = window.counts(image.shape)
    if groups < 1 or min(len(image.shape), len(features.shape)) < 2:
        raise ShapeError(f"{image.shape} and {features.shape} have no {groups} groups of channels")
    weight = Spec((features.shape[1], image.shape[1] // groups, *window.sizes), features.dtype)
    if _infer(image, weight, groups=groups, **attrs) != features:
        raise ShapeError(f"the input {image.shape} has {counts} windows, not {features.shape}")
    return weight


def _weight_product(patches: Any, features: Any, groups: int, permute: Callable[..., Any]) -> Any:
    """Return the weight's gradient as one matmul, whose K covers the batch and the positions."""
    rank = features.ndim - 2
    a, b = (permute(_grouped(x, groups, rank), (1, 2, 0, 3)) for x in (features, patches))
    a, b = (x.reshape(*x.shape[:2], math.prod(x.shape[2:])) for x in (a, b))
    shape = (features.shape[1], patches.shape[1] // groups, *patches.shape[2:-rank])
    return (a @ permute(b, (0, 2, 1))).reshape(shape)


def _weight_gradient_reference(image: Any, features: Any, *, groups: int, **attrs: Any) -> Any:
    patches = WindowSpec(**attrs).host_windows(_upcast(image))
    return _weight_product(patches, _upcast(features), groups, np.transpose)


@op.composite(
    rule=_infer_weight_gradient,
    reference=_weight_gradient_reference,
    samples=_samples("image", "features"),
)
def convolution_weight_gradient(
    image: Tensor, features: Tensor, *, groups: int, **attrs: Any
) -> Tensor:
    return _weight_product(windows(image, WindowSpec(**attrs)), features, groups, permute_dims)


@convolution_weight_gradient.gradient
def _weight_gradient_vjp(grad: Tensor, image: Tensor, features: Tensor, **attrs: Any) -> Any:
    return (
        lambda: transposed_convolution(features, grad, shape=image.shape[2:], **attrs),
        lambda: convolution(image, grad, **attrs),
    )


@convolution.gradient
def _convolution_vjp(grad: Tensor, x: Tensor, weight: Tensor, *, groups: int, **attrs: Any) -> Any:
    return (
        lambda: transposed_convolution(grad, weight, shape=x.shape[2:], groups=groups, **attrs),
        lambda: convolution_weight_gradient(x, grad, groups=groups, **attrs),
    )


def _infer_transposed(x: Spec, weight: Spec, *, shape: Shape, groups: int, **attrs: Any) -> Spec:
    check_shape(shape)
    window = WindowSpec(**attrs)
    counts, dtype = window.counts(shape), _check(x, weight, groups, window)
    if x.shape[1:] != (weight.shape[0], *counts) or len(shape) != window.rank:
        raise ShapeError(
            f"a weight of {weight.shape} takes {weight.shape[0]} channels of {counts}, "
            f"and the input is {x.shape}"
        )
    return Spec((x.shape[0], weight.shape[1] * groups, *shape), dtype)


def _columns(x: Any, weight: Any, groups: int) -> Any:
    product = _matrices(weight, groups).mT @ _grouped(x, groups, x.ndim - 2)
    return product.reshape(x.shape[0], weight.shape[1] * groups, *weight.shape[2:], *x.shape[2:])


def _transposed_reference(x: np.ndarray, weight: np.ndarray, *, groups: int, **attrs: Any) -> Any:
    return overlap_reference(_columns(_upcast(x), _upcast(weight), groups), **attrs)


@op.composite(
    rule=_infer_transposed, reference=_transposed_reference, samples=_samples("features", "weight")
)
def transposed_convolution(x: Tensor, weight: Tensor, *, groups: int, **attrs: Any) -> Tensor:
    window = WindowSpec(**{name: value for name, value in attrs.items() if name != "shape"})
    before, after = (
        tuple(extent - end - 1 for extent, end in zip(window.extents, ends, strict=True))
        for ends in (window.before, window.after)
    )
    if max(window.strides) > 1 or min(*before, *after, *window.after) < 0 or not weight.size:
        columns = _columns(upcast_half(x), upcast_half(weight), groups)
        return overlap_add(columns, **attrs).astype(x.dtype)
    # With a stride of 1 it is a convolution with the flipped weight, which stores no windows.
    flipped = flip(weight, axis=tuple(range(2, weight.ndim)))
    flipped = moveaxis(flipped.reshape(groups, -1, *weight.shape[1:]), 1, 2)
    window = window._replace(before=before, after=after)
    return convolution(x, flipped.reshape(-1, *flipped.shape[2:]), groups=groups, **window.attrs)


@transposed_convolution.gradient
def _transposed_convolution_vjp(
    grad: Tensor, x: Tensor, weight: Tensor, *, shape: Shape, groups: int, **attrs: Any
) -> Any:
    return (
        lambda: convolution(grad, weight, groups=groups, **attrs),
        lambda: convolution_weight_gradient(grad, x, groups=groups, **attrs),
    )


def _in_channels_last(plain: op.Op, function: Callable[..., Tensor], *operands: str) -> op.Op:
    """Define the op that the compiler puts in the place of `plain` to run it channels-last."""

    def decomposition(a: Tensor, b: Tensor, **attrs: Any) -> Tensor:
        is_supported = a.size and b.size and kind(a.dtype) == "f"
        return (function if is_supported else plain)(a, b, **attrs)

    return dataclasses.replace(
        plain,
        name=f"channels_last_{plain.name}",
        lowering=Decomposition(decomposition),
        samples=_samples(*operands, cases=_CHANNELS_LAST_CASES),
    )


_forward = _in_channels_last(convolution, channels_last.forward, "image", "weight")
_transposed = _in_channels_last(
    transposed_convolution, channels_last.transposed, "features", "weight"
)
_weight_gradient = _in_channels_last(
    convolution_weight_gradient, channels_last.weight_gradient, "image", "features"
)


def check_padding_name(padding: object, strides: Shape, name: str) -> None:
    check_choice(padding, ("same", "valid"), f"{name}: a string padding")
    if padding == "same" and max(strides) > 1:
        raise ArgumentError(f"{name}: the padding 'same' needs a stride of 1")


def _tensors(input: ArrayLike, weight: Weight, bias: ArrayLike | None) -> list[Tensor]:
    biases = [] if bias is None else [bias]
    if not isinstance(weight, Quantized):
        return as_tensors(*promoted(input, weight, *biases))
    x, *promoted_biases = promote_for_weight(weight, input, *biases)
    return [x, dequantize_weight(weight, x.dtype), *promoted_biases]


def _convolve(
    rank: int,
    operands: tuple[ArrayLike, Weight, ArrayLike | None],
    stride: Sizes,
    padding: Sizes | str,
    dilation: Sizes,
    groups: int,
    output_padding: Sizes | None = None,
) -> Tensor:
    name = f"conv{'' if output_padding is None else '_transpose'}{rank}d"
    x, weight, *bias = _tensors(*operands)
    batch, groups = with_batch(x, rank, name), as_integer(groups, f"{name}: groups", 1)
    if weight.ndim != rank + 2:
        raise ShapeError(
            f"{name}: the weight must have {rank + 2} axes, but its shape is {weight.shape}"
        )
    is_named_padding = isinstance(padding, str) and output_padding is None
    pads: Any = 0 if is_named_padding else padding
    window = WindowSpec.of(name, rank, weight.shape[2:], stride, pads, dilation)
    if is_named_padding:
        check_padding_name(padding, window.strides, name)
        window = window.same() if padding == "same" else window
    if output_padding is None:
        convolve = functools.partial(convolution, groups=groups, **window.attrs)
    else:
        shape, window = _transposed_shape(batch.shape[2:], window, output_padding, name)
        convolve = functools.partial(
            transposed_convolution, shape=shape, groups=groups, **window.attrs
        )

    def with_bias(batch: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
        y = convolve(batch, weight)
        if bias is not None and bias.shape != y.shape[1:2]:
            raise ShapeError(
                f"{name}: the bias must have the shape {y.shape[1:2]}, not {bias.shape}"
            )
        return y if bias is None else y + along_axis(bias, 1, y.ndim)

    terms = batch.shape[1] // groups * math.prod(window.sizes) + 1
    y = with_overflow_check(name, terms, with_bias, batch, weight, *bias)
    return y if batch is x else y[0]


def _transposed_shape(
    counts: Shape, window: WindowSpec, output_padding: Sizes, name: str
) -> tuple[Shape, WindowSpec]:
    extra = per_axis(output_padding, window.rank, f"{name}: output_padding", 0)
    if any(e >= max(s, d) for e, s, d in zip(extra, window.strides, window.dilations, strict=True)):
        raise ArgumentError(f"{name}: output_padding must be less than the stride or the dilation")
    axes = zip(counts, window.strides, window.extents, window.before, extra, strict=True)
    shape = tuple((n - 1) * stride + extent - 2 * pad + e for n, stride, extent, pad, e in axes)
    if any(size < 1 for size in shape):
        raise ShapeError(f"{name}: the padding leaves a result of {shape}")
    # The output padding lies past the last window, so it reduces the padding at the end.
    return shape, window._replace(after=tuple(map(operator.sub, window.before, extra)))


@casts_to_half
def conv1d(
    input: ArrayLike,
    weight: Weight,
    bias: ArrayLike | None = None,
    stride: Sizes = 1,
    padding: Sizes | str = 0,
    dilation: Sizes = 1,
    groups: int = 1,
) -> Tensor:
    """Apply a 1-D convolution.

    The input is `(N, C_in, L)` or `(C_in, L)`, and the weight is `(C_out, C_in / groups, k)`. The
    other arguments are those of `conv2d`.
    """
    return _convolve(1, (input, weight, bias), stride, padding, dilation, groups)


@casts_to_half
def conv2d(
    input: ArrayLike,
    weight: Weight,
    bias: ArrayLike | None = None,
    stride: Sizes = 1,
    padding: Sizes | str = 0,
    dilation: Sizes = 1,
    groups: int = 1,
) -> Tensor:
    """Apply a 2-D convolution (strictly, a cross-correlation).

    `stride`, `padding` and `dilation` are each one integer, or one for each spatial axis.

    Args:
        input: A tensor of shape `(N, C_in, H, W)` or `(C_in, H, W)`.
        weight: A tensor or a quantized weight of shape `(C_out, C_in / groups, kh, kw)`.
        bias: An optional tensor of shape `(C_out,)`.
        stride: The distance between windows.
        padding: The number of zeros on each side, or `"valid"` for none, or `"same"` to keep the
            input's size, which needs a stride of 1.
        dilation: The distance between the elements of a window.
        groups: The number of groups of channels that are convolved independently.

    Example:
        >>> nn.functional.conv2d(pt.ones((1, 3, 8, 8)), pt.ones((16, 3, 3, 3)), padding=1).shape
        (1, 16, 8, 8)
    """
    return _convolve(2, (input, weight, bias), stride, padding, dilation, groups)


@casts_to_half
def conv_transpose1d(
    input: ArrayLike,
    weight: Weight,
    bias: ArrayLike | None = None,
    stride: Sizes = 1,
    padding: Sizes = 0,
    output_padding: Sizes = 0,
    groups: int = 1,
    dilation: Sizes = 1,
) -> Tensor:
    """Apply a transposed 1-D convolution, with a weight of shape `(C_in, C_out / groups, k)`.

    The other arguments are those of `conv_transpose2d`.
    """
    return _convolve(1, (input, weight, bias), stride, padding, dilation, groups, output_padding)


@casts_to_half
def conv_transpose2d(
    input: ArrayLike,
    weight: Weight,
    bias: ArrayLike | None = None,
    stride: Sizes = 1,
    padding: Sizes = 0,
    output_padding: Sizes = 0,
    groups: int = 1,
    dilation: Sizes = 1,
) -> Tensor:
    """Apply a transposed 2-D convolution, which is the gradient of `conv2d` for its input.

    Args:
        input: A tensor of shape `(N, C_in, H, W)` or `(C_in, H, W)`.
        weight: A tensor or a quantized weight of shape `(C_in, C_out / groups, kh, kw)`.
        bias: An optional tensor of shape `(C_out,)`.
        stride: The stride of the corresponding `conv2d`, and so the upsampling factor.
        padding: How much is cropped from each side of the result.
        output_padding: How much is added at the end of each spatial axis. It must be less than the
            stride or the dilation.
        groups: The number of groups of channels that are convolved independently.
        dilation: The distance between the elements of a window.
    """
    return _convolve(2, (input, weight, bias), stride, padding, dilation, groups, output_padding)
