"""The forward pass of scaled dot-product attention: shape inference, reference and kernels."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any, TypeVar

import numpy as np

from polytape import kernel as k
from polytape import op
from polytape._base.dtypes import DType, Shape, Spec, bool_, finfo, uint32, widened
from polytape._base.errors import DTypeError, ShapeError
from polytape._base.symbolic.bounds import identical
from polytape._base.symbolic.sizes import hint
from polytape._device_spec import DeviceSpec
from polytape._kernel.index import flatten, unflatten
from polytape._ops.arguments import check_type
from polytape._ops.indexing.data_dependent import repeat
from polytape._ops.nn.dropout import check_probability, dropout_, kept_scale
from polytape._ops.random import check_rng_state, sample_rng_state, uniform_float
from polytape._ops.shape.views import replace_axis
from polytape._tape.graph import Graph
from polytape._templates.attention.decode import decode_candidates
from polytape._templates.attention.flash import flash_candidates
from polytape._templates.attention.problem import Attention
from polytape._templates.attention.tiled import tiled_candidates
from polytape._templates.candidate import ceil_div
from polytape._templates.tiles.matrix import Matrix
from polytape._tensor.tensor import Tensor

T = TypeVar("T")


def split_extras(extras: Sequence[T], dropout: float) -> tuple[Sequence[T], Sequence[T]]:
    """Split the operands that follow the values into an optional mask and dropout's RNG state."""
    return (extras[:-3], extras[-3:]) if dropout else (extras, ())


def gqa_group_size(query: Shape, other: Shape) -> int:
    """Return how many query heads share each key or value head, or 1 if they just broadcast."""
    if len(query) < 3 or len(other) < 3:
        return 1
    query_heads, kv_heads = query[-3], other[-3]
    if identical(query_heads, kv_heads):
        return 1
    is_grouped = 1 < kv_heads < query_heads and query_heads % kv_heads == 0
    return query_heads // kv_heads if is_grouped else 1


def _batch_shape(query: Shape, *others: Shape) -> Shape:
    spread = [
        x if gqa_group_size(query, x) == 1 else replace_axis(x, len(x) - 3, query[-3])
        for x in others
    ]
    return op.broadcast_shapes(*(shape[:-2] for shape in (query, *spread)))


def infer_attention(
    q: Spec,
    key: Spec,
    v: Spec,
    *extras: Spec,
    causal: bool,
    scale: float,
    dropout: float,
    heads_last: bool = False,
) -> Spec:
    """With `heads_last`, which only the compiler sets, the result is (..., L, heads, E)."""
    check_type(heads_last, bool)
    check_type(causal, bool)
    check_type(scale, float)
    check_probability(dropout)
    shapes = f"the query {q.shape}, the key {key.shape} and the value {v.shape}"
    has_matrices = all(len(x.shape) >= 2 for x in (q, key, v))
    if not has_matrices or key.shape[-2:] != (v.shape[-2], q.shape[-1]):
        raise ShapeError(f"{shapes} must be (..., L, D), (..., S, D) and (..., S, E)")
    if 0 in key.shape[-2:]:
        raise ShapeError(f"the keys {key.shape} are empty")
    dtype, batch = op.check_kinds("f", q, key, v), _batch_shape(q.shape, key.shape, v.shape)
    scores = (*batch, q.shape[-2], key.shape[-2])
    masks, rng_state = split_extras(extras, dropout)
    if dropout:
        check_rng_state(tuple(rng_state), scores)
    if len(masks) > 1 or any(mask.dtype not in (bool_, dtype) for mask in masks):
        raise DTypeError(f"takes one mask, of bool or {dtype}, and got {masks[-1]}")
    if masks and op.broadcast_shapes(scores, masks[0].shape) != scores:
        raise ShapeError(f"the mask {masks[0].shape} does not broadcast to the scores, {scores}")
    if heads_last and not batch:
        raise ShapeError(f"{shapes} have no axis of heads")
    shape = (*batch, q.shape[-2], v.shape[-1])
    return Spec(_heads_swapped(shape) if heads_last else shape, dtype)


