"""A dataflow analysis that finds losses which data parallelism would get wrong.

Averaging the ranks' gradients is exact if the loss is linear in sums over the rows:

    (x * mask).mean()                correct
    (x * mask).sum() / mask.sum()    wrong, because each rank divides by its own count

The analysis follows the batch axis from the step's arguments through the tape. Where it loses track
of that axis, it reports nothing.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator, Mapping
from typing import NamedTuple

from polytape import PolytapeError
from polytape.op import Spec
from polytape.plugin import Command, Graph
from polytape_distributed._mpi.op import mpi_all_reduce

# An unusual size, which shape inference carries to the result's batch axis.
_PROBE_SIZE = 1_000_003
_ADDITIVE = {"add", "subtract", "negative", "astype", "copy", "concat"}
_REGROUPING = {"sum", "mean", "reshape", "permute_dims", "slice", "concat"}
_CONTROL_FLOW = {"scan", "cond", "while_loop"}
_ALONG_AXES = {
    *("softmax", "log_softmax", "layer_norm", "rms_norm"),
    *("cumulative_sum", "cumulative_prod"),
}


class _Rows(NamedTuple):
    """A value with an entry for each of this rank's rows. `axis` is the batch axis, if known."""

    axis: int | None


class _PartialSum(NamedTuple):
    """A value that is linear in a sum over this rank's rows."""

    source: Command


class _Statistic(NamedTuple):
    """A value that a single process would compute from the other ranks' rows too."""

    source: Command


# None means that the value is the same on all ranks.
_Kind = _Rows | _PartialSum | _Statistic | None


def per_rank_statistic(graph: Graph, shards: Iterable[int]) -> Command | None:
    """Return a command that computes a per-rank statistic on which an output depends, if any.

    `shards` are the ids of the values that hold this rank's rows.
    """
    found = map(_classify(graph, shards).get, graph.outputs)
    return next((kind.source for kind in found if isinstance(kind, _Statistic)), None)


def unscaled_sum(graph: Graph, shards: Iterable[int], loss: int) -> Command | None:
    """Return a sum over the rows that is a term of the loss, if no factor can make it a mean."""
    kinds = _classify(graph, shards)

    def is_scaling(command: Command) -> bool:
        return command.op.name in ("multiply", "divide") and not all(
            map(kinds.get, command.operands)
        )

    def ancestors(value: int, kind: type) -> Iterator[Command]:
        """Yield the producers of `value` that are of `kind`, stopping at any scaling."""
        pending, seen = [value], set[int]()
        while pending:
            value = pending.pop()
            command = graph.producers.get(value)
            if command and value not in seen and isinstance(kinds.get(value), kind):
                seen.add(value)
                yield command
                passes_through = command.op.is_elementwise or command.op.name in _REGROUPING
                if passes_through and not is_scaling(command):
                    pending += command.operands

    for command in ancestors(loss, _PartialSum):
        rows = command.operands[0]
        over_rows = command.op.name == "sum" and isinstance(kinds[rows], _Rows)
        if over_rows and not any(map(is_scaling, ancestors(rows, _Rows))):
            return command
    return None


def _classify(graph: Graph, shards: Iterable[int]) -> dict[int, _Kind]:
    return _propagate(graph, dict.fromkeys(shards, _Rows(0)))


def _propagate(graph: Graph, kinds: dict[int, _Kind]) -> dict[int, _Kind]:
    for command in graph.commands:
        operands = [kinds.get(v) for v in command.operands]
        if command.op is mpi_all_reduce or not any(operands):
            continue
        if command.op.name in _CONTROL_FLOW and not _is_backward(command):
            kinds.update(zip(command.results, _after_regions(command, operands), strict=True))
        else:
            kinds.update(dict.fromkeys(command.results, _result_kind(graph, command, operands)))
    return kinds


def _is_backward(command: Command) -> bool:
    return command.origin is None or command.origin.backward


def _after_regions(command: Command, operands: list[_Kind]) -> list[_Kind]:
    """Classify the results of control flow. A loop's carries are iterated to a fixed point."""

    def after(name: str, given: list[_Kind]) -> list[_Kind]:
        graph = command.attrs[name].graph
        kinds = _propagate(graph, dict(zip(graph.inputs, given, strict=True)))
        return [kinds.get(value) for value in graph.outputs]

    if command.op.name == "cond":
        branches = (after(name, operands[1:]) for name in ("if_true", "if_false"))
        return [_strongest(operands[0], *pair) for pair in zip(*branches, strict=True)]
    count = command.attrs["carries"]
    end = count + command.attrs.get("scanned", 0)
    if _Rows(0) in operands[count:end]:  # Each step takes one row.
        return [_Rows(None)] * len(command.results)
    carries, others = (
        operands[:count],
        [*(_moved(x, -1) for x in operands[count:end]), *operands[end:]],
    )
    while True:
        results = after("body", carries + others)
        before, carries = carries, list(map(_strongest, carries, results))
        if list(map(type, carries)) == list(map(type, before)) and carries == before:
            break
    if command.op.name == "while_loop":
        return [_strongest(carries[0], kind) for kind in carries]
    return carries + [_moved(kind, 1) for kind in results[count:]]


