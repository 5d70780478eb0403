"""Dropout. The mask is never stored, because the VJP regenerates it from the RNG state."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import numpy as np

from polytape import op
from polytape._base.dtypes import DType, Spec
from polytape._base.errors import ArgumentError, ShapeError
from polytape._ops.arguments import as_float
from polytape._ops.creation import engine_of, ones
from polytape._ops.elementwise.casts import in_float32
from polytape._ops.elementwise.comparison import where
from polytape._ops.nn.activations import assign_if_inplace
from polytape._ops.nn.windows import with_batch
from polytape._ops.random import check_rng_state, next_rng_state, sample_rng_state, uniform
from polytape._tensor.dispatch import as_tensor
from polytape._tensor.tensor import ArrayLike, Tensor, alias


def as_probability(p: Any, what: str) -> float:
    number = as_float(p, what)
    if not 0 <= number <= 1:
        raise ArgumentError(f"{what} must be a probability from 0 to 1, not {p!r}")
    return number


def kept_scale(p: float) -> float:
    """Return the factor for the kept elements that preserves the expected value."""
    return 1 / (1 - p) if p < 1 else 0.0


def check_probability(p: float) -> None:
    if not (isinstance(p, float) and 0 <= p <= 1):
        raise ShapeError(f"{p!r} is not a probability")


def _infer(x: Spec, *rng_state: Spec, p: float) -> Spec:
    check_rng_state(rng_state, x.shape)
    check_probability(p)
    return Spec(x.shape, op.check_kinds("f", x))


def _reference(x: np.ndarray, *rng_state: np.ndarray, p: float) -> np.ndarray:
    kept = uniform.reference(*rng_state, shape=x.shape) >= np.float32(p)
    return np.where(kept, x.astype(np.float64) * kept_scale(p), 0)


def _samples(rng: np.random.Generator, dtype: DType) -> Iterator[op.Sample]:
    for shape, p in (((7, 43), 0.3), ((4, 4), 1.0)):
        operands = op.random_array(rng, shape, dtype), *sample_rng_state(rng)
        yield op.Sample(str(p), operands, {"p": p}, smooth=True)


@op.composite(rule=_infer, reference=_reference, samples=_samples)
@in_float32
def dropout_(x: Tensor, *rng_state: Tensor, p: float) -> Tensor:
    return where(uniform(*rng_state, shape=x.shape) >= p, x * kept_scale(p), 0)


@dropout_.function
def dropout(
    input: ArrayLike, p: float = 0.5, training: bool = True, inplace: bool = False
) -> Tensor:
    """Zero each element with probability `p`, and scale the others by `1 / (1 - p)`.

    Args:
        input: A floating-point tensor.
        p: The probability of zeroing an element.
        training: With False, the input is returned unchanged.
        inplace: Also assign the result to `input`.
    """
    x, p = as_tensor(input), as_probability(p, "dropout: p")
    if not (training and p):
        return alias(x)
    return assign_if_inplace(input, dropout_.apply(x, *next_rng_state(x), p=p), inplace)


@dropout_.gradient
def _dropout_vjp(grad: Tensor, x: Tensor, *rng_state: Tensor, p: float) -> Any:
    return dropout_.apply(grad, *rng_state, p=p), None, None, None


def _drop_channels(rank: int, input: ArrayLike, p: float, training: bool, inplace: bool) -> Tensor:
    x = as_tensor(input)
    with_batch(x, rank, f"dropout{rank}d")
    channels = ones(x.shape[:-rank] + (1,) * rank, dtype=x.dtype, device=engine_of(x))
    return assign_if_inplace(input, x * dropout(channels, p, training), inplace)


def dropout1d(
    input: ArrayLike, p: float = 0.5, training: bool = True, inplace: bool = False
) -> Tensor:
    """Apply `dropout` to whole channels of an `(N, C, L)` or `(C, L)` tensor."""
    return _drop_channels(1, input, p, training, inplace)


def dropout2d(
    input: ArrayLike, p: float = 0.5, training: bool = True, inplace: bool = False
) -> Tensor:
    """Apply `dropout` to whole channels of an `(N, C, H, W)` or `(C, H, W)` tensor."""
    return _drop_channels(2, input, p, training, inplace)
