"""Runs short launches one after another inside one kernel, whose workgroups wait for each other.

It is for a device on which the host takes longer to start a small kernel than that takes to run.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Container

from polytape._compiler.bundle import Bundle, Slabs, merged_locals
from polytape._compiler.groups import Group
from polytape._compiler.lower import padded
from polytape._device import Limits
from polytape._kernel import ir

_ENOUGH = 6  # Routines for a launch's cost to be small. The time to compile grows faster than them.
_TURNS = 3  # A core may take so many workgroups of a stage, if they have no loops.


def chain(
    bundles: list[Bundle], slabs: Slabs, limits: Limits, alone: Container[Group]
) -> list[Bundle]:
    if not limits.chain:
        return bundles
    chained: list[Bundle] = []
    repeats = Counter(tuple(launch.routines) for launch in bundles)
    is_open, refrain = False, None
    for launch in bundles:
        is_short, work = _is_short(launch, slabs, limits, alone), tuple(launch.routines)
        # Cut where layers repeat, and their chains are one kernel, which is compiled once.
        recurring = work if repeats[work] > 2 else None
        refrain = refrain or recurring
        is_open = is_open and not (work == refrain and len(chained[-1].steps) >= _ENOUGH)
        if is_open and is_short and _fits(last := chained[-1], launch, limits):
            chained[-1] = Bundle(last.steps + launch.steps, starts=(*last.starts, len(last.steps)))
        else:
            chained.append(launch)
            refrain = recurring
        is_open = is_short
    return chained


def _is_short(launch: Bundle, slabs: Slabs, limits: Limits, alone: Container[Group]) -> bool:
    routines = launch.routines
    turns = 1 if any(routine.iterations for routine in routines) else _TURNS
    return (
        len(routines) == len(launch.steps)
        and not launch.shared
        and sum(routine.workgroups for routine in routines) <= turns * limits.cores
        and not any(step.group in alone for step in launch.steps)
        and all(padded(slabs.specs[p].nbytes) <= limits.binding_bytes for p in launch.places)
    )


def _fits(first: Bundle, second: Bundle, limits: Limits) -> bool:
    routines, places = first.routines + second.routines, first.places | second.places
    return (
        len(routines) <= limits.chain
        and sum(routine.workgroups for routine in routines) <= limits.grid
        and len({routine.threads for routine in routines}) == 1
        and ir.local_bytes(merged_locals(routines)) <= limits.local_bytes
        and len(places) < limits.bindings
        and sum(len(routine.arguments) for routine in routines) <= limits.scalars
    )