def _moved(kind: _Kind, by: int) -> _Kind:
    return _Rows(kind.axis + by) if isinstance(kind, _Rows) and kind.axis is not None else kind


def _strongest(*kinds: _Kind) -> _Kind:
    """Return the kind of a value that may be any of these."""
    order = [type(None), _Rows, _PartialSum, _Statistic]
    return max(kinds, key=lambda kind: (order.index(type(kind)), kind != _Rows(None)))


def _result_kind(graph: Graph, command: Command, operands: list[_Kind]) -> _Kind:
    for kind in operands:
        if isinstance(kind, _Statistic):
            return kind
    for kind in operands:
        if isinstance(kind, _PartialSum):
            return _after_partial(command, operands, kind)
    axes = {
        i: x.axis for i, x in enumerate(operands) if isinstance(x, _Rows) and x.axis is not None
    }
    if _is_backward(command) or not axes or len(command.results) != 1:
        return _Rows(None)
    specs = [graph.values[value] for value in command.operands]
    return _after_rows(command, specs, graph.values[command.result], axes)


def _after_partial(command: Command, operands: list[_Kind], partial: _PartialSum) -> _Kind:
    name, own = command.op.name, [kind for kind in operands if kind is not None]
    if name in _ADDITIVE or (name == "where" and operands[0] is None):
        rows = [kind for kind in own if isinstance(kind, _Rows)]
        if any(kind.axis is not None for kind in rows):
            return _Statistic(partial.source)
        return _Rows(None) if rows else partial
    scales = name == "multiply" or (name == "divide" and operands[1] is None)
    if len(own) == 1 and (scales or not command.op.is_elementwise):
        return partial
    return _Statistic(partial.source)


def _after_rows(command: Command, specs: list[Spec], result: Spec, axes: dict[int, int]) -> _Kind:
    """Classify the result of an op on rows. `axes` maps operands to their known batch axes."""
    name, attrs = command.op.name, command.attrs
    if name == "batch_normalize" and axes.get(0, 1) != 1:
        return _Statistic(command)
    if 0 in axes and axes[0] in attrs.get("axes", (attrs.get("axis"),)):
        if name in ("sum", "mean"):
            return _PartialSum(command)
        if name in _ALONG_AXES or ("axes" in attrs and len(result.shape) < len(specs[0].shape)):
            return _Statistic(command)
    found = _batch_axes(command, specs, result, axes)
    if found is None:
        return _Rows(None)
    if len(found) > 1:  # Two batch axes mean that each row is paired with every other.
        return _Statistic(command)
    if found:
        return _Rows(found.pop())
    return _PartialSum(command) if name == "matmul" else _Rows(None)


def _batch_axes(
    command: Command, specs: list[Spec], result: Spec, axes: Mapping[int, int]
) -> set[int] | None:
    """Return the result's batch axes, or None if they cannot be determined."""
    name, shape = command.op.name, result.shape
    if command.op.is_elementwise or name in ("broadcast_to", "slice"):
        moved = {i: axis + len(shape) - len(specs[i].shape) for i, axis in axes.items()}
        whole = all(shape[moved[i]] == specs[i].shape[axis] for i, axis in axes.items())
        return set(moved.values()) if whole else None
    if name == "reshape":
        before = math.prod(specs[0].shape[: axes[0]])
        starts = [i for i, size in enumerate(shape) if size > 1 and math.prod(shape[:i]) == before]
        size = specs[0].shape[axes[0]]
        return {starts[0]} if starts and size and shape[starts[0]] % size == 0 else None
    probes = list(specs)
    for i, axis in axes.items():
        sizes, dtype = specs[i]
        probes[i] = Spec((*sizes[:axis], _PROBE_SIZE, *sizes[axis + 1 :]), dtype)
    try:
        (probed,) = command.op.infer(probes, command.attrs)
    except PolytapeError:
        return None
    return {axis for axis, size in enumerate(probed.shape) if size == _PROBE_SIZE}
