"""Runs a graph on the host: one NumPy call a command, no compiler."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from polytape._base.dtypes import Spec
from polytape._base.errors import OutOfMemoryError, PluginError
from polytape._base.op import Attrs, Op
from polytape._tape.graph import Graph


def evaluate(
    op: Op,
    operands: Sequence[np.ndarray],
    attrs: Attrs,
    specs: Sequence[Spec],
    *,
    spare: bool = False,
) -> list[np.ndarray]:
    """The op's reference on these arrays, as arrays of the given specs.

    It can overwrite them only if they are `spare`.
    """
    if not (op.effects or any(spec.size for spec in specs)):  # Their other axes may be huge.
        return [np.empty(*spec) for spec in specs]
    protected = _copy if op.in_place else _read_only
    # Infinities and NaN are results here, as they are on a device.
    with np.errstate(all="ignore"):
        try:
            found = op.reference(*(operands if spare else map(protected, operands)), **attrs)
        except MemoryError as error:
            raise OutOfMemoryError(f"{op.name}: {error}") from None
        results = [found] if len(specs) == 1 else list(found or ())
        shapes = [np.shape(result) for result in results]
        if shapes != [spec.shape for spec in specs]:
            raise PluginError(
                f"{op.name}: its reference gave the shapes {shapes}, "
                f"and its rule {[spec.shape for spec in specs]}"
            )
        return [np.asarray(r, spec.dtype) for r, spec in zip(results, specs, strict=True)]


def _copy(array: np.ndarray) -> np.ndarray:
    return np.array(array, order="C")


def _read_only(array: np.ndarray) -> np.ndarray:
    view = array.view()
    view.flags.writeable = False
    return view


def interpret(graph: Graph, inputs: Sequence[np.ndarray]) -> list[np.ndarray]:
    """The graph's outputs, then its updates. They may be views of the inputs."""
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
