"""Runs command buffers, caching a compiled program for each structure and set of shapes."""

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

# Kept for each buffer length. An evicted structure is parsed again, but not compiled again.
_MAX_STRUCTURES = 16
_MAX_SHAPES = 16


@contextlib.contextmanager
def _lowering(
    engine: pt.Engine, structure: Structure, buffers: Sequence[bytes]
) -> Iterator[tuple[Lowering, pt.Tensor]]:
    with engine.activate(), pt.no_grad(), pt.autocast(enabled=False):
        scalars = pt.asarray(structure.scalars(b"".join(buffers)))
        scalars.name = "scalars"
        try:
            yield Lowering(engine, structure, buffers, scalars), scalars
        except pt.RecordingError:
            raise pt.RecordingError("commands cannot be recorded: run them outside jit") from None


class _CompiledCommands:
    """A compiled structure, which uploads its scalars again only when the bytes change."""

    def __init__(self, engine: pt.Engine, structure: Structure, buffers: Sequence[bytes]) -> None:
        with _lowering(engine, structure, buffers) as (lowering, scalars):
            self.procedure = Procedure(pt.jit(lowering).program())
        self._bounds, self._structure, self._scalars = Bounds(lowering.bounds), structure, scalars
        self._uploaded: bytes | None = None
        self._lock = threading.Lock()

    def run(self, replay: Callable[[], object], data: bytes, buffers: Sequence[bytes]) -> None:
        with self._lock:
            if data != self._uploaded:
                self._bounds.check(data, buffers)
                self._uploaded = None
                self._scalars.assign(self._structure.scalars(data))
                self._uploaded = data
            replay()


def _to_buffers(engine: pt.Engine, given: Sequence[Bytes]) -> list[bytes]:
    if not isinstance(engine, pt.Engine):
        raise pt.DTypeError(f"the first argument must be an Engine, not {type(engine).__name__}")
    return list(map(as_bytes, given))


def _find_cached(
    engine: pt.Engine, data: bytes, buffers: Sequence[bytes]
) -> tuple[Structure, list[_CompiledCommands]]:
    known: list[tuple[Structure, list[_CompiledCommands]]] = engine.cached(
        (_CompiledCommands, *map(len, buffers)), list
    )
    for entry in known:
        if entry[0].matches(data):
            return entry
    structure = Structure(buffers)
    entry = structure, engine.cached((_CompiledCommands, structure.key), list)
    known[:] = [entry, *known][:_MAX_STRUCTURES]
    return entry


def run(engine: pt.Engine, data: Bytes, *more: Bytes) -> None:
    """Queue commands on an engine's named tensors.

    The commands are lowered to a tape, compiled and replayed. One program is cached for each
    structure and set of shapes, among the engine's `cache_size` entries. The program holds no
    tensors, so names can be freed and loaded again between runs. The first run compiles, which
    takes seconds for thousands of commands.

    Args:
        engine: The engine that holds every tensor that the commands name, outputs included.
        data: A `CommandBuffer`, or its bytes.
        *more: Further buffers. They are compiled into one program with the first, which is faster
            than one call for each.

    Raises:
        CommandError: If any command is invalid. Then none of them runs.
        RecordingError: If it is called inside a `jit` function.

    Example:
        >>> from polytape_commands import CommandBuffer, run
        >>> engine = pt.Engine("reference")
        >>> _ = engine.load("a", np.float32([1, 2]))
        >>> run(engine, CommandBuffer().add("a", "a", "a"))
        >>> engine.retrieve("a").tolist()
        [2.0, 4.0]
    """
    buffers = _to_buffers(engine, (data, *more))
    joined = b"".join(buffers)
    structure, variants = _find_cached(engine, joined, buffers)
    for variant in variants:
        if (replay := variant.procedure.bind()) is not None:
            return variant.run(replay, joined, buffers)
    variant = _CompiledCommands(engine, structure, buffers)
    variants[:] = [variant, *variants][:_MAX_SHAPES]
    replay = variant.procedure.bind()
    assert replay is not None
    variant.run(replay, joined, buffers)


def lower(engine: pt.Engine, data: Bytes, *more: Bytes) -> pt.Tape:
    """Record commands as a tape, without running them.

    The tape stores the current values of the scalars and tensors. An engine that runs it and
    already has tensors of those names uses its own. The arguments are those of `run`.

    Example:
        >>> from polytape_commands import CommandBuffer, lower
        >>> engine = pt.Engine("reference")
        >>> _ = engine.load("a", np.float32([-1, 2]))
        >>> lower(engine, CommandBuffer().relu("a", "a")).save("commands.tape")
    """
    buffers = _to_buffers(engine, (data, *more))
    structure = Structure(buffers)
    with _lowering(engine, structure, buffers) as (lowering, _):
        tape = pt.jit(lowering).tape()
    Bounds(lowering.bounds).check(b"".join(buffers), buffers)
    return tape
