"""Horizontal GEMM fusion: GEMMs that share their left operand become one, as in a fused QKV.

    %1 = add(matmul(%x, %wq), %bq)        %3 = add(matmul(%x, join(%wq, %wk)), join(%bq, %bk))
    %2 = add(matmul(%x, %wk), %bk)   ->   %1, %2 = slices of %3

One large grid fills the device better than several small ones. The weights must not change during
a run, so that their concatenation is hoisted. It is a second copy of them, so the time that a join
saves has to be worth its memory.
"""

from __future__ import annotations

import functools
import math
from collections import defaultdict
from collections.abc import Container, Sequence
from itertools import accumulate
from typing import NamedTuple

import numpy as np

from polytape._base.dtypes import DType, Spec, is_half, kind
from polytape._base.symbolic.sizes import hint
from polytape._compiler.graph.commands import is_elementwise
from polytape._compiler.graph.splice import (
    Replacement,
    Splicer,
    Uses,
    record,
    splice,
    unchanging_state,
)
from polytape._compiler.target import Target
from polytape._device_spec import DeviceSpec
from polytape._tape.graph import Command, Graph
from polytape._templates.candidate import ceil_div
from polytape._tensor.tensor import Tensor, call

_MIN_ROWS = 65  # With fewer, a GEMM is bound by reading its weights, which a join does not reduce.
_MAX_COPY = 4  # The concatenated weights are at most so many times the size of the activations.
_MIN_HOISTED_BYTES = 1024  # A shorter bias would be concatenated in each run.
_TILE = 128  # The rows and columns of a typical workgroup's part of the result.
_MATRIX_UNIT_SPEEDUP = 8  # Over scalar arithmetic, at the least.


class _Weight(NamedTuple):
    """A state tensor that the graph does not update, perhaps transposed, and perhaps narrowed."""

    value: int
    is_transposed: bool = False


class _Projection(NamedTuple):
    """A matmul by a weight. `last` is the addition of its bias, or else the matmul itself."""

    matmul: Command
    weight: _Weight
    bias: _Weight | None
    last: Command


def join_gemms(graph: Graph, target: Target) -> Graph:
    unchanging = unchanging_state(graph, target)
    matmuls = [command for command in graph.commands if command.op.name == "matmul"]
    if target.spec.cpu or not unchanging or len(matmuls) < 2:
        return graph
    uses, siblings = Uses(graph), defaultdict[tuple[int, bool], list[_Projection]](list)
    for matmul in matmuls:
        projection = _projection(graph, uses, unchanging, matmul)
        if projection is not None:
            siblings[matmul.operands[0], projection.weight.is_transposed].append(projection)

    replacements: dict[Command, Replacement] = {}
    for group in siblings.values():
        if 1 < len(group) < target.spec.bindings - 1 and _plain_pays(
            graph, uses, group, target.spec
        ):
            joined = _Joined(graph, group)
            replacements |= {x.last: functools.partial(joined.part, x) for x in group}
    return splice(graph, replacements)


def join_quantized_gemms(graph: Graph, target: Target) -> Graph:
    """Do the same for quantized weights, before their op is decomposed."""
    linears = [command for command in graph.commands if command.op.name == "quantized_linear"]
    if target.spec.cpu or len(linears) < 2:
        return graph
    unchanging, siblings = unchanging_state(graph, target), defaultdict[object, list[Command]](list)
    for command in linears:
        x, *parts = command.operands
        *batch, depth = graph.values[x].shape
        if (
            depth
            and hint(math.prod(batch)) >= _MIN_ROWS
            and all(part in unchanging for part in parts)
        ):
            layouts = ((graph.values[x].shape[1:], graph.values[x].dtype) for x in parts)
            siblings[x, repr(command.attrs), *layouts].append(command)

    uses, replacements = Uses(graph), dict[Command, Replacement]()
    for group in siblings.values():
        x_spec, results = graph.values[group[0].operands[0]], [command.result for command in group]
        copy = sum(graph.values[part].nbytes for command in group for part in command.operands[1:])
        is_small = 1 < len(group) < target.spec.bindings - 1
        if is_small and _pays(graph, uses, x_spec, results, copy, target.spec):
            widths, joined = [graph.values[y].shape[-1] for y in results], _quantized_product(group)
            for command, width, end in zip(group, widths, accumulate(widths), strict=True):
                replacements[command] = functools.partial(_columns, joined, slice(end - width, end))
    return splice(graph, replacements)


def _quantized_product(group: Sequence[Command]) -> Replacement:
    @functools.cache
    def product(splicer: Splicer) -> Tensor:
        (x, *_), *parts = zip(*(command.operands for command in group), strict=True)
        joined = (record("join", *(splicer[value] for value in own), axis=0) for own in parts)
        return record("quantized_linear", splicer[x], *joined, **group[0].attrs)

    return product


def _columns(product: Replacement, columns: slice, splicer: Splicer) -> Tensor:
    return product(splicer)[..., columns]


