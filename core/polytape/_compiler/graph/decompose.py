"""Decomposition: rewrites composite ops as primitives, and makes elementwise broadcasts explicit.

    %1 = softmax(%0)    ->    %1 = max(%0);  %2 = subtract(%0, broadcast_to(%1));  %3 = exp(%2); ...

An op's decomposition is ordinary tensor code, so this pass runs it under a recorder.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np

from polytape._base.dtypes import Spec
from polytape._base.errors import CompileError, OutOfMemoryError, PluginError
from polytape._base.op import Attrs, Decomposition, Elementwise, Gather, Op, Template
from polytape._base.symbolic.guards import NeedsValue
from polytape._compiler.target import Options, Target
from polytape._compiler.tuning.select import Selection
from polytape._compiler.tuning.versions import DynamicSelection
from polytape._tape.graph import Command, Graph, single
from polytape._tape.origin import Origin
from polytape._tensor import context
from polytape._tensor.checks import Check
from polytape._tensor.dispatch import as_tensor
from polytape._tensor.recorder import Recorder, value_of
from polytape._tensor.tensor import Tensor, call


def decompose(graph: Graph, target: Target) -> Graph:
    decomposer = _Decomposer(target)
    builder = decomposer.builder
    new = {value: builder.value(graph.values[value]) for value in graph.inputs}
    new |= {value: builder.constant(array) for value, array in graph.constants.items()}
    in_place_updates: dict[int, int] = {}
    with context.setting(context.recording, decomposer), context.no_grad_or_autocast():
        for command in graph.commands:
            builder.origin = command.origin
            operands = [decomposer.tensor(new[value]) for value in command.operands]
            specs = [graph.values[value] for value in command.results]
            try:
                results = decomposer.apply(command.op, operands, command.attrs, specs)
            except MemoryError as error:  # Some decompositions build a table as long as an axis.
                raise OutOfMemoryError(f"{command.op.name}: {error}") from None
            for value, spec, result in zip(command.results, specs, results, strict=True):
                new[value] = value_of(Tensor(spec, result))
            update = _in_place_update(graph, command, operands)
            if update is not None and update.spec.nbytes <= target.spec.binding_bytes:
                in_place_updates[command.operands[0]] = value_of(update)
    updates = {
        new[state]: in_place_updates.get(state, new[value])
        for state, value in graph.updates.items()
    }
    return builder.finish((new[v] for v in graph.inputs), (new[v] for v in graph.outputs), updates)


def _in_place_update(graph: Graph, command: Command, operands: list[Tensor]) -> Tensor | None:
    """Record a second form of an op that updates state, which writes only what changes.

    Readers of the new state, such as attention over a KV cache, keep using the first form. So
    neither has to wait for the other.
    """
    lowering = command.op.lowering
    if not isinstance(lowering, Decomposition) or lowering.in_place is None:
        return None
    if graph.updates.get(command.operands[0]) != command.result:
        return None
    return lowering.in_place(*operands, **command.attrs)


class Rewriter(Recorder):
    """Records the commands that replace another one. They get the origin set on the builder."""

    max_commands = max_values = math.inf

    def current_origin(self) -> Origin | None:
        return self.builder.origin


class _Decomposer(Rewriter):
    """Decomposes each op as it is recorded, so that decompositions may use composite ops."""

    def __init__(self, target: Target) -> None:
        super().__init__()
        self._target = target
        self._whole: dict[object, bool] = {}

    def apply(
        self, op: Op, operands: Sequence[Tensor | np.ndarray], attrs: Attrs, specs: Sequence[Spec]
    ) -> list[context.Data]:
        # An op's reference runs no run-time checks, so its decomposition must not either.
        if isinstance(op, Check):
            return []
        tensors = [as_tensor(x, self) for x in operands]
        if not any(spec.size for spec in specs):  # `simplify` removes empty results.
            return super().apply(op, tensors, attrs, specs)
        replacement = None
        match op.lowering:
            case Elementwise():
                tensors = [call("broadcast_to", x, specs[0].shape) for x in tensors]
            case Gather() as gather:
                replacement = self._chunked_gather(gather, tensors, attrs["axis"])
            case Template(rewrite=rewrite) if rewrite is not None:
                replacement = rewrite(self._target.spec, *tensors, **attrs)
            case Decomposition(function=function, offered=offered):
                if not (offered and self._has_kernels(op, tensors, attrs)):
                    found = function(*(x.detach() for x in tensors), **attrs)
                    return self._checked(op, found, specs)
        if replacement is not None:
            return [replacement.impl]
        return super().apply(op, tensors, attrs, specs)

    def _chunked_gather(self, gather: Gather, tensors: list[Tensor], axis: int) -> Tensor | None:
        """Split a gather whose table is larger than a binding. Any thread may need any row."""
        table, binding_bytes = tensors[0].spec, self._target.spec.binding_bytes
        if table.nbytes <= binding_bytes:
            return None
        row_bytes = math.prod(table.shape[axis + 1 :]) * table.dtype.itemsize
        # A workgroup may straddle two entries of the leading axes, so leave room to spare.
        rows = binding_bytes // 4 // row_bytes
        return gather.chunked(*tensors, axis, rows) if 0 < rows < table.shape[axis] else None

    def _has_kernels(self, op: Op, tensors: list[Tensor], attrs: Attrs) -> bool:
        body, target = single(op, [x.spec for x in tensors], attrs), self._target
        if body.signature not in self._whole:
            try:
                best = (DynamicSelection if body.variables else Selection)(
                    body, target, Options()
                ).best()
            except NeedsValue:
                return False
            self._whole[body.signature] = not isinstance(best, CompileError)
        return self._whole[body.signature]

    def _checked(
        self, op: Op, found: Tensor | Sequence[Tensor], specs: Sequence[Spec]
    ) -> list[context.Data]:
        results = [found] if isinstance(found, Tensor) else list(found)
        if [result.spec for result in results] != list(specs):
            raise PluginError(
                f"{op.name}: its decomposition gives {', '.join(str(r.spec) for r in results)}, "
                f"but its rule infers {', '.join(map(str, specs))}"
            )
        if self.captured:
            raise PluginError(f"{op.name}: its decomposition uses a tensor that is no operand")
        return [result.impl for result in results]
