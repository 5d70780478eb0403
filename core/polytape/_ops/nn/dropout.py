"""Dropout. Its mask is never stored: the gradient draws the same one again."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import numpy as np

from polytape import op
from polytape._base.dtypes import DType, Spec
from polytape._base.errors import ArgumentError, ShapeError
from polytape._ops.arguments import as_float
from polytape._ops.casts import in_float32
from polytape._ops.creation import engine_of, ones
from polytape._ops.logic import where
from polytape._ops.nn.activations import finished
from polytape._ops.nn.windows import with_batch
from polytape._ops.random import check_draw, next_draw, sample_draw, uniform
from polytape._tensor.dispatch import as_tensor
from polytape._tensor.tensor import ArrayLike, Tensor


def as_probability(p: Any, what: str) -> float:
    if not 0 <= (number := as_float(p, what)) <= 1:
        raise ArgumentError(f"{what} is a probability from 0 to 1, not {p!r}")
    return number


def kept_scale(p: float) -> float:
    """What makes up for the dropped elements in the mean."""
    return 1 / (1 - p) if p < 1 else 0.0


def check_probability(p: float) -> None:
    if not (isinstance(p, float) and 0 <= p <= 1):
        raise ShapeError(f"{p!r} is not a probability")


def _rule(x: Spec, *words: Spec, p: float) -> Spec:
    check_draw(words, x.shape)
    check_probability(p)
    return Spec(x.shape, op.check_kinds("f", x))


def _reference(x: np.ndarray, *words: np.ndarray, p: float) -> np.ndarray:
    kept = uniform.reference(*words, shape=x.shape) >= np.float32(p)
    return np.where(kept, x.astype(np.float64) * kept_scale(p), 0)


def _samples(rng: np.random.Generator, dtype: DType) -> Iterator[op.Sample]:
    for shape, p in (((7, 43), 0.3), ((4, 4), 1.0)):
        operands = op.random_array(rng, shape, dtype), *sample_draw(rng)
        yield op.Sample(str(p), operands, {"p": p}, smooth=True)


@op.composite(rule=_rule, reference=_reference, samples=_samples)
@in_float32
def dropout_(x: Tensor, *words: Tensor, p: float) -> Tensor:
    return where(uniform(*words, shape=x.shape) >= p, x * kept_scale(p), 0)


@dropout_.function
def dropout(
    input: ArrayLike, p: float = 0.5, training: bool = True, inplace: bool = False
) -> Tensor:
    """In training, zeroes each element with the probability `p`, and scales up the rest."""
    x, p = as_tensor(input), as_probability(p, "dropout: p")
    if not (training and p):
        return x._alias()
    return finished(input, dropout_.apply(x, *next_draw(x), p=p), inplace)


@dropout_.gradient
def _(grad: Tensor, x: Tensor, *words: Tensor, p: float) -> Any:
    return dropout_.apply(grad, *words, p=p), None, None, None


def _drop_channels(rank: int, input: ArrayLike, p: float, training: bool, inplace: bool) -> Tensor:
    x = as_tensor(input)
    with_batch(x, rank, f"dropout{rank}d")
    channels = ones(x.shape[:-rank] + (1,) * rank, dtype=x.dtype, device=engine_of(x))
    return finished(input, x * dropout(channels, p, training), inplace)


def dropout1d(
    input: ArrayLike, p: float = 0.5, training: bool = True, inplace: bool = False
) -> Tensor:
    """`dropout` of whole channels of (N, C, L)."""
    return _drop_channels(1, input, p, training, inplace)


def dropout2d(
    input: ArrayLike, p: float = 0.5, training: bool = True, inplace: bool = False
) -> Tensor:
    """`dropout` of whole channels of (N, C, H, W)."""
    return _drop_channels(2, input, p, training, inplace)
