"""Attention over a cache in pieces, which plain ops join. A product that reads it can do that."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np

from polytape import op
from polytape._base.dtypes import DType, Spec, float32, widened
from polytape._base.errors import ShapeError
from polytape._base.op import Template
from polytape._device import Limits
from polytape._ops.arithmetic import maximum
from polytape._ops.elementary import exp
from polytape._ops.logic import where
from polytape._ops.nn.attention import attention_, group_of, host_masked
from polytape._ops.shapes import broadcast_to, moveaxis
from polytape._templates.decoding import piece_of
from polytape._tensor.tensor import Tensor

_PIECES = 8
_PLAIN = {"causal": False, "dropout": 0.0}
assert isinstance(attention_.lowering, Template)


def _rule(*operands: Spec, scale: float) -> list[Spec]:
    shape, dtype = attention_.rule(*operands, scale=scale, **_PLAIN)
    if not shape[-1]:
        raise ShapeError("the values have no features")
    return [Spec(shape, widened(dtype)), Spec((*shape[:-1], 2), widened(dtype))]  # type: ignore[arg-type]


def _reference(*operands: np.ndarray, scale: float) -> list[np.ndarray]:
    result = attention_.reference(*operands, scale=scale, **_PLAIN)
    q, key = (x.astype(np.float64) for x in operands[:2])
    key = key.repeat(group, -3) if (group := group_of(q.shape, key.shape)) > 1 else key
    scores = np.broadcast_to(q @ key.mT * scale, (*result.shape[:-1], key.shape[-2]))
    scores = host_masked(scores, operands[3:])
    top = scores.max(-1, keepdims=True)
    total = np.where(scores != -np.inf, np.exp(scores - top), 0).sum(-1, keepdims=True)
    return [result * total, np.concatenate([top, total], -1)]


def _samples(rng: np.random.Generator, dtype: DType) -> Iterator[op.Sample]:
    shapes = (4, 2, 12), (2, 300, 12), (2, 300, 8)
    operands = [op.random_array(rng, shape, dtype) for shape in shapes]
    mask = np.arange(300) < np.array([[0], [170]])
    yield op.Sample("masked", (*operands, mask), {"scale": 0.25}, 312)


# The values' sum by `exp(score - top)`; and for each query `top` and the sum of those weights.
attention_sums = op.Op("attention_sums", _rule, _reference, attention_.lowering, _samples)


def _in_pieces(limits: Limits, *operands: Tensor, scale: float, **attrs: Any) -> Tensor | None:
    q, key, value, *masks = operands
    spec = attention_.infer([x.spec for x in operands], {"scale": scale, **attrs})[0]
    (*batch, queries, width), (keys, depth) = spec.shape, key.shape[-2:]
    piece = piece_of(depth, width, limits)
    count = keys // piece if piece and keys % piece == 0 else 0
    if (
        attrs != _PLAIN
        or not width
        or widened(spec.dtype) != float32
        or not (1 < count <= _PIECES and queries < 4)
        or not 0 < math.prod(batch) * queries * count <= 2 * limits.cores
    ):
        return None

    def split(x: Tensor, axis: int) -> Tensor:
        """With a new first axis for the pieces, before an axis of heads and all others."""
        shape = [*[1] * (max(len(spec.shape), 3) - x.ndim), *x.shape]
        shape[axis : len(shape) + axis + 1] = count, piece
        return moveaxis(x.reshape(shape), axis - 1, 0)

    masks = [split(broadcast_to(mask, (*mask.shape[:-1], keys)), -1) for mask in masks]
    sums, scales = attention_sums.apply(q, split(key, -2), split(value, -2), *masks, scale=scale)
    tops, totals = (broadcast_to(scales[..., i : i + 1], sums.shape) for i in (0, 1))
    top = functools.reduce(maximum, (tops[i] for i in range(count)))
    fades = [where(tops[i] == -math.inf, 0, exp(tops[i] - top)) for i in range(count)]
    found, total = (
        functools.reduce(operator.add, (x[i] * fade for i, fade in enumerate(fades)))
        for x in (sums, totals)
    )
    return where(total == 0, 0, found * (1 / total)).astype(spec.dtype).reshape(spec.shape)


attention_.lowering = replace(attention_.lowering, rewrite=_in_pieces)
