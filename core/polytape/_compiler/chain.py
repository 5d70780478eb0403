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
    is_open = has_layers = False
    for launch, begins_layer in zip(bundles, _layer_starts(bundles, slabs, limits), strict=True):
        is_short = _is_short(launch, slabs, limits, alone)
        if is_open and begins_layer:
            is_open = has_layers and len(chained[-1].steps) < _ENOUGH
        if is_open and is_short and _fits(last := chained[-1], launch, limits):
            chained[-1] = Bundle(last.steps + launch.steps, starts=(*last.starts, len(last.steps)))
        else:
            chained.append(launch)
            has_layers = begins_layer
        is_open = is_short
    return chained


def _layer_starts(bundles: list[Bundle], slabs: Slabs, limits: Limits) -> list[bool]:
    """Chains that are cut at the same launch of each layer are one kernel, which is compiled once.

    What a chain writes, it cannot load early. So of the launches that recur, the cut is before the
    one that writes the largest tensors, which parts a cache's update from its readers.
    """
    repeats = Counter(tuple(launch.routines) for launch in bundles)
    sizes = [
        sum(slabs.specs[place].nbytes for step in launch.steps for place in step.writes)
        if launch.routines and repeats[tuple(launch.routines)] > 2
        else 0
        for launch in bundles
    ]
    return [
        0 < size == max(sizes[max(i - limits.chain, 0) : i + limits.chain])
        for i, size in enumerate(sizes)
    ]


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
