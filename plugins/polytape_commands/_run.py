"""Running commands. A program is kept for each structure and set of shapes."""

from __future__ import annotations

import contextlib
import threading
from collections import deque
from collections.abc import Callable, Iterator, Sequence

import numpy as np

import polytape as pt
from polytape.plugin import Procedure
from polytape_commands._lowering import Bound, Lowering
from polytape_commands._parse import Bytes, as_bytes
from polytape_commands._structure import Structure

_STRUCTURES = 16  # Of one length. Any other is parsed again, but not compiled again.
_SHAPES = 16


@contextlib.contextmanager
def _lowered(
    engine: pt.Engine, structure: Structure, buffers: Sequence[bytes]
) -> Iterator[tuple[Lowering, pt.Tensor]]:
    values = np.array(structure.scalars(b"".join(buffers)), np.float32)
    with engine.activate(), pt.no_grad(), pt.autocast(enabled=False):
        scalars = pt.asarray(values)
        scalars.name = "scalars"
        try:
            yield Lowering(engine, structure, scalars), scalars
        except pt.RecordingError:
            raise pt.RecordingError("commands cannot be recorded: run them outside jit") from None


def _check(bounds: Sequence[Bound], values: Sequence[float], buffers: Sequence[bytes]) -> None:
    for command, operand, position, whole, low, high in bounds:
        value = values[position] + 65536 * values[position + 1] if whole else values[position]
        if not low <= value <= high:
            span = f"at least {low}" if high == np.inf else f"from {low} to {high}"
            raise Structure(buffers).commands[command].error(f"{operand} must be {span}")


class _Plan:
    """A compiled structure, and the scalars that the device has now."""

    def __init__(self, engine: pt.Engine, structure: Structure, buffers: Sequence[bytes]) -> None:
        with _lowered(engine, structure, buffers) as (lowering, self._scalars):
            self.bind = Procedure(pt.jit(lowering).program()).bind
        self._bounds, self._read = lowering.bounds, structure.scalars
        self._written: bytes | None = None
        self._lock = threading.Lock()

    def run(self, replay: Callable[[], object], data: bytes, buffers: Sequence[bytes]) -> None:
        with self._lock:
            if data != self._written:
                _check(self._bounds, values := self._read(data), buffers)
                self._written = None
                self._scalars.assign(np.array(values, np.float32))
                self._written = data
            replay()


def _buffers(engine: pt.Engine, given: Sequence[Bytes]) -> list[bytes]:
    if not isinstance(engine, pt.Engine):
        raise pt.DTypeError(f"the first argument is an Engine, not {type(engine).__name__}")
    return [as_bytes(data) for data in given]


def _structure(engine: pt.Engine, data: bytes, buffers: Sequence[bytes]) -> Structure:
    key = (Structure, *map(len, buffers))
    known = engine.cached(key, lambda: deque[Structure](maxlen=_STRUCTURES))
    for structure in tuple(known):
        if structure.matches(data):
            return structure
    known.appendleft(structure := Structure(buffers))
    return structure


def run(engine: pt.Engine, data: Bytes, *more: Bytes) -> None:
    """Queue the commands, over the engine's named tensors. If any is wrong, none is run.

    Several buffers are fused into one program, which is faster than a call for each.
    """
    buffers = _buffers(engine, (data, *more))
    structure = _structure(engine, joined := b"".join(buffers), buffers)
    plans = engine.cached(structure.key, lambda: deque[_Plan](maxlen=_SHAPES))
    for plan in tuple(plans):
        if (replay := plan.bind()) is not None:
            return plan.run(replay, joined, buffers)
    # For its errors to show the scalars as they are now.
    plans.appendleft(plan := _Plan(engine, structure.with_values(buffers), buffers))
    replay = plan.bind()
    assert replay is not None
    plan.run(replay, joined, buffers)


def lower(engine: pt.Engine, data: Bytes, *more: Bytes) -> pt.Tape:
    """The commands as a tape, with their scalars and tensors as they are now. Nothing is run."""
    structure = Structure(buffers := _buffers(engine, (data, *more)))
    with _lowered(engine, structure, buffers) as (lowering, _):
        tape = pt.jit(lowering).tape()
    _check(lowering.bounds, structure.scalars(b"".join(buffers)), buffers)
    return tape
