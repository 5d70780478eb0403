"""Sequences, which exist only while recording, as lists of values."""

from __future__ import annotations

import numpy as np

import polytape as pt
from polytape import Tensor
from polytape.op import Spec
from polytape_onnx._limits import check_parts
from polytape_onnx._ops.conventions import axis_of
from polytape_onnx._ops.shapes import pieces
from polytape_onnx._table import converts
from polytape_onnx._values import Value


@converts("SequenceEmpty")
def sequence_empty(*, dtype: np.dtype | None = None) -> list[Value]:
    return []


@converts("SequenceConstruct")
def sequence_construct(*xs: Value) -> list[Value]:
    return list(xs)


@converts("SequenceInsert")
def sequence_insert(sequence: list[Value], x: Value, position: int | None = None) -> list[Value]:
    at = len(sequence) if position in (None, len(sequence)) else _place(sequence, position or 0)
    return [*sequence[:at], x, *sequence[at:]]


@converts("SequenceErase")
def sequence_erase(sequence: list[Value], position: int | None = None) -> list[Value]:
    at = _place(sequence, -1 if position is None else position)
    return [*sequence[:at], *sequence[at + 1 :]]


@converts("SequenceAt")
def sequence_at(sequence: list[Value], position: int) -> Value:
    return sequence[_place(sequence, position)]


@converts("SequenceLength")
def sequence_length(sequence: list[Spec]) -> np.ndarray:
    return np.array(len(sequence), np.int64)


@converts("SplitToSequence")
def split_to_sequence(
    x: Tensor, split: np.ndarray | None = None, *, axis: int = 0, keepdims: int = 1
) -> list[Tensor]:
    axis = axis_of(axis, x.ndim)
    size, each = x.shape[axis], 1 if split is None or split.ndim else split.item()
    count = split.size if split is not None and split.ndim else len(range(0, size, each))
    check_parts(count, "pieces")
    if split is None and not keepdims:
        return list(pt.unstack(x, axis=axis))
    if split is not None and split.ndim:
        return pieces(x, axis, tuple(split.tolist()))
    return pieces(x, axis, tuple(min(each, size - start) for start in range(0, size, each)))


@converts("ConcatFromSequence")
def concat_from_sequence(sequence: list[Tensor], *, axis: int, new_axis: int = 0) -> Tensor:
    return (pt.stack if new_axis else pt.concat)(sequence, axis=axis)


def _place(sequence: list[Value], position: int) -> int:
    if not -len(sequence) <= position < len(sequence):
        raise pt.IndexingError(f"a sequence of {len(sequence)} has no position {position}")
    return position % len(sequence)
