"""Gradient clipping, computed on the device."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable

from polytape._base.errors import ArgumentError, GradientError
from polytape._ops.arguments import as_float
from polytape._ops.creation import zeros
from polytape._ops.elementwise.arithmetic import clip, minimum
from polytape._ops.elementwise.casts import upcast_half
from polytape._ops.elementwise.comparison import isfinite, where
from polytape._ops.reduce.squares import in_range
from polytape._ops.shape.manipulation import stack
from polytape._tensor.context import no_grad
from polytape._tensor.tensor import Tensor

_EPS = 1e-6  # Added to the norm that divides, as in PyTorch.


def _gradients(parameters: Tensor | Iterable[Tensor]) -> list[tuple[Tensor, Tensor]]:
    given = [parameters] if isinstance(parameters, Tensor) else list(parameters)
    if not given:
        raise ArgumentError("there are no parameters to clip: a generator can be used only once")
    return [(p, grad) for p in dict.fromkeys(given) if (grad := p.grad) is not None]


def _check_limit(limit: float | Tensor, what: str) -> float | Tensor:
    if isinstance(limit, Tensor):
        return limit
    limit = as_float(limit, what)
    if not limit >= 0:  # This also rejects NaN.
        raise ArgumentError(f"{what} cannot be negative, but is {limit}")
    return limit


def _norm(magnitudes: list[Tensor], order: float) -> Tensor:
    def total(power: Callable[[Tensor], Tensor]) -> Tensor:
        return stack([power(x).sum() for x in magnitudes]).sum()

    if order == 2:
        dtype = min((x.dtype for x in magnitudes), key=lambda dtype: dtype.itemsize)
        return in_range(total, dtype, _EPS**2).root()
    largest = stack([x.max() for x in magnitudes]).max()
    if order == math.inf:
        return largest
    unit = where(isfinite(largest) & (largest > 0), largest, 1)  # The powers could overflow.
    return total(lambda x: (x / unit) ** order) ** (1 / order) * unit


@no_grad()
def clip_grad_norm_(
    parameters: Tensor | Iterable[Tensor],
    max_norm: float | Tensor,
    norm_type: float | str = 2.0,
    error_if_nonfinite: bool = False,
) -> Tensor:
    """Scale gradients down so that their combined norm is at most `max_norm`.

    Args:
        parameters: The tensors whose `.grad` is clipped.
        max_norm: The largest norm that is left unchanged.
        norm_type: The order of the norm, which is positive or "inf".
        error_if_nonfinite: Raise GradientError if the norm is NaN or infinite. This reads the norm,
            so it cannot be used inside `jit`.

    Returns:
        The norm before clipping.

    Example:
        >>> w = nn.Parameter([0.0, 0.0])
        >>> w.grad = pt.asarray([3.0, 4.0])
        >>> nn.utils.clip_grad_norm_([w], 1.0).item()
        5.0
    """
    max_norm = _check_limit(max_norm, "max_norm")
    order = math.inf if norm_type == "inf" else as_float(norm_type, "norm_type")
    if not order > 0:
        raise ArgumentError(f"norm_type must be positive, not {norm_type}")
    found = _gradients(parameters)
    magnitudes = [abs(upcast_half(grad)) for _, grad in found if grad.size]
    if not magnitudes:
        return zeros(())
    norm = _norm(magnitudes, order)
    if error_if_nonfinite and not isfinite(norm):
        raise GradientError(f"the gradients' norm is {norm.item()}, so they cannot be clipped")
    factor = minimum(max_norm / (norm + _EPS), 1)
    for parameter, grad in found:
        parameter.grad = (grad * factor).astype(grad.dtype)
    return norm


@no_grad()
def clip_grad_value_(parameters: Tensor | Iterable[Tensor], clip_value: float | Tensor) -> None:
    """Clamp each element of the parameters' gradients to ±`clip_value`."""
    clip_value = _check_limit(clip_value, "clip_value")
    for parameter, grad in _gradients(parameters):
        parameter.grad = clip(grad, -clip_value, clip_value).astype(grad.dtype)
