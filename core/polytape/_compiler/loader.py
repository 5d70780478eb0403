"""Loading: has a device's driver compile the kernels of a plan."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, cast

from polytape._base.errors import CompileError
from polytape._base.lru import Lru
from polytape._base.symbolic.sizes import hint
from polytape._compiler.launch.plan import Dispatch, LibraryCall, Plan, Region, SlabOffset
from polytape._compiler.pacing import estimated
from polytape._device import Cache, KernelDevice, Launch, Window, optional
from polytape._device_spec import DeviceSpec
from polytape._kernel.printer import Source

# For each launch, what the driver made of its code, or the error with which it refused.
# A step of control flow has what runs its regions.
Handles = Mapping[Any, Any]


class Address(NamedTuple):
    """Where a buffer lies in a device allocation. `end` is the end of its slab, if it has one."""

    buffer: Any
    offset: int
    end: int


@dataclass(frozen=True, eq=False)
class LoadedPlan:
    """A plan whose kernels one device has compiled."""

    plan: Plan
    handles: Handles

    @property
    def refused(self) -> dict[Dispatch, CompileError]:
        """The launches that the driver has refused. The plan can run only if there are none."""
        return {d: error for d, error in self.handles.items() if isinstance(error, CompileError)}

    def link(self, dispatch: Dispatch, address: Callable[[int], Address]) -> Launch:
        return link(dispatch, self.handles[dispatch], address)


def link(
    dispatch: Dispatch,
    handle: Any,
    address: Callable[[int], Address],
    windows: tuple[Window, ...] | None = None,
) -> Launch:
    """Return the launch for a `Pacer` to prepare, given the address of each buffer id."""
    if windows is None:
        windows = tuple([_window(region, address(region.buffer)) for region in dispatch.regions])
    scalars = dispatch.scalars
    if SlabOffset in map(type, scalars):
        scalars = tuple(
            address(x.buffer).offset // x.itemsize if isinstance(x, SlabOffset) else x
            for x in scalars
        )
    launch = Launch(handle, windows, cast("tuple[int, ...]", scalars), dispatch.grid)
    return estimated(launch, dispatch.share, dispatch.split)


def _window(region: Region, address: Address) -> Window:
    if region.size is None:
        return Window(address.buffer, 0, address.end)
    return Window(address.buffer, address.offset + region.start, region.size)


@dataclass(frozen=True, eq=False)
class Loader:
    """Loads plans onto one device.

    Attributes:
        cache: The disk cache in which the backend keeps compiled binaries.
        kernels: The handles of recently compiled kernels, by name.
        counts: How many kernels have been "compiled".
    """

    device: KernelDevice
    spec: DeviceSpec
    cache: Cache
    kernels: Lru[str, Any]
    counts: Counter[str] = field(default_factory=Counter)

    def load(self, plan: Plan) -> LoadedPlan:
        return LoadedPlan(plan, self.build(plan.dispatches))

    def build(self, dispatches: Iterable[Dispatch]) -> Handles:
        """Return each launch's handle or CompileError. All new kernels compile in one batch."""
        codes = {dispatch: dispatch.code for dispatch in dispatches}
        sources = {code.name: code for code in codes.values() if isinstance(code, Source)}
        kernels = {name: self.kernels.get(name) for name in sources}
        missing = [sources[name] for name, handle in kernels.items() if handle is None]
        missing.sort(key=lambda source: -len(source.text))  # The slowest must not start last.
        for source, handle in zip(missing, self._compile(missing), strict=True):
            kernels[source.name] = self.kernels.put(source.name, handle)
        self.counts["compiled"] += len(missing)
        # A library is loaded now, so that a refusal can still lead to another candidate.
        return {
            dispatch: kernels[code.name]
            if isinstance(code, Source)
            else self._load_call(code.name, hint(code.handle) if dispatch.version else code.handle)
            for dispatch, code in codes.items()
        }

    def specialized(self, loaded: LoadedPlan, plan: Plan, originals: Handles) -> LoadedPlan:
        """Return a specialization of a loaded plan, given the original of each of its steps."""
        handles, changed = {}, dict[int, Any]()
        for step, original in originals.items():
            handle = loaded.handles.get(original)
            if isinstance(step, Dispatch) and (code := step.code) is not original.code:
                if id(code) not in changed:
                    changed[id(code)] = self._with_sizes(handle, code)
                handle = changed[id(code)]
            handles[step] = handle
        return LoadedPlan(plan, handles)

    def _with_sizes(self, handle: Any, code: Source | LibraryCall) -> Any:
        if isinstance(code, Source):
            return optional(self.device, "with_tensor_maps")(handle, code.tensor_maps)
        return self._load_call(code.name, code.handle)

    def _compile(self, sources: Sequence[Source]) -> list[Any]:
        """Compile a batch. If that fails, bisect it to find the sources that are at fault."""
        try:
            return self.device.compile(sources, self.cache) if sources else []
        except CompileError as error:
            if len(sources) == 1:
                return [error]
        half = len(sources) // 2
        return self._compile(sources[:half]) + self._compile(sources[half:])

    def _load_call(self, name: str, handle: Any) -> Any:
        try:
            return optional(self.device, "load_call")(name, handle)
        except CompileError as error:
            return error
