"""In-place scatter: an update of state, such as a KV cache, writes only the rows that change.

    %2 = scatter(%cache, %positions, %1)        %2 = write_rows(%cache, addresses(%positions), %1)
    %3 = attention(%q, %2, ...)            ->   %3 = attention(%q, %2, ...)
    %cache <- %2                                %cache <- %2

Readers then see the new state as one plain buffer. The scatter may go through reshapes, transposes
and a slice of the state, as `cache[layer, sequences, :, positions] = new` does. The addresses come
from applying those views to an iota, so they are only index arithmetic.

A small decoding step is bound by its launches, so it keeps the two forms that `decompose` gives it.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from polytape._base.dtypes import Shape, int32
from polytape._base.symbolic.bounds import always_at_most
from polytape._base.symbolic.sizes import hint, is_static
from polytape._compiler.graph.splice import (
    Replacement,
    Splicer,
    Uses,
    record,
    splice,
    through_views,
)
from polytape._compiler.target import Target
from polytape._kernel.index import Index, any_index
from polytape._tape.graph import Command, Graph
from polytape._templates.fused import sources
from polytape._templates.gemm.gemv_config import MAX_VECTORS
from polytape._tensor.tensor import Tensor, call

_DROPPED = 2**31 - 1  # What `row_number` gives for an index that is out of range.
_MAX_UNROLLED = 8  # So few indices are compared in the kernel that writes.
_MAX_PAIRWISE = 2048  # Up to this many indices are compared in pairs. More are sorted.
_INVERTIBLE = ("reshape", "permute_dims")


class _Update(NamedTuple):
    """A scatter into `views` of `base`. The command `last` gives the updated `base`."""

    base: int
    views: Sequence[Command]
    scatter: Command
    last: Command


def scatter_in_place(graph: Graph, target: Target) -> Graph:
    if not any(command.op.name == "scatter" for command in graph.commands):
        return graph
    uses = Uses(graph)
    found = (_match(graph, uses, c) for c in uses.commands if c.op.name == "scatter")
    updates = {update.last.result: update for update in found if update is not None}
    replacements: dict[Command, Replacement] = {}
    for state, value in graph.updates.items():
        spec, chain = graph.values[state], []
        while value in updates:
            chain.append(updates[value])
            value = chain[-1].base
        fits = spec.nbytes <= target.spec.binding_bytes and spec.size < _DROPPED
        if value == state and fits and not _is_small_step(graph, chain):
            replacements |= {x.last: functools.partial(_write, graph, x) for x in chain}
    return splice(graph, replacements)


def _is_small_step(graph: Graph, chain: Sequence[_Update]) -> bool:
    """Return whether the update is of one token, in so few sequences that it comes from a GEMV."""
    if len(chain) != 1 or chain[0].views:
        return False
    scatter = chain[0].scatter
    state, indices, _ = (graph.values[value] for value in scatter.operands)
    # With three axes or fewer, the first is taken for the heads and not for a batch.
    sequences = state.shape[0] if len(state.shape) > 3 and scatter.attrs["axis"] else 1
    return indices.size == 1 and always_at_most(sequences, MAX_VECTORS)


def _match(graph: Graph, uses: Uses, scatter: Command) -> _Update | None:
    """Find the tensor that the scatter changes, if the views around the scatter cancel."""
    if not all(graph.values[value].size for value in scatter.operands):
        return None
    base, views = scatter.operands[0], list[Command]()
    while (view := graph.producers.get(base)) and view.op.name in _INVERTIBLE:
        base, views = view.operands[0], [view, *views]
    last, after = scatter, list[Command]()
    element = any_index("element", graph.values[base].size)
    while (
        graph.values[last.result] != graph.values[base]
        or _address(graph, [*views, *after], element) != element
    ):
        user = uses.only_user(last.result)
        if user is None or user.op.name not in _INVERTIBLE:
            return None
        last = user
        after.append(user)

    part, overlay = graph.producers.get(base), uses.only_user(last.result)
    if part is None or part.op.name != "slice":
        return _Update(base, views, scatter, last)
    is_put_back = (
        overlay is not None
        and overlay.op.name == "overlay"
        and overlay.operands == (part.operands[0], last.result)
        and all(overlay.attrs[name] == part.attrs[name] for name in ("starts", "steps"))
    )
    if overlay is None or not is_put_back:
        return None
    return _Update(part.operands[0], [part, *views], scatter, overlay)


def _address(graph: Graph, views: Sequence[Command], flat: Index) -> Index:
    """Map a position in the last view's result to one in the first view's operand."""
    for view in reversed(views):
        ((_, flat),) = sources(graph, view, flat)
    return flat


def _row_length(graph: Graph, views: Sequence[Command], shape: Shape, axis: int) -> int:
    """Return how many elements after `axis` are contiguous and aligned in the views' operand."""
    for first in range(axis + 1, len(shape)):
        length = math.prod(shape[first:])
        row, column = any_index("row", math.prod(shape[:first])), any_index("column", length)
        start = _address(graph, views, row * length)
        is_contiguous = _address(graph, views, row * length + column) == start + column
        size = graph.values[views[0].operands[0]].size if views else length
        if is_contiguous and start % length == Index() and size % length == 0:
            return length
    return 1


def _write(graph: Graph, update: _Update, splicer: Splicer) -> Tensor:
    x, axis = splicer[update.base], update.scatter.attrs["axis"]
    shape = graph.values[update.scatter.result].shape
    indices, values = (splicer[value] for value in update.scatter.operands[1:])
    length = _row_length(graph, update.views, shape, axis)
    targets = record("row_number", np.zeros((), int32), indices, size=shape[axis])

    addresses = through_views(_iota(x.size).reshape(x.shape), update.views)
    addresses = addresses.reshape(math.prod(shape[:axis]), shape[axis], -1, length)[..., 0]
    rows = record("gather", addresses, targets, axis=1) // length
    rows = call("where", _is_written(targets)[:, None], rows, _DROPPED)
    return record("write_rows", x, rows.reshape(-1), values.reshape(-1, length))


def _is_written(targets: Tensor) -> Tensor:
    """Return which indices are in range, and are not repeated by a later one."""
    inside, ranks = targets != _DROPPED, _iota(targets.size)
    most = _MAX_PAIRWISE if is_static(targets.size) else 8 * _MAX_PAIRWISE
    if is_static(targets.size) and targets.size <= _MAX_UNROLLED:
        for later in range(1, targets.size):
            inside = inside & ((targets != targets[later]) | (ranks >= later))
        return inside
    if hint(targets.size) <= _MAX_PAIRWISE and targets.size <= most:
        return inside & ~((targets[:, None] == targets) & (ranks[:, None] < ranks)).any(1)
    order = call("argsort", targets)
    last = call("searchsorted", record("gather", targets, order, axis=0), targets, side="right") - 1
    return inside & (record("gather", order, last, axis=0) == ranks)


def _iota(size: int) -> Tensor:
    return record("positions", size=size, dtype=int32)
