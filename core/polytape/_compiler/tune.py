"""Times candidates on scratch buffers, and keeps the fastest that agrees with the default."""

from __future__ import annotations

import logging
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from itertools import dropwhile
from typing import Any, NamedTuple

import numpy as np

from polytape._base.dtypes import Spec, is_half, kind, widened
from polytape._base.errors import CompileError, OutOfMemoryError
from polytape._compiler.assemble import Address, Dispatch, assemble
from polytape._compiler.bundle import Bundle, Slabs
from polytape._compiler.groups import Group
from polytape._compiler.lower import Lowered, padded
from polytape._compiler.target import Target
from polytape._compiler.timing import Stopwatch, beats, fill
from polytape._device import Window
from polytape._kernel.printer import Source
from polytape._tape.graph import Graph
from polytape._templates.fused import is_pointwise

log = logging.getLogger("polytape")

_SAMPLE_BYTES = 1 << 18


class _Trial(NamedTuple):
    """A candidate that has run, and samples of what it wrote."""

    entrant: Lowered
    watch: Stopwatch
    samples: list[np.ndarray]


class Contest:
    """The candidates for one body. The first is the default."""

    def __init__(self, body: Graph, entrants: Sequence[Lowered], target: Target) -> None:
        self._target = target
        self._specs = [body.values[value] for value in (*body.inputs, *body.outputs)]
        inputs = range(len(body.inputs))
        self._group = Group(body, tuple(inputs), tuple(range(len(inputs), len(self._specs))))
        self._default = entrants[0]
        # A sum in another order may round to the next half, even on the way to a float32.
        after = (v for command in dropwhile(is_pointwise, body.commands) for v in command.results)
        rounded = any(is_half(body.values[value].dtype) for value in (*after, *body.outputs))
        self._tolerance = 2**-6 if rounded else 1e-4
        self._dispatches: dict[Lowered, list[Dispatch]] = {}
        slabs = Slabs(self._specs, lambda place: None, target.limits)
        for entrant in entrants:
            steps = entrant.steps(self._group, self._specs)
            try:
                every = range(len(self._specs))
                launches = [assemble(Bundle([step]), slabs, target, every) for step in steps]
                self._dispatches[entrant] = launches
            except CompileError as error:
                log.debug("%s cannot be printed: %s", entrant.name, error)

    def sources(self) -> Iterator[Source]:
        for dispatches in self._dispatches.values():
            yield from (d.code for d in dispatches if isinstance(d.code, Source))

    def winner(self, kernels: dict[str, Any]) -> Lowered | None:
        """None if there is no room to find out, or no default to compare with."""
        try:
            with ExitStack() as memory:
                ports = self._allocate((*self._group.inputs, *self._group.outputs), memory)
                for place in self._group.inputs:
                    fill(self._target.device, *ports[place][:2], self._specs[place], salt=place)
                trials = (self._try(e, ports, kernels, memory) for e in self._dispatches)
                default = next(trials, None)
                if default is None or default.entrant is not self._default:
                    return None
                best = default
                for trial in filter(None, trials):
                    if not all(map(self._agree, trial.samples, default.samples)):
                        log.warning("%s gave other results than the default", trial.entrant.name)
                    elif beats(trial.watch, best.watch):
                        best = trial
        except OutOfMemoryError:
            return None
        log.debug("%s is fastest as %s", self._group.name, best.entrant.name)
        return best.entrant

    def _try(
        self,
        entrant: Lowered,
        ports: dict[int, Address],
        kernels: dict[str, Any],
        memory: ExitStack,
    ) -> _Trial | None:
        device, dispatches = self._target.device, self._dispatches[entrant]
        if any(isinstance(kernels.get(d.code.name), CompileError) for d in dispatches):
            return None
        scratch = {place for dispatch in dispatches for place in dispatch.places} - ports.keys()
        addresses = ports | self._allocate(sorted(scratch), memory)
        samples = [s for place in self._group.outputs for s in self._samples(place, ports[place])]
        for window, size, _ in samples:
            device.write(window, np.full(size, 0x7B, np.uint8))
        try:
            watch = Stopwatch(device, [d.link(kernels, addresses.__getitem__) for d in dispatches])
        except CompileError as error:
            log.debug("%s cannot run: %s", entrant.name, error)
            return None
        found = [device.read(window, size).view(spec.dtype) for window, size, spec in samples]
        return _Trial(entrant, watch, found)

    def _allocate(self, places: Sequence[int], stack: ExitStack) -> dict[int, Address]:
        device, addresses = self._target.device, {}
        for place in places:
            size = padded(max(self._specs[place].nbytes, 1), self._target.limits.alignment)
            if size > self._target.limits.buffer_bytes:
                raise OutOfMemoryError(f"{size} bytes do not fit one buffer")
            addresses[place] = Address(device.allocate(size), 0, size)
            stack.callback(device.free, addresses[place].buffer)
        return addresses

    def _samples(self, place: int, address: Address) -> Iterator[tuple[Window, int, Spec]]:
        """A small output whole, and a large one's start, middle and end."""
        spec, alignment = self._specs[place], self._target.limits.alignment
        rest = max(spec.nbytes - _SAMPLE_BYTES, 0)
        for start in sorted({at // alignment * alignment for at in (0, rest // 2, rest)}):
            if size := min(spec.nbytes - start, _SAMPLE_BYTES + alignment):
                yield Window(address.buffer, start, padded(size)), size, spec

    def _agree(self, found: np.ndarray, expected: np.ndarray) -> bool:
        if kind(expected.dtype) not in "fc":
            return np.array_equal(found, expected)
        found, expected = (x.astype(widened(x.dtype)) for x in (found, expected))
        scale = float(np.abs(expected[np.isfinite(expected)]).max(initial=0))
        return np.allclose(found, expected, rtol=0, atol=self._tolerance * scale, equal_nan=True)
