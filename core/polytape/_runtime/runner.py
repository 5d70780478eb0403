"""Runs a plan: binds tensors to its buffers, and replays the launches prepared for them."""

from __future__ import annotations

import functools
import itertools
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from operator import attrgetter
from typing import Any

import numpy as np

from polytape._base import collector
from polytape._base.errors import ArgumentError
from polytape._base.lru import Lru
from polytape._compiler.graph.checks import ADDED_ARGUMENTS, WORD
from polytape._compiler.launch.plan import Dispatch, HostStep, Segment
from polytape._compiler.loader import Address, LoadedPlan, link
from polytape._device import Launch, Replay
from polytape._runtime.context import DeviceContext
from polytape._runtime.host_step import run_on_host
from polytape._runtime.pool import Block
from polytape._runtime.storage import (
    SYNC_WRITE_BYTES,
    Storage,
    pack_into_slab,
    prepare_to_write,
    storage_of,
)
from polytape._runtime.workspace import MAX_REPLAYS, Workspace
from polytape._tensor.dispatch import Operand
from polytape._tensor.tensor import Tensor

Part = list[Launch] | Replay  # Launches that are not prepared yet, or work that the host drives.

_MAX_EAGER_REPLAYS = 64  # One eager op serves many different tensors.
_STAGING_BYTES = 1 << 20
_MAX_ADDRESSES = 4  # A small port that has had more addresses than this is staged from then on.
_FIXED_UPLOAD_BYTES = 1 << 25  # A host argument up to this size always goes to the same block.
_OVERLAPPED = 20  # Launches.
_block = attrgetter("block")


