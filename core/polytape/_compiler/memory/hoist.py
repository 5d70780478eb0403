"""Loop-invariant code motion: hoists work that depends only on read-only state out of the run.

before:  each run: %1 = multiply(%weight, %scale); %2 = matmul(%x, %1)
after:   when %weight or %scale has changed: %1 = multiply(%weight, %scale)
         each run: %2 = matmul(%x, %1)
"""

from __future__ import annotations

from collections.abc import Collection, Iterable
from dataclasses import replace

from polytape._compiler.fusion.order import Task
from polytape._compiler.fusion.reasons import Reason
from polytape._compiler.graph.commands import fixes_layout
from polytape._tape.graph import Graph

_MIN_BYTES = 1024  # A task that reads less shares a launch with others, so it costs little.
_MAX_PADDING = 8  # How many times larger padding can make a reordered weight.


def hoist(graph: Graph, tasks: list[Task], state: Collection[int]) -> list[Task]:
    """Return the tasks with the hoisted ones first.

    One that writes more than it reads stays, unless it exists to prepare a weight for a kernel.
    """

    def nbytes(values: Iterable[int]) -> int:
        return sum(graph.values[value].nbytes for value in values)

    def is_worth_keeping(task: Task) -> bool:
        read, written, commands = nbytes(task.inputs), nbytes(task.outputs), task.body.commands
        if any(map(fixes_layout, commands)) and not any(c.op.is_inline for c in commands):
            return written <= _MAX_PADDING * read
        return max(written, _MIN_BYTES) <= read

    invariant = {*state, *graph.constants} - graph.updates.keys()
    results = set(graph.results)
    hoisted, rest = [], []
    for task in tasks:
        if (
            invariant.issuperset(task.inputs)
            and not task.body.variables
            and results.isdisjoint(task.outputs)
            and is_worth_keeping(task)
            and not any(command.op.effects for command in task.body.commands)
        ):
            invariant.update(task.outputs)
            hoisted.append(replace(task, hoisted=True))
        else:
            rest.append(task)
    kept = kept_between_runs(hoisted + rest)
    for i, task in enumerate(hoisted):
        pairs = zip(task.outputs, task.reasons, strict=True)
        hoisted[i] = replace(
            task, reasons=tuple(Reason.HOISTED if v in kept else x for v, x in pairs)
        )
    return hoisted + rest


def kept_between_runs(tasks: list[Task]) -> set[int]:
    """Return the buffers that hoisted tasks write and the others read."""
    written = {buffer for task in tasks if task.hoisted for buffer in task.outputs}
    return written.intersection(
        buffer for task in tasks if not task.hoisted for buffer in task.inputs
    )
