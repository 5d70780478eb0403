"""The device memory that a plan keeps between runs. All sizes of a dynamic plan share it."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field

from polytape._base.lru import Lru
from polytape._compiler.graph.checks import Site
from polytape._compiler.launch.plan import Plan
from polytape._compiler.memory.arenas import MemoryPlan
from polytape._device import Window
from polytape._runtime.context import DeviceContext
from polytape._runtime.state import StateCache
from polytape._runtime.storage import Storage

MAX_REPLAYS = 16
_MAX_WINDOWS = 1 << 13


@dataclass(eq=False)
class Arenas:
    """The temporaries of a memory plan.

    Attributes:
        hoisted_at: The versions of the state from which their hoisted values were computed.
    """

    memory: MemoryPlan
    storages: list[Storage]
    hoisted_at: list[int] | None = None
    _placement: object = None
    _windows: Lru[object, tuple[Window, ...]] = field(default_factory=lambda: Lru(_MAX_WINDOWS))

    def windows_at(self, placement: object) -> Lru[object, tuple[Window, ...]]:
        """Return a cache of windows by regions, which holds while the state does not move."""
        if placement is not self._placement:
            self._placement = placement
            self._windows.clear()
        return self._windows


class Workspace:
    """A plan's constants, arenas and staging blocks, and what it knows about its state.

    Args:
        context: The device to run on.
        plan: The plan, which may be dynamic.
        state: How many of the graph's last inputs are state.
        resident: Whether to keep arenas and staging blocks between runs. Otherwise arenas are
            allocated for each run, and nothing is staged.
        has_ports: False for a region, whose inputs and outputs are buffers of another plan.
        sites: The graph's device-side checks. If there are any, a runner supplies the graph's last
            two arguments itself.
    """

    def __init__(
        self,
        context: DeviceContext,
        plan: Plan,
        state: int,
        *,
        resident: bool,
        has_ports: bool = True,
        sites: Sequence[Site] = (),
    ) -> None:
        self.context, self.state_count, self.resident = context, state, resident
        self.has_ports = has_ports
        self.checks = context.error_words.register(sites) if sites else None
        state_ids = list(enumerate(plan.inputs[len(plan.inputs) - state :]))
        self.written_state = [i for i, buffer_id in state_ids if buffer_id in plan.updated]
        hoisted_inputs = [i for i, buffer_id in state_ids if buffer_id in plan.hoisted_inputs]
        self.state = StateCache(context, self.written_state, hoisted_inputs, MAX_REPLAYS)
        self.constants = {buffer_id: context.upload(x) for buffer_id, x in plan.constants.items()}
        self._arenas: Arenas | None = None
        self._blocks: dict[Hashable, Storage] = {}

    def new_arenas(self, memory: MemoryPlan) -> list[Storage]:
        return [Storage(self.context, size) for size in memory.arenas if size]

    def arenas(self, memory: MemoryPlan) -> Arenas:
        """Return the resident arenas. Those of an earlier memory plan live on with their users."""
        if self._arenas is None or self._arenas.memory is not memory:
            self._arenas = None
            self._arenas = Arenas(memory, self.new_arenas(memory))
        return self._arenas

    def block(self, key: Hashable, nbytes: int) -> Storage:
        """Return a storage at the address that this key last had, if there is room there."""
        whole = self._blocks.get(key)
        if whole is None:
            whole = self._blocks[key] = Storage(self.context, nbytes)
        elif whole.nbytes < nbytes:
            room = min(max(nbytes, 2 * whole.nbytes), self.context.limits.buffer_bytes)
            whole = self._blocks[key] = Storage(self.context, max(nbytes, room))
        part = Storage(self.context, nbytes, whole.block)
        part.slab = whole
        return part
