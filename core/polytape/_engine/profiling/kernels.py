"""Describes a schedule's launches, without running them."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

from polytape._base.dtypes import Spec
from polytape._compiler.assemble import Dispatch
from polytape._compiler.groups import Group
from polytape._compiler.materialize import is_view
from polytape._compiler.reasons import Reasons
from polytape._compiler.schedule import Schedule
from polytape._compiler.work import Work, values_of, work_of
from polytape._device import Limits
from polytape._kernel.printer import Source
from polytape._tape.graph import Command
from polytape._tape.origin import Origin
from polytape._templates.fused import is_pointwise


class Store(NamedTuple):
    """A tensor that a launch writes to memory, and why fusion stopped there."""

    spec: Spec
    reason: str


@dataclass(frozen=True)
class Kernel:
    """One launch. `parts` names each group in it and its candidate; a library call has no code.

    `ops` and `origins` have its products and reductions first. `flops` counts only products and
    attention, in `dtype`. If it is `masked`, it may skip some of its `bytes` and `flops`.
    """

    name: str
    source: str
    parts: tuple[str, ...]
    workgroups: int
    kind: Literal["kernel", "library", "host"]
    prologue: bool
    ops: tuple[str, ...]
    origins: tuple[Origin, ...]
    stores: tuple[Store, ...]
    bytes: int
    flops: int
    dtype: str | None
    masked: bool

    def __repr__(self) -> str:
        return f"<{type(self).__name__} {self.name}: {'; '.join(self.parts)}>"

    def to_dict(self) -> dict[str, Any]:
        """All but the source, as JSON can hold it."""
        stores = [
            {"shape": list(spec.shape), "dtype": spec.dtype.name, "reason": reason}
            for spec, reason in self.stores
        ]
        return {name: value for name, value in vars(self).items() if name != "source"} | {
            "parts": list(self.parts),
            "ops": list(self.ops),
            "origins": [origin._asdict() for origin in self.origins],
            "stores": stores,
        }


def describe(schedule: Schedule, limits: Limits) -> Iterator[tuple[Dispatch | Group, Kernel]]:
    """Each launch and host step, in order."""
    reasons = Reasons(schedule, limits)
    work = {
        step: found
        for steps in reasons.steps.values()
        for step, found in zip(steps, work_of(steps, schedule.specs), strict=True)
    }
    for number, segment in enumerate(schedule.segments):
        prologue = number < schedule.prologue
        if isinstance(segment, Group):
            yield segment, _host_step(segment, schedule, reasons, prologue=prologue)
            continue
        for dispatch in segment:
            works = [work[step] for step in dispatch.steps]
            yield dispatch, _launch(dispatch, works, schedule, reasons, prologue=prologue)


def _launch(
    dispatch: Dispatch,
    works: Sequence[Work],
    schedule: Schedule,
    reasons: Reasons,
    *,
    prologue: bool,
) -> Kernel:
    code, dtype = dispatch.code, max(works, key=lambda work: work.flops).dtype
    groups = [step.group for step in dispatch.steps]
    return Kernel(
        name=code.name,
        source=code.text if isinstance(code, Source) else "",
        parts=tuple(f"{step.group.name}: {step.candidate}" for step in dispatch.steps),
        workgroups=dispatch.grid[0] * dispatch.grid[1],
        kind="kernel" if isinstance(code, Source) else "library",
        prologue=prologue,
        ops=_ops(groups),
        origins=_origins(groups),
        stores=tuple(
            Store(schedule.specs[step.places[value]], reasons.of(step.group, value))
            for step in dispatch.steps
            for value in values_of(step)[1]
        ),
        bytes=sum(work.bytes for work in works),
        flops=sum(work.flops for work in works),
        dtype=None if dtype is None else dtype.name,
        masked=any(work.masked for work in works),
    )


def _host_step(group: Group, schedule: Schedule, reasons: Reasons, *, prologue: bool) -> Kernel:
    body = group.body
    return Kernel(
        name=group.name,
        source="",
        parts=(group.name,),
        workgroups=0,
        kind="host",
        prologue=prologue,
        ops=_ops([group]),
        origins=_origins([group]),
        stores=tuple(Store(body.values[v], reasons.of(group, v)) for v in body.results),
        bytes=sum(schedule.specs[place].nbytes for place in (*group.inputs, *group.outputs)),
        flops=0,
        dtype=None,
        masked=False,
    )


def _ops(groups: Iterable[Group]) -> tuple[str, ...]:
    return tuple(dict.fromkeys(command.op.name for command in _ranked(groups)))


def _origins(groups: Iterable[Group]) -> tuple[Origin, ...]:
    return tuple(dict.fromkeys(command.origin for command in _ranked(groups) if command.origin))


def _ranked(groups: Iterable[Group]) -> list[Command]:
    """Maps go last to first, since the early ones may only repeat another kernel's work."""
    commands = [c for group in groups for c in group.body.commands if not is_view(c)]
    return [c for c in commands if not is_pointwise(c)] + commands[::-1]
