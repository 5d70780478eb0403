"""The real part, imaginary part and conjugate of complex numbers."""

from __future__ import annotations

import numpy as np

from polytape import kernel as k
from polytape import op
from polytape._base.dtypes import kind, real_dtype
from polytape._ops.creation import zeros_like
from polytape._tensor.dispatch import as_tensor
from polytape._tensor.tensor import ArrayLike, Tensor, alias


@op.elementwise(reference=np.real, kinds="c", result=real_dtype)
def _real(z: k.Complex) -> k.Scalar:
    return z.real


@_real.function
def real(x: ArrayLike, /) -> Tensor:
    """Return the real part of each element. A real tensor is returned unchanged."""
    x = as_tensor(x)
    return _real.apply(x) if kind(x.dtype) == "c" else alias(x)


@_real.gradient
def _real_vjp(grad: Tensor, z: Tensor) -> Tensor:
    return grad


@op.elementwise(reference=np.imag, kinds="c", result=real_dtype)
def _imag(z: k.Complex) -> k.Scalar:
    return z.imag


@_imag.function
def imag(x: ArrayLike, /) -> Tensor:
    """Return the imaginary part of each element, which is 0 for a real tensor."""
    x = as_tensor(x)
    return _imag.apply(x) if kind(x.dtype) == "c" else zeros_like(x)


@_imag.gradient
def _imag_vjp(grad: Tensor, z: Tensor) -> Tensor:
    return grad * -1j


@op.elementwise(reference=np.conj, kinds="c")
def _conj(z: k.Complex) -> k.Scalar:
    return k.Complex(z.real, -z.imag)


@_conj.function
def conj(x: ArrayLike, /) -> Tensor:
    """Return the complex conjugate of each element. A real tensor is returned unchanged."""
    x = as_tensor(x)
    return _conj.apply(x) if kind(x.dtype) == "c" else alias(x)


@_conj.gradient
def _conj_vjp(grad: Tensor, z: Tensor) -> Tensor:
    return conj(grad)
