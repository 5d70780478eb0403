"""Scheduling: turns the fusion graph into a list of self-contained tasks in execution order.

    before:  [%new_state = exp(%state)]  [%1 = matmul(%x, %state)]     needs a copy of the state
    after:   [%1 = matmul(%x, %state)]  [%new_state = exp(%state)]     updates it in place

This is list scheduling. It keeps tape order where the data allows, and puts each update of state
after the readers of the old value, so that the update can be made in place.
"""

from __future__ import annotations

import functools
import heapq
from collections import defaultdict
from dataclasses import dataclass
from itertools import pairwise

from polytape._base.op import ControlFlow
from polytape._base.symbolic.sizes import hint
from polytape._compiler.fusion.fusion_graph import FusionGraph, FusionGroup
from polytape._compiler.fusion.reasons import Reason
from polytape._compiler.graph.commands import name_of
from polytape._tape.graph import Command, Graph


@dataclass(frozen=True, eq=False)
class Task:
    """A finished fusion group.

    Attributes:
        body: Its commands, as a graph of their own.
        inputs: The buffer id of each input of the body. A value's buffer id is the value's own
            number, until buffer reuse changes it.
        outputs: The buffer id of each result of the body.
        reasons: Why each result is stored.
        hoisted: The task runs only when the state that it reads has changed.
        commands: The commands of the whole graph that its body computes, without views.
    """

    body: Graph
    inputs: tuple[int, ...]
    outputs: tuple[int, ...]
    reasons: tuple[Reason, ...]
    hoisted: bool = False
    commands: tuple[Command, ...] = ()

    @functools.cached_property
    def name(self) -> str:
        return name_of(self.body)

    @property
    def is_host_op(self) -> bool:
        """Whether it is control flow, or has effects and no kernel, so that it is no fallback."""
        return any(
            (c.op.effects and c.op.lowering is None) or isinstance(c.op.lowering, ControlFlow)
            for c in self.body.commands
        )


def order_tasks(fusion: FusionGraph) -> list[Task]:
    def tape_position(group: FusionGroup) -> int:
        """Return the position of the group's main op, ignoring the commands inlined into it."""
        own = [c for c in group.commands if all(fusion.producer[v] is group for v in c.results)]
        return fusion.flow.position[next((c for c in own if c.op.has_kernels), own[0])]

    tasks = []
    for group in sorted(fusion.groups, key=tape_position):
        stores = fusion.stores(group)
        body, loads = fusion.extract(group.commands, stores)
        reasons, commands = tuple(map(fusion.reason, stores)), tuple(group.commands)
        tasks.append(Task(body, tuple(loads), tuple(stores), reasons, commands=commands))
    return [tasks[i] for i in _list_schedule(tasks, fusion.graph)]


def _list_schedule(tasks: list[Task], graph: Graph) -> list[int]:
    required, desired = _dependencies(tasks, graph)
    successors = defaultdict(list)
    for i, predecessors in enumerate(desired):
        for predecessor in predecessors:
            successors[predecessor].append(i)

    # Swapping two state tensors makes the desired order cyclic. One update then has to run early,
    # which costs a copy, so the smallest one goes first.
    updates = set(graph.updates.values())
    copied = [
        sum(hint(graph.values[v].nbytes) for v in task.outputs if v in updates) for task in tasks
    ]
    ready = [(0, i) for i, predecessors in enumerate(desired) if not predecessors]
    possible = sorted((copied[i], i) for i, predecessors in enumerate(required) if not predecessors)
    order: dict[int, None] = {}
    while len(order) < len(tasks):
        _, done = heapq.heappop(ready or possible)
        if done in order:
            continue
        order[done] = None
        for i in successors[done]:
            desired[i].discard(done)
            required[i].discard(done)
            if not desired[i]:
                heapq.heappush(ready, (0, i))
            if not required[i]:
                heapq.heappush(possible, (copied[i], i))
    return list(order)


def _dependencies(tasks: list[Task], graph: Graph) -> tuple[list[set[int]], list[set[int]]]:
    """Return each task's required predecessors, and those together with the anti-dependencies."""
    producer = {value: i for i, task in enumerate(tasks) for value in task.outputs}
    required = [{producer[v] for v in task.inputs if v in producer} for task in tasks]
    effects = [i for i, task in enumerate(tasks) if any(c.op.effects for c in task.body.commands)]
    for earlier, later in pairwise(effects):
        required[later].add(earlier)
    desired = [set(predecessors) for predecessors in required]
    for reader, task in enumerate(tasks):
        for value in task.inputs:
            writer = producer.get(graph.updates.get(value, -1), reader)
            if writer != reader:
                desired[writer].add(reader)
    return required, desired
