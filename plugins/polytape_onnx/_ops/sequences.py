"""Sequence ops. A sequence is a Python list of values, and exists only while recording."""

from __future__ import annotations

import numpy as np

import polytape as pt
from polytape import Tensor
from polytape.op import Spec
from polytape_onnx._limits import check_unroll
from polytape_onnx._ops.common import normalize_axis
from polytape_onnx._ops.shapes import split_axis
from polytape_onnx._registry import converts
from polytape_onnx._values import Value


@converts("SequenceEmpty")
def sequence_empty(*, dtype: np.dtype | None = None) -> list[Value]:
    return []


@converts("SequenceConstruct")
def sequence_construct(*xs: Value) -> list[Value]:
    return list(xs)


@converts("SequenceInsert")
def sequence_insert(sequence: list[Value], x: Value, position: int | None = None) -> list[Value]:
    at = (
        len(sequence)
        if position in (None, len(sequence))
        else _normalize_position(sequence, position or 0)
    )
    return [*sequence[:at], x, *sequence[at:]]


@converts("SequenceErase")
def sequence_erase(sequence: list[Value], position: int | None = None) -> list[Value]:
    at = _normalize_position(sequence, -1 if position is None else position)
    return [*sequence[:at], *sequence[at + 1 :]]


@converts("SequenceAt")
def sequence_at(sequence: list[Value], position: int) -> Value:
    return sequence[_normalize_position(sequence, position)]


@converts("SequenceLength")
def sequence_length(sequence: list[Spec]) -> np.ndarray:
    return np.array(len(sequence), np.int64)


@converts("SplitToSequence")
def split_to_sequence(
    x: Tensor, split: np.ndarray | None = None, *, axis: int = 0, keepdims: int = 1
) -> list[Tensor]:
    axis = normalize_axis(axis, x.ndim)
    size, chunk_size = x.shape[axis], 1 if split is None or split.ndim else split.item()
    count = split.size if split is not None and split.ndim else len(range(0, size, chunk_size))
    check_unroll(count, "pieces")
    if split is None and not keepdims:
        return list(pt.unstack(x, axis=axis))
    if split is not None and split.ndim:
        return split_axis(x, axis, tuple(split.tolist()))
    return split_axis(
        x, axis, tuple(min(chunk_size, size - start) for start in range(0, size, chunk_size))
    )


@converts("ConcatFromSequence")
def concat_from_sequence(sequence: list[Tensor], *, axis: int, new_axis: int = 0) -> Tensor:
    return (pt.stack if new_axis else pt.concat)(sequence, axis=axis)


def _normalize_position(sequence: list[Value], position: int) -> int:
    if not -len(sequence) <= position < len(sequence):
        raise pt.IndexingError(f"a sequence of {len(sequence)} has no position {position}")
    return position % len(sequence)
