"""The ops behind `batch_norm`, which are arranged to make few passes over the activations.

Training makes two passes forward (the statistics, then the result) and two backward (two sums, then
the gradient). Inference is one multiply-add, which fuses into the convolution before it.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import Any

import numpy as np

from polytape import op
from polytape._base.dtypes import DType, Shape, Spec, finfo, is_half, widened
from polytape._base.errors import DTypeError, ShapeError
from polytape._base.symbolic.bounds import is_empty
from polytape._base.symbolic.ranges import Range
from polytape._base.symbolic.sizes import is_static
from polytape._ops.arguments import check_type
from polytape._ops.creation import zeros_like
from polytape._ops.elementwise.arithmetic import maximum
from polytape._ops.elementwise.casts import laid_out, upcast_half
from polytape._ops.elementwise.comparison import isfinite, where
from polytape._ops.reduce.averages import averaged, lowest, plain_mean, shrunk
from polytape._ops.reduce.squares import Scaled, in_range, inverse_rms_reference
from polytape._ops.shape.slicing import slice_ranges
from polytape._ops.shape.views import along_axis
from polytape._tensor.tensor import Tensor

# The shift is the mean of at least one value in so many. Its squared distance from the true mean is
# then at most so many variances, which bounds the cancellation to ten of float32's 24 bits.
_SAMPLED = 1024


def _vector_spec(x: Spec, *vectors: Spec) -> Spec:
    """Return the spec of a vector with an element for each channel, and check those given."""
    if len(x.shape) < 2:
        raise ShapeError(f"the input must be (N, C, ...), but its shape is {x.shape}")
    expected = Spec(x.shape[1:2], widened(op.check_kinds("f", x)))
    for vector in vectors:
        if vector != expected:
            error = DTypeError if vector.shape == expected.shape else ShapeError
            raise error(f"an input of {x} needs vectors of {expected}, not {vector}")
    return expected


def _infer(x: Spec, scale: Spec, shift: Spec, /) -> Spec:
    _vector_spec(x, scale, shift)
    return x


def _infer_normalized(x: Spec, weight: Spec, bias: Spec, /, *, eps: float) -> Spec:
    check_type(eps, float)
    return _infer(x, weight, bias)


def _axes(x: Any) -> Shape:
    return (0, *range(2, x.ndim))


def _count(x: Any) -> int:
    return x.shape[0] * math.prod(x.shape[2:])


def _per_channel(x: Tensor, *vectors: Tensor) -> list[Tensor]:
    return [along_axis(vector, 1, x.ndim) for vector in vectors]


def _samples(vectors: int, **attrs: Any) -> op.Samples:
    def samples(rng: np.random.Generator, dtype: DType) -> Iterator[op.Sample]:
        offset = (200 + rng.integers(4, size=(3, 4, 7, 110))).astype(dtype)
        special = np.array([[np.inf, 7, np.nan, 1], [1, 7, 0, -np.inf], [2, 7, 1, 0]], dtype)
        cases = {
            "images": op.random_array(rng, (3, 8, 4, 5), dtype),
            "rows": op.random_array(rng, (9, 5), dtype),
            "offset": offset,
            "special": special,
            "large": (rng.uniform(-1, 1, (9, 5)) * float(finfo(dtype).max) ** 0.75).astype(dtype),
        }
        for name, x in cases.items():
            others = (op.random_array(rng, x.shape[1:2], widened(dtype)) for _ in range(vectors))
            yield op.Sample(name, (x, *others), attrs, _count(x), smooth=name in ("images", "rows"))

    return samples


def _scale_and_shift_reference(x: np.ndarray, scale: np.ndarray, shift: np.ndarray) -> np.ndarray:
    shape = (len(scale), *[1] * (x.ndim - 2))
    return x.astype(np.float64) * scale.reshape(shape) + shift.reshape(shape)


@op.composite(rule=_infer, reference=_scale_and_shift_reference, samples=_samples(2))
def scale_and_shift(x: Tensor, scale: Tensor, shift: Tensor) -> Tensor:
    """Both vectors are stored, so that the work behind them is hoisted instead of repeated."""
    scale, shift = _per_channel(x, laid_out(scale), laid_out(shift))
    return (upcast_half(x) * scale + shift).astype(x.dtype)


def _infer_moments(x: Spec, /, *, eps: float = math.inf) -> list[Spec]:
    check_type(eps, float)
    return [_vector_spec(x)] * 2


def _moments_reference(x: np.ndarray, *, eps: float = math.inf) -> tuple[np.ndarray, np.ndarray]:
    wide = x.astype(np.float64)
    mean = wide.sum(_axes(x), keepdims=True) / _count(x)
    return mean.ravel(), np.square(wide - mean).sum(_axes(x)) / _count(x)


@op.composite(rule=_infer_moments, reference=_moments_reference, samples=_samples(0))
def channel_moments(x: Tensor, *, eps: float = math.inf) -> Any:
    """Return each channel's mean and biased variance, which may be lost if far below `eps`."""
    values, scale = shrunk(x, _count(x))
    mean, variance = _moments(values, x.dtype, eps * lowest(scale) ** 2)
    return mean / scale, variance.unscaled() / scale**2


