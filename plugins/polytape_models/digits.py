"""The handwritten digits of the demo and the examples. `data/README.md` credits them."""

from __future__ import annotations

import gzip
from collections.abc import Iterator
from importlib.resources import files
from typing import NamedTuple

import numpy as np

__all__ = ["BATCH", "Digits", "batches", "load_digits"]

BATCH = 64


class Digits(NamedTuple):
    """float32 images of (count, 64) from 0 to 1, and their int32 labels from 0 to 9."""

    images: np.ndarray
    labels: np.ndarray


def load_digits(seed: int) -> tuple[Digits, Digits]:
    """Four fifths to train on and one to hold out, after a seeded shuffle."""
    packed = (files("polytape_models") / "data" / "digits.csv.gz").read_bytes()
    table = np.loadtxt(gzip.decompress(packed).splitlines(), np.int32, delimiter=",")
    table = np.random.default_rng(seed).permutation(table)
    held_out, train = (
        Digits(part[:, :-1].astype(np.float32) / 16, part[:, -1].copy())
        for part in np.split(table, [len(table) // 5])
    )
    return train, held_out


def batches(data: Digits, rng: np.random.Generator) -> Iterator[Digits]:
    """One epoch of whole batches, in a fresh order."""
    order = rng.permutation(len(data.labels))
    for start in range(0, len(order) - BATCH + 1, BATCH):
        chosen = order[start : start + BATCH]
        yield Digits(data.images[chosen], data.labels[chosen])
