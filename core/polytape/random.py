"""Random numbers: one seed gives the same bits on every backend, and fresh ones at each replay."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import AbstractContextManager
from typing import Any

import numpy as np

from polytape._base.dtypes import (
    Spec,
    as_array_like,
    as_dtype,
    float32,
    int32,
    kind,
    named,
    uint32,
    widened,
)
from polytape._base.errors import ArgumentError, DTypeError, RecordingError
from polytape._engine.engine import Engine, current_engine
from polytape._engine.named import seed_words
from polytape._ops import random as ops
from polytape._ops.arguments import as_integer, as_integers, unboxed
from polytape._tensor import context
from polytape._tensor.dispatch import host_array
from polytape._tensor.tensor import ArrayLike, Tensor

__all__ = [
    "get_rng_state",
    "integers",
    "manual_seed",
    "normal",
    "set_rng_state",
    "stream",
    "uniform",
]

Seed = int | Tensor | None  # With one, the numbers depend on it alone, and no state moves on.


def manual_seed(seed: int) -> None:
    """Restart the random numbers of every engine, open now or later, from a seed."""
    if context.recording.get() is not None:
        raise RecordingError("manual_seed would not be replayed: call it outside the jit function")
    ops.restart(unboxed(seed))


def get_rng_state(device: Engine | None = None) -> np.ndarray:
    """The three uint32 words that decide the next numbers of an engine, by default the current."""
    return np.array([word.numpy() for word in ops.state_of(device or current_engine())])


def set_rng_state(new_state: ArrayLike, device: Engine | None = None) -> None:
    """Go on from where `get_rng_state` was called, on that or any other engine."""
    words = as_array_like(new_state, uint32)
    if (words.shape, words.dtype) != ((3,), uint32):
        raise DTypeError(f"a random state is uint32[3], not {Spec(words.shape, words.dtype)}")
    for tensor, word in zip(ops.state_of(device or current_engine()), words, strict=True):
        tensor.assign(word)


def stream(number: int) -> AbstractContextManager[None]:
    """Within this block, the same state gives other numbers for each `number`. Outside it is 0."""
    if not 0 <= (number := as_integer(number, "stream: the number")) < 2**32:
        raise ArgumentError(f"stream: the number must be from 0 to 2**32 - 1, and is {number}")
    return context.setting(context.random_stream, number)


def _draw(seed: Seed) -> Sequence[ArrayLike]:
    """The engine's next draw, or the first that follows `manual_seed(seed)`."""
    if seed is None:
        return ops.next_draw()
    if not isinstance(seed, Tensor):
        return *seed_words(unboxed(seed)), np.uint32(0)
    if seed.ndim or kind(seed.dtype) not in "ui":
        raise DTypeError(f"a seed is one integer, not {seed.spec}")
    wide = seed.astype(widened(seed.dtype))
    return wide.astype(uint32), (wide >> 16 >> 16).astype(uint32), np.uint32(0)


def _parameter(given: Any) -> Any:
    """A tensor, a Python number, or an array that keeps the result in float32."""
    given = unboxed(given)
    return given if isinstance(given, Tensor | int | float) else host_array(given, float32)


def _scaled(drawn: Tensor, scale: Any, shift: Any) -> Tensor:
    plain = not any(isinstance(x, Tensor | np.ndarray) for x in (scale, shift))
    if not (plain and abs(scale) > 1e-30 * abs(shift)):
        return drawn * scale + shift
    if (scale, shift) == (1, 0):
        return drawn
    return ops.rescale(drawn, offset=float(shift) / float(scale), scale=float(scale))


def uniform(
    shape: int | Sequence[int] = (), low: float = 0.0, high: float = 1.0, *, seed: Seed = None
) -> Tensor:
    """float32 numbers spread evenly from `low` up to `high`."""
    sizes, low, high = as_integers(shape, "uniform: the shape"), _parameter(low), _parameter(high)
    return _scaled(ops.uniform(*_draw(seed), shape=sizes), high - low, low)


def normal(
    shape: int | Sequence[int] = (), mean: float = 0.0, std: float = 1.0, *, seed: Seed = None
) -> Tensor:
    """float32 numbers from a normal distribution."""
    sizes, mean, std = as_integers(shape, "normal: the shape"), _parameter(mean), _parameter(std)
    if not isinstance(std, Tensor) and not np.all(std >= 0):
        raise ArgumentError(f"normal: std cannot be negative, and is {std}")
    return _scaled(ops.normal(*_draw(seed), shape=sizes), std, mean)


def integers(
    shape: int | Sequence[int], low: int, high: int, *, dtype: Any = int32, seed: Seed = None
) -> Tensor:
    """Integers spread evenly from `low` up to, and without, `high`."""
    sizes, dtype = as_integers(shape, "integers: the shape"), as_dtype(dtype)
    low, high = as_integer(low, "integers: low"), as_integer(high, "integers: high")
    if kind(dtype) not in "ui":
        raise DTypeError(f"integers: the dtype must be an integer's, not {dtype}")
    if not np.iinfo(dtype).min <= low < high <= np.iinfo(dtype).max + 1 or high - low >= 2**63:
        raise ArgumentError(
            f"integers: from {low} up to {high} is not a range of 1 to 2**63 - 1 numbers of {dtype}"
        )
    unsigned = named(f"u{widened(dtype).itemsize}")
    offsets = ops.integers(*_draw(seed), shape=sizes, span=high - low).astype(unsigned)
    return (offsets + low % 2 ** (8 * unsigned.itemsize)).astype(dtype)
