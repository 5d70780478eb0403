"""Random numbers that are reproducible across backends.

One seed gives the same bits on every backend. Each engine keeps its generator's state on the
device, so every replay of a `jit` function draws new numbers.
"""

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
from polytape._ops.arguments import as_integer, as_integers, unwrap_scalar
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

Seed = int | Tensor | None


def manual_seed(seed: int) -> None:
    """Seed the random number generator of every engine, including those that open later.

    Raises:
        RecordingError: It is called inside a `jit` function.

    Example:
        >>> pt.manual_seed(0)
        >>> first = pt.random.uniform(3).tolist()
        >>> pt.manual_seed(0)
        >>> pt.random.uniform(3).tolist() == first
        True
    """
    if context.recording.get() is not None:
        raise RecordingError("manual_seed would not be replayed: call it outside the jit function")
    ops.reseed(unwrap_scalar(seed))


def get_rng_state(device: Engine | None = None) -> np.ndarray:
    """Return the generator state of an engine, by default the current one, as three uint32s."""
    return np.array([word.numpy() for word in ops.engine_rng_state(device or current_engine())])


def set_rng_state(new_state: ArrayLike, device: Engine | None = None) -> None:
    """Restore a state from `get_rng_state`, which may have come from another engine."""
    words = as_array_like(new_state, uint32)
    if (words.shape, words.dtype) != ((3,), uint32):
        raise DTypeError(f"a random state is uint32[3], not {Spec(words.shape, words.dtype)}")
    for tensor, word in zip(ops.engine_rng_state(device or current_engine()), words, strict=True):
        tensor.assign(word)


def stream(number: int) -> AbstractContextManager[None]:
    """Return a context in which random numbers come from an independent stream.

    The same generator state gives different numbers in each stream. Use it to give parallel workers
    different numbers from one seed.

    Args:
        number: The stream, from 0 to `2**32 - 1`. Code outside any such block uses stream 0.
    """
    number = as_integer(number, "stream: the number")
    if not 0 <= number < 2**32:
        raise ArgumentError(f"stream: the number must be from 0 to 2**32 - 1, but is {number}")
    return context.setting(context.random_stream, number)


def _rng_state(seed: Seed) -> Sequence[ArrayLike]:
    """Return the engine's next RNG state or, given a seed, the state that `manual_seed` sets."""
    if seed is None:
        return ops.next_rng_state()
    if not isinstance(seed, Tensor):
        return *seed_words(unwrap_scalar(seed)), np.uint32(0)
    if seed.ndim or kind(seed.dtype) not in "ui":
        raise DTypeError(f"a seed must be one integer, not {seed.spec}")
    wide = seed.astype(widened(seed.dtype))
    return wide.astype(uint32), (wide >> 16 >> 16).astype(uint32), np.uint32(0)


def _parameter(given: Any) -> Any:
    """Convert a distribution's parameter to a form that keeps the result in float32."""
    given = unwrap_scalar(given)
    return given if isinstance(given, Tensor | int | float) else host_array(given, float32)


def _scaled(drawn: Tensor, scale: Any, shift: Any) -> Tensor:
    """Return `drawn * scale + shift`, rounded alike on every device if both are plain numbers."""
    plain = not any(isinstance(x, Tensor | np.ndarray) for x in (scale, shift))
    if not (plain and abs(scale) > 1e-30 * abs(shift)):
        return drawn * scale + shift
    if (scale, shift) == (1, 0):
        return drawn
    return ops.rescale(drawn, offset=float(shift) / float(scale), scale=float(scale))


def uniform(
    shape: int | Sequence[int] = (), low: float = 0.0, high: float = 1.0, *, seed: Seed = None
) -> Tensor:
    """Return float32 numbers that are uniformly distributed from `low` up to `high`.

    Args:
        shape: The shape of the result.
        low: The lower end of the range.
        high: The upper end of the range.
        seed: An integer, or a tensor that holds one. If it is given, the result depends only on it,
            and the engine's generator does not advance.

    Example:
        >>> x = pt.random.uniform((2, 3), -1, 1)
        >>> x.shape, bool((abs(x) <= 1).all())
        ((2, 3), True)
    """
    sizes, low, high = as_integers(shape, "uniform: the shape"), _parameter(low), _parameter(high)
    return _scaled(ops.uniform(*_rng_state(seed), shape=sizes), high - low, low)


def normal(
    shape: int | Sequence[int] = (), mean: float = 0.0, std: float = 1.0, *, seed: Seed = None
) -> Tensor:
    """Return normally distributed float32 numbers.

    Args:
        shape: The shape of the result.
        mean: The mean of the distribution.
        std: Its standard deviation.
        seed: As for `uniform`.
    """
    sizes, mean, std = as_integers(shape, "normal: the shape"), _parameter(mean), _parameter(std)
    if not isinstance(std, Tensor) and not np.all(std >= 0):
        raise ArgumentError(f"normal: std cannot be negative, but is {std}")
    return _scaled(ops.normal(*_rng_state(seed), shape=sizes), std, mean)


def integers(
    shape: int | Sequence[int], low: int, high: int, *, dtype: Any = int32, seed: Seed = None
) -> Tensor:
    """Return uniformly distributed integers from `low` up to, but not including, `high`.

    Args:
        shape: The shape of the result.
        low: The smallest possible value.
        high: One more than the largest possible value. `high - low` must be below `2**63`.
        dtype: An integer dtype that holds the whole range.
        seed: As for `uniform`.
    """
    sizes, dtype = as_integers(shape, "integers: the shape"), as_dtype(dtype)
    low, high = as_integer(low, "integers: low"), as_integer(high, "integers: high")
    if kind(dtype) not in "ui":
        raise DTypeError(f"integers: the dtype must be an integer dtype, not {dtype}")
    bounds = np.iinfo(dtype)
    if low < bounds.min or high > bounds.max + 1 or not 0 < high - low < 2**63:
        raise ArgumentError(
            f"integers: from {low} up to {high} is not a range of 1 to 2**63 - 1 numbers of {dtype}"
        )
    unsigned = named(f"u{widened(dtype).itemsize}")
    offsets = ops.integers(*_rng_state(seed), shape=sizes, span=high - low).astype(unsigned)
    return (offsets + low % 2 ** (8 * unsigned.itemsize)).astype(dtype)
