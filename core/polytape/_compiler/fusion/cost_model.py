"""The cost function behind every fusion decision that trades arithmetic against memory traffic.

    cost(kernel) = launches + bytes loaded and stored + scalar operations executed

The unit is the time of one scalar operation at the device's peak rate. The prices of a byte and
of a launch in that unit come from `DeviceSpec.costs`.
"""

from __future__ import annotations

from collections.abc import Collection, Hashable, Mapping, Sequence
from typing import NamedTuple

from polytape._base.errors import CompileError
from polytape._base.lru import Lru
from polytape._base.op import Elementwise, Gather
from polytape._base.symbolic.sizes import hint
from polytape._compiler.fusion.fusion_graph import FusionGraph
from polytape._compiler.graph.commands import is_padding, is_reduction
from polytape._kernel import ir
from polytape._kernel.builder import Builder
from polytape._kernel.control import Variable
from polytape._kernel.scalar import constant
from polytape._tape.graph import Command
from polytape._templates.prologue import Prologue, prologue_of

# A small kernel usually shares its launch with others, so it is charged only this part of one.
_LAUNCH_SHARE = 1 / 8
_CACHED_ESTIMATES = 256
_SLOW_OP_COST = 8
_SLOW_OPS = (
    *("divide", "modulo", "fmod", "sqrt", "pow"),
    *("exp", "log", "sin", "cos", "tanh", "atan2", "erf"),
)


class Estimate(NamedTuple):
    """The cost of a kernel, and how many elements of each value it evaluates, repeats included."""

    cost: int
    evaluations: Mapping[int, int]


class CostModel:
    def __init__(self, fusion: FusionGraph) -> None:
        self._fusion, self._flow, self._values = fusion, fusion.flow, fusion.graph.values
        costs = fusion.spec.costs
        self._launch = round(costs.launch_seconds * costs.ops_per_second * _LAUNCH_SHARE)
        self._byte = max(round(costs.ops_per_second / costs.bytes_per_second), 1)
        self._op_costs: dict[Command, int] = {}
        self._traced_costs: dict[Hashable, int] = {}
        self._prologues: dict[Command, Prologue] = {}
        self._estimates: Lru[Hashable, Estimate] = Lru(_CACHED_ESTIMATES)

    def estimate(self, commands: Sequence[Command], stores: Collection[int]) -> Estimate:
        """Estimate one kernel that runs these commands, which are in tape order."""
        key = tuple(commands), frozenset(stores)
        return self._estimates.get(key) or self._estimates.put(key, self._estimate(*key))

    def traffic_cost(self, value: int, elements: int | None = None) -> int:
        """Return the cost of loading or storing a value, or so many of its elements."""
        size = self._flow.elements(value)
        moved = size if elements is None else min(elements, size)
        return moved * self._values[value].dtype.itemsize * self._byte

    def op_cost(self, command: Command) -> int:
        """Return the cost of one element of an elementwise command."""
        if is_padding(self._fusion.graph, command):
            return 0  # It becomes the predicate of a load, which many elements share.
        if command not in self._op_costs:
            dtypes = tuple(self._values[value].dtype for value in command.operands)
            key = command.op, dtypes, repr(command.attrs)
            if key not in self._traced_costs:
                self._traced_costs[key] = self._trace_cost(command)
            self._op_costs[command] = self._traced_costs[key]
        return self._op_costs[command]

    def prologue(self, command: Command) -> Prologue:
        """Return what the template of a command that is not elementwise declares."""
        if command not in self._prologues:
            # A template chooses its kernel by what it really loads, such as packed weights.
            producers = map(self._fusion.graph.producers.get, self._flow.reads(command))
            inline = [x for x in producers if x is not None and x.op.is_inline]
            body, _ = self._fusion.extract([*inline, command], list(command.results))
            self._prologues[command] = prologue_of(body, self._fusion.spec)
        return self._prologues[command]

    def _estimate(self, commands: Sequence[Command], stores: Collection[int]) -> Estimate:
        if not commands:
            return Estimate(0, {})
        elementwise = [command for command in commands if command in self._flow.elementwise]
        anchors = [command for command in commands if command not in self._flow.elementwise]
        counts = self._count_evaluations(commands, anchors, stores)
        arithmetic = sum(counts.get(c.result, 0) * self.op_cost(c) for c in elementwise)
        traffic = sum(self.traffic_cost(v, counts[v]) for v in self._flow.loads(commands))
        traffic += sum(map(self.traffic_cost, stores))
        # Each reduction makes a workgroup wait about as long as a launch does. In a GEMV's
        # prologue that wait overlaps with the loads of the matrix.
        waits = len(anchors) if all(map(is_reduction, anchors)) else 0
        return Estimate(self._launch * (1 + waits) + traffic + arithmetic, counts)

    def _count_evaluations(
        self, commands: Sequence[Command], anchors: Sequence[Command], stores: Collection[int]
    ) -> dict[int, int]:
        """Propagate the demand for elements backwards, from the stores to the loads."""
        flow, template = self._flow, self.prologue(anchors[-1]) if anchors else Prologue()
        counts = {value: flow.elements(value) for value in stores}
        # The users of one view mostly read it at the same index, where it is evaluated only once.
        by_view: dict[Hashable, int] = {value: flow.elements(value) for value in stores}
        for command in reversed(commands):
            is_gather = isinstance(command.op.lowering, Gather)
            for slot, view, base in flow.operands[command]:
                if command in flow.elementwise:
                    count = counts.get(command.results[0], 0)
                elif is_reduction(command):
                    count = flow.elements(view) * template.reduction_repeats
                else:
                    count = flow.elements(view) * template.reads_of(slot)
                key = (command, view) if is_gather else view
                added = max(count - by_view.get(key, 0), 0)
                by_view[key] = by_view.get(key, 0) + added
                counts[base] = counts.get(base, 0) + added
                if template.max_repeats is not None:
                    counts[base] = min(counts[base], template.max_repeats * flow.elements(base))
        return counts

    def _trace_cost(self, command: Command) -> int:
        """Trace the op's scalar expression, and count its instructions."""
        lowering = command.op.lowering
        if not isinstance(lowering, Elementwise):
            return _SLOW_OP_COST
        if lowering.inline:
            return 0
        builder = Builder(ir.KernelBody(1, 1))
        try:
            with builder.active():
                dtypes = (self._values[value].dtype for value in command.operands)
                scalars = [Variable(constant(0, dtype)).get() for dtype in dtypes]
                start = len(builder.body.statements)
                lowering.expression(*scalars, **command.attrs)
        except (CompileError, TypeError):
            return self._launch  # Lowering reports the error. Until then, do not duplicate the op.
        ops = (getattr(statement, "op", "") for statement in builder.body.statements[start:])
        instructions = sum(_SLOW_OP_COST if op.startswith(_SLOW_OPS) else 1 for op in ops)
        return instructions + hint(builder.body.iterations)