def mask_reference(scores: np.ndarray, masks: Sequence[np.ndarray]) -> np.ndarray:
    """Apply masks to NumPy scores. A masked score becomes -inf, even if it was NaN."""
    for mask in masks:
        bias = np.where(mask, 0, -np.inf) if mask.dtype == bool_ else mask.astype(np.float64)
        scores = np.where(bias == -np.inf, bias, scores + bias)
    return scores


def attention_reference(*operands: np.ndarray, heads_last: bool = False, **attrs: Any) -> Any:
    result = _attend(*operands, **attrs)
    return result.swapaxes(-3, -2) if heads_last else result


def _attend(*operands: np.ndarray, causal: bool, scale: float, dropout: float) -> np.ndarray:
    q, key, v = (x.astype(np.float64) for x in operands[:3])
    masks, rng_state = split_extras(operands[3:], dropout)
    batch = _batch_shape(q.shape, key.shape, v.shape)
    groups = [gqa_group_size(q.shape, x.shape) for x in (key, v)]
    key, v = (x.repeat(n, -3) if n > 1 else x for x, n in zip((key, v), groups, strict=True))
    scores = np.broadcast_to(q @ key.mT * scale, (*batch, q.shape[-2], key.shape[-2]))
    if causal:
        masks = [*masks, np.tri(*scores.shape[-2:], dtype=bool_)]
    scores = mask_reference(scores, masks)
    visible = scores != -np.inf
    weights = np.where(visible, np.exp(scores - scores.max(-1, keepdims=True)), 0)
    weights = np.where(visible, weights / weights.sum(-1, keepdims=True), 0)
    weights = dropout_.reference(weights, *rng_state, p=dropout) if dropout else weights
    return visible_matmul(weights, visible, v)


def visible_matmul(weights: np.ndarray, visible: np.ndarray, v: np.ndarray) -> np.ndarray:
    """Return `weights @ v` without the masked terms, since zero times a masked NaN is NaN."""
    if np.isfinite(v).all():
        return weights @ v
    queries = range(weights.shape[-2])
    rows = [weights[..., [i], :] @ np.where(visible[..., i, :, None], v, 0) for i in queries]
    return np.concatenate(rows, -2) if rows else weights @ v


