"""Fourier transforms of any length, with the array API's names and arguments."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from polytape._base.dtypes import complex_dtype, float32, kind
from polytape._base.errors import ArgumentError, DTypeError, ShapeError
from polytape._engine.engine import Engine
from polytape._ops import fourier
from polytape._ops.arguments import as_axes, as_integer, as_integers, check_choice
from polytape._ops.creation import asarray
from polytape._ops.joining import concat, flip, roll
from polytape._ops.slices import narrowed, padded_along
from polytape._tensor.dispatch import as_tensor
from polytape._tensor.tensor import ArrayLike, Axes, Tensor

__all__ = [
    "fft", "fftfreq", "fftn", "fftshift", "hfft", "ifft", "ifftn", "ifftshift", "ihfft", "irfft",
    "irfftn", "rfft", "rfftfreq", "rfftn",
]  # fmt: skip

Sizes = Sequence[int] | None
_OPPOSITE = {"backward": "forward", "ortho": "ortho", "forward": "backward"}


def _lengths(x: Tensor, s: Sizes, axes: Axes, name: str, *, halved: bool = False) -> dict[int, int]:
    """The transform's length along each axis. With `halved`, the last holds half a spectrum."""
    sizes = None if s is None else as_integers(s, f"{name}: the length")
    chosen = as_axes(range(-len(sizes), 0) if axes is None and sizes else axes, x.shape, name)
    if not chosen or (sizes is not None and len(sizes) != len(chosen)):
        raise ShapeError(f"{name}: needs an axis, and a length for each: got {axes} and {s}")
    lengths = {axis: x.shape[axis] for axis in chosen}
    if halved and sizes is None:
        lengths[chosen[-1]] = 2 * (x.shape[chosen[-1]] - 1)
    lengths |= {axis: n for axis, n in zip(chosen, sizes or (), strict=False) if n != -1}
    if min(lengths.values()) < 1:
        raise ShapeError(
            f"{name}: a transform needs at least one point, not {min(lengths.values())}"
        )
    return lengths


def _fitted(x: Tensor, axis: int, n: int) -> Tensor:
    return padded_along(x, axis, 0, n - x.shape[axis])


def _transform(x: Tensor, lengths: dict[int, int], norm: str, *, inverse: bool) -> Tensor:
    check_choice(norm, tuple(_OPPOSITE), "the norm of a Fourier transform")
    x = x.astype(complex_dtype(x.dtype))
    for axis, n in lengths.items():
        x = _fitted(x, axis, n)
        x = fourier.fft(fourier.mirrored(x, axis) if inverse else x, axis=axis)
    power = 0.5 if norm == "ortho" else float((norm == "backward") == inverse)
    return x * math.prod(lengths.values()) ** -power if power else x


def fftn(x: ArrayLike, /, *, s: Sizes = None, axes: Axes = None, norm: str = "backward") -> Tensor:
    """The transform over several axes, or all, each first cut or padded to its length in `s`."""
    x = as_tensor(x)
    return _transform(x, _lengths(x, s, axes, "fft"), norm, inverse=False)


def ifftn(x: ArrayLike, /, *, s: Sizes = None, axes: Axes = None, norm: str = "backward") -> Tensor:
    """The inverse of `fftn`."""
    x = as_tensor(x)
    return _transform(x, _lengths(x, s, axes, "ifft"), norm, inverse=True)


