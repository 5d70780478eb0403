"""Counts what each step of a schedule has to do: the bytes that it moves, and its arithmetic."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

from polytape._base.dtypes import DType, Spec
from polytape._base.op import Contraction, Gather
from polytape._compiler.lower import Step
from polytape._compiler.materialize import is_patch
from polytape._kernel import ir
from polytape._tape.graph import Graph
from polytape._templates.candidate import Call
from polytape._templates.fused import is_pointwise

# The query's position among the operands, and the products as wide as a key and as a value.
_ATTENTION = {"attention": (0, 1, 1), "attention_gradient": (1, 3, 2)}
_DRAW_WORDS = 3


class Work(NamedTuple):
    """`flops` counts two for each term of a product of `dtype`. A mask may spare `masked` work."""

    bytes: int
    flops: int = 0
    dtype: DType | None = None
    masked: bool = False


def values_of(step: Step) -> tuple[list[int], list[int]]:
    """The values of its group's body, and the scratch, that a step reads and that it writes."""
    if isinstance(step.work, Call):
        return list(dict.fromkeys(step.work.reads)), list(step.work.writes)
    accesses = step.work.accesses.items()
    return [v for v, x in accesses if x.reads], [v for v, x in accesses if x.writes]


def work_of(steps: Sequence[Step], specs: Sequence[Spec]) -> list[Work]:
    """For each of the steps of one group. An element counts once, however often it is read."""
    body = steps[0].group.body
    touched, total, weights = _touched(body), _arithmetic(body), _weights(steps)

    def moved(step: Step, value: int) -> int:
        spec = specs[step.places[value]]
        nbytes = min(touched.get(value, spec.size), spec.size) * spec.dtype.itemsize
        if isinstance(step.work, Call):
            return nbytes
        access = step.work.accesses[value]
        return min(nbytes, (access.high - access.low + 1) * access.dtype.itemsize)

    found = []
    for step, weight in zip(steps, weights, strict=True):
        nbytes = sum(moved(step, value) for values in values_of(step) for value in values)
        flops = total.flops * weight // sum(weights)
        found.append(total._replace(bytes=nbytes, flops=flops) if weight else Work(nbytes))
    return found


def _touched(body: Graph) -> dict[int, int]:
    """How many elements of each value the body needs: a slice or a gather needs only some."""
    needed = Counter({value: body.values[value].size for value in body.outputs})
    for command in reversed(body.commands):
        sizes = [body.values[value].size for value in command.operands]
        if is_patch(command):
            sizes[0], needed[command.result] = 0, sizes[-1]
        elif command.op.name == "lookup" or isinstance(command.op.lowering, Gather):
            sizes[0] = needed[command.result]
        elif is_pointwise(command):
            sizes = [needed[command.result]] * len(sizes)
        for value, size in dict(zip(command.operands, sizes, strict=True)).items():
            needed[value] = min(needed[value] + size, body.values[value].size)
    return needed


def _arithmetic(body: Graph) -> Work:
    for command in body.commands:
        operands = [body.values[value] for value in command.operands]
        if isinstance(command.op.lowering, Contraction):
            terms = body.values[command.result].size * operands[0].shape[-1]
            return Work(0, 2 * terms, operands[0].dtype)
        if command.op.name in _ATTENTION:
            first, by_key, by_value = _ATTENTION[command.op.name]
            _, key, value, *extras = operands[first:]
            *batch, queries, _ = body.values[command.result].shape
            keys = key.shape[-2]
            pairs = queries * keys
            if command.attrs["causal"]:
                rising = min(queries, keys)
                pairs = rising * (rising + 1) // 2 + (queries - rising) * keys
            terms = math.prod(batch) * pairs * (by_key * key.shape[-1] + by_value * value.shape[-1])
            masked = not first and len(extras) > _DRAW_WORDS * bool(command.attrs["dropout"])
            return Work(0, 2 * terms, key.dtype, masked)
    return Work(0)


def _weights(steps: Sequence[Step]) -> list[int]:
    """Each step's part of the arithmetic. The others prepare operands, or add up partial sums."""
    routines = [step.work for step in steps if isinstance(step.work, ir.Routine)]
    if len(routines) < len(steps):
        return [int(isinstance(step.work, Call)) for step in steps]
    efforts = [r.workgroups * r.threads * max(r.iterations, 1) for r in routines]
    # A part over a tensor that is larger than a binding comes in pieces, which write the same.
    written = values_of(steps[efforts.index(max(efforts))])[1]
    pairs = zip(steps, routines, strict=True)
    return [routine.workgroups * (values_of(step)[1] == written) for step, routine in pairs]
