"""Split-KV (flash-decoding) as a graph rewrite, so that its merge can be fused like any other op.

    y = attention(q, k, v)    ->    o, statistics = attention_sums(q, k, v, span=256)
                                    y = elementwise ops that merge the splits

The GEMV that reads `y` then runs the merge in its prologue, which saves a launch.
"""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Iterator
from typing import Any

import numpy as np

from polytape import op
from polytape._base.dtypes import MAX_RANK, DType, Spec, float32, widened
from polytape._base.errors import ShapeError
from polytape._base.op import Template
from polytape._base.symbolic.sizes import hint, is_static
from polytape._device_spec import DeviceSpec
from polytape._ops.elementwise.arithmetic import maximum
from polytape._ops.elementwise.comparison import where
from polytape._ops.elementwise.transcendental import exp
from polytape._ops.nn.attention import (
    attention_candidates,
    attention_reads,
    attention_reference,
    gqa_group_size,
    infer_attention,
    mask_reference,
)
from polytape._ops.shape.views import broadcast_to
from polytape._templates.attention.decode import MAX_QUERIES, kv_span
from polytape._templates.attention.problem import safe_max_weight
from polytape._templates.candidate import ceil_div
from polytape._tensor.tensor import Tensor

_MAX_SPLITS = 8  # The merge is unrolled, and each workgroup of its consumer repeats it.
_PLAIN: dict[str, Any] = {"causal": False, "dropout": 0.0}


def _rule(
    *operands: Spec, scale: float, span: int | None = None, max_weight: float = 1.0
) -> list[Spec]:
    shape, dtype = infer_attention(*operands, scale=scale, **_PLAIN)
    if not shape[-1]:
        raise ShapeError("the values have no features")
    if type(max_weight) is not float or not 0 < max_weight <= 1:
        raise ShapeError(f"max_weight must be a float above 0 and up to 1, but is {max_weight!r}")
    if span is not None:
        keys = operands[1].shape[-2]
        if type(span) is not int or not 0 < span <= keys:
            raise ShapeError(f"the span must be an integer from 1 to {keys}, but is {span!r}")
        shape = (ceil_div(keys, span), *shape)
    return [Spec(shape, widened(dtype)), Spec((*shape[:-1], 2), widened(dtype))]


def _reference(
    *operands: np.ndarray, scale: float, span: int | None = None, max_weight: float = 1.0
) -> list[np.ndarray]:
    if span is not None:
        q, key, value, *masks = operands
        keys = key.shape[-2]
        masks = [np.broadcast_to(mask, (*mask.shape[:-1], keys)) for mask in masks]
        sums = functools.partial(_reference, scale=scale, max_weight=max_weight)
        splits = [
            sums(q, key[..., own, :], value[..., own, :], *(mask[..., own] for mask in masks))
            for own in (slice(start, start + span) for start in range(0, keys, span))
        ]
        return [np.stack(results) for results in zip(*splits, strict=True)]
    result = attention_reference(*operands, scale=scale, **_PLAIN)
    q, key = (x.astype(np.float64) for x in operands[:2])
    group = gqa_group_size(q.shape, key.shape)
    key = key.repeat(group, -3) if group > 1 else key
    scores = np.broadcast_to(q @ key.mT * scale, (*result.shape[:-1], key.shape[-2]))
    scores = mask_reference(scores, operands[3:])
    row_max = scores.max(-1, keepdims=True)
    weights = np.where(scores != -np.inf, np.exp(scores - row_max) * max_weight, 0)
    denominator = weights.sum(-1, keepdims=True)
    return [result * denominator, np.concatenate([row_max, denominator], -1)]


def _samples(rng: np.random.Generator, dtype: DType) -> Iterator[op.Sample]:
    shapes = (4, 2, 12), (2, 300, 12), (2, 300, 8)
    operands = [op.random_array(rng, shape, dtype) for shape in shapes]
    mask = np.arange(300) < np.array([[0], [170]])
    yield op.Sample("masked", (*operands, mask), {"scale": 0.25}, 312)
    attrs = {"scale": 0.25, "span": 128}
    yield op.Sample("uneven-splits", tuple(operands), attrs, 140)
    yield op.Sample("max-weight", tuple(operands), attrs | {"max_weight": 0.5}, 140)


# Attention before its normalization. With `weights = exp(scores - max) * max_weight`, the first
# result is `weights @ values`. The second holds each query's maximum score and the sum of its
# weights. With `span`, both gain a first axis that has an entry for every `span` keys.
attention_sums = op.Op(
    "attention_sums", _rule, _reference, Template(attention_candidates, attention_reads), _samples
)


def rewrite_as_split_kv(
    limits: DeviceSpec, *operands: Tensor, scale: float, **attrs: Any
) -> Tensor | None:
    """Return the attention by split-KV, or None if it is better left whole."""
    spec = infer_attention(*(x.spec for x in operands), scale=scale, **attrs)
    (*batch, queries, width), (keys, depth) = spec.shape, operands[1].shape[-2:]
    if attrs != _PLAIN or widened(spec.dtype) != float32:
        return None
    if not is_static((queries, keys)) or queries > MAX_QUERIES:
        return None
    span = kv_span(hint(math.prod(batch)) * queries, keys, depth, width, limits, _MAX_SPLITS)
    splits = range(ceil_div(keys, span))
    if not 1 < len(splits) <= _MAX_SPLITS or len(spec.shape) == MAX_RANK:
        return None

    sums, statistics = attention_sums.apply(
        *operands, scale=scale, span=span, max_weight=safe_max_weight(keys)
    )
    maxima, denominators = (broadcast_to(statistics[..., i : i + 1], sums.shape) for i in (0, 1))
    row_max = functools.reduce(maximum, (maxima[i] for i in splits))
    weights = [where(maxima[i] == -math.inf, 0, exp(maxima[i] - row_max)) for i in splits]
    total, denominator = (
        functools.reduce(operator.add, (x[i] * weights[i] for i in splits))
        for x in (sums, denominators)
    )
    return where(denominator == 0, 0, total * (1 / denominator)).astype(spec.dtype)
