"""Runs the candidates for one body on synthetic data, checks their results and times them."""

from __future__ import annotations

import logging
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack
from itertools import dropwhile
from typing import NamedTuple

import numpy as np

from polytape._base.dtypes import Spec, is_half, kind, widened
from polytape._base.errors import CompileError, OutOfMemoryError
from polytape._compiler.fusion.order import Task
from polytape._compiler.launch.batching import Batch
from polytape._compiler.launch.bind import bind
from polytape._compiler.launch.lower import LoweredCandidate
from polytape._compiler.launch.plan import Dispatch
from polytape._compiler.loader import Address, Handles, link
from polytape._compiler.memory.arenas import padded
from polytape._compiler.memory.slabs import Slabs
from polytape._compiler.target import Target
from polytape._compiler.tuning.timing import Stopwatch, fill, is_faster
from polytape._device import KernelDevice, Window
from polytape._tape.graph import Graph
from polytape._templates.fused import is_pointwise

log = logging.getLogger("polytape")

_SAMPLE_BYTES = 1 << 18
_POISON = 0x7B  # Fills the outputs before each run, so that a missing store shows.


class _Trial(NamedTuple):
    """A candidate that has run, with samples of its outputs."""

    candidate: LoweredCandidate
    stopwatch: Stopwatch
    samples: list[np.ndarray]


class Benchmark:
    """The candidates for one body. The first is the default, which the others must agree with."""

    def __init__(self, body: Graph, candidates: Sequence[LoweredCandidate], target: Target) -> None:
        self._spec, self._default = target.spec, candidates[0]
        self._buffers = [body.values[value] for value in (*body.inputs, *body.outputs)]
        ids = tuple(range(len(self._buffers)))
        self._task = Task(body, ids[: len(body.inputs)], ids[len(body.inputs) :], ())
        # If a sum is rounded to fp16 anywhere later, another order of summation can change it by
        # an fp16 ulp, even in a float32 output.
        later = (v for command in dropwhile(is_pointwise, body.commands) for v in command.results)
        rounds_to_half = any(is_half(body.values[v].dtype) for v in (*later, *body.outputs))
        self._tolerance = 2**-6 if rounds_to_half else 1e-4

        self._dispatches: dict[LoweredCandidate, list[Dispatch]] = {}
        slabs = Slabs(self._buffers, lambda buffer: None, target.spec)
        for candidate in candidates:
            steps, written = candidate.steps(self._task, self._buffers), range(len(self._buffers))
            try:
                self._dispatches[candidate] = [
                    bind(Batch([x]), slabs, target, written) for x in steps
                ]
            except CompileError as error:
                log.debug("%s cannot be printed: %s", candidate.name, error)

    @property
    def dispatches(self) -> list[Dispatch]:
        return [dispatch for own in self._dispatches.values() for dispatch in own]

    def fastest(self, device: KernelDevice, handles: Handles) -> LoweredCandidate | None:
        """Return the fastest candidate, or None if memory runs out or the default does not run."""
        try:
            with ExitStack() as memory:
                ports = self._allocate(device, (*self._task.inputs, *self._task.outputs), memory)
                for buffer in self._task.inputs:
                    fill(device, ports[buffer].buffer, 0, self._buffers[buffer], salt=buffer)
                trials = (self._run(device, x, handles, ports, memory) for x in self._dispatches)
                default = next(trials, None)
                if default is None or default.candidate is not self._default:
                    return None
                best = default
                for trial in filter(None, trials):
                    if not all(map(self._agree, trial.samples, default.samples)):
                        log.warning("%s gave other results than the default", trial.candidate.name)
                    elif is_faster(trial.stopwatch, best.stopwatch):
                        best = trial
        except OutOfMemoryError:
            return None
        log.debug("%s is fastest as %s", self._task.name, best.candidate.name)
        return best.candidate

    def _run(
        self,
        device: KernelDevice,
        candidate: LoweredCandidate,
        handles: Handles,
        ports: dict[int, Address],
        memory: ExitStack,
    ) -> _Trial | None:
        dispatches = self._dispatches[candidate]
        if any(isinstance(handles[dispatch], CompileError) for dispatch in dispatches):
            return None
        scratch = {buffer for d in dispatches for buffer in d.reads | d.writes} - ports.keys()
        addresses = ports | self._allocate(device, sorted(scratch), memory)
        samples = [x for b in self._task.outputs for x in self._sample_windows(b, ports[b])]
        for window, size, _ in samples:
            device.write(window, np.full(size, _POISON, np.uint8))
        launches = [link(d, handles[d], addresses.__getitem__) for d in dispatches]
        try:
            stopwatch = Stopwatch(device, launches)
        except CompileError as error:
            log.debug("%s cannot run: %s", candidate.name, error)
            return None
        found = [device.read(window, size).view(spec.dtype) for window, size, spec in samples]
        return _Trial(candidate, stopwatch, found)

    def _allocate(
        self, device: KernelDevice, buffers: Iterable[int], memory: ExitStack
    ) -> dict[int, Address]:
        addresses = {}
        for buffer in buffers:
            size = padded(max(self._buffers[buffer].nbytes, 1), self._spec.alignment)
            if size > self._spec.buffer_bytes:
                raise OutOfMemoryError(f"{size} bytes do not fit one buffer")
            addresses[buffer] = Address(device.allocate(size), 0, size)
            memory.callback(device.free, addresses[buffer].buffer)
        return addresses

    def _sample_windows(self, buffer: int, address: Address) -> Iterator[tuple[Window, int, Spec]]:
        """Yield all of a small output, or the start, the middle and the end of a large one."""
        spec, alignment = self._buffers[buffer], self._spec.alignment
        last = max(spec.nbytes - _SAMPLE_BYTES, 0)
        for start in sorted({offset // alignment * alignment for offset in (0, last // 2, last)}):
            size = min(spec.nbytes - start, _SAMPLE_BYTES + alignment)
            if size:
                yield Window(address.buffer, start, padded(size)), size, spec

    def _agree(self, found: np.ndarray, expected: np.ndarray) -> bool:
        if kind(expected.dtype) not in "fc":
            return np.array_equal(found, expected)
        found, expected = (x.astype(widened(x.dtype)) for x in (found, expected))
        scale = float(np.abs(expected[np.isfinite(expected)]).max(initial=0))
        return np.allclose(found, expected, rtol=0, atol=self._tolerance * scale, equal_nan=True)
