"""Runs a schedule: binds tensors to its places and replays what was prepared for them."""

from __future__ import annotations

import functools
from collections import defaultdict
from collections.abc import Callable, Sequence
from operator import attrgetter
from typing import TYPE_CHECKING

import numpy as np

from polytape._base.errors import ArgumentError
from polytape._base.lru import Lru
from polytape._compiler.assemble import Address
from polytape._compiler.checks import ADDED_ARGUMENTS, WORD, Site
from polytape._compiler.groups import Group
from polytape._compiler.schedule import Schedule, touched
from polytape._device import Replay
from polytape._engine.host_step import run_on_host
from polytape._engine.pool import Block
from polytape._engine.state import KnownState
from polytape._engine.storage import QUEUED_BYTES, Storage, gather, prepare_to_write, storage_of
from polytape._tensor.dispatch import Operand
from polytape._tensor.tensor import Tensor

if TYPE_CHECKING:
    from polytape._engine.engine import Engine

_REPLAYS = 16
_EAGER_REPLAYS = 64  # One eager op serves many tensors.
_SMALL_BYTES = 1 << 20
_ADDRESSES = 4  # A small port that has been at more than this is copied from then on.
_LANDING_BYTES = 1 << 25  # A host argument of up to this size always goes to the same block.
_block = attrgetter("block")


