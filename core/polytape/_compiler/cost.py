"""Rough costs, by which passes choose between storing a value and computing it again."""

from __future__ import annotations

import functools
from collections import Counter
from collections.abc import Iterable, Sequence

from polytape._base.errors import CompileError
from polytape._base.op import Contraction, Elementwise, Gather, Template
from polytape._compiler.clusters import Usage, is_elementwise
from polytape._compiler.materialize import is_patch
from polytape._kernel import ir
from polytape._kernel.builder import Builder
from polytape._kernel.control import Variable
from polytape._kernel.scalar import constant
from polytape._tape.graph import Command, Graph
from polytape._templates.candidate import ceil_div

# In scalar operations: what a GPU does in the time of a launch, and of moving a byte.
LAUNCH = 1 << 22
BYTE = 8

_DEAR = 8
_DEAR_OPS = "divide modulo fmod exp log sqrt sin cos tanh atan2 erf pow"
_TILE = 32  # A matmul reads a factor about once for this many rows or columns of the other.


def evaluations(usage: Usage, value: int, user: Command) -> int:
    """How many elements of the value the user reads, with repeats."""
    reads = {slot: usage.size(user.operands[slot]) for slot in usage.slots(user, value)}
    if isinstance(user.op.lowering, Contraction):
        *_, m, n = usage.graph.values[user.result].shape
        return reads.get(0, 0) * ceil_div(n, _TILE) + reads.get(1, 0) * ceil_div(m, _TILE)
    if isinstance(user.op.lowering, Gather):
        return usage.size(user.result) * sum(map(bool, reads.values()))
    if isinstance(user.op.lowering, Template) and (times := user.op.lowering.reads):
        if callable(times):
            times = times(*(usage.graph.values[operand] for operand in user.operands))
        return sum(size * times[min(i, len(times) - 1)] for i, size in reads.items())
    return sum(map(usage.size, {user.operands[slot] for slot in reads}))


def demand(usage: Usage, commands: Sequence[Command], stored: Iterable[int]) -> Counter[int]:
    """How many elements of each value one kernel with these commands evaluates, with repeats."""
    counts = Counter({value: usage.size(value) for value in stored})
    # Readers of one view mostly read it at one place, which is then evaluated once.
    by_view = Counter[object](counts)
    for command in reversed(commands):
        for view in command.operands:
            if (base := usage.base(view)) is None:
                continue
            pointwise = is_elementwise(command)
            count = counts[command.result] if pointwise else evaluations(usage, base, command)
            key = (command, view) if isinstance(command.op.lowering, Gather) else view
            counts[base] += max(count - by_view[key], 0)
            by_view[key] = max(count, by_view[key])
    return counts


def must_be_stored(usage: Usage, value: int, user: Command) -> bool:
    """Whether the user takes the value's memory over."""
    return is_patch(user) and usage.base(user.operands[0]) == value


def is_layout(command: Command) -> bool:
    return isinstance(command.op.lowering, Elementwise) and command.op.lowering.stored


class Costs:
    """Roughly how many instructions an element of each pointwise command takes."""

    def __init__(self, graph: Graph) -> None:
        self._graph, self._known = graph, dict[object, int]()
        self.of = functools.cache(self._of)

    def _of(self, command: Command) -> int:
        if command.op.is_inline:
            return 0
        if isinstance(command.op.lowering, Gather):
            return _DEAR
        dtypes = tuple(self._graph.values[value].dtype for value in command.operands)
        if (key := (command.op, dtypes, repr(command.attrs))) not in self._known:
            builder = Builder(ir.Routine(1, 1))
            try:
                with builder.active():
                    scalars = [Variable(constant(0, dtype)).get() for dtype in dtypes]
                    start = len(builder.routine.body)
                    command.op.lowering.expression(*scalars, **command.attrs)  # type: ignore[union-attr]
            except (CompileError, TypeError):
                return LAUNCH
            ops = [getattr(statement, "op", "") for statement in builder.routine.body[start:]]
            dear = sum(op.startswith(tuple(_DEAR_OPS.split())) for op in ops)
            self._known[key] = builder.routine.iterations + len(ops) + dear * (_DEAR - 1)
        return self._known[key]
