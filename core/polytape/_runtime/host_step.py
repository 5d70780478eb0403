"""Runs the parts of a plan that execute on the host: fallbacks, effects and whole graphs."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from polytape._base.dtypes import Spec
from polytape._compiler.graph.commands import name_of
from polytape._compiler.launch.plan import HostStep, Plan
from polytape._compiler.loader import Address, LoadedPlan
from polytape._compiler.memory.arenas import MemoryPlan, padded
from polytape._device import Window, optional
from polytape._runtime.context import DeviceContext
from polytape._runtime.host_memory import HostMemory
from polytape._runtime.storage import SYNC_WRITE_BYTES, as_bytes
from polytape._tape.graph import Graph
from polytape._tape.interpreter import evaluate


def whole_graph_plan(graph: Graph) -> LoadedPlan:
    """Return the one-step plan for a device that takes whole graphs."""
    specs = (*graph.values, *(graph.values[value] for value in graph.outputs))
    outputs = tuple(range(len(graph.values), len(specs)))
    step = HostStep(name_of(graph), graph, graph.inputs, (*outputs, *graph.updates))
    plan = Plan(
        specs, graph.inputs, outputs, frozenset(graph.updates), {}, (step,), MemoryPlan((), {})
    )
    return LoadedPlan(plan, {})


def run_on_host(
    context: DeviceContext, step: HostStep, plan: Plan, address: Callable[[int], Address]
) -> None:
    """Read a step's inputs from the device, evaluate it on the host, and write its outputs."""
    if _works_in_place(step.body):
        return _run_in_place(context, step, address)
    results = host_results(context, step, plan, address)
    for buffer_id, result in zip(step.outputs, results, strict=True):
        if result.size:
            context.memory.write(
                _window(address(buffer_id), plan.buffers[buffer_id]), as_bytes(result)
            )


def host_results(
    context: DeviceContext, step: HostStep, plan: Plan, address: Callable[[int], Address]
) -> list[np.ndarray]:
    """Evaluate a step on the host, and return its outputs without writing them."""
    memory = context.memory
    # Host memory is passed without a copy, unless an op with effects might keep it.
    zero_copy = not any(command.op.effects for command in step.body.commands)
    read = memory.view if zero_copy and isinstance(memory, HostMemory) else memory.read
    inputs = []
    for buffer_id in step.inputs:
        shape, dtype = spec = plan.buffers[buffer_id]
        size = spec.nbytes
        data = read(_window(address(buffer_id), spec), size) if size else np.empty(0, np.uint8)
        inputs.append(data.view(dtype).reshape(shape))
    # A result that is a view of an input must not change when that input is updated.
    return [r if r.flags.owndata else r.copy() for r in context.interpret(step.body, inputs)]


def _works_in_place(body: Graph) -> bool:
    """Return whether the body is one in-place op that connects the inputs to the outputs."""
    if len(body.commands) != 1 or not (command := body.commands[0]).op.in_place:
        return False
    return set(command.operands) <= set(body.inputs) and set(body.results) <= set(command.results)


def _run_in_place(
    context: DeviceContext, step: HostStep, address: Callable[[int], Address]
) -> None:
    """Run the op in pinned scratch memory, which avoids extra copies and page faults."""
    body, memory = step.body, context.memory
    (command,) = body.commands
    buffer_ids = dict(
        zip((*body.inputs, *body.results), (*step.inputs, *step.outputs), strict=True)
    )
    specs = [body.values[value] for value in command.operands]
    with context.scratch.borrow([spec.nbytes for spec in specs]) as (arrays, uploads):
        operands = []
        for value, spec, data in zip(command.operands, specs, arrays, strict=True):
            if spec.size:
                optional(memory, "read_into")(_window(address(buffer_ids[value]), spec), data)
            operands.append(data.view(spec.dtype).reshape(spec.shape))
        specs = [body.values[value] for value in command.results]
        results = evaluate(command.op, operands, command.attrs, specs, spare=True)
        for value, spec, result in zip(command.results, specs, results, strict=True):
            if spec.size and value in buffer_ids:
                window, data = _window(address(buffer_ids[value]), spec), as_bytes(result)
                if len(data) <= SYNC_WRITE_BYTES:
                    memory.write(window, data)
                else:
                    uploads.append((optional(memory, "upload")(window, data), data))


def _window(address: Address, spec: Spec) -> Window:
    return Window(address.buffer, address.offset, padded(spec.nbytes))
