"""Runs a graph on the host, with one NumPy call per command and no compiler."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np

from polytape._base.dtypes import Spec
from polytape._base.errors import OutOfMemoryError, PluginError
from polytape._base.op import Attrs, Op
from polytape._tape.graph import Command, Graph

_LARGE = 1 << 24


def evaluate(
    op: Op,
    operands: Sequence[np.ndarray],
    attrs: Attrs,
    specs: Sequence[Spec],
    *,
    spare: bool = False,
) -> list[np.ndarray]:
    """Run an op's reference implementation, and return arrays that match `specs`.

    The operands are protected from writes unless `spare` says that the op may overwrite them.
    """
    # An empty result's other axes may be huge.
    if not (op.effects or any(spec.size for spec in specs)):
        return [np.empty(*spec) for spec in specs]
    if op.is_elementwise and not op.in_place and specs[0].size >= _LARGE:
        distinct = [_without_repeats(x) for x in operands]
        shape = np.broadcast_shapes(*(x.shape for x in distinct))
        if math.prod(shape) < specs[0].size:  # A broadcast stays one, and takes no memory.
            distinct = [np.broadcast_to(x, shape) for x in distinct]
            results = evaluate(op, distinct, attrs, [Spec(shape, spec.dtype) for spec in specs])
            return [np.broadcast_to(result, specs[0].shape) for result in results]
    protected = _copy if op.in_place else _read_only
    # Infinities and NaN are ordinary results here, as on a device.
    with np.errstate(all="ignore"):
        try:
            found = op.reference(*(operands if spare else map(protected, operands)), **attrs)
        except MemoryError as error:
            raise OutOfMemoryError(f"{op.name}: {error}") from None
        results = [found] if len(specs) == 1 else list(found or ())
        shapes = [np.shape(result) for result in results]
        if shapes != [spec.shape for spec in specs]:
            raise PluginError(
                f"{op.name}: its reference gave the shapes {shapes}, but its rule infers "
                f"{[spec.shape for spec in specs]}"
            )
        return [np.asarray(r, spec.dtype) for r, spec in zip(results, specs, strict=True)]


def table_of(graph: Graph, command: Command) -> np.ndarray:
    """Return the result of a command that has no operands and no dynamic sizes."""
    (array,) = evaluate(command.op, [], command.attrs, [graph.values[command.result]])
    return np.array(array, order="C")


def _without_repeats(array: np.ndarray) -> np.ndarray:
    """Shorten each axis along which the array is a broadcast to one element."""
    return array[(..., *(slice(None if stride else 1) for stride in array.strides))]


def _copy(array: np.ndarray) -> np.ndarray:
    return np.array(array, order="C")


def _read_only(array: np.ndarray) -> np.ndarray:
    view = array.view()
    view.flags.writeable = False
    return view


def interpret(graph: Graph, inputs: Sequence[np.ndarray]) -> list[np.ndarray]:
    """Run a graph in NumPy. Return its outputs and then its updates, which may alias inputs."""
    arrays = {**graph.constants, **dict(zip(graph.inputs, inputs, strict=True))}
    last_reader: dict[int, object] = {v: c for c in graph.commands for v in c.operands}
    last_reader.update(dict.fromkeys(graph.results))
    for command in graph.commands:
        operands = [arrays[value] for value in command.operands]
        specs = [graph.values[value] for value in command.results]
        results = evaluate(command.op, operands, command.attrs, specs)
        arrays.update(zip(command.results, results, strict=True))
        for value in command.operands:
            if last_reader[value] is command:
                arrays.pop(value, None)
    return [arrays[value] for value in graph.results]