def _moments(x: Tensor, dtype: DType, eps: float) -> tuple[Tensor, Scaled]:
    """Return the moments of values that were widened from `dtype`, and shrunk.

    fp16 and bf16 leave float32 enough spare bits for one pass, by the shifted-data algorithm.
    """
    axes = _axes(x)
    if not is_half(dtype) or is_empty(x.shape):
        mean = plain_mean(x, axes)
        centred = x - along_axis(mean, 1, x.ndim)
        return mean, in_range(lambda square: plain_mean(square(centred), axes), dtype, eps)
    shift = plain_mean(_subset(x.detach()), axes)
    shift = where(isfinite(shift), shift, 0)
    shifted = x - along_axis(shift, 1, x.ndim)
    offset = plain_mean(shifted, axes)
    return shift + offset, in_range(
        lambda square: maximum(plain_mean(square(shifted), axes) - square(offset), 0), dtype, eps
    )


def _centred(x: Tensor, eps: float) -> tuple[Tensor, Tensor, float]:
    """Return `x` shrunk and centred, its inverse deviation, and the factor that shrank it."""
    values, scale = shrunk(x, _count(x))
    mean, variance = _moments(values, x.dtype, eps * lowest(scale) ** 2)
    return values - along_axis(mean, 1, x.ndim), variance.inverse_root(eps * scale**2), scale


def _subset(x: Tensor) -> Tensor:
    """Return a corner of the batch with at least one in `_SAMPLED` of each channel's values."""
    if not is_static(x.shape):  # An equal part of each of the last two axes.
        axes = _axes(x)[-2:]
        part = round(_SAMPLED ** (1 / len(axes)))
        sizes = (-(-size // part) if axis in axes else size for axis, size in enumerate(x.shape))
        return slice_ranges(x, list(map(Range.whole, sizes)))
    wanted, index = _count(x) / _SAMPLED, [slice(None)] * x.ndim
    for axis in reversed(_axes(x)):
        size = min(math.ceil(wanted), x.shape[axis])
        wanted, index[axis] = wanted / size, slice(size)
    return x[tuple(index)]


def _normalized_reference(x: np.ndarray, weight: Any, bias: Any, *, eps: float) -> np.ndarray:
    wide = x.astype(np.float64)
    centred = wide - wide.sum(_axes(x), keepdims=True) / _count(x)
    inverse_std = inverse_rms_reference(centred, _axes(x), eps).ravel()
    return _scale_and_shift_reference(centred, weight * inverse_std, bias)


@op.composite(
    rule=_infer_normalized, reference=_normalized_reference, samples=_samples(2, eps=1e-5)
)
def batch_normalize(x: Tensor, weight: Tensor, bias: Tensor, *, eps: float) -> Tensor:
    centred, inverse_std, _ = _centred(x, eps)
    scale, bias = _per_channel(x, weight * inverse_std, bias)
    return (centred * scale + bias).astype(x.dtype)


@batch_normalize.gradient
def _batch_normalize_vjp(
    grad: Tensor, x: Tensor, weight: Tensor, bias: Tensor, *, eps: float
) -> Any:
    """The compiler shares the moments with the forward pass, and both sums serve all gradients."""
    if not x.size:
        return grad, zeros_like(weight), zeros_like(bias)
    (centred, inverse_std, factor), axes, count = _centred(x, eps), _axes(x), _count(x)
    y, scale = centred * along_axis(inverse_std, 1, x.ndim), weight * inverse_std * factor
    level = averaged(lambda g: plain_mean(g, axes), grad, count)
    slope = averaged(lambda g: plain_mean(g * y, axes), grad, count)
    a, b, c = _per_channel(x, scale, level * scale, slope * scale)
    return lambda: upcast_half(grad) * a - b - y * c, slope * count, level * count
