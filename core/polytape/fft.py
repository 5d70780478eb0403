"""Discrete Fourier transforms of any length, as in the array API's `fft` extension.

The `norm` argument says which direction is scaled. `"backward"` divides the inverse transform by
the length, `"forward"` divides the forward transform, and `"ortho"` divides both by the square root
of the length.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from polytape._base.dtypes import complex_dtype, float32, kind
from polytape._base.errors import ArgumentError, DTypeError, ShapeError
from polytape._engine.engine import Engine
from polytape._ops import fft as ops
from polytape._ops.arguments import as_axes, as_integer, as_integers, check_choice
from polytape._ops.creation import asarray
from polytape._ops.shape.manipulation import concat, flip, roll
from polytape._ops.shape.slicing import pad_axis, slice_axis
from polytape._tensor.dispatch import as_tensor
from polytape._tensor.tensor import ArrayLike, Axes, Tensor

__all__ = [
    "fft", "fftfreq", "fftn", "fftshift", "hfft", "ifft", "ifftn", "ifftshift", "ihfft", "irfft",
    "irfftn", "rfft", "rfftfreq", "rfftn",
]  # fmt: skip

Sizes = Sequence[int] | None
_OPPOSITE = {"backward": "forward", "ortho": "ortho", "forward": "backward"}


def _lengths(x: Tensor, s: Sizes, axes: Axes, name: str, *, halved: bool = False) -> dict[int, int]:
    """Map each axis to its transform length. With `halved`, the last axis is a half spectrum."""
    sizes = None if s is None else as_integers(s, f"{name}: the length")
    selected = as_axes(range(-len(sizes), 0) if axes is None and sizes else axes, x.shape, name)
    if not selected or (sizes is not None and len(sizes) != len(selected)):
        raise ShapeError(
            f"{name}: needs at least one axis and one length for each, not {axes} and {s}"
        )
    lengths = {axis: x.shape[axis] for axis in selected}
    if halved and sizes is None:
        lengths[selected[-1]] = 2 * (x.shape[selected[-1]] - 1)
    lengths |= {axis: n for axis, n in zip(selected, sizes or (), strict=False) if n != -1}
    if min(lengths.values()) < 1:
        raise ShapeError(
            f"{name}: a transform needs at least one point, not {min(lengths.values())}"
        )
    return lengths


def _crop_or_pad(x: Tensor, axis: int, n: int) -> Tensor:
    return pad_axis(x, axis, 0, n - x.shape[axis])


def _transform(x: Tensor, lengths: dict[int, int], norm: str, *, inverse: bool) -> Tensor:
    check_choice(norm, tuple(_OPPOSITE), "the norm of a Fourier transform")
    x = x.astype(complex_dtype(x.dtype))
    for axis, n in lengths.items():
        x = _crop_or_pad(x, axis, n)
        x = ops.fft(ops.reverse_cyclic(x, axis) if inverse else x, axis=axis)
    if norm == ("forward" if inverse else "backward"):
        return x
    return x * math.prod(lengths.values()) ** (-0.5 if norm == "ortho" else -1.0)


def fftn(x: ArrayLike, /, *, s: Sizes = None, axes: Axes = None, norm: str = "backward") -> Tensor:
    """Return the discrete Fourier transform over several axes.

    Args:
        x: A real or complex tensor.
        s: The length of the transform along each axis, to which `x` is cropped or padded with
            zeros. -1 keeps the axis's own length.
        axes: The axes to transform. By default these are the last `len(s)` axes, or all axes.
        norm: `"backward"`, `"ortho"` or `"forward"`.
    """
    x = as_tensor(x)
    return _transform(x, _lengths(x, s, axes, "fft"), norm, inverse=False)


def ifftn(x: ArrayLike, /, *, s: Sizes = None, axes: Axes = None, norm: str = "backward") -> Tensor:
    """Return the inverse of `fftn`, which takes the same arguments."""
    x = as_tensor(x)
    return _transform(x, _lengths(x, s, axes, "ifft"), norm, inverse=True)


def rfftn(x: ArrayLike, /, *, s: Sizes = None, axes: Axes = None, norm: str = "backward") -> Tensor:
    """Return `fftn` of a real tensor, with only the non-negative frequencies of the last axis."""
    x = as_tensor(x)
    if kind(x.dtype) == "c":
        raise DTypeError(f"rfft takes real numbers, not {x.dtype}: use fft")
    lengths = _lengths(x, s, axes, "rfft")
    last, n = lengths.popitem()
    half = slice_axis(_transform(x, {last: n}, norm, inverse=False), last, slice(n // 2 + 1))
    return _transform(half, lengths, norm, inverse=False) if lengths else half


def irfftn(
    x: ArrayLike, /, *, s: Sizes = None, axes: Axes = None, norm: str = "backward"
) -> Tensor:
    """Return the inverse of `rfftn`. The last axis has an even length unless `s` says otherwise."""
    x = as_tensor(x)
    lengths = _lengths(x, s, axes, "irfft", halved=True)
    last, n = lengths.popitem()
    half = _crop_or_pad(x, last, n // 2 + 1)
    half = _transform(half, lengths, norm, inverse=True) if lengths else half
    rest = flip(slice_axis(half, last, slice(1, n - n // 2)), axis=last).conj()
    return _transform(concat([half, rest], axis=last), {last: n}, norm, inverse=True).real


def _as_sizes(n: int | None) -> Sizes:
    return None if n is None else [as_integer(n, "the length of a Fourier transform", 1)]


def fft(x: ArrayLike, /, *, n: int | None = None, axis: int = -1, norm: str = "backward") -> Tensor:
    """Return the discrete Fourier transform along one axis.

    Args:
        x: A real or complex tensor.
        n: The length of the transform, to which the axis is cropped or padded with zeros.
        axis: The axis to transform.
        norm: `"backward"`, `"ortho"` or `"forward"`.

    Example:
        >>> pt.fft.fft([1.0, 1.0, 1.0, 1.0]).real.tolist()
        [4.0, 0.0, 0.0, 0.0]
    """
    return fftn(x, s=_as_sizes(n), axes=axis, norm=norm)


def ifft(
    x: ArrayLike, /, *, n: int | None = None, axis: int = -1, norm: str = "backward"
) -> Tensor:
    """Return the inverse of `fft`, which takes the same arguments."""
    return ifftn(x, s=_as_sizes(n), axes=axis, norm=norm)


def rfft(
    x: ArrayLike, /, *, n: int | None = None, axis: int = -1, norm: str = "backward"
) -> Tensor:
    """Return `fft` of a real tensor, with only the `n // 2 + 1` non-negative frequencies."""
    return rfftn(x, s=_as_sizes(n), axes=axis, norm=norm)


def irfft(
    x: ArrayLike, /, *, n: int | None = None, axis: int = -1, norm: str = "backward"
) -> Tensor:
    """Return the inverse of `rfft`, which is real.

    Args:
        x: The non-negative frequencies of a spectrum.
        n: The length of the result, by default `2 * (x.shape[axis] - 1)`. An odd length must be
            given.
        axis: The axis to transform.
        norm: `"backward"`, `"ortho"` or `"forward"`.

    Example:
        >>> signal = pt.sin(pt.arange(101.0))
        >>> np.allclose(pt.fft.irfft(pt.fft.rfft(signal), n=101), signal, atol=1e-5)
        True
    """
    return irfftn(x, s=_as_sizes(n), axes=axis, norm=norm)


def hfft(
    x: ArrayLike, /, *, n: int | None = None, axis: int = -1, norm: str = "backward"
) -> Tensor:
    """Return the real spectrum of a signal with Hermitian symmetry, given its first half."""
    return irfft(as_tensor(x).conj(), n=n, axis=axis, norm=_OPPOSITE.get(norm, norm))


def ihfft(
    x: ArrayLike, /, *, n: int | None = None, axis: int = -1, norm: str = "backward"
) -> Tensor:
    """Return the inverse of `hfft`."""
    return rfft(x, n=n, axis=axis, norm=_OPPOSITE.get(norm, norm)).conj()


def _frequencies(function: Any, n: int, d: float, dtype: Any, device: Engine | None) -> Tensor:
    if not d:
        raise ArgumentError(f"{function.__name__}: the spacing d cannot be 0")
    frequencies = function(as_integer(n, f"{function.__name__}: n", 1), d)
    return asarray(frequencies, dtype=float32 if dtype is None else dtype, device=device)


def fftfreq(
    n: int, /, *, d: float = 1.0, dtype: Any = None, device: Engine | None = None
) -> Tensor:
    """Return the frequency of each element of `fft`, for `n` samples with the spacing `d`."""
    return _frequencies(np.fft.fftfreq, n, d, dtype, device)


def rfftfreq(
    n: int, /, *, d: float = 1.0, dtype: Any = None, device: Engine | None = None
) -> Tensor:
    """Return the frequency of each element of `rfft`, for `n` samples with the spacing `d`."""
    return _frequencies(np.fft.rfftfreq, n, d, dtype, device)


def _shift(x: ArrayLike, axes: Axes, sign: int) -> Tensor:
    x = as_tensor(x)
    selected = as_axes(axes, x.shape, "fftshift")
    return roll(x, [sign * (x.shape[axis] // 2) for axis in selected], axis=selected)


def fftshift(x: ArrayLike, /, *, axes: Axes = None) -> Tensor:
    """Move the zero frequency to the middle of the given axes, by default all of them."""
    return _shift(x, axes, 1)


def ifftshift(x: ArrayLike, /, *, axes: Axes = None) -> Tensor:
    """Undo `fftshift`."""
    return _shift(x, axes, -1)
