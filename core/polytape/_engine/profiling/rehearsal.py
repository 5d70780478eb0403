"""Goes through a program once, on copies, and stops at each distinct launch to time it.

So a launch finds the temporaries that it would find in a run.
"""

from __future__ import annotations

import time
from collections.abc import Hashable, Sequence

import numpy as np

from polytape._base.dtypes import Spec
from polytape._compiler.assemble import Dispatch
from polytape._compiler.groups import Group
from polytape._compiler.lower import padded
from polytape._compiler.timing import fill, measure
from polytape._device import Launch, Window
from polytape._engine.host_step import host_results, run_on_host
from polytape._engine.runner import Runner
from polytape._engine.storage import Storage, storage_of
from polytape._tensor.dispatch import Operand
from polytape._tensor.tensor import Tensor


class Rehearsal:
    """Hold the engine's lock while using one. An argument that is only a spec is made up."""

    def __init__(
        self, runner: Runner, arguments: Sequence[Operand | Spec], state: Sequence[Tensor]
    ) -> None:
        self._engine, self._schedule = runner.engine, runner.schedule
        assert self._engine._target is not None
        self._device = self._engine._target.device
        graph = self._schedule.graph
        # Binding moves what belongs in a slab, and prepared replays would lose its address.
        copied = {*graph.updates, *self._schedule.slab}
        held = zip(graph.inputs[len(graph.inputs) - len(state) :], state, strict=True)
        self._ports, _ = runner.bind(
            [self._copy(x, salt) for salt, x in enumerate(arguments)],
            [self._copy(x) if place in copied else x for place, x in held],
        )
        self._address = runner.addresses(self._ports)
        runner.forget_prologue()
        self._queued: list[Launch] = []
        self._known: dict[Hashable, tuple[float, int]] = {}

    def _copy(self, x: Operand | Spec, salt: int = 0) -> Tensor:
        spec = x if isinstance(x, Spec) else Spec(x.shape, x.dtype)
        storage = Storage(self._engine, spec.nbytes)
        if isinstance(x, Spec):
            fill(self._device, storage.block.buffer, storage.block.offset, spec, salt=salt)
        elif isinstance(x, np.ndarray):
            storage.write(x)
        elif spec.nbytes:
            self._device.copy([(storage_of(x).window, storage.window)])
        return Tensor(spec, storage)

    def take(self, step: Dispatch | Group, position: int) -> tuple[float | None, int]:
        """Do the next step. Gives its time, and the position of the first that is just like it."""
        if isinstance(step, Group):
            self._catch_up()
            return self._on_host(step), position
        launch = step.link(self._schedule.kernels, self._address)
        key = (step.code.name, *(part.work for part in step.steps))
        if key not in self._known:
            self._catch_up()
            self._known[key] = self._alone(step, launch), position
        self._queued.append(launch)
        return self._known[key]

    def replay_seconds(self) -> float | None:
        """The time of all launches after the prologue together, unless host steps part them."""
        self._catch_up()
        match self._schedule.segments[self._schedule.prologue :]:
            case [tuple() as dispatches]:
                kernels = self._schedule.kernels
                return measure(self._device, [d.link(kernels, self._address) for d in dispatches])
        return None

    def _catch_up(self) -> None:
        if self._queued:
            replay = self._device.prepare(self._queued)
            replay()
            self._device.synchronize()
            self._queued = []

    def _alone(self, dispatch: Dispatch, launch: Launch) -> float:
        """What it updates in place is put back, so that the repeats leave nothing behind."""
        reads = {place for step in dispatch.steps for place in step.reads}
        updated = reads & {place for step in dispatch.steps for place in step.writes}
        kept = {p: Storage(self._engine, self._schedule.specs[p].nbytes) for p in sorted(updated)}
        pairs = [
            (Window(*self._address(place)[:2], padded(storage.nbytes)), storage.window)
            for place, storage in kept.items()
        ]
        if not pairs:
            return measure(self._device, [launch])
        self._device.copy(pairs)
        back = [(copy, window) for window, copy in pairs]
        return measure(self._device, [launch], lambda: self._device.copy(back))

    def _on_host(self, group: Group) -> float | None:
        if any(command.op.effects for command in group.body.commands):
            for place in group.outputs:
                fill(self._device, *self._address(place)[:2], self._schedule.specs[place])
            return None
        host_results(self._engine, group, self._schedule, self._address)  # The first is slow.
        start = time.perf_counter()
        run_on_host(self._engine, group, self._schedule, self._address)
        self._device.synchronize()
        return time.perf_counter() - start
