"""What a model takes from a batch's columns and gives back, checked before any worker starts."""

from __future__ import annotations

import operator
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

import polytape as pt

if TYPE_CHECKING:
    from polytape_onnx import Model


@dataclass(frozen=True)
class Input:
    """A size that the model leaves open is a name. With no `shape`, the rank is open too."""

    name: str
    dtype: np.dtype
    shape: tuple[int | str, ...] | None


@dataclass(frozen=True)
class Signature:
    """Each run takes so many `rows`."""

    inputs: tuple[Input, ...]
    outputs: tuple[str, ...]
    rows: int


def of_tape(tape: pt.Tape, batch_size: int | None, outputs: Sequence[str] | None) -> Signature:
    graph = tape.graph
    held = zip(tape.state, graph.inputs[len(tape.arguments) :], strict=True)
    if written := [state.name for state, value in held if value in graph.updates]:
        raise pt.ArgumentError(
            f"the tape writes its state {written[0]!r}, so a row's result would depend on the "
            "worker and on what came before: record it after model.eval(), and with no optimizer"
        )
    specs = zip(tape.arguments, (graph.values[value] for value in graph.inputs), strict=False)
    inputs = tuple(Input(name, spec.dtype, spec.shape) for name, spec in specs)
    found = Signature(inputs, _chosen(tape.outputs, outputs), _rows(inputs, batch_size))
    for name, value in zip(tape.outputs, graph.outputs, strict=True):
        if name in found.outputs:
            check_output(name, graph.values[value].shape, found.rows)
    return found


def of_onnx(model: Model, batch_size: int | None, outputs: Sequence[str] | None) -> Signature:
    if model.fixed_inputs:
        raise pt.ArgumentError(
            f"the input {model.fixed_inputs[0]!r} sets a shape, an axis or a condition, and "
            "cannot be a column: pass the tape that model.tape gives for its value"
        )
    inputs = tuple(Input(p.name, np.dtype(p.dtype), p.shape) for p in model.inputs.values())
    return Signature(inputs, _chosen(tuple(model.outputs), outputs), _rows(inputs, batch_size))


def check_output(name: str, shape: tuple[int, ...], rows: int) -> None:
    if shape[:1] != (rows,):
        raise pt.ShapeError(
            f"the output {name!r} has the shape {shape}, and so no row for each of {rows}: "
            "name those that are columns in outputs="
        )


def _chosen(known: Sequence[str], wanted: Sequence[str] | None) -> tuple[str, ...]:
    names = tuple(known if wanted is None else [wanted] if isinstance(wanted, str) else wanted)
    if not names or not set(names) <= set(known):
        raise pt.ArgumentError(f"the model has the outputs {list(known)}, and needs {list(names)}")
    if twice := [name for name in names if known.count(name) > 1]:
        raise pt.ArgumentError(f"two of the model's outputs are called {twice[0]!r}")
    return names


def _rows(inputs: Sequence[Input], batch_size: int | None) -> int:
    if not inputs:
        raise pt.ArgumentError("the model has no input to take from a batch")
    if scalars := [x.name for x in inputs if x.shape == ()]:
        raise pt.ShapeError(
            f"the input {scalars[0]!r} has no axis, and so no rows: record a tape of a function "
            "that closes over its value"
        )
    sizes = {x.name: x.shape[0] for x in inputs if x.shape and isinstance(x.shape[0], int)}
    if batch_size is not None:
        try:
            sizes["batch_size"] = operator.index(batch_size)
        except TypeError:
            raise pt.DTypeError(f"batch_size is an integer, not {batch_size!r}") from None
    if not sizes:
        raise pt.ArgumentError("the model leaves its first axis open: give batch_size=")
    if len(set(sizes.values())) > 1 or min(sizes.values()) < 1:
        listed = ", ".join(f"{name} has {size}" for name, size in sizes.items())
        raise pt.ShapeError(f"a run needs one number of rows above 0, and {listed}")
    return min(sizes.values())
