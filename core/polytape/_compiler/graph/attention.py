"""Attention recognition: rewrites matmul, softmax and matmul as the op `flex_attention`.

    %4 = matmul(multiply(%q, 0.125), permute_dims(%k))
    %5 = softmax(add(%4, %bias))                      ->    flex_attention(%q, %k, %v, %bias, ...)
    %6 = matmul(%5, %v)

Constant factors move into the op's scale, and repeated heads of the keys and values become grouped
heads, so that the operands are views of what the projections store.
"""

from __future__ import annotations

import functools
import itertools
import math
import operator
from collections.abc import Sequence
from typing import NamedTuple

from polytape._base.dtypes import MAX_RANK, DType, Shape, float32, float64
from polytape._base.symbolic.sizes import hint, is_static
from polytape._compiler.graph.attention_pattern import Matcher, Operand, Pattern, Step, holds
from polytape._compiler.graph.attention_scores import has_mask, scores_of
from polytape._compiler.graph.broadcasts import symbols_of
from polytape._compiler.graph.splice import Replacement, Splicer, record, splice, through_views
from polytape._compiler.target import Target
from polytape._kernel.index import Index, flatten
from polytape._tape.graph import Command, Graph
from polytape._templates.attention.score_mod import MAX_MASKS
from polytape._templates.fused import sources
from polytape._tensor.tensor import Tensor, call

_MAX_HEAD_SIZE = 256  # With larger heads the two matmuls dominate, and GEMM kernels are faster.


class _Rows(NamedTuple):
    """The axes of the scores before the last, split so that each written shape only merges some."""

    shape: Shape

    def split(self, x: Tensor, written: Shape) -> Tensor:
        """Reshape `x`, which broadcasts to `(*written, n)`, to broadcast to `(*shape, n)`."""
        *sizes, last = (1,) * (len(written) + 1 - x.ndim) + x.shape
        ends = list(itertools.accumulate(written, operator.mul))
        shape = []
        for size, end in zip(
            self.shape, itertools.accumulate(self.shape, operator.mul), strict=True
        ):
            axis = next((i for i, own_end in enumerate(ends) if own_end % end == 0), None)
            shape.append(1 if axis is None or sizes[axis] == 1 else size)
        return x.reshape(*shape, last)

    def split_batch(self, x: Tensor, written: Shape) -> Tensor:
        """Do the same for the batch of a matrix, which all the queries of a matmul share."""
        flat = self.split(x.reshape(*x.shape[:-2], 1, -1), written)
        return flat.reshape(*flat.shape[:-2], *x.shape[-2:])


def recognize_attention(graph: Graph, target: Target) -> Graph:
    names = {command.op.name for command in graph.commands}
    # On a CPU the two SIMD GEMMs are several times faster than the fused kernel.
    if target.spec.cpu or "matmul" not in names or names.isdisjoint(("softmax", "exp")):
        return graph
    matcher = Matcher(graph)
    replacements: dict[Command, Replacement] = {}
    fused: set[Command] = set()
    for command in matcher.uses.commands:
        pattern = matcher.match(command) if command.op.name == "matmul" else None
        # The first matmul may be the end of an earlier attention, which is then no matmul.
        if pattern is None or pattern.scores in fused or not _is_supported(graph, pattern):
            continue
        for last in (_reshaped_result(matcher, command), command):
            rows = _common_rows(graph, pattern, last)
            if rows is not None:
                replacements[last] = functools.partial(_rewrite, matcher, pattern, rows, last)
                fused.add(command)
                break
    return splice(graph, replacements)


def _is_supported(graph: Graph, pattern: Pattern) -> bool:
    matmuls = pattern.scores, pattern.result
    q, keys, weights, v = (graph.values[value] for c in matmuls for value in c.operands)
    steps = [graph.values[step.command.result] for step in pattern.steps]
    return (
        all(x.size and x.dtype != float64 for x in (q, keys, weights, v, *steps))
        and is_static((q.shape[-1], v.shape[-1]))
        and max(q.shape[-1], v.shape[-1]) <= _MAX_HEAD_SIZE
        and weights.shape[:-1] == graph.values[pattern.result.result].shape[:-1]
        and sum(map(has_mask, pattern.steps)) <= MAX_MASKS
    )


