"""Gradient clipping, all on the device."""

from __future__ import annotations

import math
from collections.abc import Iterable

from polytape._base.errors import ArgumentError, GradientError
from polytape._ops.arguments import as_float
from polytape._ops.arithmetic import clip, minimum
from polytape._ops.casts import widened
from polytape._ops.creation import zeros
from polytape._ops.elementary import sqrt
from polytape._ops.joining import stack
from polytape._ops.logic import isfinite
from polytape._tensor.context import no_grad
from polytape._tensor.tensor import Tensor


def _gradients(parameters: Tensor | Iterable[Tensor]) -> list[tuple[Tensor, Tensor]]:
    given = [parameters] if isinstance(parameters, Tensor) else list(parameters)
    if not given:
        raise ArgumentError("there are no parameters to clip: a generator can be used only once")
    return [(p, grad) for p in dict.fromkeys(given) if (grad := p.grad) is not None]


def _limit(limit: float | Tensor, what: str) -> float | Tensor:
    if not isinstance(limit, Tensor) and not (limit := as_float(limit, what)) >= 0:
        raise ArgumentError(f"{what} cannot be negative, and is {limit}")
    return limit


@no_grad()
def clip_grad_norm_(
    parameters: Tensor | Iterable[Tensor],
    max_norm: float | Tensor,
    norm_type: float | str = 2.0,
    error_if_nonfinite: bool = False,
) -> Tensor:
    """Scale the gradients down to this norm of them all, and return the norm that they had."""
    max_norm = _limit(max_norm, "max_norm")
    order = math.inf if norm_type == "inf" else as_float(norm_type, "norm_type")
    if not order > 0:
        raise ArgumentError(f"norm_type must be positive, and is {norm_type}")
    found = _gradients(parameters)
    if not (sizes := [abs(widened(grad)) for _, grad in found if grad.size]):
        return zeros(())
    if order == math.inf:
        norm = stack([size.max() for size in sizes]).max()
    else:
        total = stack([(size**order).sum() for size in sizes]).sum()
        norm = sqrt(total) if order == 2 else total ** (1 / order)
    if error_if_nonfinite and not isfinite(norm):
        raise GradientError(f"the gradients' norm is {norm.item()}, so they cannot be clipped")
    factor = minimum(max_norm / (norm + 1e-6), 1)
    for parameter, grad in found:
        parameter.grad = (grad * factor).astype(grad.dtype)
    return norm


@no_grad()
def clip_grad_value_(parameters: Tensor | Iterable[Tensor], clip_value: float | Tensor) -> None:
    """Hold each element of the gradients within plus or minus a value."""
    clip_value = _limit(clip_value, "clip_value")
    for parameter, grad in _gradients(parameters):
        parameter.grad = clip(grad, -clip_value, clip_value).astype(grad.dtype)
