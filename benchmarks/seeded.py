"""Draws the random arrays and weights that the inputs are made of."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.random import Generator

_PERIOD = 131071  # A prime above any number of rows, so that no two rows of a weight are equal.


def normal(rng: Generator, *shape: int) -> np.ndarray:
    return rng.standard_normal(shape, np.float32)


def periodic(rng: Generator, shape: tuple[int, ...], dtype: Any, scale: float = 1) -> np.ndarray:
    """Repeat a block of normal values. Drawing each of a billion would take half a minute."""
    size = math.prod(shape)
    block = (normal(rng, min(size, _PERIOD)) * np.float32(scale)).astype(dtype)
    return np.resize(block, shape)


def padding_mask(rng: Generator, batch: int, length: int) -> np.ndarray:
    """Return True for the tokens of sequences that fill from half to all of `length`."""
    lengths = rng.permutation(np.linspace(length // 2, length, batch).astype(int))
    return np.arange(length) < lengths[:, None]


def weights(
    rng: Generator, shapes: Mapping[str, tuple[int, ...]], dtype: Any
) -> dict[str, np.ndarray]:
    """Return weights that keep activations near 1, for the keys of a state dict that are arrays.

    No bias is 0 and no gain is 1, so that leaving one out changes the result.
    """

    def draw(key: str, shape: tuple[int, ...]) -> np.ndarray:
        if len(shape) > 1:
            return periodic(rng, shape, dtype, 1 / math.sqrt(math.prod(shape[1:])))
        mean = 1 if key.endswith(("weight", "running_var")) else 0
        return (0.1 * normal(rng, *shape) + mean).astype(dtype)

    return {key: draw(key, tuple(shape)) for key, shape in shapes.items() if shape}
