"""Puts independent steps side by side in one launch."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Container, Hashable, Sequence
from dataclasses import dataclass, field, replace

from polytape._base.dtypes import Spec
from polytape._compiler.groups import Group
from polytape._compiler.lower import Step, padded
from polytape._device import Limits
from polytape._kernel import ir

_MAX_STEPS = 64
_LOOK_BACK = 4
_SMALL_BYTES = 1 << 20
_SLAB_BYTES = 64 << 20


class Slabs:
    """Small tensors that lie in one buffer, so that a kernel reaches them all by one binding.

    There is a slab for state and one for temporaries. `home(place)` names the one that a place
    could be in, if any.
    """

    def __init__(
        self, specs: Sequence[Spec], home: Callable[[int], str | None], limits: Limits
    ) -> None:
        self.members: dict[int, str] = {}
        self.specs, self._home, self._limits = specs, home, limits
        self._room = min(_SLAB_BYTES, limits.binding_bytes, limits.buffer_bytes)

    def slot(self, place: int, shared: Container[int]) -> Hashable:
        """Places with equal slots share a binding."""
        return (self._home(place), self.specs[place].dtype) if place in shared else place

    def share(self, places: set[int], bindings: int) -> set[int] | None:
        """Make the places fit so many bindings, and give those that share. None if none do."""
        small = {p for p in places if self._home(p) and self.specs[p].nbytes <= _SMALL_BYTES}
        new = small - self.members.keys()
        needed = sum(padded(self.specs[p].nbytes, self._limits.alignment) for p in new)
        if needed > self._room or len({self.slot(p, small) for p in places}) > bindings:
            return None
        self._room -= needed
        self.members.update({place: str(self._home(place)) for place in new})
        return small


@dataclass(eq=False)
class Bundle:
    """The steps of one launch, and the places that they reach through a slab.

    In a chain, each step whose position is in `starts` waits for all before it.
    """

    steps: list[Step]
    shared: set[int] = field(default_factory=set)
    starts: tuple[int, ...] = ()

    @property
    def places(self) -> set[int]:
        return {place for step in self.steps for place in step.reads | step.writes}

    @property
    def routines(self) -> list[ir.Routine]:
        """The work of the steps that are no calls of a library."""
        return [step.work for step in self.steps if isinstance(step.work, ir.Routine)]


def bundle(
    steps: Sequence[Step], slabs: Slabs, limits: Limits, alone: Container[Group]
) -> list[Bundle]:
    """Each step joins the earliest of the last few launches that it neither needs nor disturbs."""
    bundles: list[Bundle] = []
    last_write: dict[int, int] = defaultdict(lambda: -1)
    last_use: dict[int, int] = defaultdict(lambda: -1)
    for step in steps:
        waits = [*(last_write[p] for p in step.reads), *(last_use[p] for p in step.writes)]
        for position in range(max(*waits, len(bundles) - 1 - _LOOK_BACK, -1) + 1, len(bundles)):
            together = Bundle([*bundles[position].steps, step])
            if any(member.group in alone for member in together.steps):
                continue
            if (shared := _shared_places(together, slabs, limits)) is not None:
                bundles[position] = Bundle(together.steps, shared)
                break
        else:
            position = len(bundles)
            bundles.append(Bundle([step]))
        for place in step.reads | step.writes:
            last_use[place] = max(last_use[place], position)
        last_write.update(dict.fromkeys(step.writes, position))
    return bundles


def spare_bindings(launch: Bundle, slabs: Slabs, limits: Limits) -> Bundle:
    """The launch with small places reached through slabs, if that saves several dear bindings."""
    routines = launch.routines
    scalars = sum(len(routine.arguments) for routine in routines) + len(launch.places)
    if launch.shared or not (limits.dear_bindings and routines and scalars < limits.scalars):
        return launch
    return replace(launch, shared=slabs.share(launch.places, len(launch.places) - 2) or set())


def _shared_places(launch: Bundle, slabs: Slabs, limits: Limits) -> set[int] | None:
    """None if these steps cannot be one kernel."""
    steps, routines = launch.steps, launch.routines
    if len(routines) != len(steps) or len(steps) > _MAX_STEPS:
        return None
    # A kernel gets the registers of its hungriest routine, which would slow a large one down.
    small = all(routine.workgroups <= 4 * limits.cores for routine in routines)
    places = launch.places
    scalars = sum(len(routine.arguments) for routine in routines)
    if (
        not (small or all(step.pointwise for step in steps))
        or len({routine.threads for routine in routines}) > 1
        or sum(routine.workgroups for routine in routines) > limits.grid
        or ir.local_bytes(merged_locals(routines)) > limits.local_bytes
        or any(padded(slabs.specs[place].nbytes) > limits.binding_bytes for place in places)
        or scalars > limits.scalars
        or (any(routine.locals for routine in routines) and not limits.branch_barriers)
    ):
        return None
    if len(places) <= limits.bindings:
        return set()
    return slabs.share(places, limits.bindings) if scalars + len(places) <= limits.scalars else None


def merged_locals(routines: Sequence[ir.Routine]) -> dict[ir.Local, int]:
    """A workgroup runs one routine, so all can use the same memory."""
    merged: dict[ir.Local, int] = {}
    for routine in routines:
        for local, length in routine.locals.items():
            merged[local] = max(length, merged.get(local, 0))
    return merged
