"""In-place buffer reuse: an output takes the buffer of a dead input, or of the state it updates.

    before:  %2 = relu(%1);  %new_weight = subtract(%weight, %2)        four buffers
    after:   %1 = relu(%1);  %weight = subtract(%weight, %1)            two

An update that cannot be made in place is followed by a copy at the end of the run.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace

from polytape._base.dtypes import Spec
from polytape._base.registry import registry
from polytape._compiler.fusion.order import Task
from polytape._compiler.fusion.reasons import Reason
from polytape._compiler.graph.commands import is_reduction, updates_in_place
from polytape._compiler.memory.hoist import kept_between_runs
from polytape._kernel.index import any_index
from polytape._tape.graph import Graph, single
from polytape._templates.fused import anchors, leaves
from polytape._templates.reduce.problem import Space


def reuse_buffers(graph: Graph, tasks: list[Task], may_alias: Callable[[Task], bool]) -> list[Task]:
    """Return the tasks with their final buffer ids, and with the copies that these need.

    `may_alias` tells whether a task's kernel reads each element before it writes the same index.
    """
    last_reader = {value: i for i, task in enumerate(tasks) for value in task.inputs}
    state_of = {value: state for state, value in graph.updates.items()}
    pinned = {*graph.inputs, *graph.constants, *graph.results, *kept_between_runs(tasks)}
    destined = _destined_for_state(tasks, state_of, pinned)
    held = {state: state for state in graph.updates}  # The value that is in each state's buffer.
    buffer_of: dict[int, int] = {}
    result = []
    for i, task in enumerate(tasks):
        updated = _updated_input(task)
        if updated is not None and last_reader[updated] == i:
            reusable = [updated] if _reads_updated_input_once(task) else []
        else:
            reusable = _inputs_read_at_own_index(task) if may_alias(task) else []
        dead = [value for value in reusable if last_reader[value] == i]

        for value in task.outputs:
            state = destined.get(value)
            if state is not None:
                if last_reader.get(held[state], -1) < i or held[state] in dead:
                    buffer_of[value], held[state] = state, value
            elif value not in pinned:
                free = [v for v in dead if v not in pinned and v not in destined]
                donors = [v for v in free if _same_bytes(graph, v, value)]
                if donors:
                    dead.remove(donors[0])
                    buffer_of[value] = buffer_of.get(donors[0], donors[0])

        inputs = tuple(buffer_of.get(value, value) for value in task.inputs)
        outputs = tuple(buffer_of.get(value, value) for value in task.outputs)
        if updated is not None and buffer_of.get(updated, updated) != outputs[0]:
            source = buffer_of.get(updated, updated)
            copy = _copy(graph.values[updated], source, outputs[0], Reason.IN_PLACE)
            result.append(replace(copy, hoisted=task.hoisted))
        reasons = tuple(
            Reason.STATE_COPY if value in state_of and value not in buffer_of else reason
            for value, reason in zip(task.outputs, task.reasons, strict=True)
        )
        result.append(replace(task, inputs=inputs, outputs=outputs, reasons=reasons))
    return result + [
        _copy(graph.values[value], value, state, Reason.STATE)
        for value, state in state_of.items()
        if value not in buffer_of and graph.values[value].size
    ]


def _destined_for_state(
    tasks: list[Task], state_of: dict[int, int], pinned: set[int]
) -> dict[int, int]:
    """Return the state that each value becomes, directly or through further in-place updates."""
    in_place = {task.outputs[0]: _updated_input(task) for task in tasks if task.outputs}
    destined = dict(state_of)
    for value, state in state_of.items():
        chain = []
        while (earlier := in_place.get(value)) is not None and earlier not in pinned:
            chain.append(earlier)
            value = earlier
        if earlier == state:
            destined.update(dict.fromkeys(chain, state))
    return destined


def _same_bytes(graph: Graph, one: int, other: int) -> bool:
    first, second = graph.values[one], graph.values[other]
    return (first.size, first.dtype) == (second.size, second.dtype)


def _updated_input(task: Task) -> int | None:
    """Return the input that an in-place op expects to find in its result's buffer."""
    command = task.body.commands[-1]
    return task.inputs[command.operands[0]] if updates_in_place(command) else None


def _reads_updated_input_once(task: Task) -> bool:
    operands = [value for command in task.body.commands for value in command.operands]
    return operands.count(task.body.commands[-1].operands[0]) == 1


def _inputs_read_at_own_index(task: Task) -> list[int]:
    """Return the inputs of an elementwise or reduction task that a thread reads where it writes."""
    body, reductions = task.body, anchors(task.body)
    if not all(map(is_reduction, reductions)):
        return []
    size = body.values[body.outputs[0]].size
    element = row = any_index("element", size)
    if reductions:
        space = Space.of(body, reductions[0])
        size, row = space.rows * space.length, any_index("row", space.rows)
        element = space.flat(row, any_index("column", space.length))
    roots = [*body.outputs, *(command.operands[0] for command in reductions)]
    loaded = leaves(body, [(v, element if body.values[v].size == size else row) for v in roots])
    read_elsewhere = {value for value, index in loaded if index != element}
    return [
        buffer
        for value, buffer in zip(body.inputs, task.inputs, strict=True)
        if value not in read_elsewhere and body.values[value].size == size
    ]


def _copy(spec: Spec, source: int, destination: int, reason: Reason) -> Task:
    return Task(single(registry["copy"], [spec], {}), (source,), (destination,), (reason,))
