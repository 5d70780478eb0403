"""The segments that run on the host: fallbacks, ops with effects, and whole graphs."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING

import numpy as np

from polytape._base.dtypes import Spec
from polytape._compiler.assemble import Address
from polytape._compiler.groups import Group
from polytape._compiler.lower import padded
from polytape._compiler.memory import MemoryPlan
from polytape._compiler.schedule import Schedule
from polytape._device import Window, optional
from polytape._engine.host_memory import HostMemory
from polytape._engine.storage import QUEUED_BYTES, as_bytes
from polytape._tape.graph import Graph
from polytape._tape.interpreter import evaluate

if TYPE_CHECKING:
    from polytape._engine.engine import Engine


def whole_graph(graph: Graph) -> Schedule:
    """The schedule for a device that takes whole graphs: one step, and no compiler."""
    specs = (*graph.values, *(graph.values[value] for value in graph.outputs))
    outputs = tuple(range(len(graph.values), len(specs)))
    step = Group(graph, graph.inputs, (*outputs, *graph.updates))
    ports = Graph(specs, (), graph.inputs, outputs, updates=graph.updates)
    return Schedule(ports, specs, (step,), {}, MemoryPlan((), {}))


def run_on_host(
    engine: Engine, group: Group, schedule: Schedule, address: Callable[[int], Address]
) -> None:
    if _works_in_place(group.body):
        return _run_in_place(engine, group, address)
    results = host_results(engine, group, schedule, address)
    for place, result in zip(group.outputs, results, strict=True):
        if result.size:
            engine._memory.write(_window(address(place), schedule.specs[place]), as_bytes(result))


def host_results(
    engine: Engine, group: Group, schedule: Schedule, address: Callable[[int], Address]
) -> list[np.ndarray]:
    """What the group would write."""
    memory = engine._memory
    # Host memory is lent without a copy, unless an op with effects might keep it.
    lend = not any(command.op.effects for command in group.body.commands)
    read = memory.view if lend and isinstance(memory, HostMemory) else memory.read
    inputs = []
    for place in group.inputs:
        shape, dtype = spec = schedule.specs[place]
        size = spec.nbytes
        data = read(_window(address(place), spec), size) if size else np.empty(0, np.uint8)
        inputs.append(data.view(dtype).reshape(shape))
    # A result that is a view of an input must not change when that input is updated.
    return [r if r.flags.owndata else r.copy() for r in engine._interpret(group.body, inputs)]


def _works_in_place(body: Graph) -> bool:
    """Whether it is one such op, straight from the group's inputs to its outputs."""
    if len(body.commands) != 1 or not (command := body.commands[0]).op.in_place:
        return False
    return set(command.operands) <= set(body.inputs) and set(body.results) <= set(command.results)


def _run_in_place(engine: Engine, group: Group, address: Callable[[int], Address]) -> None:
    """From the device into pinned memory and back, with no other copy and no fresh pages."""
    body, memory = group.body, engine._memory
    (command,) = body.commands
    places = dict(zip((*body.inputs, *body.results), (*group.inputs, *group.outputs), strict=True))
    specs = [body.values[value] for value in command.operands]
    with engine._scratch.lend([spec.nbytes for spec in specs]) as (parts, waits):
        operands = []
        for value, spec, data in zip(command.operands, specs, parts, strict=True):
            if spec.size:
                optional(memory, "read_into")(_window(address(places[value]), spec), data)
            operands.append(data.view(spec.dtype).reshape(spec.shape))
        specs = [body.values[value] for value in command.results]
        results = evaluate(command.op, operands, command.attrs, specs, spare=True)
        for value, spec, result in zip(command.results, specs, results, strict=True):
            if spec.size and value in places:
                window, data = _window(address(places[value]), spec), as_bytes(result)
                if len(data) <= QUEUED_BYTES:
                    memory.write(window, data)
                else:
                    waits.append((optional(memory, "upload")(window, data), data))


def _window(address: Address, spec: Spec) -> Window:
    return Window(address.buffer, address.offset, padded(spec.nbytes))
