"""Describes each launch for the profile: its ops, its source lines, its stores and its work."""

from __future__ import annotations

from collections.abc import Sequence

from polytape._base.op import Template
from polytape._base.symbolic.sizes import hint
from polytape._compiler.fusion.order import Task
from polytape._compiler.fusion.reasons import Reason
from polytape._compiler.graph.commands import is_view
from polytape._compiler.launch.lower import LoweredCandidate, Step, accessed_values
from polytape._compiler.launch.plan import Store, Summary
from polytape._compiler.launch.roofline import Counts, count_work
from polytape._kernel import ir
from polytape._tape.origin import Origin
from polytape._templates.candidate import Call
from polytape._templates.fused import anchors, is_pointwise


class Summarizer:
    """Makes summaries, and counts the work of each distinct candidate only once."""

    def __init__(self) -> None:
        self._counts: dict[LoweredCandidate, dict[ir.KernelBody | Call, Counts]] = {}

    def launch(self, steps: Sequence[Step]) -> Summary:
        counts = [self._count(step) for step in steps]
        dtype = max(counts, key=lambda x: hint(x.flops)).dtype
        return Summary(
            tuple(f"{step.task.name}: {step.candidate.name}" for step in steps),
            *_ops_and_origins([step.task for step in steps]),
            stores=tuple(
                Store(step.candidate.specs[value], _reason(step, value))
                for step in steps
                for value in accessed_values(step.work)[1]
            ),
            bytes=sum(x.bytes for x in counts),
            flops=sum(x.flops for x in counts),
            dtype=None if dtype is None else dtype.name,
            masked=any(x.masked for x in counts),
        )

    def host_step(self, task: Task) -> Summary:
        body, kept = task.body, (Reason.RESULT, Reason.STATE)
        stores = tuple(
            Store(body.values[value], str(reason if reason in kept else Reason.HOST))
            for value, reason in zip(body.results, task.reasons, strict=True)
        )
        nbytes = sum(body.values[value].nbytes for value in (*body.inputs, *body.results))
        return Summary((task.name,), *_ops_and_origins([task]), stores, nbytes)

    def _count(self, step: Step) -> Counts:
        if step.candidate not in self._counts:
            self._counts[step.candidate] = count_work(step.task.body, step.candidate)
        return self._counts[step.candidate][step.work]


def _ops_and_origins(tasks: Sequence[Task]) -> tuple[tuple[str, ...], tuple[Origin, ...]]:
    """List matmuls and reductions first, and then the rest from last to first.

    The earliest elementwise commands may only be recomputing another kernel's work.
    """
    commands = [c for task in tasks for c in task.body.commands if not is_view(c)]
    ranked = [command for command in commands if not is_pointwise(command)] + commands[::-1]
    ops = dict.fromkeys(command.op.name for command in ranked)
    origins = dict.fromkeys(command.origin for command in ranked if command.origin)
    return tuple(ops), tuple(origins)


def _reason(step: Step, value: int) -> str:
    """Return the recorded reason for a task's result, or say what a candidate's scratch is for."""
    body = step.task.body
    if value in body.results:
        return str(step.task.reasons[body.results.index(value)])
    for call in (work for work in step.candidate.work if isinstance(work, Call)):
        if value in call.writes:
            return f"the library call {call.name} takes no such epilogue"
        if value in call.reads:
            return f"the library call {call.name} needs it in memory"
    names = [c.op.name for c in anchors(body) if isinstance(c.op.lowering, Template)]
    return f"{names[0]} takes several passes" if names else str(Reason.SPLIT_REDUCTION)
