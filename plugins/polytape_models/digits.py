"""The handwritten digits that the demo and the examples train on.

This module needs no extra. The data's source and licence are in the package's `data/README.md`.
"""

from __future__ import annotations

import gzip
from collections.abc import Iterator
from importlib.resources import files
from typing import NamedTuple

import numpy as np

__all__ = ["BATCH", "Digits", "batches", "load_digits"]

BATCH = 64


class Digits(NamedTuple):
    """A set of 8 by 8 images with their labels.

    Attributes:
        images: float32 values from 0 to 1, of shape `(count, 64)`.
        labels: int32 digits from 0 to 9.
    """

    images: np.ndarray
    labels: np.ndarray


def load_digits(seed: int) -> tuple[Digits, Digits]:
    """Shuffle the digits with `seed`, and return a training set (80%) and a held-out set (20%).

    Example:
        >>> from polytape_models.digits import load_digits
        >>> train, held_out = load_digits(seed=0)
        >>> train.images.shape, held_out.labels.shape
        ((1438, 64), (359,))
    """
    packed = (files("polytape_models") / "data" / "digits.csv.gz").read_bytes()
    table = np.loadtxt(gzip.decompress(packed).splitlines(), np.int32, delimiter=",")
    table = np.random.default_rng(seed).permutation(table)
    held_out, train = (
        Digits(part[:, :-1].astype(np.float32) / 16, part[:, -1].copy())
        for part in np.split(table, [len(table) // 5])
    )
    return train, held_out


def batches(data: Digits, rng: np.random.Generator) -> Iterator[Digits]:
    """Yield one shuffled epoch in batches of `BATCH` images. A last partial batch is dropped."""
    order = rng.permutation(len(data.labels))
    for start in range(0, len(order) - BATCH + 1, BATCH):
        chosen = order[start : start + BATCH]
        yield Digits(data.images[chosen], data.labels[chosen])