def _projection(
    graph: Graph, uses: Uses, unchanging: Container[int], matmul: Command
) -> _Projection | None:
    x, right = (graph.values[value] for value in matmul.operands)
    if not (len(x.shape) == len(right.shape) == 2 and kind(x.dtype) == "f"):
        return None
    weight = _weight(graph, unchanging, matmul.operands[1])
    if weight is None or hint(x.shape[0]) < _MIN_ROWS:
        return None
    value = matmul.result
    while (user := uses.only_user(value)) and user.op.name == "reshape":
        value = user.result
    if user and user.op.name == "add" and graph.values[value].shape[-1:] == right.shape[1:]:
        broadcast = graph.producers.get(next(v for v in user.operands if v != value))
        if broadcast and broadcast.op.name == "broadcast_to":
            bias = _weight(graph, unchanging, broadcast.operands[0])
            if bias and graph.values[bias.value].shape == right.shape[1:]:
                return _Projection(matmul, weight, bias, user)
    return _Projection(matmul, weight, None, matmul)


def _weight(graph: Graph, unchanging: Container[int], value: int) -> _Weight | None:
    """Look behind a transpose, and behind the cast that autocast adds."""
    is_transposed, is_cast = False, False
    while (command := graph.producers.get(value)) is not None:
        if command.op.name == "permute_dims" and command.attrs["axes"] == (1, 0):
            is_transposed = not is_transposed
        elif command.op.name == "astype" and is_half(command.attrs["dtype"]) and not is_cast:
            is_cast = True
        else:
            return None
        value = command.operands[0]
    is_weight = value in unchanging and kind(graph.values[value].dtype) == "f"
    return _Weight(value, is_transposed) if is_weight else None


def _plain_pays(graph: Graph, uses: Uses, group: Sequence[_Projection], spec: DeviceSpec) -> bool:
    x, results = graph.values[group[0].matmul.operands[0]], [x.last.result for x in group]
    copy = sum(graph.values[projection.matmul.operands[1]].nbytes for projection in group)
    return _pays(graph, uses, x, results, copy, spec)


def _pays(
    graph: Graph, uses: Uses, x: Spec, values: Sequence[int], copy: int, spec: DeviceSpec
) -> bool:
    """Return whether a join saves more time in each run than reading the copy once would take."""
    x, results = hint(x), [hint(graph.values[value]) for value in values]
    costs, depth = spec.costs, x.shape[-1]
    rows, stored = x.size // depth, sum(y.nbytes for y in results)
    widths = [result.size // rows for result in results]
    if copy > _MAX_COPY * (x.nbytes + stored) or max(copy, stored) > spec.binding_bytes:
        return False
    if sum(widths) * x.dtype.itemsize < _MIN_HOISTED_BYTES:
        return False
    if any(width % 8 for width in widths):  # The slices would not be aligned for wide loads.
        return False

    def waves(width: int) -> int:
        return ceil_div(ceil_div(rows, _TILE) * ceil_div(width, _TILE), spec.cores)

    wave_seconds = spec.cores * min(rows, _TILE) * _TILE * depth / _fmas_per_second(x.dtype, spec)
    saved = (sum(map(waves, widths)) - waves(sum(widths))) * wave_seconds
    saved += (len(values) - 1) * (costs.launch_seconds + x.nbytes / costs.bytes_per_second)
    for value, result in zip(values, results, strict=True):
        if _has_epilogue(uses, value):  # It becomes a pass of its own.
            saved -= costs.launch_seconds + 2 * result.nbytes / costs.bytes_per_second
    return saved >= copy / costs.bytes_per_second


def _fmas_per_second(dtype: DType, spec: DeviceSpec) -> float:
    has_units = is_half(dtype) and bool(spec.matrix_units)
    return spec.costs.ops_per_second * (_MATRIX_UNIT_SPEEDUP if has_units else 1)


def _has_epilogue(uses: Uses, value: int) -> bool:
    """Return whether the value is a result, or has elementwise work that a GEMM could do."""
    if uses.count(value) > len(uses.users(value)):
        return True
    return any(
        is_elementwise(user) or (user.op.name == "reshape" and _has_epilogue(uses, user.result))
        for user in uses.users(value)
    )


class _Joined:
    """Records the joined GEMM where the first of its parts is needed."""

    def __init__(self, graph: Graph, group: Sequence[_Projection]) -> None:
        self._graph, self._group = graph, group
        self._widths = [graph.values[x.matmul.result].shape[1] for x in group]
        self._result: Tensor | None = None

    def part(self, projection: _Projection, splicer: Splicer) -> Tensor:
        if self._result is None:
            self._result = self._record(splicer)
        i = self._group.index(projection)
        columns = self._result[:, sum(self._widths[:i]) : sum(self._widths[: i + 1])]
        return columns.reshape(self._graph.values[projection.last.result].shape)

    def _record(self, splicer: Splicer) -> Tensor:
        first = self._group[0]
        x, is_transposed = splicer[first.matmul.operands[0]], first.weight.is_transposed

        def read(weight: _Weight) -> Tensor:
            return splicer[weight.value].astype(x.dtype, copy=False)

        weights = (read(projection.weight) for projection in self._group)
        joined = record("join", *weights, axis=0 if is_transposed else 1)
        y = record("matmul", x, joined.T if is_transposed else joined)
        if all(projection.bias is None for projection in self._group):
            return y
        # Adding -0.0 changes no number, not even -0.0.
        biases = (
            np.full(width, -0.0, x.dtype) if projection.bias is None else read(projection.bias)
            for projection, width in zip(self._group, self._widths, strict=True)
        )
        return record("add", y, call("broadcast_to", record("join", *biases, axis=0), y.shape))
