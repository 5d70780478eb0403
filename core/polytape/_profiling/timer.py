"""Times each distinct launch of a program during one run on copies of its inputs.

Running the earlier launches first gives each launch the temporaries that it has in a real run.
"""

from __future__ import annotations

import time
from collections.abc import Hashable, Sequence
from typing import Any

import numpy as np

from polytape._base.dtypes import Spec
from polytape._compiler.launch.plan import Dispatch, HostStep, LibraryCall
from polytape._compiler.memory.arenas import padded
from polytape._compiler.pacing import Pacer
from polytape._compiler.tuning.timing import fill, measure
from polytape._device import Launch, Window
from polytape._runtime.host_step import host_results
from polytape._runtime.runner import Runner
from polytape._runtime.storage import Storage, storage_of
from polytape._tensor.dispatch import Operand
from polytape._tensor.tensor import Tensor


class LaunchTimer:
    """Steps through a plan. The caller holds the engine's lock.

    An argument that is given as a `Spec` is filled with generated data.
    """

    def __init__(
        self, runner: Runner, arguments: Sequence[Operand | Spec], state: Sequence[Tensor]
    ) -> None:
        self._context, self._loaded, self._plan = runner.context, runner.loaded, runner.plan
        self._runner = runner
        assert self._context.compiler is not None
        self._device = self._context.compiler.device
        # Slab members are copied too, since binding moves them and would break prepared replays.
        copied = {*self._plan.updated, *self._plan.slab}
        state_pairs = zip(
            self._plan.inputs[len(self._plan.inputs) - len(state) :], state, strict=True
        )
        self._ports, _ = runner.bind(
            [self._copy(x, salt) for salt, x in enumerate(arguments)],
            [self._copy(x) if buffer_id in copied else x for buffer_id, x in state_pairs],
        )
        self._address = runner.addresses(self._ports)
        runner.invalidate_hoisted()
        self._queued: list[Launch] = []
        self._timed: dict[Hashable, tuple[float, int]] = {}

    def _copy(self, x: Operand | Spec, salt: int = 0) -> Tensor:
        spec = x if isinstance(x, Spec) else Spec(x.shape, x.dtype)
        storage = Storage(self._context, spec.nbytes)
        if isinstance(x, Spec):
            fill(self._device, storage.block.buffer, storage.block.offset, spec, salt=salt)
        elif isinstance(x, np.ndarray):
            storage.write(x)
        elif spec.nbytes:
            self._device.copy([(storage_of(x).window, storage.window)])
        return Tensor(spec, storage)

    def time_step(self, step: Dispatch | HostStep, position: int) -> tuple[float | None, int]:
        """Run the next step, and return its time and the position of the first identical step."""
        if isinstance(step, HostStep):
            self._flush()
            return self._time_host_step(step), position
        launch = self._loaded.link(step, self._address)
        key = _identity(step)
        if key not in self._timed:
            self._flush()
            self._timed[key] = self._time_launch(step, launch), position
        self._queued.append(launch)
        return self._timed[key]

    def replay_seconds(self) -> float | None:
        """Time all launches but the hoisted ones together. Return None if there are host steps."""
        self._flush()
        match self._plan.segments[self._plan.hoisted :]:
            case [tuple() as dispatches]:
                return measure(
                    self._device, [self._loaded.link(d, self._address) for d in dispatches]
                )
        return None

    def _flush(self) -> None:
        if self._queued:
            replay = Pacer(self._device).prepare(self._queued)
            replay()
            self._device.synchronize()
            self._queued = []

    def _time_launch(self, dispatch: Dispatch, launch: Launch) -> float:
        """Time one launch, restoring what it updates in place so that repeats have no effect."""
        updated = dispatch.reads & dispatch.writes
        backups = {p: Storage(self._context, self._plan.buffers[p].nbytes) for p in sorted(updated)}
        pairs = [
            (Window(*self._address(buffer_id)[:2], padded(storage.nbytes)), storage.window)
            for buffer_id, storage in backups.items()
        ]
        if not pairs:
            return measure(self._device, [launch])
        self._device.copy(pairs)
        restore = [(copy, window) for window, copy in pairs]
        return measure(self._device, [launch], lambda: self._device.copy(restore))

    def _time_host_step(self, step: HostStep) -> float | None:
        if any(command.op.effects for command in step.body.commands):
            for buffer_id in step.outputs:
                fill(self._device, *self._address(buffer_id)[:2], self._plan.buffers[buffer_id])
            return None
        replay: Any = self._runner.part(step, self._address)
        if step.is_control_flow:  # Warm up. A backend may record a graph in the second run.
            for _ in range(2):
                replay()
            self._device.synchronize()
        else:
            host_results(self._context, step, self._plan, self._address)
        start = time.perf_counter()
        replay()
        self._device.synchronize()
        return time.perf_counter() - start


def _identity(dispatch: Dispatch) -> Hashable:
    """Return a key that is equal for launches which do the same work on other buffers."""
    call = repr(dispatch.code.handle) if isinstance(dispatch.code, LibraryCall) else None
    scalars = tuple(x for x in dispatch.scalars if isinstance(x, int))
    return dispatch.code.name, call, dispatch.grid, scalars, dispatch.summary.bytes
