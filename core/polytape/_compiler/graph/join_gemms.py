"""Horizontal GEMM fusion: GEMMs that share their left operand become one, as in a fused QKV.

    %1 = add(matmul(%x, %wq), %bq)        %3 = add(matmul(%x, join(%wq, %wk)), join(%bq, %bk))
    %2 = add(matmul(%x, %wk), %bk)   ->   %1, %2 = slices of %3

One large grid fills the device better than several small ones. The weights must not change during
a run, so that their concatenation is hoisted. It is a second copy of them, so the time that a join
saves has to be worth its memory.
"""

from __future__ import annotations

import functools
from collections import defaultdict
from collections.abc import Container, Sequence
from typing import NamedTuple

import numpy as np

from polytape._base.dtypes import DType, is_half, kind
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
        if 1 < len(group) < target.spec.bindings - 1 and _pays(graph, uses, group, target.spec):
            joined = _Joined(graph, group)
            replacements |= {x.last: functools.partial(joined.part, x) for x in group}
    return splice(graph, replacements)


def _projection(
    graph: Graph, uses: Uses, unchanging: Container[int], matmul: Command
) -> _Projection | None:
    x, right = (graph.values[value] for value in matmul.operands)
    if not (len(x.shape) == len(right.shape) == 2 and kind(x.dtype) == "f"):
        return None
    weight = _weight(graph, unchanging, matmul.operands[1])
    if weight is None or x.shape[0] < _MIN_ROWS:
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


def _pays(graph: Graph, uses: Uses, group: Sequence[_Projection], spec: DeviceSpec) -> bool:
    """Return whether a join saves more time in each run than reading the copy once would take."""
    x, costs = graph.values[group[0].matmul.operands[0]], spec.costs
    results = [graph.values[projection.matmul.result] for projection in group]
    (rows, depth), widths = x.shape, [result.shape[1] for result in results]
    copy, stored = depth * sum(widths) * x.dtype.itemsize, sum(y.nbytes for y in results)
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
    saved += (len(group) - 1) * (costs.launch_seconds + x.nbytes / costs.bytes_per_second)
    for projection, result in zip(group, results, strict=True):
        if _has_epilogue(uses, projection.last.result):  # It becomes a pass of its own.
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