class Runner:
    """A replay holds addresses, so one is kept for each recent set of them.

    A `resident` runner keeps its arenas, and a staging block for each small argument and output.
    Any other borrows memory for one run. The ports of a run are its arguments, its outputs and
    the arenas that it borrows. If the graph has checks, which have these `sites`, the runner
    supplies its last two arguments itself.
    """

    def __init__(
        self,
        engine: Engine,
        schedule: Schedule,
        state: int,
        *,
        resident: bool,
        sites: Sequence[Site] = (),
    ) -> None:
        self.engine, self.schedule = engine, schedule
        self._checks = engine._faults.register(engine, sites) if sites else None
        graph, specs = schedule.graph, schedule.specs
        self._arguments = len(graph.inputs) - state
        given = graph.inputs[: self._arguments - (ADDED_ARGUMENTS if sites else 0)]
        held = graph.inputs[self._arguments :]
        self._places = (*graph.inputs, *graph.outputs)
        self._output_bytes = [specs[place].nbytes for place in graph.outputs]
        self._written = [i for i, place in enumerate(given) if place in graph.updates]
        self._written_state = [i for i, place in enumerate(held) if place in graph.updates]
        self._slab = [i for i, place in enumerate(graph.inputs) if place in schedule.slab]
        watched = [i for i, place in enumerate(held) if place in schedule.watched]
        self._state = KnownState(self._written_state, watched, _REPLAYS)
        self._versions: list[int] | None = None
        self._replays: Lru[object, list[Replay]] = Lru(_REPLAYS if resident else _EAGER_REPLAYS)

        used = {place for segment in schedule.segments for p in touched(segment) for place in p}
        self._constants = {p: engine._upload(a) for p, a in graph.constants.items() if p in used}
        self._arenas = self._new_arenas() if resident else None
        self._borrows = not resident and any(schedule.memory.arenas)
        self._staging = {
            port: Storage(engine, specs[place].nbytes)
            for port, place in (*enumerate(given), *enumerate(graph.outputs, self._arguments))
            if resident and port not in self._written and specs[place].nbytes <= _SMALL_BYTES
        }
        self._landing = dict(self._staging)
        self._seen: dict[int, set[Block]] = defaultdict(set)
        self._staged: list[int] = []
        self._stand_ins: dict[int, Tensor] = {}

    def run(
        self, arguments: Sequence[Operand], state: Sequence[Tensor] = (), *, lasting: bool = True
    ) -> list[Storage]:
        """Queue one run. The caller has checked the arguments' types and engine.

        A `lasting` sequence of state is kept and recognized, so it must never be changed.
        """
        engine, writes = self.engine, self._written or self._written_state
        with engine._lock:
            engine._check()
            if writes and engine._loans.has_borrowed:
                written = [arguments[i] for i in self._written]
                written += map(state.__getitem__, self._written_state)
                engine._loans.refuse_overlap(written, (*arguments, *state))
            if not self._written and self._state.is_apart(state, arguments):  # As at the last run.
                return self.launch(arguments, state)
            if self._slab and not self._state.knows(state) and (shared := self._shared(state)):
                return self._run_on_copies(arguments, state, shared)
            if writes:
                arguments = self._separate(arguments, state)
            if state:
                self._state.claim(state, lasting=lasting)
            return self.launch(arguments, state)

    def _shared(self, state: Sequence[Tensor]) -> list[int]:
        """The positions in the state that belong in the slab, and that others can reach."""
        positions = (port - self._arguments for port in self._slab)
        return [i for i in positions if storage_of(state[i]).shares]

    def _run_on_copies(
        self, arguments: Sequence[Operand], state: Sequence[Tensor], shared: list[int]
    ) -> list[Storage]:
        """Shared memory cannot move into the slab, so a tensor that has moved stands in for it."""
        copies = list(state)
        for i in shared:
            if i not in self._stand_ins:
                self._stand_ins[i] = Tensor(state[i].spec, storage_of(state[i]).copy())
                storage_of(self._stand_ins[i]).resident = True
            copies[i] = self._stand_ins[i]
            self.engine._assign(copies[i], state[i])
        outputs = self.run(arguments, copies, lasting=False)
        for i in set(shared).intersection(self._written_state):
            self.engine._assign(state[i], copies[i])
        return outputs

    def launch(self, arguments: Sequence[Operand], state: Sequence[Tensor]) -> list[Storage]:
        """The rest of `run`, and all of it for a graph without state that writes nothing."""
        ports: list = []
        outputs = []
        waits: list[Callable[[], object]] = []
        try:
            for x in arguments:
                ports.append(
                    x._data if isinstance(x, Tensor) else self._uploaded(len(ports), x, waits)
                )
            if self._checks:
                ports += self.engine._faults.arguments_for(self._checks, ports)
            elif self.engine._faults.pending:
                self.engine._faults.follow(ports)
            for nbytes in self._output_bytes:
                outputs.append(Storage(self.engine, nbytes))
            ports += outputs
            if self._borrows:
                ports += self._new_arenas()
            bound = self._through_staging(ports) if self._staged else ports
            replays = self._replays.get((self._state.placement, *map(_block, bound)))
            if replays is None:
                replays = self._prepare(bound, state)
            if bound is not ports:
                self._copy(ports, bound, range(self._arguments))
            if self.schedule.prologue:
                replays = self._after_prologue(replays, state)
            for replay in replays:
                replay()
            if bound is not ports:
                self._copy(bound, ports, range(self._arguments, len(ports)))
        finally:
            for wait in waits:
                wait()
        return outputs

    def bind(
        self, arguments: Sequence[Tensor], state: Sequence[Tensor]
    ) -> tuple[list[Storage], list[Storage]]:
        """The storage of every input, output and arena; and the outputs' alone. Nothing is run.

        Checks get an error word that nothing reads.
        """
        given: list = list(self._separate(arguments, state))
        if self._checks:
            given += (
                Tensor(WORD, self.engine._upload(np.zeros(*WORD))) for _ in range(ADDED_ARGUMENTS)
            )
        inputs = [*given, *state]
        prepare_to_write(map(state.__getitem__, self._written_state))
        outputs = [Storage(self.engine, nbytes) for nbytes in self._output_bytes]
        arenas = self._new_arenas() if self._arenas is None else self._arenas
        return [*map(storage_of, inputs), *outputs, *arenas], outputs

    def addresses(self, ports: Sequence[Storage]) -> Callable[[int], Address]:
        """Where each place is, with these storages. Call it before reading their blocks."""
        if self._slab:
            gather([ports[port] for port in self._slab], self.engine.limits)
        plan = self.schedule.memory
        blocks = {place: storage.block for place, storage in zip(self._places, ports, strict=False)}
        blocks |= {place: storage.block for place, storage in self._constants.items()}
        numbers = [number for number, size in enumerate(plan.arenas) if size]
        arenas = {n: s.block for n, s in zip(numbers, ports[len(self._places) :], strict=True)}

        def address(place: int) -> Address:
            if place in blocks:
                return Address(blocks[place].buffer, blocks[place].offset, blocks[place].end)
            number, offset = plan.offsets[place]
            return Address(arenas[number].buffer, offset, plan.arenas[number])

        return address

    def _new_arenas(self) -> list[Storage]:
        return [Storage(self.engine, size) for size in self.schedule.memory.arenas if size]

    def _separate(self, arguments: Sequence[Operand], state: Sequence[Tensor]) -> Sequence[Operand]:
        """Give written arguments storage of their own. One that is only read keeps its value."""
        if not self._written and self._state.is_apart(state, arguments):
            return arguments
        kept = list(arguments)
        for port, x in enumerate(arguments):
            if isinstance(x, Tensor) and port not in self._written:
                if storage_of(x).shares and sum(x is y for y in (*arguments, *state)) == 1:
                    continue  # Nothing here can write it, and a second holder would be a copy.
                # A second holder, so that a write through the same tensor leaves this one a copy.
                kept[port] = Tensor(x.spec, x._data)
        if self._written:
            others = () if self._state.is_apart(state, arguments) else state
            given = [id(x) for x in (*kept, *others) if isinstance(x, Tensor)]
            if len(set(given)) < len(given):
                raise ArgumentError("the tape writes an argument, which cannot be given twice")
            written = map(kept.__getitem__, self._written)
            prepare_to_write(x for x in written if isinstance(x, Tensor))
        return kept

    def _uploaded(self, port: int, array: np.ndarray, waits: list[Callable[[], object]]) -> Storage:
        engine, storage = self.engine, self._landing.get(port)
        if storage is None:
            resident, read_only = self._arenas is not None, port not in self._written
            if not array.ndim and not resident and read_only:
                return engine._numbers.find(array, engine._upload)
            storage = Storage(engine, array.nbytes)
            if resident and read_only and array.nbytes <= _LANDING_BYTES:
                self._landing[port] = storage
        if array.nbytes > QUEUED_BYTES:  # It is waited for only after the launches.
            storage.start_write(array, waits)
        else:
            storage.write(array)
        return storage

    def _through_staging(self, ports: list[Storage]) -> list[Storage]:
        bound = list(ports)
        for port in self._staged:
            bound[port] = self._staging[port]
        return bound

    def _copy(self, sources: list[Storage], targets: list[Storage], among: range) -> None:
        moved = [p for p in self._staged if p in among and sources[p] is not targets[p]]
        if moved:
            self.engine._memory.copy([(sources[p].window, targets[p].window) for p in moved])

    def _prepare(self, ports: list[Storage], state: Sequence[Tensor]) -> list[Replay]:
        given, made = ports[: self._arguments], ports[self._arguments :]
        address = self.addresses([*given, *map(storage_of, state), *made, *(self._arenas or ())])
        schedule = self.schedule
        if state:
            self._state.locate(state)
        replays: list[Replay] = []
        for segment in schedule.segments:
            if isinstance(segment, Group):
                replays.append(
                    functools.partial(run_on_host, self.engine, segment, schedule, address)
                )
            else:
                assert self.engine._target is not None
                launches = [dispatch.link(schedule.kernels, address) for dispatch in segment]
                prepare = functools.partial(self.engine._target.device.prepare, launches)
                replays.append(self.engine._pool.with_room(prepare, "a replay"))
        for port in self._staging.keys() - self._staged:
            self._seen[port].add(ports[port].block)
            if len(self._seen[port]) > _ADDRESSES:
                self._staged.append(port)
        return self._replays.put((self._state.placement, *map(_block, ports)), replays)

    def _after_prologue(self, replays: list[Replay], state: Sequence[Tensor]) -> list[Replay]:
        versions = self._state.versions(state)
        if self._arenas is None or (versions is not self._versions and versions != self._versions):
            self._versions = None
            for replay in replays[: self.schedule.prologue]:
                replay()
        self._versions = versions
        return replays[self.schedule.prologue :]

    def forget_prologue(self) -> None:
        """The arenas were written by something other than a run."""
        self._versions = None
