"""The unnormalized discrete Fourier transform along one axis."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from polytape import op
from polytape._base.dtypes import DType, Shape, Spec
from polytape._base.errors import ShapeError
from polytape._base.symbolic.sizes import plain
from polytape._device_spec import DeviceSpec
from polytape._ops.arguments import check_axes
from polytape._ops.shape.manipulation import flip, roll
from polytape._ops.shape.slicing import pad_axis, slice_axis
from polytape._tape.graph import Graph
from polytape._templates.fft.butterfly import radices
from polytape._templates.fft.select import fft_candidates
from polytape._tensor.tensor import Tensor
from polytape.kernel import Candidate


def _infer(x: Spec, *, axis: int) -> Spec:
    check_axes((axis,), x.shape)
    if not x.shape[axis]:
        raise ShapeError(f"the axis {axis} of {x.shape} has no elements")
    return Spec(x.shape, op.check_kinds("c", x))


def _infer_smooth(x: Spec, *, axis: int) -> Spec:
    if radices(_infer(x, axis=axis).shape[axis]) is None:
        raise ShapeError(f"the length {x.shape[axis]} has a large prime factor")
    return x


def _reference(x: np.ndarray, *, axis: int) -> np.ndarray:
    return np.fft.fft(x.astype(np.complex128), axis=axis)


def _samples(*cases: tuple[Shape, int]) -> op.Samples:
    def samples(rng: np.random.Generator, dtype: DType) -> Iterator[op.Sample]:
        for shape, axis in cases:
            x, terms = op.random_array(rng, shape, dtype), shape[axis].bit_length()
            name = "x".join(map(str, shape))
            yield op.Sample(name, (x,), {"axis": axis}, terms, smooth=x.size < 2000)

    return samples


@op.template(
    rule=_infer_smooth,
    reference=_reference,
    samples=_samples(
        *(((2, 60, 3), 1), ((3, 512), 1), ((77,), 0), ((4, 1), 1), ((0, 4), 1)),
        *(((37, 8), 1), ((9216,), 0)),  # Many lines in a tile, and a line of several tiles.
    ),
    kinds="c",
    reads=(1,),
)
def _stockham(body: Graph, limits: DeviceSpec) -> list[Candidate]:
    return fft_candidates(body, limits)


def reverse_cyclic(x: Tensor, axis: int) -> Tensor:
    """Return `x[-j]` for each `j`. Its transform is the unnormalized inverse transform of `x`."""
    return roll(flip(x, axis=axis), 1, axis=axis)


@op.composite(
    rule=_infer, reference=_reference, samples=_samples(((2, 17, 3), 1), ((3, 12), 1)), kinds="c"
)
def fft(x: Tensor, *, axis: int) -> Tensor:
    """Use Stockham's FFT, or Bluestein's algorithm if the length has a large prime factor."""
    n, after = plain(x.shape[axis]), x.ndim - 1 - axis
    if radices(n) is not None:
        return _stockham.apply(x, axis=axis)
    size = 1 << (2 * n - 2).bit_length()
    chirp = np.exp(-1j * np.pi * (np.arange(n, dtype=np.int64) ** 2 % (2 * n)) / n)
    kernel = np.concatenate([chirp, np.zeros(size - 2 * n + 1), chirp[:0:-1]]).conj()
    chirp, response = (
        a.astype(x.dtype).reshape(-1, *[1] * after) for a in (chirp, np.fft.fft(kernel) / size)
    )
    spectrum = _stockham.apply(pad_axis(x * chirp, axis, 0, size - n), axis=axis)
    convolved = _stockham.apply(reverse_cyclic(spectrum * response, axis), axis=axis)
    return slice_axis(convolved, axis, slice(n)) * chirp


@fft.gradient
@_stockham.gradient
def _fft_and_stockham_vjp(grad: Tensor, x: Tensor, *, axis: int) -> Tensor:
    return fft(grad, axis=axis)  # The DFT matrix is symmetric.