def _common_rows(graph: Graph, pattern: Pattern, last: Command) -> _Rows | None:
    """Find axes for the scores of which the matmuls' and the masks' shapes are all mergers."""
    masks = [step.command for step in pattern.steps if has_mask(step)]
    commands = last, pattern.scores, pattern.result, *masks
    shapes = [graph.values[command.result].shape[:-1] for command in commands]
    products = (n for shape in shapes for n in itertools.accumulate(shape, operator.mul))
    ends = sorted(dict.fromkeys((1, *products)), key=hint)
    if not ends[0] or any(end % start for start, end in itertools.pairwise(ends)):
        return None
    sizes = tuple(end // start for start, end in itertools.pairwise(ends))
    has_one_query = 1 in (shapes[1][-1], shapes[2][-1])
    finest = [shape for shape in shapes if tuple(size for size in shape if size != 1) == sizes]
    for shape in (*finest, sizes, (*sizes, 1)):
        # The last axis must be one that the keys and the values do not have.
        if 0 < len(shape) < MAX_RANK and (shape[-1] == 1 or not has_one_query):
            return _Rows(shape)
    return None


def _reshaped_result(matcher: Matcher, matmul: Command) -> Command:
    """Return the reshape that splits the result's batch into heads again, or else the matmul."""
    user, values = matcher.uses.only_user(matmul.result), matcher.graph.values
    if user is None or user.op.name != "reshape":
        return matmul
    return user if values[user.result].shape[-2:] == values[matmul.result].shape[-2:] else matmul


def _rewrite(
    matcher: Matcher, pattern: Pattern, rows: _Rows, last: Command, splicer: Splicer
) -> Tensor:
    graph = matcher.graph
    scores, result = (graph.values[c.result] for c in (pattern.scores, pattern.result))
    query, key = map(matcher.operand, pattern.scores.operands)
    value = matcher.operand(pattern.result.operands[1])
    if value.factor != 1 or graph.values[value.base].dtype != result.dtype:
        value = Operand(pattern.result.operands[1], (), 1.0)
    dtype = _common_dtype([graph.values[x.base].dtype for x in (query, key, value)])

    def view(operand: Operand) -> Tensor:
        return through_views(splicer[operand.base].astype(dtype, copy=False), operand.views)

    def read(step: Step, slot: int) -> Tensor:
        operand, written = step.command.operands[slot], graph.values[step.command.result].shape
        varying = matcher.broadcasts.varying(operand)
        x = splicer[operand][tuple(slice(None if varies else 1) for varies in varying)]
        return rows.split(x, written[:-1]) if x.size != 1 else x.reshape(1)

    q = rows.split(view(query), scores.shape[:-1])
    q = call("broadcast_to", q, (*rows.shape, q.shape[-1]))
    k = rows.split_batch(view(key), scores.shape[:-1]).mT
    v = rows.split_batch(view(value), result.shape[:-1])
    k, v = _without_repeated_heads(graph, k, key), _without_repeated_heads(graph, v, value)

    scale, score_mod, masks = scores_of(graph, pattern.steps, read, dtype)
    scale *= query.factor * key.factor
    attrs = {"scale": scale, "score_mod": score_mod, "zeroes_nan": pattern.zeroes_nan}
    y = record("flex_attention", q, k, v, *masks, **attrs)
    return y.astype(result.dtype, copy=False).reshape(graph.values[last.result].shape)


def _common_dtype(dtypes: Sequence[DType]) -> DType:
    return next((x for x in dtypes if all(holds(x, other) for other in dtypes)), float32)


def _without_repeated_heads(graph: Graph, x: Tensor, operand: Operand) -> Tensor:
    """Keep one of each run of heads that the operand's views read from the same memory."""
    if x.ndim < 3 or not operand.views or not is_static(x.shape[-3]):
        return x
    outer, heads, inner = math.prod(x.shape[:-3]), x.shape[-3], math.prod(x.shape[-2:])
    for group in (n for n in range(min(heads, _MAX_HEAD_SIZE), 1, -1) if heads % n == 0):
        shape = outer * heads // group, group, inner
        flat = flatten([Index.symbol(axis, size) for axis, size in enumerate(shape)], shape)
        for view in reversed(operand.views):
            ((_, flat),) = sources(graph, view, flat)
        if 1 not in symbols_of(flat):
            return x[..., ::group, :, :]
    return x
