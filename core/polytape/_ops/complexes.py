"""The parts of complex numbers."""

from __future__ import annotations

import numpy as np

from polytape import kernel as k
from polytape import op
from polytape._base.dtypes import kind, real_dtype
from polytape._ops.creation import zeros_like
from polytape._tensor.dispatch import as_tensor
from polytape._tensor.tensor import ArrayLike, Tensor


@op.elementwise(reference=np.real, kinds="c", result=real_dtype)
def _real(z: k.Complex) -> k.Scalar:
    return z.real


@_real.function
def real(x: ArrayLike, /) -> Tensor:
    """The real part."""
    x = as_tensor(x)
    return _real.apply(x) if kind(x.dtype) == "c" else x._alias()


@_real.gradient
def _(grad: Tensor, z: Tensor) -> Tensor:
    return grad


@op.elementwise(reference=np.imag, kinds="c", result=real_dtype)
def _imag(z: k.Complex) -> k.Scalar:
    return z.imag


@_imag.function
def imag(x: ArrayLike, /) -> Tensor:
    """The imaginary part."""
    x = as_tensor(x)
    return _imag.apply(x) if kind(x.dtype) == "c" else zeros_like(x)


@_imag.gradient
def _(grad: Tensor, z: Tensor) -> Tensor:
    return grad * -1j


@op.elementwise(reference=np.conj, kinds="c")
def _conj(z: k.Complex) -> k.Scalar:
    return k.Complex(z.real, -z.imag)


@_conj.function
def conj(x: ArrayLike, /) -> Tensor:
    """The complex conjugate."""
    x = as_tensor(x)
    return _conj.apply(x) if kind(x.dtype) == "c" else x._alias()


@_conj.gradient
def _(grad: Tensor, z: Tensor) -> Tensor:
    return conj(grad)