class Runner:
    """Executes one loaded plan.

    The *ports* of a run are its arguments, its outputs and its temporary arenas. A prepared replay
    contains their addresses, so the runner caches one for each recent set of addresses. A small
    port whose address keeps changing is copied through a fixed staging block instead.
    """

    def __init__(self, loaded: LoadedPlan, workspace: Workspace) -> None:
        plan, context, resident = loaded.plan, workspace.context, workspace.resident
        self.context, self.loaded, self.plan, self.workspace = context, loaded, plan, workspace
        self._checks, self._state = workspace.checks, workspace.state
        self._argument_count = len(plan.inputs) - workspace.state_count
        given = plan.inputs[: self._argument_count - (ADDED_ARGUMENTS if self._checks else 0)]
        self._port_ids = (*plan.inputs, *plan.outputs)
        self._output_bytes = [plan.buffers[buffer_id].nbytes for buffer_id in plan.outputs]
        self._written = [i for i, buffer_id in enumerate(given) if buffer_id in plan.updated]
        self._written_state = workspace.written_state
        self._slab = [i for i, buffer_id in enumerate(plan.inputs) if buffer_id in plan.slab]
        self._replays: Lru[object, list[Replay]] = Lru(
            MAX_REPLAYS if resident else _MAX_EAGER_REPLAYS
        )
        self._constants = {  # Those that the workspace lacks depend on the sizes.
            buffer_id: workspace.constants.get(buffer_id) or context.upload(x)
            for buffer_id, x in plan.constants.items()
        }
        self._arenas = workspace.arenas(plan.memory) if resident else None
        self._temporary_arenas = not resident and any(plan.memory.arenas)
        self._staging = {
            port: workspace.block(port, plan.buffers[buffer_id].nbytes)
            for port, buffer_id in (
                *enumerate(given),
                *enumerate(plan.outputs, self._argument_count),
            )
            if resident
            and workspace.has_ports
            and port not in self._written
            and plan.buffers[buffer_id].nbytes <= _STAGING_BYTES
        }
        self._upload_targets = dict(self._staging)
        self._seen_blocks: dict[int, set[Block]] = defaultdict(set)
        self._staged: list[int] = []
        self._slab_copies: dict[int, Tensor] = {}
        # A size may never come again. A run that fails halfway must not have written state.
        self._overlaps_first_run = bool(
            resident and plan.sizes and not (self._written or self._written_state)
        )
        for step in plan.host_steps:
            if step.is_control_flow and loaded.handles.get(step):
                loaded.handles[step].compile(plan.sizes)

    def run(
        self,
        arguments: Sequence[Operand],
        state: Sequence[Tensor] = (),
        *,
        cache_state: bool = True,
    ) -> list[Storage]:
        """Queue one run, and return its outputs. The caller has checked the arguments.

        With `cache_state`, the runner recognizes the `state` sequence by identity in later runs,
        so the caller must never modify it.
        """
        context, writes = self.context, self._written or self._written_state
        with context.lock:
            context.make_ready()
            if writes and context.borrows.has_borrowed:
                written = [arguments[i] for i in self._written]
                written += map(state.__getitem__, self._written_state)
                context.borrows.check_no_overlap(written, (*arguments, *state))
            # The fast path: nothing about the state has changed since the last run.
            if not self._written and self._state.is_disjoint(state, arguments):
                return self.launch(arguments, state)
            if self._slab and not self._state.is_current(state):
                shared = self._shared_slab_state(state)
                if shared:
                    return self._run_on_copies(arguments, state, shared)
            if writes:
                arguments = self._unalias(arguments, state)
            if state:
                self._state.prepare(state, cache=cache_state)
            return self.launch(arguments, state)

    def _shared_slab_state(self, state: Sequence[Tensor]) -> list[int]:
        """Return the positions of state that belongs in the slab but has external references."""
        positions = (port - self._argument_count for port in self._slab)
        return [i for i in positions if storage_of(state[i]).external_refs]

    def _run_on_copies(
        self, arguments: Sequence[Operand], state: Sequence[Tensor], shared: list[int]
    ) -> list[Storage]:
        """Run on copies of the shared tensors, because shared memory cannot move into the slab."""
        copies = list(state)
        for i in shared:
            if i not in self._slab_copies:
                self._slab_copies[i] = Tensor(state[i].spec, storage_of(state[i]).copy())
                storage_of(self._slab_copies[i]).resident = True
            copies[i] = self._slab_copies[i]
            self.context.assign(copies[i], state[i])
        outputs = self.run(arguments, copies, cache_state=False)
        for i in set(shared).intersection(self._written_state):
            self.context.assign(state[i], copies[i])
        return outputs

    def launch(self, arguments: Sequence[Operand], state: Sequence[Tensor]) -> list[Storage]:
        """Queue the launches. A graph that has no state and writes no input needs only this."""
        ports: list = []
        outputs = []
        waits: list[Callable[[], object]] = []
        try:
            for x in arguments:
                ports.append(
                    x.impl if isinstance(x, Tensor) else self._upload_argument(len(ports), x, waits)
                )
            if self._checks:
                ports += self.context.error_words.arguments_for(self._checks, ports)
            elif self.context.error_words.pending:
                self.context.error_words.track_dependencies(ports)
            for nbytes in self._output_bytes:
                outputs.append(Storage(self.context, nbytes))
            ports += outputs
            if self._temporary_arenas:
                ports += self.workspace.new_arenas(self.plan.memory)
            bound = self._through_staging(ports) if self._staged else ports
            replays = self._replays.get((self._state.placement, *map(_block, bound)))
            if replays is None:
                replays = self._prepare(bound, state)
            if bound is not ports:
                self._copy(ports, bound, range(self._argument_count))
            if self.plan.hoisted:
                replays = self._run_hoisted(replays, state)
            for replay in replays:
                replay()
            if bound is not ports:
                self._copy(bound, ports, range(self._argument_count, len(ports)))
        finally:
            for wait in waits:
                wait()
        return outputs

    def bind(
        self, arguments: Sequence[Tensor], state: Sequence[Tensor]
    ) -> tuple[list[Storage], list[Storage]]:
        """Allocate for a run without running it, for the profiler.

        Return the storages of all inputs, outputs and arenas, and those of the outputs alone.
        Checks get an error word that is never read.
        """
        given: list = list(self._unalias(arguments, state))
        if self._checks:
            given += (
                Tensor(WORD, self.context.upload(np.zeros(*WORD))) for _ in range(ADDED_ARGUMENTS)
            )
        inputs = [*given, *state]
        prepare_to_write(map(state.__getitem__, self._written_state))
        outputs = [Storage(self.context, nbytes) for nbytes in self._output_bytes]
        arenas = (
            self._arenas.storages if self._arenas else self.workspace.new_arenas(self.plan.memory)
        )
        return [*map(storage_of, inputs), *outputs, *arenas], outputs

    def addresses(self, ports: Sequence[Storage]) -> Callable[[int], Address]:
        """Return a function from a buffer id to its address.

        This may move storages into the slab, so call it before reading their blocks.
        """
        if self._slab:
            pack_into_slab([ports[port] for port in self._slab], self.context.limits)
        return self._addresses([_address_of(storage) for storage in ports])

    def _addresses(self, ports: Sequence[Address]) -> Callable[[int], Address]:
        memory, known = self.plan.memory, dict(zip(self._port_ids, ports, strict=False))
        known |= {buffer_id: _address_of(x) for buffer_id, x in self._constants.items()}
        numbers = [number for number, size in enumerate(memory.arenas) if size]
        arenas = dict(zip(numbers, ports[len(self._port_ids) :], strict=True))

        def address(buffer_id: int) -> Address:
            if buffer_id in known:
                return known[buffer_id]
            number, offset = memory.offsets[buffer_id]
            return Address(arenas[number].buffer, offset, memory.arenas[number])

        return address

    def parts_at(self, ports: Sequence[Address]) -> list[Part]:
        """Return the work of one run of a region, given its inputs and outputs."""
        assert self._arenas is not None
        address = self._addresses([*ports, *map(_address_of, self._arenas.storages)])
        return [self.part(segment, address) for segment in self.plan.segments]

    def part(self, segment: Segment, address: Callable[[int], Address]) -> Part:
        if not isinstance(segment, HostStep):
            return [self.loaded.link(dispatch, address) for dispatch in segment]
        if (control_flow := self.loaded.handles.get(segment)) is not None:
            return control_flow.prepare(self, address)
        return functools.partial(run_on_host, self.context, segment, self.plan, address)

    def _unalias(self, arguments: Sequence[Operand], state: Sequence[Tensor]) -> Sequence[Operand]:
        """Give each written argument its own storage, so that read-only ones keep their value."""
        if not self._written and self._state.is_disjoint(state, arguments):
            return arguments
        result = list(arguments)
        for port, x in enumerate(arguments):
            if isinstance(x, Tensor) and port not in self._written:
                if storage_of(x).external_refs and sum(x is y for y in (*arguments, *state)) == 1:
                    continue  # This run cannot write it, and a second reference would force a copy.
                # Add a reference, so that a write through the same tensor triggers copy-on-write.
                result[port] = Tensor(x.spec, x.impl)
        if self._written:
            others = () if self._state.is_disjoint(state, arguments) else state
            given = [id(x) for x in (*result, *others) if isinstance(x, Tensor)]
            if len(set(given)) < len(given):
                raise ArgumentError("the tape writes an argument, which cannot be given twice")
            written = map(result.__getitem__, self._written)
            prepare_to_write(x for x in written if isinstance(x, Tensor))
        return result

    def _upload_argument(
        self, port: int, array: np.ndarray, waits: list[Callable[[], object]]
    ) -> Storage:
        context, storage = self.context, self._upload_targets.get(port)
        if storage is None:
            resident, read_only = self._arenas is not None, port not in self._written
            if not array.ndim and not resident and read_only:
                return context.scalars.find(array, context.upload)
            if resident and read_only and array.nbytes <= _FIXED_UPLOAD_BYTES:
                storage = self._upload_targets[port] = self.workspace.block(port, array.nbytes)
            else:
                storage = Storage(context, array.nbytes)
        if array.nbytes > SYNC_WRITE_BYTES:  # The wait comes after the launches are queued.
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
            self.context.memory.copy([(sources[p].window, targets[p].window) for p in moved])

    def _prepare(self, ports: list[Storage], state: Sequence[Tensor]) -> list[Replay]:
        given, made = ports[: self._argument_count], ports[self._argument_count :]
        arenas = self._arenas.storages if self._arenas else ()
        address = self.addresses([*given, *map(storage_of, state), *made, *arenas])
        if state:
            self._state.update_placement(state)
        if self._overlaps_first_run:
            self._overlaps_first_run = False
            return [functools.partial(self._run_once, x, address) for x in self.plan.segments]
        parts = (self.part(segment, address) for segment in self.plan.segments)
        replays = [replay for part in parts for replay in prepare_parts(self.context, [part])]
        for port in self._staging.keys() - self._staged:
            self._seen_blocks[port].add(ports[port].block)
            if len(self._seen_blocks[port]) > _MAX_ADDRESSES:
                self._staged.append(port)
        return self._replays.put((self._state.placement, *map(_block, ports)), replays)

    def _run_once(self, segment: Segment, address: Callable[[int], Address]) -> None:
        """Prepare and queue a few launches at a time, so that the device works meanwhile."""
        parts: Iterable[Part]
        if isinstance(segment, HostStep):
            parts = [self.part(segment, address)]
        else:
            pieces = (segment[i : i + _OVERLAPPED] for i in range(0, len(segment), _OVERLAPPED))
            parts = (self._linked(piece, address) for piece in pieces)
        with collector.paused():
            for part in parts:
                for replay in prepare_parts(self.context, [part]):
                    replay()

    def _linked(self, dispatches: Sequence[Dispatch], address: Callable[[int], Address]) -> Part:
        """Link launches. Those that bind only arenas and state share their windows across sizes."""
        assert self._arenas is not None
        known, launches = self._arenas.windows_at(self._state.placement), []
        moving = {*self._port_ids[: self._argument_count], *self.plan.outputs, *self._constants}
        for dispatch in dispatches:
            windows = known.get(dispatch.regions)
            launches.append(link(dispatch, self.loaded.handles[dispatch], address, windows))
            if windows is None and moving.isdisjoint(x.buffer for x in dispatch.regions):
                known.put(dispatch.regions, launches[-1].windows)
        return launches

    def _run_hoisted(self, replays: list[Replay], state: Sequence[Tensor]) -> list[Replay]:
        """Rerun the hoisted work if its inputs have changed, and return the remaining replays."""
        versions, arenas = self._state.hoisted_input_versions(state), self._arenas
        if arenas is None or (versions is not arenas.hoisted_at and versions != arenas.hoisted_at):
            self.invalidate_hoisted()
            for replay in replays[: self.plan.hoisted]:
                replay()
        if arenas is not None:
            arenas.hoisted_at = versions
        return replays[self.plan.hoisted :]

    def invalidate_hoisted(self) -> None:
        """Make the next run redo the hoisted work, because the arenas have been overwritten."""
        if self._arenas is not None:
            self._arenas.hoisted_at = None


def _address_of(storage: Storage) -> Address:
    return Address(storage.block.buffer, storage.block.offset, storage.block.end)


def prepare_parts(context: DeviceContext, parts: Sequence[Part]) -> list[Replay]:
    """Return the replays for some work in order. Consecutive launches share one."""
    replays: list[Replay] = []
    for is_replay, run in itertools.groupby(parts, callable):
        group: list[Any] = list(run)
        if is_replay:
            replays += group
        else:
            assert context.pacer is not None
            prepare = functools.partial(context.pacer.prepare, [x for part in group for x in part])
            replays.append(context.pool.retry_on_oom(prepare, "a replay"))
    return replays