def rfftn(x: ArrayLike, /, *, s: Sizes = None, axes: Axes = None, norm: str = "backward") -> Tensor:
    """`fftn` of real numbers, without the half of the last axis that mirrors the other."""
    x = as_tensor(x)
    if kind(x.dtype) == "c":
        raise DTypeError(f"rfft takes real numbers, not {x.dtype}: use fft")
    lengths = _lengths(x, s, axes, "rfft")
    last, n = lengths.popitem()
    half = narrowed(_transform(x, {last: n}, norm, inverse=False), last, slice(n // 2 + 1))
    return _transform(half, lengths, norm, inverse=False) if lengths else half


def irfftn(
    x: ArrayLike, /, *, s: Sizes = None, axes: Axes = None, norm: str = "backward"
) -> Tensor:
    """The inverse of `rfftn`. Unless `s` says otherwise, the last axis gets an even length."""
    x = as_tensor(x)
    lengths = _lengths(x, s, axes, "irfft", halved=True)
    last, n = lengths.popitem()
    half = _fitted(x, last, n // 2 + 1)
    half = _transform(half, lengths, norm, inverse=True) if lengths else half
    rest = flip(narrowed(half, last, slice(1, n - n // 2)), axis=last).conj()
    return _transform(concat([half, rest], axis=last), {last: n}, norm, inverse=True).real


def _one(n: int | None) -> Sizes:
    return None if n is None else [as_integer(n, "the length of a Fourier transform", 1)]


def fft(x: ArrayLike, /, *, n: int | None = None, axis: int = -1, norm: str = "backward") -> Tensor:
    """The transform along one axis, which is first cut or padded to `n` points."""
    return fftn(x, s=_one(n), axes=axis, norm=norm)


def ifft(
    x: ArrayLike, /, *, n: int | None = None, axis: int = -1, norm: str = "backward"
) -> Tensor:
    """The inverse of `fft`."""
    return ifftn(x, s=_one(n), axes=axis, norm=norm)


def rfft(
    x: ArrayLike, /, *, n: int | None = None, axis: int = -1, norm: str = "backward"
) -> Tensor:
    """The `n // 2 + 1` first terms of the transform of real numbers."""
    return rfftn(x, s=_one(n), axes=axis, norm=norm)


def irfft(
    x: ArrayLike, /, *, n: int | None = None, axis: int = -1, norm: str = "backward"
) -> Tensor:
    """The inverse of `rfft`. Give `n` for an odd length."""
    return irfftn(x, s=_one(n), axes=axis, norm=norm)


def hfft(
    x: ArrayLike, /, *, n: int | None = None, axis: int = -1, norm: str = "backward"
) -> Tensor:
    """The real transform of a signal of which `x` is half, and the rest its conjugate mirror."""
    return irfft(as_tensor(x).conj(), n=n, axis=axis, norm=_OPPOSITE.get(norm, norm))


def ihfft(
    x: ArrayLike, /, *, n: int | None = None, axis: int = -1, norm: str = "backward"
) -> Tensor:
    """The inverse of `hfft`."""
    return rfft(x, n=n, axis=axis, norm=_OPPOSITE.get(norm, norm)).conj()


def _frequencies(function: Any, n: int, d: float, dtype: Any, device: Engine | None) -> Tensor:
    if not d:
        raise ArgumentError(f"{function.__name__}: the spacing d cannot be 0")
    found = function(as_integer(n, f"{function.__name__}: n", 1), d)
    return asarray(found, dtype=float32 if dtype is None else dtype, device=device)


def fftfreq(
    n: int, /, *, d: float = 1.0, dtype: Any = None, device: Engine | None = None
) -> Tensor:
    """The frequency of each term of `fft`, for samples that are `d` apart."""
    return _frequencies(np.fft.fftfreq, n, d, dtype, device)


def rfftfreq(
    n: int, /, *, d: float = 1.0, dtype: Any = None, device: Engine | None = None
) -> Tensor:
    """The frequency of each term of `rfft`."""
    return _frequencies(np.fft.rfftfreq, n, d, dtype, device)


def _shifted(x: ArrayLike, axes: Axes, sign: int) -> Tensor:
    x = as_tensor(x)
    chosen = as_axes(axes, x.shape, "fftshift")
    return roll(x, [sign * (x.shape[axis] // 2) for axis in chosen], axis=chosen)


def fftshift(x: ArrayLike, /, *, axes: Axes = None) -> Tensor:
    """A spectrum with its zero frequency in the middle."""
    return _shifted(x, axes, 1)


def ifftshift(x: ArrayLike, /, *, axes: Axes = None) -> Tensor:
    """The inverse of `fftshift`."""
    return _shifted(x, axes, -1)
