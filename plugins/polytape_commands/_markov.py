"""Ops that count, normalize and look up the transitions of a Markov chain.

A transition table has one row for each history. The row number is the history read as a number in
base `num_states`, with the oldest state as the most significant digit.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any, Literal

import numpy as np

import polytape as pt
from polytape import Tensor, op
from polytape.op import Sample, Spec

_MAX_CELLS = 2**31 - 2


def table_shape(order: int, num_states: int) -> tuple[int, int]:
    if any(not isinstance(x, int) or isinstance(x, bool) for x in (order, num_states)):
        raise pt.DTypeError(f"the order {order!r} and num_states {num_states!r} must be integers")
    if not 0 <= order <= 30 or num_states < 1 or num_states ** (order + 1) > _MAX_CELLS:
        raise pt.ShapeError(
            f"order {order} with {num_states} states does not give a table of 1 to {_MAX_CELLS} "
            "cells"
        )
    return num_states**order, num_states


def _encode(digits: list[Tensor], states: int, shape: tuple[int, ...]) -> Tensor:
    """Read states as the digits of one number. The result is out of range if any is invalid."""
    number, valid = pt.zeros(shape, dtype=pt.int32), pt.ones(shape, dtype=pt.bool)
    for digit in digits:
        wide = digit.astype(pt.float64 if digit.dtype == pt.float64 else pt.float32)
        valid = valid & (wide > -1) & (wide < states)
        number = number * states + pt.where(valid, digit.astype(pt.int32), 0)
    return pt.where(valid, number, states ** len(digits))


def _valid_states(x: np.ndarray, count: int) -> tuple[Any, tuple[np.ndarray, ...]]:
    """For the references: return a mask of the rows with valid states, and those as an index."""
    found = x.astype(float)
    valid = ((found > -1) & (found < count)).all(-1)
    return valid, tuple(found[valid].astype(int).T)


def _sample_states(rng: np.random.Generator, shape: tuple[int, ...], dtype: Any) -> np.ndarray:
    return rng.uniform(0 if dtype.kind == "u" else -1.3, 3.3, shape).astype(dtype)


def _infer_count(sequence: Spec, *, order: int, num_states: int) -> Spec:
    op.check_kinds("uif", sequence)
    if len(sequence.shape) != 1:
        raise pt.ShapeError(f"the sequence must be a vector, not {sequence.shape}")
    return Spec(table_shape(order, num_states), pt.float32)


def _count_reference(sequence: np.ndarray, *, order: int, num_states: int) -> np.ndarray:
    counts = np.zeros((num_states,) * (order + 1))
    if len(sequence) > order:
        windows = np.lib.stride_tricks.sliding_window_view(sequence, order + 1)
        np.add.at(counts, _valid_states(windows, num_states)[1], 1)
    return counts.reshape(-1, num_states)


def _count_samples(rng: np.random.Generator, dtype: Any) -> Iterator[Sample]:
    for name, length, order in (("pairs", 90, 2), ("short", 1, 1)):
        sequence = _sample_states(rng, (length,), dtype)
        yield Sample(name, (sequence,), {"order": order, "num_states": 3}, exact=True)
    halves = (rng.integers(3, size=12) + 0.5).astype(dtype)
    yield Sample("halves", (halves,), {"order": 1, "num_states": 3}, smooth=True, exact=True)
    yield Sample("special", (op.special_values(dtype),), {"order": 0, "num_states": 3}, exact=True)


@op.composite(rule=_infer_count, reference=_count_reference, samples=_count_samples, kinds="uif")
def _markov_count(sequence: Tensor, *, order: int, num_states: int) -> Tensor:
    windows, cells = max(len(sequence) - order, 0), num_states ** (order + 1)
    digits = [sequence[start : start + windows] for start in range(order + 1)]
    transitions = _encode(digits, num_states, (windows,))
    counts = pt.scatter_add(pt.zeros(cells, dtype=pt.int32), transitions, 1, mode="drop")
    return counts.astype(pt.float32).reshape(-1, num_states)


def _array(given: Any, name: str) -> Any:
    try:
        return given if isinstance(given, Tensor) else np.asarray(given)
    except ValueError as error:
        raise pt.ShapeError(f"{name}: {given!r:.60} is not an array: {error}") from None


def _check_states(states: Any, count: int, name: str, mode: str, lenient_mode: str) -> None:
    """Raise IndexingError for a state out of range, unless `mode` is `lenient_mode`."""
    if mode not in ("raise", lenient_mode):
        raise pt.ArgumentError(f"{name}: mode must be 'raise' or {lenient_mode!r}, not {mode!r}")
    if mode == lenient_mode:
        return
    # A dummy lookup makes the device report the error at the next read.
    given = _array(states, name)
    if isinstance(given, Tensor):
        wide = given.detach().astype(pt.float64 if given.dtype == pt.float64 else pt.float32)
        rows = pt.where((wide > -1) & (wide < count), 0, count)
        pt.take(np.zeros(count, np.bool_), rows)
    elif given.dtype.kind in "uif":
        invalid = given[~((given > -1) & (given < count))]
        if invalid.size:
            raise pt.IndexingError(f"{name}: {invalid[0]} is not one of {count} states")


@_markov_count.function
def markov_count(
    sequence: Any, order: int, num_states: int, *, mode: Literal["raise", "drop"] = "raise"
) -> Tensor:
    """Count how often each history of `order` states is followed by each state.

    Args:
        sequence: A vector of states from 0 to `num_states - 1`.
        order: The number of states in a history.
        num_states: The number of distinct states.
        mode: What to do with a state out of range. `"raise"` raises an `IndexingError`, for a
            tensor at the next read. `"drop"` skips the windows that contain it, as MARKOV_COUNT
            does.

    Returns:
        A float32 table of shape `(num_states**order, num_states)`. A history's row is the history
        read as a number in base `num_states`, with the oldest state as the most significant digit.

    Example:
        >>> from polytape_commands import markov_count
        >>> markov_count([0, 1, 0, 1, 1], order=1, num_states=2).tolist()
        [[0.0, 2.0], [1.0, 1.0]]
    """
    order, num_states = (int(n) if isinstance(n, np.integer) else n for n in (order, num_states))
    table_shape(order, num_states)
    _check_states(sequence, num_states, "markov_count", mode, "drop")
    return _markov_count.apply(sequence, order=order, num_states=num_states)


@_markov_count.gradient
def _(grad: Tensor, sequence: Tensor, **attrs: int) -> Tensor:
    return pt.zeros_like(sequence)


def _infer_normalize(counts: Spec) -> Spec:
    if len(counts.shape) != 2 or not counts.shape[1]:
        raise pt.ShapeError(f"the counts must be (histories, states), not {counts.shape}")
    return Spec(counts.shape, op.check_kinds("f", counts))


def _normalize_reference(counts: np.ndarray) -> np.ndarray:
    totals = counts.astype(float).sum(1, keepdims=True)
    return np.where(totals == 0, 1 / counts.shape[1], counts.astype(float) / totals)


def _normalize_samples(rng: np.random.Generator, dtype: Any) -> Iterator[Sample]:
    counts = rng.integers(1, 9, (7, 5)).astype(dtype)
    yield Sample("seen", (counts,), terms=5, smooth=True)
    yield Sample("special", (np.array([[0, 0, 0], [0, 3, 0], [1, np.nan, 0]], dtype),), terms=3)


@op.composite(rule=_infer_normalize, reference=_normalize_reference, samples=_normalize_samples)
def _markov_normalize(counts: Tensor) -> Tensor:
    wide = counts.astype(pt.result_type(counts.dtype, pt.float32))
    totals = wide.sum(1, keepdims=True)
    probabilities = wide / pt.where(totals == 0, 1, totals)
    return pt.where(totals == 0, 1 / counts.shape[1], probabilities).astype(counts.dtype)


@_markov_normalize.function
def markov_normalize(counts: Any) -> Tensor:
    """Turn each row of counts into probabilities. A row of zeros becomes uniform.

    Example:
        >>> from polytape_commands import markov_normalize
        >>> markov_normalize([[1, 3], [0, 0]]).tolist()
        [[0.25, 0.75], [0.5, 0.5]]
    """
    counts = pt.asarray(counts)
    is_integer = pt.isdtype(counts.dtype, "integral")
    return _markov_normalize.apply(counts.astype(pt.float32) if is_integer else counts)


def _infer_predict(histories: Spec, probabilities: Spec) -> Spec:
    op.check_kinds("uif", histories)
    if not histories.shape or len(probabilities.shape) != 2:
        raise pt.ShapeError(
            f"takes histories of (..., order) and a matrix, not {histories} and {probabilities}"
        )
    *batch, order = histories.shape
    shape = table_shape(order, probabilities.shape[1])
    if probabilities.shape != shape:
        raise pt.ShapeError(
            f"the order {order} needs a table of {shape}, not {probabilities.shape}"
        )
    return Spec((*batch, shape[1]), op.check_kinds("f", probabilities))


def _predict_reference(histories: np.ndarray, probabilities: np.ndarray) -> np.ndarray:
    (*batch, order), states = histories.shape, probabilities.shape[1]
    table, found = probabilities.reshape((states,) * (order + 1)), np.full((*batch, states), np.nan)
    valid, index = _valid_states(histories, states)
    found[valid] = table[index]
    return found


def _predict_samples(rng: np.random.Generator, dtype: Any) -> Iterator[Sample]:
    table = rng.random((9, 3)).astype(dtype)
    yield Sample("known", (rng.integers(3, size=(2, 5, 2), dtype=np.int32), table), smooth=True)
    yield Sample("special", (_sample_states(rng, (40, 2), dtype), table), exact=True)


@op.composite(rule=_infer_predict, reference=_predict_reference, samples=_predict_samples)
def _markov_predict(histories: Tensor, probabilities: Tensor) -> Tensor:
    digits = list(pt.unstack(histories.detach(), axis=-1))
    rows = _encode(digits, probabilities.shape[1], histories.shape[:-1])
    return pt.take(probabilities, rows, axis=0, mode="fill")


@_markov_predict.function
def markov_predict(
    histories: Any, probabilities: Any, *, mode: Literal["raise", "fill"] = "raise"
) -> Tensor:
    """Look up the distribution of the next state for each history.

    Args:
        histories: States of shape `(..., order)`, oldest first.
        probabilities: A table from `markov_normalize`.
        mode: What to do with a state out of range. `"raise"` raises an `IndexingError`, for a
            tensor at the next read. `"fill"` gives a row of NaN, as MARKOV_PREDICT does.

    Example:
        >>> from polytape_commands import markov_predict
        >>> markov_predict([[1]], np.float32([[0.25, 0.75], [0.5, 0.5]])).tolist()
        [[0.5, 0.5]]
    """
    shape = _array(probabilities, "markov_predict").shape
    if len(shape) == 2:
        _check_states(histories, shape[1], "markov_predict", mode, "fill")
    return _markov_predict.apply(histories, probabilities)


OPS = [_markov_count, _markov_normalize, _markov_predict]
