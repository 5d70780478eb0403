"""Runs a schedule: binds tensors to its places and replays what was prepared for them."""

from __future__ import annotations

import functools
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING

import numpy as np

from polytape._base.errors import ArgumentError
from polytape._base.lru import Lru
from polytape._compiler.assemble import Address
from polytape._compiler.groups import Group
from polytape._compiler.schedule import Schedule, touched
from polytape._device import Replay
from polytape._engine.host_step import run_on_host
from polytape._engine.pool import Block
from polytape._engine.storage import Storage, gather, prepare_to_write
from polytape._tensor.dispatch import Operand
from polytape._tensor.tensor import Tensor

if TYPE_CHECKING:
    from polytape._engine.engine import Engine

_REPLAYS = 16
_SMALL_BYTES = 1 << 20
_ADDRESSES = 4  # A small port that has been at more than this is copied from then on.


class Runner:
    """A replay holds addresses, so one is kept for each recent set of them.

    A `resident` runner keeps its arenas, and a staging block for each small argument and output.
    Any other borrows memory for one run.
    """

    def __init__(self, engine: Engine, schedule: Schedule, state: int, *, resident: bool) -> None:
        self.engine, self.schedule = engine, schedule
        graph, specs = schedule.graph, schedule.specs
        self._arguments = len(graph.inputs) - state
        self._ports = (*graph.inputs, *graph.outputs)
        self._output_bytes = [specs[place].nbytes for place in graph.outputs]
        self._written = [i for i, place in enumerate(graph.inputs) if place in graph.updates]
        self._slab = [i for i, place in enumerate(graph.inputs) if place in schedule.slab]
        self._watched = [i for i, place in enumerate(graph.inputs) if place in schedule.watched]
        self._versions: list[int] | None = None
        self._replays: Lru[tuple[Block, ...], list[Replay]] = Lru(_REPLAYS)

        used = {place for segment in schedule.segments for p in touched(segment) for place in p}
        self._constants = {p: engine._upload(a) for p, a in graph.constants.items() if p in used}
        self._arenas = self._new_arenas() if resident else None
        passing = (*range(self._arguments), *range(len(graph.inputs), len(self._ports)))
        self._staging = {
            port: Storage(engine, nbytes)
            for port in passing
            if resident
            and port not in self._written
            and (nbytes := specs[self._ports[port]].nbytes) <= _SMALL_BYTES
        }
        self._seen: dict[int, set[Block]] = defaultdict(set)
        self._staged: list[int] = []

    def run(self, arguments: Sequence[Operand], state: Sequence[Tensor] = ()) -> list[Storage]:
        """Queue one run. The caller has checked the arguments' types and engine."""
        with self.engine._guard():
            ports, outputs = self.bind(arguments, state)
            copies_in, copies_out = [], []
            for port in self._staged:
                given, staging = ports[port], self._staging[port]
                if port >= self._arguments:
                    copies_out.append((staging.window, given.window))
                elif given is not staging:
                    copies_in.append((given.window, staging.window))
                ports[port] = staging
            replays = self._replays.get(tuple([storage.block for storage in ports]))
            if replays is None:
                replays = self._prepare(ports)
            if copies_in:
                self.engine._memory.copy(copies_in)
            if self.schedule.prologue:
                replays = self._after_prologue(replays, ports)
            for replay in replays:
                replay()
            if copies_out:
                self.engine._memory.copy(copies_out)
            return outputs

    def bind(
        self, arguments: Sequence[Operand], state: Sequence[Tensor]
    ) -> tuple[list[Storage], list[Storage]]:
        """The storage of every input, output and arena; and the outputs' alone."""
        if self._written:
            arguments = self._separate(arguments, state)
        ports: list = [
            x._data if isinstance(x, Tensor) else self._uploaded(port, x)
            for port, x in enumerate(arguments)
        ]
        ports += [tensor._data for tensor in state]
        outputs = [Storage(self.engine, nbytes) for nbytes in self._output_bytes]
        ports += outputs
        ports += self._new_arenas() if self._arenas is None else self._arenas
        return ports, outputs

    def addresses(self, ports: Sequence[Storage]) -> Callable[[int], Address]:
        """Where each place is, with these storages. Call it before reading their blocks."""
        if self._slab:
            gather([ports[port] for port in self._slab], self.engine.limits)
        plan = self.schedule.memory
        blocks = {place: storage.block for place, storage in zip(self._ports, ports, strict=False)}
        blocks |= {place: storage.block for place, storage in self._constants.items()}
        numbers = [number for number, size in enumerate(plan.arenas) if size]
        arenas = {n: s.block for n, s in zip(numbers, ports[len(self._ports) :], strict=True)}

        def address(place: int) -> Address:
            if place in blocks:
                return Address(blocks[place].buffer, blocks[place].offset, blocks[place].end)
            number, offset = plan.offsets[place]
            return Address(arenas[number].buffer, offset, plan.arenas[number])

        return address

    def _new_arenas(self) -> list[Storage]:
        return [Storage(self.engine, size) for size in self.schedule.memory.arenas if size]

    def _separate(self, arguments: Sequence[Operand], state: Sequence[Tensor]) -> list[Operand]:
        """Give what is written storage of its own. An argument that is read keeps its value."""
        if not arguments:
            prepare_to_write(map(state.__getitem__, self._written))
            return []
        kept = [
            Tensor(x.spec, x._data) if isinstance(x, Tensor) and port not in self._written else x
            for port, x in enumerate(arguments)
        ]
        inputs = [*kept, *state]
        written: list = [inputs[port] for port in self._written]
        if self._written[0] < self._arguments:
            written = [x for x in written if isinstance(x, Tensor)]
            given = [id(x) for x in inputs if isinstance(x, Tensor)]
            if len(set(given)) < len(given):
                raise ArgumentError("the tape writes an argument, which cannot be given twice")
        prepare_to_write(written)
        return kept

    def _uploaded(self, port: int, array: np.ndarray) -> Storage:
        storage = self._staging.get(port) or Storage(self.engine, array.nbytes)
        storage.write(array)
        return storage

    def _prepare(self, ports: list[Storage]) -> list[Replay]:
        address, schedule = self.addresses(ports), self.schedule
        replays: list[Replay] = []
        for segment in schedule.segments:
            if isinstance(segment, Group):
                replays.append(
                    functools.partial(run_on_host, self.engine, segment, schedule, address)
                )
            else:
                assert self.engine._target is not None
                launches = [dispatch.link(schedule.kernels, address) for dispatch in segment]
                replays.append(self.engine._target.device.prepare(launches))
        for port in self._staging.keys() - self._staged:
            self._seen[port].add(ports[port].block)
            if len(self._seen[port]) > _ADDRESSES:
                self._staged.append(port)
        return self._replays.put(tuple(storage.block for storage in ports), replays)

    def _after_prologue(self, replays: list[Replay], ports: list[Storage]) -> list[Replay]:
        versions = [ports[port].version for port in self._watched]
        if versions != self._versions or self._arenas is None:
            self._versions = None
            for replay in replays[: self.schedule.prologue]:
                replay()
            self._versions = versions
        return replays[self.schedule.prologue :]

    def forget_prologue(self) -> None:
        """The arenas were written by something other than a run."""
        self._versions = None
