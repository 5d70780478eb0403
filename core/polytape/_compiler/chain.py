"""Runs short launches one after another inside one kernel, whose workgroups wait for each other.

It is for a device on which the host takes longer to start a small kernel than that takes to run.
"""

from __future__ import annotations

from collections.abc import Container

from polytape._compiler.bundle import Bundle, Slabs, merged_locals
from polytape._compiler.groups import Group
from polytape._compiler.lower import padded
from polytape._device import Limits
from polytape._kernel import ir

_MAX_STEPS = 24  # A kernel's time to compile grows faster than its length.
_TURNS = 3  # A workgroup may do the work of so many, if that has no loops.


def chain(
    bundles: list[Bundle], slabs: Slabs, limits: Limits, alone: Container[Group]
) -> list[Bundle]:
    if not crew(limits):
        return bundles
    chained: list[Bundle] = []
    is_open = False
    for launch in bundles:
        is_short = _is_short(launch, slabs, limits, alone)
        if is_open and is_short and _fits(last := chained[-1], launch, limits):
            chained[-1] = Bundle(last.steps + launch.steps, starts=(*last.starts, len(last.steps)))
        else:
            chained.append(launch)
        is_open = is_short
    return chained


def crew(limits: Limits) -> int:
    """How many workgroups a chain has."""
    return min(limits.resident, limits.cores, limits.grid)


def _is_short(launch: Bundle, slabs: Slabs, limits: Limits, alone: Container[Group]) -> bool:
    routines = launch.routines
    turns = 1 if any(routine.iterations for routine in routines) else _TURNS
    return (
        len(routines) == len(launch.steps)
        and not launch.shared
        and sum(routine.workgroups for routine in routines) <= turns * crew(limits)
        and not any(step.group in alone for step in launch.steps)
        and all(padded(slabs.specs[p].nbytes) <= limits.binding_bytes for p in launch.places)
    )


def _fits(first: Bundle, second: Bundle, limits: Limits) -> bool:
    routines, places = first.routines + second.routines, first.places | second.places
    return (
        len(routines) <= _MAX_STEPS
        and len({routine.threads for routine in routines}) == 1
        and ir.local_bytes(merged_locals(routines)) <= limits.local_bytes
        and len(places) < limits.bindings
        and sum(len(routine.arguments) for routine in routines) <= limits.scalars
    )
