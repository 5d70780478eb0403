"""The gradient of attention."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from polytape import op
from polytape._base.dtypes import DType, Spec, bool_, is_half
from polytape._base.errors import ShapeError
from polytape._ops.casts import widened
from polytape._ops.elementary import exp
from polytape._ops.logic import where
from polytape._ops.nn.attention import attention_, group_of, split_extras, spread_heads
from polytape._ops.nn.dropout import dropout_
from polytape._ops.nn.softmax import softmax
from polytape._ops.ranges import coordinate
from polytape._ops.shapes import broadcast_to, resized
from polytape._tensor.context import grad_enabled
from polytape._tensor.tensor import Tensor


def _by_scores(
    operands: Sequence[Tensor],
    extras: Sequence[Tensor] = (),
    result: Tensor | None = None,
    *,
    causal: bool,
    scale: float,
    dropout: float = 0.0,
) -> list[Callable[[], Tensor]]:
    """The gradients of the query, keys, values and scores, by a way that stores the scores.

    What is masked may be NaN, and so is selected away.
    """
    (grad, q, keys, v), (masks, words) = map(widened, operands), split_extras(extras, dropout)
    scores = broadcast_to(q @ keys.mT * scale, (*grad.shape[:-1], keys.shape[-2]))
    for mask in masks:
        bias = mask.dtype != bool_
        scores = where(
            mask != -math.inf if bias else mask, scores + mask if bias else scores, -math.inf
        )
    if causal:
        scores = where(
            coordinate(scores.shape, -1) <= coordinate(scores.shape, -2), scores, -math.inf
        )
    seen = scores != -math.inf
    if grad_enabled.get():  # For a second derivative, a row that is all masked must stay finite.
        scores = where(seen.any(-1, keepdims=True), scores, 0)
        weights = where(seen, softmax(scores), 0)
    else:
        powers = where(seen, exp(scores - scores.max(-1, keepdims=True)), 0)
        weights = where(seen, powers / powers.sum(-1, keepdims=True), 0)

    def dropped(x: Tensor) -> Tensor:
        return dropout_.apply(x, *words, p=dropout) if dropout else x

    pulls = where(seen, dropped(grad @ v.mT), 0)
    mean = (weights * pulls if result is None else grad * result).sum(-1, keepdims=True)
    of_scores = where(seen, weights * (pulls - mean), 0)

    def of_query() -> Tensor:
        used = where(seen.any(-2)[..., None], keys, 0) if masks or causal else keys
        return of_scores @ used * scale

    return [
        of_query,
        lambda: of_scores.mT @ q * scale,
        lambda: dropped(weights).mT @ grad,
        lambda: of_scores,
    ]


def _rule(
    grad: Spec, q: Spec, key: Spec, v: Spec, result: Spec, /, *, causal: bool, scale: float
) -> list[Spec]:
    expected = attention_.rule(q, key, v, causal=causal, scale=scale, dropout=0.0)
    if not (grad == result == expected and q.shape[:-2] == key.shape[:-2] == v.shape[:-2]):
        raise ShapeError(f"{grad} and {result} do not come from {q}, {key} and {v}, head for head")
    return [q, key, v]


def _reference(*operands: np.ndarray, causal: bool, scale: float) -> list[np.ndarray]:
    grad, q, key, v, result = (x.astype(np.float64) for x in operands)
    seen = np.tri(q.shape[-2], key.shape[-2], 0 if causal else key.shape[-2], bool_)
    scores = np.where(seen, q @ key.mT * scale, -np.inf)
    weights = np.exp(scores - np.logaddexp.reduce(scores, -1, keepdims=True))
    slopes = weights * np.where(seen, grad @ v.mT - (grad * result).sum(-1, keepdims=True), 0)
    used = np.where(seen.T.any(1, keepdims=True), key, 0)
    return [slopes @ used * scale, slopes.mT @ q * scale, weights.mT @ grad]


def _samples(rng: np.random.Generator, dtype: DType) -> Iterator[op.Sample]:
    cases = {
        "causal": ((2,), 150, 150, 64, True),
        "wide": ((2, 1), 9, 70, 72, False),
        "unseen-keys": ((), 12, 80, 8, True),
        "few-keys": ((1,), 70, 5, 16, True),
    }
    for name, (batch, queries, keys, depth, causal) in cases.items():
        counts, attrs = (queries, queries, keys, keys), {"causal": causal, "scale": depth**-0.5}
        grad, q, key, v = (op.random_array(rng, (*batch, n, depth), dtype) for n in counts)
        if name == "unseen-keys":
            key[queries:] = v[queries:] = np.nan
        result = attention_.reference(q, key, v, **attrs, dropout=0.0).astype(dtype)
        operands, terms = (grad, q, key, v, result), max(counts) + depth
        yield op.Sample(name, operands, attrs, terms, smooth=name == "few-keys")


@op.composite(rule=_rule, reference=_reference, samples=_samples)
def attention_gradient(*operands: Tensor, causal: bool, scale: float) -> list[Tensor]:
    """One command for all three, so that a backend can offer kernels that store no scores."""
    makers = _by_scores(operands[:4], result=operands[4], causal=causal, scale=scale)
    return [make().astype(operands[0].dtype) for make in makers[:3]]


attention_gradient.lowering = replace(attention_gradient.lowering, offered=True)  # type: ignore[type-var]


def _pooled(grad: Tensor, x: Tensor, q: Tensor) -> Tensor:
    """The gradient of `x` from that of `spread_heads(x, q)`."""
    if (group := group_of(q.shape, x.shape)) == 1:
        return grad
    return grad.reshape(resized(grad.shape, grad.ndim - 3, x.shape[-3], group)).sum(-3)


@attention_.gradient
def _(
    grad: Tensor, *operands: Tensor, result: Tensor, causal: bool, scale: float, dropout: float
) -> Any:
    (query, key, value), extras = operands[:3], operands[3:]
    given = [grad, query, spread_heads(key, query), spread_heads(value, query)]
    if is_half(grad.dtype) and not extras:
        given = [broadcast_to(x, (*grad.shape[:-2], *x.shape[-2:])) for x in given]
        found = attention_gradient.apply(*given, result, causal=causal, scale=scale)
        return found[0], _pooled(found[1], key, query), _pooled(found[2], value, query)
    of_query, of_key, of_value, of_scores = _by_scores(
        given, extras, causal=causal, scale=scale, dropout=dropout
    )
    masks, words = split_extras(extras, dropout)
    return (
        of_query,
        lambda: _pooled(of_key(), key, query),
        lambda: _pooled(of_value(), value, query),
        *[of_scores for _ in masks],
        *[None for _ in words],
    )
