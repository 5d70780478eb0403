"""The backward pass of attention."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from polytape import op
from polytape._base.dtypes import DType, Shape, Spec, bool_, is_half
from polytape._base.errors import ShapeError
from polytape._base.op import Decomposition
from polytape._base.symbolic.bounds import always_at_most
from polytape._device_spec import DeviceSpec
from polytape._ops.elementwise.casts import upcast_half
from polytape._ops.elementwise.comparison import where
from polytape._ops.elementwise.transcendental import exp
from polytape._ops.nn.attention import (
    attention_reference,
    gqa_group_size,
    infer_attention,
    mask_reference,
    matrix_of,
    problem_of,
    repeat_kv_heads,
    split_extras,
    visible_matmul,
)
from polytape._ops.nn.dropout import dropout_
from polytape._ops.nn.softmax import softmax
from polytape._ops.random import sample_rng_state
from polytape._ops.ranges import iota
from polytape._ops.shape.views import broadcast_to, moveaxis, replace_axis
from polytape._tape.graph import Graph
from polytape._templates.attention.backward import Gradients, backward_candidates
from polytape._templates.candidate import Candidate
from polytape._tensor.context import grad_enabled
from polytape._tensor.tensor import Tensor

# Without matrix units, GEMMs over stored scores are faster, which is worth so much memory.
_MAX_STORED_SCORES = 1 << 22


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
    grad: Spec, q: Spec, key: Spec, v: Spec, result: Spec, /, *extras: Spec, **attrs: Any
) -> list[Spec]:
    expected = infer_attention(q, key, v, *extras, heads_last=False, **{"dropout": 0.0, **attrs})
    if not (grad == result == expected and q.shape[:-2] == key.shape[:-2] == v.shape[:-2]):
        raise ShapeError(
            f"the gradient {grad} and the result {result} must match the attention of {q}, {key} "
            f"and {v}, and all must have the same batch and head axes"
        )
    return [q, key, v]


def _reference(
    *operands: np.ndarray, causal: bool, scale: float, dropout: float = 0.0
) -> list[np.ndarray]:
    grad, q, key, v, result = (x.astype(np.float64) for x in operands[:5])
    masks, rng_state = split_extras(operands[5:], dropout)
    triangle = np.tri(q.shape[-2], key.shape[-2], 0 if causal else key.shape[-2], bool_)
    scores = mask_reference(q @ key.mT * scale, [*masks, triangle])
    visible = scores != -np.inf
    weights = np.where(visible, np.exp(scores - scores.max(-1, keepdims=True)), 0)
    weights = np.where(visible, weights / weights.sum(-1, keepdims=True), 0)

    def dropped(x: np.ndarray) -> np.ndarray:
        return dropout_.reference(x, *rng_state, p=dropout) if dropout else x

    delta = (grad * result).sum(-1, keepdims=True)
    d_scores = np.where(visible, weights * (dropped(grad @ v.mT) - delta), 0)
    d_query = visible_matmul(d_scores, visible, key)
    return [d_query * scale, d_scores.mT @ q * scale, dropped(weights).mT @ grad]


def _samples(rng: np.random.Generator, dtype: DType) -> Iterator[op.Sample]:
    bias = np.where(np.arange(290) < 200, op.random_array(rng, (290,), dtype), -np.inf)
    mask = rng.random((2, 21, 40)) < 0.6
    mask[:, 2] = False
    cases: dict[str, tuple[Shape, int, int, int, bool, tuple[np.ndarray, ...]]] = {
        "causal": ((2,), 150, 150, 64, True, ()),
        "wide": ((2, 1), 9, 70, 72, False, ()),
        "unseen-keys": ((), 12, 80, 8, True, ()),
        "few-keys": ((1,), 70, 5, 16, True, ()),
        "biased": ((1,), 35, 290, 8, False, (bias.astype(dtype),)),
        "masked-dropped": ((2,), 21, 40, 6, False, (mask, *sample_rng_state(rng))),
    }
    for name, (batch, queries, keys, depth, causal, extras) in cases.items():
        counts, attrs = (queries, queries, keys, keys), {"causal": causal, "scale": depth**-0.5}
        attrs["dropout"] = 0.25 if name == "masked-dropped" else 0.0
        grad, q, key, v = (op.random_array(rng, (*batch, n, depth), dtype) for n in counts)
        if name == "unseen-keys":
            key[queries:] = v[queries:] = np.nan
        result = attention_reference(q, key, v, *extras, **attrs).astype(dtype)
        operands, terms = (grad, q, key, v, result, *extras), max(counts) + depth
        yield op.Sample(name, operands, attrs, terms, smooth=name == "few-keys")


def _decompose(*operands: Tensor, **attrs: Any) -> list[Tensor]:
    thunks = _gradients_from_scores(operands[:4], operands[5:], operands[4], **attrs)
    return [thunk().astype(operands[0].dtype) for thunk in thunks[:3]]


def _candidates(body: Graph, limits: DeviceSpec) -> list[Candidate]:
    command = body.commands[-1]
    grad, q, key, v, result, *extras = command.operands
    if not all(body.values[value].size for value in command.operands):
        return []
    problem = problem_of(body, [q, key, v, *extras], result)
    matrices = (matrix_of(body, value, problem.batch_shape) for value in (grad, *command.results))
    return backward_candidates(problem, Gradients(*matrices), limits)


# One op computes dQ, dK and dV, so that its kernels never have to store the scores.
attention_gradient = op.Op(
    "attention_gradient",
    rule=_infer,
    reference=_reference,
    lowering=Decomposition(_decompose, offered=True, candidates=_candidates),
    samples=_samples,
)


def _sum_shared_heads(grad: Tensor, x: Tensor, q: Tensor) -> Tensor:
    """Return the gradient of `x`, given that of `repeat_kv_heads(x, q)`."""
    group = gqa_group_size(q.shape, x.shape)
    if group == 1:
        return grad
    return grad.reshape(replace_axis(grad.shape, grad.ndim - 3, x.shape[-3], group)).sum(-3)


def attention_vjp(
    grad: Tensor, *operands: Tensor, result: Tensor, heads_last: bool = False, **attrs: Any
) -> Any:
    """Return the gradients of attention's operands."""
    if heads_last:
        grad, result = (moveaxis(x, -2, -3) for x in (grad, result))
    (query, key, value), extras = operands[:3], operands[3:]
    inputs = [grad, query, repeat_kv_heads(key, query), repeat_kv_heads(value, query)]
    from_scores = functools.cache(lambda: _gradients_from_scores(inputs, extras, **attrs))

    @functools.cache
    def by_flash() -> Sequence[Tensor]:
        spread = (broadcast_to(x, (*grad.shape[:-2], *x.shape[-2:])) for x in inputs)
        return attention_gradient.apply(*spread, result, *extras, **attrs)

    def gradient(position: int) -> Tensor:
        scores = math.prod(grad.shape[:-1]) * key.shape[-2]
        is_flash = is_half(grad.dtype) or not always_at_most(scores, _MAX_STORED_SCORES)
        # The decomposition's own derivative does not keep a fully masked row finite.
        if is_flash and not (extras and grad_enabled.get()):
            return by_flash()[position]
        return from_scores()[position]()

    masks, rng_state = split_extras(extras, attrs["dropout"])
    return (
        lambda: gradient(0),
        lambda: _sum_shared_heads(gradient(1), key, query),
        lambda: _sum_shared_heads(gradient(2), value, query),
        *[lambda: from_scores()[3]() for _ in masks],
        *[None for _ in rng_state],
    )
