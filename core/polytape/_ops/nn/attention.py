"""Scaled dot-product attention."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from typing import Any, TypeVar

import numpy as np

from polytape import kernel as k
from polytape import op
from polytape._base.dtypes import DType, Shape, Spec, bool_, kind, uint32
from polytape._base.errors import DTypeError, ShapeError
from polytape._device import Limits
from polytape._kernel.index import flatten, unflatten
from polytape._ops.arguments import as_float, check_type
from polytape._ops.nn.dropout import as_probability, check_probability, dropout_, kept_scale
from polytape._ops.random import check_draw, fraction, next_draw, sample_draw
from polytape._ops.selection import repeat
from polytape._ops.shapes import resized
from polytape._tape.graph import Graph
from polytape._templates.attention import Attention
from polytape._templates.candidate import ceil_div
from polytape._templates.decoding import decoding_candidates
from polytape._templates.flash import flash_candidates
from polytape._tensor.autocast import casts_to_half
from polytape._tensor.dispatch import promoted, together
from polytape._tensor.tensor import ArrayLike, Tensor

T = TypeVar("T")


def split_extras(extras: Sequence[T], dropout: float) -> tuple[Sequence[T], Sequence[T]]:
    """After the values come a mask, if there is one, and the words of a draw for dropout."""
    return (extras[:-3], extras[-3:]) if dropout else (extras, ())


def group_of(query: Shape, other: Shape) -> int:
    """How many query heads share a head of the keys or values, beyond what broadcasting does."""
    shared = len(query) > 2 < len(other) and 1 < other[-3] < query[-3] and not query[-3] % other[-3]
    return query[-3] // other[-3] if shared else 1


def _batch(query: Shape, *others: Shape) -> Shape:
    spread = [x if group_of(query, x) == 1 else resized(x, len(x) - 3, query[-3]) for x in others]
    return op.broadcast_shapes(*(shape[:-2] for shape in (query, *spread)))


def _rule(
    q: Spec, key: Spec, v: Spec, *extras: Spec, causal: bool, scale: float, dropout: float
) -> Spec:
    check_type(causal, bool)
    check_type(scale, float)
    check_probability(dropout)
    shapes = f"the query {q.shape}, the key {key.shape} and the value {v.shape}"
    if (
        min(len(x.shape) for x in (q, key, v)) < 2
        or (q.shape[-1], v.shape[-2]) != key.shape[:-3:-1]
    ):
        raise ShapeError(f"{shapes} must be (..., L, D), (..., S, D) and (..., S, E)")
    if 0 in key.shape[-2:]:
        raise ShapeError(f"the keys {key.shape} are empty")
    dtype, batch = op.check_kinds("f", q, key, v), _batch(q.shape, key.shape, v.shape)
    scores, (masks, words) = (*batch, q.shape[-2], key.shape[-2]), split_extras(extras, dropout)
    if dropout:
        check_draw(tuple(words), scores)
    if len(masks) > 1 or any(mask.dtype not in (bool_, dtype) for mask in masks):
        raise DTypeError(f"takes one mask, of bool or {dtype}, and got {masks[-1]}")
    if masks and op.broadcast_shapes(masks[0].shape, scores) != scores:
        raise ShapeError(f"the mask {masks[0].shape} does not broadcast to the scores, {scores}")
    return Spec((*batch, q.shape[-2], v.shape[-1]), dtype)


def host_masked(scores: np.ndarray, masks: Sequence[np.ndarray]) -> np.ndarray:
    """For the references: -inf where a mask hides a score, even one that is NaN."""
    for mask in masks:
        bias = np.where(mask, 0, -np.inf) if mask.dtype == bool_ else mask.astype(np.float64)
        scores = np.where(bias == -np.inf, bias, scores + bias)
    return scores


def _reference(*operands: np.ndarray, causal: bool, scale: float, dropout: float) -> np.ndarray:
    (q, key, v), (masks, words) = (
        (x.astype(np.float64) for x in operands[:3]),
        split_extras(operands[3:], dropout),
    )
    batch = _batch(q.shape, key.shape, v.shape)
    key, v = (x.repeat(n, -3) if (n := group_of(q.shape, x.shape)) > 1 else x for x in (key, v))
    scores = np.broadcast_to(q @ key.mT * scale, (*batch, q.shape[-2], key.shape[-2]))
    scores = host_masked(scores, [*masks, *[np.tri(*scores.shape[-2:], dtype=bool_)] * causal])
    seen = scores != -np.inf
    weights = np.where(seen, np.exp(scores - scores.max(-1, keepdims=True)), 0)
    weights = np.where(seen, weights / weights.sum(-1, keepdims=True), 0)
    weights = dropout_.reference(weights, *words, p=dropout) if dropout else weights
    if np.isfinite(v).all():
        return weights @ v
    # A masked key's value must not be multiplied at all, so go a query at a time.
    rows = [
        weights[..., [i], :] @ np.where(seen[..., i, :, None], v, 0) for i in range(q.shape[-2])
    ]
    return np.concatenate(rows, -2) if rows else weights @ v


def _samples(rng: np.random.Generator, dtype: DType) -> Iterator[op.Sample]:
    def sample(name: str, shapes: Sequence[Shape], *extras: np.ndarray, **attrs: Any) -> op.Sample:
        operands = tuple(op.random_array(rng, shape, dtype) for shape in shapes) + extras
        attrs = {"causal": False, "scale": shapes[0][-1] ** -0.5, "dropout": 0.0} | attrs
        return op.Sample(name, operands, attrs, shapes[1][-2] + shapes[1][-1], smooth=True)

    yield sample("causal-grouped", [(4, 70, 8), (2, 70, 8), (2, 70, 68)], causal=True)
    mask = rng.random((5, 9)) < 0.6
    mask[2] = False
    yield sample(
        "masked-dropped", [(2, 1, 5, 3), (3, 9, 3), (9, 5)], mask, *sample_draw(rng), dropout=0.25
    )
    bias = np.where(np.arange(300) < 130, op.random_array(rng, (300,), dtype), -np.inf).astype(
        dtype
    )
    decoding = sample("decoding", [(2, 1, 16), (2, 300, 16), (2, 300, 16)], bias)
    for cache in decoding.operands[1:3]:
        cache[:, 130:] = np.nan
    yield decoding
    yield sample("long-causal", [(2, 150, 64), (2, 150, 64), (1, 150, 64)], causal=True)
    yield sample("shared-keys", [(2, 4, 9, 72), (2, 2, 130, 72), (2, 2, 130, 72)])
    hidden = sample("hidden-values", [(12, 8), (20, 8), (20, 8)], causal=True)
    hidden.operands[1][14], hidden.operands[2][9:] = np.nan, np.nan
    yield op.Sample(hidden.name, hidden.operands, hidden.attrs, 28)
    shapes = [(1, 4, 1, 128), (1, 2, 512, 128), (1, 2, 512, 128)]
    pieces = sample("pieces", shapes, np.arange(512) < 200)
    pieces.operands[2][..., 200:, :] = np.nan
    yield op.Sample(pieces.name, pieces.operands, pieces.attrs, 328)
    special = sample("special", [(3, 2), (4, 2), (4, 2)], scale=1.0)
    special.operands[0][:] = [[1000, 0], [np.nan, 0], [0, 0]]
    special.operands[1][:] = [[1, 0], [1, 1], [-1, 0], [0, 2]]
    yield op.Sample(special.name, special.operands, special.attrs, 4)


def _reads(q: Spec, key: Spec, *others: Spec) -> tuple[int, ...]:
    again = min(group_of(q.shape, key.shape) * ceil_div(q.shape[-2], 4), 16)
    return 16, again, again, 1


@op.template(rule=_rule, reference=_reference, samples=_samples, reads=_reads)
def attention_(body: Graph, limits: Limits) -> list[k.Candidate]:
    command = body.commands[-1]
    query, key, value, *extras = command.operands
    attrs = {"causal": False, "dropout": 0.0, **command.attrs}
    masks, words = split_extras(extras, attrs["dropout"])
    *batch, queries, width = body.values[command.result].shape
    heads, (keys, depth) = math.prod(batch), body.values[key].shape[-2:]

    def reader(operand: int) -> Any:
        shape = body.values[operand].shape
        group = group_of(body.values[query].shape, shape) if operand in (key, value) else 1

        def read(fused: k.Fused, head: k.Index, row: k.Index, column: k.Index) -> k.Scalar:
            index = [*unflatten(head, batch), row, column]
            if group > 1:
                index[-3] //= group
            return fused.at(operand, flatten(index[len(index) - len(shape) :], shape))

        return read

    def adjust(
        fused: k.Fused, head: k.Index, i: k.Index, j: k.Index, product: k.Scalar
    ) -> k.Scalar:
        score = product * attrs["scale"]
        for mask in (reader(operand)(fused, head, i, j) for operand in masks):
            if mask.dtype == bool_:
                score = k.where(mask, score, -math.inf)
            else:
                score = k.where(mask == -math.inf, mask, score + mask)
        return k.where(k.scalar(j) <= k.scalar(i), score, -math.inf) if attrs["causal"] else score

    def weigh(fused: k.Fused, head: k.Index, i: k.Index, j: k.Index) -> k.Scalar:
        row = k.scalar(head * queries + i).astype(uint32)
        position = row * keys + k.scalar(j).astype(uint32)
        key0, key1, counter = (fused.at(word, k.Index()) for word in words)
        kept = fraction(key0, key1, counter, position) >= attrs["dropout"]
        return kept.astype(problem.dtype) * kept_scale(attrs["dropout"])

    readers = reader(query), reader(key), reader(value), adjust, weigh if words else None
    problem = Attention(body, heads, queries, keys, depth, width, *readers, attrs["causal"])
    return [*decoding_candidates(problem, limits), *flash_candidates(problem, limits)]


@attention_.function
@casts_to_half
def scaled_dot_product_attention(
    query: ArrayLike,
    key: ArrayLike,
    value: ArrayLike,
    attn_mask: ArrayLike | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    """`softmax(query @ key.mT * scale + mask) @ value`, without ever storing the scores.

    A bool mask holds where a key takes part. A query with no key left gives zeros.
    """
    name = "scaled_dot_product_attention"
    q, keys, v = together(*promoted(query, key, value))
    dropout = as_probability(dropout_p, f"{name}: dropout_p")
    if not enable_gqa and max(group_of(q.shape, x.shape) for x in (keys, v)) > 1:
        raise ShapeError(
            f"{name}: {q.shape} has more heads than {keys.shape}: pass enable_gqa=True"
        )
    if keys.ndim > 1 and not keys.shape[-2]:
        return q @ spread_heads(keys, q).mT @ spread_heads(v, q)
    masks = [] if attn_mask is None else [together(q, attn_mask)[1]]
    masks = [mask.astype(q.dtype) if kind(mask.dtype) == "f" else mask for mask in masks]
    scale = max((*q.shape[-1:], 1)) ** -0.5 if scale is None else as_float(scale, "scale")
    words = next_draw(q) if dropout else []
    return attention_.apply(
        q, keys, v, *masks, *words, causal=bool(is_causal), scale=scale, dropout=dropout
    )


def spread_heads(x: Tensor, q: Tensor) -> Tensor:
    """Keys or values with a head for each of the query's."""
    return repeat(x, group, axis=-3) if (group := group_of(q.shape, x.shape)) > 1 else x
