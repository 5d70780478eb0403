"""Rewrites composite ops as primitives, and spells out every broadcast."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np

from polytape._base.dtypes import Spec
from polytape._base.errors import OutOfMemoryError, PluginError
from polytape._base.op import Attrs, Decomposition, Elementwise, Gather, Op
from polytape._compiler.target import Target
from polytape._tape.graph import Graph, single
from polytape._tape.origin import Origin
from polytape._tensor import context
from polytape._tensor.checks import Check
from polytape._tensor.dispatch import as_tensor
from polytape._tensor.methods import call
from polytape._tensor.recorder import Recorder, value_of
from polytape._tensor.tensor import Tensor


class Rewriter(Recorder):
    """Records the commands that a pass puts in another's place, with the builder's origin."""

    _max_length = _max_values = math.inf

    def _origin(self) -> Origin | None:
        return self.builder.origin


class _Expander(Rewriter):
    def __init__(self, target: Target) -> None:
        super().__init__()
        self._limits = target.limits
        self._binding_bytes, self._offers = target.limits.binding_bytes, target.extra_candidates

    def _apply(
        self, op: Op, operands: Sequence[Tensor | np.ndarray], attrs: Attrs, specs: Sequence[Spec]
    ) -> list[context.Data]:
        if isinstance(op, Check):  # An op means what its reference does, which runs none.
            return []
        tensors = [as_tensor(x, self) for x in operands]
        if not any(spec.size for spec in specs):  # `simplify` removes it.
            return super()._apply(op, tensors, attrs, specs)
        if isinstance(op.lowering, Elementwise):
            tensors = [call("broadcast_to", x, specs[0].shape) for x in tensors]
        if isinstance(op.lowering, Gather) and tensors[0].spec.nbytes > self._binding_bytes:
            # Any thread may need any slice, so no launch can have a window on just some.
            table, axis = tensors[0].spec, attrs["axis"]
            slice_bytes = math.prod(table.shape[axis + 1 :]) * table.dtype.itemsize
            # A workgroup may straddle two of the blocks that the leading axes count.
            if 0 < (rows := self._binding_bytes // 4 // slice_bytes) < table.shape[axis]:
                return [op.lowering.in_pieces(*tensors, axis, rows)._data]
        rewrite = getattr(op.lowering, "rewrite", None)
        if rewrite and (better := rewrite(self._limits, *tensors, **attrs)) is not None:
            return [better._data]
        if not isinstance(op.lowering, Decomposition) or (
            op.lowering.offered and self._offers(single(op, [x.spec for x in tensors], attrs))
        ):
            return super()._apply(op, tensors, attrs, specs)
        found = op.lowering.function(*(x.detach() for x in tensors), **attrs)
        results = [found] if isinstance(found, Tensor) else list(found)
        if [result.spec for result in results] != list(specs):
            raise PluginError(
                f"{op.name}: its decomposition gives {', '.join(str(r.spec) for r in results)}, "
                f"and its rule {', '.join(map(str, specs))}"
            )
        if self.captured:
            raise PluginError(f"{op.name}: its decomposition uses a tensor that is no operand")
        return [result._data for result in results]


def decompose(graph: Graph, target: Target) -> Graph:
    """An update that can be made in place is made apart from its readers, who need not wait."""
    expander, patched = _Expander(target), dict[int, int]()
    builder = expander.builder
    new = {value: builder.value(graph.values[value]) for value in graph.inputs}
    new |= {value: builder.constant(array) for value, array in graph.constants.items()}
    with context.setting(context.recording, expander), context.as_written():
        for command in graph.commands:
            builder.origin = command.origin
            operands = [expander.tensor(new[value]) for value in command.operands]
            specs = [graph.values[value] for value in command.results]
            try:
                found = expander._apply(command.op, operands, command.attrs, specs)
            except MemoryError as error:  # Some ops build a table as long as an axis.
                raise OutOfMemoryError(f"{command.op.name}: {error}") from None
            for value, spec, data in zip(command.results, specs, found, strict=True):
                new[value] = value_of(Tensor(spec, data))
            in_place = getattr(command.op.lowering, "in_place", None)
            if in_place and graph.updates.get(command.operands[0]) == command.result:
                update = in_place(*operands, **command.attrs)
                if update is not None and update.spec.nbytes <= target.limits.binding_bytes:
                    patched[command.operands[0]] = value_of(update)
    updates = {new[old]: patched.get(old, new[value]) for old, value in graph.updates.items()}
    return builder.finish((new[v] for v in graph.inputs), (new[v] for v in graph.outputs), updates)
