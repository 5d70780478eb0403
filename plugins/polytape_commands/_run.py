"""Running commands. A program is kept for each structure and set of shapes."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Callable, Iterator, Sequence

import polytape as pt
from polytape.plugin import Procedure
from polytape_commands._bounds import Bounds
from polytape_commands._lowering import Lowering
from polytape_commands._parse import Bytes, as_bytes
from polytape_commands._structure import Structure

_STRUCTURES = 16  # Of one length. Any other is parsed again, but not compiled again.
_SHAPES = 16


@contextlib.contextmanager
def _lowered(
    engine: pt.Engine, structure: Structure, buffers: Sequence[bytes]
) -> Iterator[tuple[Lowering, pt.Tensor]]:
    with engine.activate(), pt.no_grad(), pt.autocast(enabled=False):
        scalars = pt.asarray(structure.scalars(b"".join(buffers)))
        scalars.name = "scalars"
        try:
            yield Lowering(engine, structure, buffers, scalars), scalars
        except pt.RecordingError:
            raise pt.RecordingError("commands cannot be recorded: run them outside jit") from None


class _Plan:
    """A compiled structure, and the bytes whose scalars the device has now."""

    def __init__(self, engine: pt.Engine, structure: Structure, buffers: Sequence[bytes]) -> None:
        with _lowered(engine, structure, buffers) as (lowering, scalars):
            self.procedure = Procedure(pt.jit(lowering).program())
        self._bounds, self._structure, self._scalars = Bounds(lowering.bounds), structure, scalars
        self._written: bytes | None = None
        self._lock = threading.Lock()

    def run(self, replay: Callable[[], object], data: bytes, buffers: Sequence[bytes]) -> None:
        with self._lock:
            if data != self._written:
                self._bounds.check(data, buffers)
                self._written = None
                self._scalars.assign(self._structure.scalars(data))
                self._written = data
            replay()


def _buffers(engine: pt.Engine, given: Sequence[Bytes]) -> list[bytes]:
    if not isinstance(engine, pt.Engine):
        raise pt.DTypeError(f"the first argument is an Engine, not {type(engine).__name__}")
    return list(map(as_bytes, given))


def _find(
    engine: pt.Engine, data: bytes, buffers: Sequence[bytes]
) -> tuple[Structure, list[_Plan]]:
    known: list[tuple[Structure, list[_Plan]]] = engine.cached((_Plan, *map(len, buffers)), list)
    for entry in known:
        if entry[0].matches(data):
            return entry
    structure = Structure(buffers)
    entry = structure, engine.cached((_Plan, structure.key), list)
    known[:] = [entry, *known][:_STRUCTURES]
    return entry


def run(engine: pt.Engine, data: Bytes, *more: Bytes) -> None:
    """Queue the commands, over the engine's named tensors. If any is wrong, none is run.

    Several buffers are fused into one program, which is faster than a call for each.
    """
    buffers = _buffers(engine, (data, *more))
    structure, plans = _find(engine, joined := b"".join(buffers), buffers)
    for plan in plans:
        if (replay := plan.procedure.bind()) is not None:
            return plan.run(replay, joined, buffers)
    plan = _Plan(engine, structure, buffers)
    plans[:] = [plan, *plans][:_SHAPES]
    replay = plan.procedure.bind()
    assert replay is not None
    plan.run(replay, joined, buffers)


def lower(engine: pt.Engine, data: Bytes, *more: Bytes) -> pt.Tape:
    """The commands as a tape, with their scalars and tensors as they are now. Nothing is run."""
    structure = Structure(buffers := _buffers(engine, (data, *more)))
    with _lowered(engine, structure, buffers) as (lowering, _):
        tape = pt.jit(lowering).tape()
    Bounds(lowering.bounds).check(b"".join(buffers), buffers)
    return tape
