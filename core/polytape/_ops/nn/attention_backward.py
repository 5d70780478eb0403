"""The backward pass of attention."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from polytape import op
from polytape._base.dtypes import DType, Spec, bool_, is_half
from polytape._base.errors import ShapeError
from polytape._base.op import Decomposition
from polytape._ops.elementwise.casts import upcast_half
from polytape._ops.elementwise.comparison import where
from polytape._ops.elementwise.transcendental import exp
from polytape._ops.nn.attention import (
    attention_reference,
    gqa_group_size,
    infer_attention,
    repeat_kv_heads,
    split_extras,
)
from polytape._ops.nn.dropout import dropout_
from polytape._ops.nn.softmax import softmax
from polytape._ops.ranges import iota
from polytape._ops.shape.views import broadcast_to, replace_axis
from polytape._tensor.context import grad_enabled
from polytape._tensor.tensor import Tensor


def _gradients_from_scores(
    operands: Sequence[Tensor],
    extras: Sequence[Tensor] = (),
    result: Tensor | None = None,
    *,
    causal: bool,
    scale: float,
    dropout: float = 0.0,
) -> list[Callable[[], Tensor]]:
    """Return thunks for the gradients of the query, keys, values and scores.

    This form materializes the score matrix. Masked entries may be NaN, so they are removed with
    `where` and never by multiplying with zero.
    """
    grad, q, keys, v = map(upcast_half, operands)
    masks, rng_state = split_extras(extras, dropout)
    scores = broadcast_to(q @ keys.mT * scale, (*grad.shape[:-1], keys.shape[-2]))
    for mask in masks:
        if mask.dtype == bool_:
            scores = where(mask, scores, -math.inf)
        else:
            scores = where(mask != -math.inf, scores + mask, -math.inf)
    if causal:
        scores = where(iota(scores.shape, -1) <= iota(scores.shape, -2), scores, -math.inf)
    visible = scores != -math.inf
    if grad_enabled.get():  # For a second derivative, a fully masked row must stay finite.
        scores = where(visible.any(-1, keepdims=True), scores, 0)
        weights = where(visible, softmax(scores), 0)
    else:
        exps = where(visible, exp(scores - scores.max(-1, keepdims=True)), 0)
        weights = where(visible, exps / exps.sum(-1, keepdims=True), 0)

    def dropped(x: Tensor) -> Tensor:
        return dropout_.apply(x, *rng_state, p=dropout) if dropout else x

    d_weights = where(visible, dropped(grad @ v.mT), 0)
    delta = (weights * d_weights if result is None else grad * result).sum(-1, keepdims=True)
    d_scores = where(visible, weights * (d_weights - delta), 0)

    def d_query() -> Tensor:
        visible_keys = where(visible.any(-2)[..., None], keys, 0) if masks or causal else keys
        return d_scores @ visible_keys * scale

    return [
        d_query,
        lambda: d_scores.mT @ q * scale,
        lambda: dropped(weights).mT @ grad,
        lambda: d_scores,
    ]


def _infer(
    grad: Spec, q: Spec, key: Spec, v: Spec, result: Spec, /, *, causal: bool, scale: float
) -> list[Spec]:
    expected = infer_attention(q, key, v, causal=causal, scale=scale, dropout=0.0)
    if not (grad == result == expected and q.shape[:-2] == key.shape[:-2] == v.shape[:-2]):
        raise ShapeError(
            f"the gradient {grad} and the result {result} must match the attention of {q}, {key} "
            f"and {v}, and all must have the same batch and head axes"
        )
    return [q, key, v]


def _reference(*operands: np.ndarray, causal: bool, scale: float) -> list[np.ndarray]:
    grad, q, key, v, result = (x.astype(np.float64) for x in operands)
    visible = np.tri(q.shape[-2], key.shape[-2], 0 if causal else key.shape[-2], bool_)
    scores = np.where(visible, q @ key.mT * scale, -np.inf)
    weights = np.exp(scores - np.logaddexp.reduce(scores, -1, keepdims=True))
    d_scores = weights * np.where(visible, grad @ v.mT - (grad * result).sum(-1, keepdims=True), 0)
    visible_keys = np.where(visible.T.any(1, keepdims=True), key, 0)
    return [d_scores @ visible_keys * scale, d_scores.mT @ q * scale, weights.mT @ grad]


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
        result = attention_reference(q, key, v, **attrs, dropout=0.0).astype(dtype)
        operands, terms = (grad, q, key, v, result), max(counts) + depth
        yield op.Sample(name, operands, attrs, terms, smooth=name == "few-keys")


def _decompose(*operands: Tensor, causal: bool, scale: float) -> list[Tensor]:
    thunks = _gradients_from_scores(operands[:4], result=operands[4], causal=causal, scale=scale)
    return [thunk().astype(operands[0].dtype) for thunk in thunks[:3]]


# One op computes dQ, dK and dV, so that a backend can offer kernels that never store the scores.
attention_gradient = op.Op(
    "attention_gradient",
    rule=_infer,
    reference=_reference,
    lowering=Decomposition(_decompose, offered=True),
    samples=_samples,
)


def _sum_shared_heads(grad: Tensor, x: Tensor, q: Tensor) -> Tensor:
    """Return the gradient of `x`, given that of `repeat_kv_heads(x, q)`."""
    group = gqa_group_size(q.shape, x.shape)
    if group == 1:
        return grad
    return grad.reshape(replace_axis(grad.shape, grad.ndim - 3, x.shape[-3], group)).sum(-3)


def attention_vjp(
    grad: Tensor, *operands: Tensor, result: Tensor, causal: bool, scale: float, dropout: float
) -> Any:
    """Return the gradients of attention's operands."""
    (query, key, value), extras = operands[:3], operands[3:]
    inputs = [grad, query, repeat_kv_heads(key, query), repeat_kv_heads(value, query)]
    if is_half(grad.dtype) and not extras:
        inputs = [broadcast_to(x, (*grad.shape[:-2], *x.shape[-2:])) for x in inputs]
        grads = attention_gradient.apply(*inputs, result, causal=causal, scale=scale)
        return (
            grads[0],
            _sum_shared_heads(grads[1], key, query),
            _sum_shared_heads(grads[2], value, query),
        )
    d_query, d_key, d_value, d_scores = _gradients_from_scores(
        inputs, extras, causal=causal, scale=scale, dropout=dropout
    )
    masks, rng_state = split_extras(extras, dropout)
    return (
        d_query,
        lambda: _sum_shared_heads(d_key(), key, query),
        lambda: _sum_shared_heads(d_value(), value, query),
        *[d_scores for _ in masks],
        *[None for _ in rng_state],
    )
