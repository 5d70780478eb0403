"""Estimates how long a kernel body or a library call runs, for devices that have a watchdog.

    for i in range(1000): total += exp(x[i])    8 workgroups of 256 threads
    2048 * 1000 * (a load, an exp and an add) / ops_per_second, or its bytes / bytes_per_second

Every branch counts as taken, and every loop runs to its bound. A watchdog allows many times
`DeviceSpec.submission_seconds`, so an error by a small factor does no harm.
"""

from __future__ import annotations

import bisect
import math
import weakref
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from polytape._base.dtypes import float64
from polytape._base.symbolic.bounds import maximum
from polytape._base.symbolic.sizes import hint, is_static
from polytape._compiler.launch.lower import Step
from polytape._compiler.launch.roofline import count_work
from polytape._device_spec import DeviceSpec
from polytape._kernel import ir
from polytape._kernel.instructions import WIDE

# The cost of an op, in float32 multiply-adds. Any other costs 1.
_OP_COSTS = {
    **dict.fromkeys(("copy", "bitcast", "min_max_operand"), 0),
    **dict.fromkeys(("divide", "modulo", "index_divide", "index_modulo", "sqrt"), 8),
    **dict.fromkeys(("exp", "log", "log1p", "log2", "log10", "tanh", "erf"), 16),
    **dict.fromkeys(("sin", "cos", "pow", "atan2", "fmod"), 48),
}
_FLOAT64_FACTOR, _INT64_FACTOR = 32, 4  # Consumer GPUs have few float64 units.
_LOCAL_ACCESS_COST, _GLOBAL_ACCESS_COST, _BARRIER_COST = 2, 8, 16
_OPAQUE_COST = 4096  # What code that we cannot read is assumed to spend on each element.


class _Work(NamedTuple):
    """What one thread executes, its instructions' results, and the bytes that all threads move."""

    ops: float
    instructions: Counter[str]
    bytes: int


@dataclass
class _Block:
    """A loop's own statements and its inner loops. `trips` is None if it is set at run time."""

    trips: int | None
    ops: float = 0
    instructions: Counter[str] = field(default_factory=Counter)
    elements: Counter[int] = field(default_factory=Counter)  # Accessed, by operand.
    loops: list[_Block] = field(default_factory=list)


_work: weakref.WeakKeyDictionary[ir.KernelBody, _Work] = weakref.WeakKeyDictionary()


def step_seconds(step: Step, spec: DeviceSpec) -> float:
    """For dynamic sizes, this is the example's time, scaled as the step's work is."""
    if isinstance(body := step.work, ir.KernelBody):
        seconds = body_seconds(body, hint(body.workgroups), spec)
        work = maximum(body.workgroups, spec.cores) * (body.iterations + 1)
        return seconds if is_static(work) else work * (seconds / hint(work))
    counts = count_work(step.task.body, step.candidate)[step.work]
    if not is_static(counts):
        return (
            counts.flops / 2 / spec.costs.ops_per_second
            + counts.bytes / spec.costs.bytes_per_second
        )
    if not counts.flops:
        return opaque_seconds(counts.bytes // 4, spec)
    costs = spec.costs
    return max(counts.flops / 2 / costs.ops_per_second, counts.bytes / costs.bytes_per_second)


def opaque_seconds(elements: int, spec: DeviceSpec) -> float:
    """Guess the time of a user's shader from the number of its elements or threads."""
    return spec.costs.launch_seconds + elements * _OPAQUE_COST / spec.costs.ops_per_second


def body_seconds(body: ir.KernelBody, workgroups: int, spec: DeviceSpec) -> float:
    """Estimate the time of a launch of so many of the body's workgroups."""
    work, costs = _work.get(body), spec.costs
    if work is None:
        work = _work[body] = _count(body)
    ops = work.ops
    for unit in spec.matrix_units:
        speedup = costs.gemm.matrix_fmas_per_cycle / costs.gemm.fmas_per_cycle
        ops += work.instructions[unit.op] * unit.shape[2] / speedup
    # A launch that leaves cores idle takes as long as one that fills them.
    ops *= body.threads * max(workgroups, spec.cores)
    nbytes = work.bytes * workgroups / max(hint(body.workgroups), 1)
    return costs.launch_seconds + max(ops / costs.ops_per_second, nbytes / costs.bytes_per_second)


def _count(body: ir.KernelBody) -> _Work:
    root = _Block(1)
    _add(body.statements, root, body)
    # The IR bounds only the sum of all loops' iterations. The run-time loops share what is left.
    dynamic_trips = bisect.bisect_left(
        range(min(hint(body.iterations), 2**31)),
        hint(body.iterations),
        key=lambda trips: sum(_iterations(loop, trips) for loop in root.loops),
    )
    ops, instructions, elements = 0.0, Counter[str](), Counter[int]()
    pending = [(root, 1)]
    while pending:
        block, runs = pending.pop()
        runs *= dynamic_trips if block.trips is None else block.trips
        ops += runs * block.ops
        instructions.update({op: runs * n for op, n in block.instructions.items()})
        elements.update({value: runs * n for value, n in block.elements.items()})
        pending += [(loop, runs) for loop in block.loops]
    # An element that is accessed again is assumed to be in a cache.
    threads = body.threads * hint(body.workgroups)
    nbytes = sum(
        min(elements[value] * threads, hint(x.high - x.low + 1)) * x.dtype.itemsize
        for value, x in body.accesses.items()
    )
    return _Work(ops, instructions, nbytes)


def _iterations(loop: _Block, dynamic_trips: int) -> int:
    """Count as `KernelBody.iterations` does, which includes each loop's last test."""
    trips = dynamic_trips if loop.trips is None else loop.trips
    return (trips + 1) * (1 + sum(_iterations(inner, dynamic_trips) for inner in loop.loops))


def _add(statements: Sequence[ir.Statement], block: _Block, body: ir.KernelBody) -> None:
    for statement in statements:
        match statement:
            case ir.Let(target, op):
                cost = _OP_COSTS.get(op, 1)
                if target.dtype.itemsize == 8:
                    cost *= _FLOAT64_FACTOR if target.dtype == float64 else _INT64_FACTOR
                block.ops += cost
            case ir.Load(lanes, memory) | ir.Store(lanes, memory):
                if isinstance(memory, ir.Local):
                    block.ops += _LOCAL_ACCESS_COST
                else:
                    block.ops += _GLOBAL_ACCESS_COST
                    block.elements[memory] += len(lanes)
            case ir.Instruction(targets, op, _, arrays):
                block.instructions[op] += len(targets)
                for array in arrays:
                    if isinstance(array, ir.TensorMap):
                        block.elements[array.memory] += math.prod(array.box)
                    elif isinstance(array, int):
                        block.elements[array] += WIDE
            case ir.Barrier():
                block.ops += _BARRIER_COST
            case ir.Branch(_, inner):
                _add(inner, block, body)
            case ir.Loop(_, count, inner):
                block.loops.append(_Block(_trips(count, body), ops=1))
                _add(inner, block.loops[-1], body)


def _trips(count: ir.Term, body: ir.KernelBody) -> int | None:
    if isinstance(count, ir.Literal):
        return int.from_bytes(count.bits, "little", signed=True)
    return hint(body.arguments[count.position]) if isinstance(count, ir.Argument) else None
