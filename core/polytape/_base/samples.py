"""Generators of test data for the conformance samples of ops."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

import numpy as np

from polytape._base.dtypes import DType, Shape, kind
from polytape._base.op import Sample, Samples


def random_array(rng: np.random.Generator, shape: Shape, dtype: DType) -> np.ndarray:
    """Return random sample data: normal floats, small integers or evenly distributed bools."""
    if kind(dtype) == "c":
        return np.asarray(rng.standard_normal(shape) + 1j * rng.standard_normal(shape), dtype)
    if kind(dtype) == "f":
        return np.asarray(rng.standard_normal(shape), dtype)
    low, high = {"b": (0, 2), "u": (0, 10), "i": (-9, 10)}[kind(dtype)]
    return np.asarray(rng.integers(low, high, shape), dtype)


def special_values(dtype: DType) -> np.ndarray:
    """Return a vector of the edge cases of a dtype.

    For integers these are the ends of the range and the shift counts around the bit width. For
    floats they are zeros of both signs, rounding ties, very large and very small numbers,
    infinities and NaN. Complex values lie both on the axes, where the branch cuts are, and off
    them, and none is infinite.
    """
    if kind(dtype) == "b":
        return np.array([False, True])
    if kind(dtype) in "ui":
        low, high = np.iinfo(dtype).min, np.iinfo(dtype).max
        middle = [0, 1, 2, 7, 8 * dtype.itemsize - 1, 8 * dtype.itemsize, high // 2]
        return np.array([low, low + 1, max(low, -3), max(low, -1), *middle, high - 1, high], dtype)
    if kind(dtype) == "c":
        axes = [complex(x, y) for x in (0.5, 1, 2, 60) for y in (0.0, -0.0)]
        axes += [complex(z.imag, z.real) for z in axes[::2]]
        others = [0j, 1e-10 + 1e-10j, 0.6 + 0.8j, 3 - 1e10j, 1e-25 - 3e-25j, 1e25 + 3e25j]
        return np.array([*axes, *others, *(-z for z in (*axes, *others)), np.nan], dtype)
    sizes = np.array([0, 1e-30, 1e-10, 0.5, 1, 1.5, 2, 2.5, 3, 12, 100, 1e10, 1e30, np.inf])
    with np.errstate(over="ignore"):
        return np.array([*sizes, *-sizes, np.nan]).astype(dtype)


def elementwise_samples(
    arity: int = 1, *, within: tuple[float, float] | None = None, **attrs: Any
) -> Samples:
    """Return the default sample generator of an elementwise op.

    It covers odd sizes, broadcasting, empty tensors, special values and a wide range of magnitudes.

    Args:
        arity: The number of operands.
        within: The range of the ordinary floats, for an op that is not smooth everywhere. By
            default they are normally distributed.
        **attrs: The op's attributes, which every sample gets.
    """

    def samples(rng: np.random.Generator, dtype: DType) -> Iterator[Sample]:
        def one(shape: Shape) -> np.ndarray:
            if within is None or kind(dtype) != "f":
                return random_array(rng, shape, dtype)
            return rng.uniform(*within, shape).astype(dtype)

        def ordinary(*shapes: Shape) -> tuple[np.ndarray, ...]:
            return tuple(one(shapes[i % len(shapes)]) for i in range(arity))

        yield Sample("odd", ordinary((7, 43)), attrs, smooth=True)
        yield Sample("broadcast", ordinary((3, 1, 8), (5, 1)), attrs, smooth=True)
        yield Sample("empty", ordinary((0, 3)), attrs)
        grids = np.meshgrid(*[special_values(dtype)] * min(arity, 2))
        special = [np.roll(grids[i % len(grids)], i // 2 * 5) for i in range(arity)]
        yield Sample("special", tuple(special), attrs)
        if kind(dtype) in "fc":
            scales = 10 ** rng.uniform(-8, 2 if kind(dtype) == "f" else 1, (arity, 1024))
            wide = random_array(
                rng, scales.shape, np.dtype(complex if dtype.kind == "c" else float)
            )
            yield Sample("wide", tuple((wide * scales).astype(dtype)), attrs)
        elif kind(dtype) != "b":
            low, high = np.iinfo(dtype).min, np.iinfo(dtype).max
            wide = rng.integers(low, high, (arity, 1024), dtype, endpoint=True)
            shifts = rng.integers(8 * dtype.itemsize, size=wide.shape).astype(dtype)
            yield Sample("wide", tuple(wide >> shifts), attrs)

    return samples


def with_scale(samples: Samples, scale: Callable[..., Any]) -> Samples:
    """Set the `scale` of each sample to a function of its operands, evaluated in 64 bits."""

    def scaled(rng: np.random.Generator, dtype: DType) -> Iterator[Sample]:
        for sample in samples(rng, dtype):
            wide = [x.astype(complex if x.dtype.kind == "c" else float) for x in sample.operands]
            size = np.abs(scale(*wide, **sample.attrs))
            yield replace(sample, terms=max(sample.terms, 1), scale=size)

    return scaled