def attention_samples(rng: np.random.Generator, dtype: DType) -> Iterator[op.Sample]:
    def sample(name: str, shapes: Sequence[Shape], *extras: np.ndarray, **attrs: Any) -> op.Sample:
        operands = tuple(op.random_array(rng, shape, dtype) for shape in shapes) + extras
        attrs = {"causal": False, "scale": shapes[0][-1] ** -0.5, "dropout": 0.0} | attrs
        return op.Sample(name, operands, attrs, shapes[1][-2] + shapes[1][-1], smooth=True)

    yield sample("causal-grouped", [(4, 70, 8), (2, 70, 8), (2, 70, 68)], causal=True)
    mask = rng.random((5, 9)) < 0.6
    mask[2] = False
    yield sample(
        "masked-dropped",
        [(2, 1, 5, 3), (3, 9, 3), (9, 5)],
        mask,
        *sample_rng_state(rng),
        dropout=0.25,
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
    split_kv = sample("split-kv", shapes, np.arange(512) < 200)
    split_kv.operands[2][..., 200:, :] = np.nan
    yield op.Sample(split_kv.name, split_kv.operands, split_kv.attrs, 328)
    # The weighted mean of these values is finite, but their sum is not.
    for queries, keys in ((1, 40), (1, 600), (40, 40)):
        huge = sample(f"huge-values-{queries}x{keys}", [(queries, 64), (keys, 64), (keys, 64)])
        huge.operands[0][:] /= 8
        huge.operands[2][:] = rng.uniform(0.25, 0.5, (keys, 64)) * float(finfo(dtype).max)
        yield replace(huge, smooth=False)
    special = sample("special", [(3, 2), (4, 2), (4, 2)], scale=1.0)
    special.operands[0][:] = [[1000, 0], [np.nan, 0], [0, 0]]
    special.operands[1][:] = [[1, 0], [1, 1], [-1, 0], [0, 2]]
    yield op.Sample(special.name, special.operands, special.attrs, 4)


def attention_reads(q: Spec, key: Spec, *others: Spec) -> tuple[int, ...]:
    """Estimate how many times the kernels read each element of each operand."""
    kv_reads = min(gqa_group_size(q.shape, key.shape) * ceil_div(hint(q.shape[-2]), 4), 16)
    return 16, kv_reads, kv_reads, 1


def attention_candidates(body: Graph, limits: DeviceSpec) -> list[k.Candidate]:
    """Return the candidates of the decode and flash-attention templates for this command."""
    command = body.commands[-1]
    problem = problem_of(body, command.operands, command.result)
    if len(body.outputs) > 1:
        problem = replace(problem, max_weight=command.attrs.get("max_weight", 1.0))
    if command.attrs.get("span"):  # The result of split-KV has a first axis for the splits.
        problem = problem.split_keys(command.attrs["span"], body.values[command.result].shape[0])
    return candidates_of(problem, limits)


def candidates_of(problem: Attention, limits: DeviceSpec) -> list[k.Candidate]:
    tiled = tiled_candidates(problem, limits) if len(problem.body.outputs) == 1 else []
    return [*decode_candidates(problem, limits), *tiled, *flash_candidates(problem, limits)]


def matrix_of(body: Graph, value: int, batch: Shape, group: int = 1) -> Matrix:
    """Return a value as a matrix for each head. Each of its own heads serves `group` of them."""
    shape, dtype = body.values[value]

    def element(head: k.Index, row: k.Index, column: k.Index) -> tuple[int, k.Index]:
        index = [*unflatten(head, batch), row, column]
        if group > 1:
            index[-3] //= group
        return value, flatten(index[len(index) - len(shape) :], shape)

    *_, rows, columns = (1, 1, *shape)
    return Matrix(body, dtype, math.prod(batch), rows, columns, element)


def problem_of(body: Graph, operands: Sequence[int], result: int) -> Attention:
    """Describe the attention with these operands and this result, by the last command's attrs."""
    attrs = {"causal": False, "dropout": 0.0, **body.commands[-1].attrs}
    masks, rng_state = split_extras(operands[3:], attrs["dropout"])
    shapes, stored = [body.values[value].shape for value in operands[:3]], body.values[result].shape
    batch = (_heads_swapped(stored) if attrs.get("heads_last") else stored)[:-2]
    q, key, v = (
        matrix_of(body, value, batch, gqa_group_size(shapes[0], shape))
        for value, shape in zip(operands, shapes, strict=False)
    )

    def result_element(head: k.Index, row: k.Index, column: k.Index) -> tuple[int, k.Index]:
        index = (*unflatten(head, batch), row, column)
        return result, flatten(_heads_swapped(index) if attrs.get("heads_last") else index, stored)

    def weigh(fused: k.Fused, head: k.Index, i: k.Index, j: k.Index) -> k.Scalar:
        row = k.scalar(head * q.rows + i).astype(uint32)
        position = row * key.rows + k.scalar(j).astype(uint32)
        key0, key1, counter = (fused.at(word, k.Index()) for word in rng_state)
        kept = uniform_float(key0, key1, counter, position) >= attrs["dropout"]
        return kept.astype(widened(q.dtype)) * kept_scale(attrs["dropout"])

    results = replace(q, columns=v.columns, element=result_element)
    dropout = weigh if rng_state else None
    problem = Attention(
        body, batch, q, key, v, results, None, attrs["scale"], dropout, attrs["causal"]
    )
    return replace(problem, mask=mask_of(problem, masks[0])) if masks else problem


def mask_of(problem: Attention, value: int) -> Matrix:
    """Return a value that broadcasts to the scores as a matrix of their shape."""
    matrix = matrix_of(problem.body, value, problem.batch_shape)
    return replace(matrix, rows=problem.queries, columns=problem.keys)


def _heads_swapped(axes: tuple[T, ...]) -> tuple[T, ...]:
    return (*axes[:-3], axes[-2], axes[-3], axes[-1])


def repeat_kv_heads(x: Tensor, q: Tensor) -> Tensor:
    """Repeat the heads of the keys or values `x`, so that there is one for each query head."""
    group = gqa_group_size(q.shape, x.shape)
    return repeat(x, group, axis=-3) if group > 1 else x
