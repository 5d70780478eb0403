"""A model's inputs, outputs and batch size, which are checked before any worker starts."""

from __future__ import annotations

import operator
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

import polytape as pt
from polytape.op import is_static

if TYPE_CHECKING:
    from polytape_onnx import Model


@dataclass(frozen=True)
class Input:
    """A model input. A dynamic size is a string, and `shape` is None if the rank is unknown."""

    name: str
    dtype: np.dtype
    shape: tuple[int | str, ...] | None


@dataclass(frozen=True)
class Signature:
    """The columns that a model reads and writes, and the number of `rows` in each run."""

    inputs: tuple[Input, ...]
    outputs: tuple[str, ...]
    rows: int


def tape_signature(
    tape: pt.Tape, batch_size: int | None, outputs: Sequence[str] | None
) -> Signature:
    graph = tape.graph
    state_values = zip(tape.state, graph.inputs[len(tape.arguments) :], strict=True)
    if written := [state.name for state, value in state_values if value in graph.updates]:
        raise pt.ArgumentError(
            f"the tape writes its state {written[0]!r}, so a row's result would depend on the "
            "worker and on earlier batches. Record it after model.eval(), and without an optimizer"
        )
    specs = zip(tape.arguments, (graph.values[value] for value in graph.inputs), strict=False)
    inputs = tuple(
        Input(name, spec.dtype, tuple(n if is_static(n) else str(n) for n in spec.shape))
        for name, spec in specs
    )
    signature = Signature(
        inputs, _select_outputs(tape.outputs, outputs), _batch_size(inputs, batch_size)
    )
    for name, value in zip(tape.outputs, graph.outputs, strict=True):
        if name in signature.outputs and is_static(graph.values[value].shape[:1]):
            check_output(name, graph.values[value].shape, signature.rows)
    return signature


def onnx_signature(
    model: Model, batch_size: int | None, outputs: Sequence[str] | None
) -> Signature:
    if model.fixed_inputs:
        raise pt.ArgumentError(
            f"the input {model.fixed_inputs[0]!r} sets a shape, an axis or a condition, so it "
            "cannot be a column. Call model.tape with its value, and pass that tape"
        )
    inputs = tuple(Input(p.name, np.dtype(p.dtype), p.shape) for p in model.inputs.values())
    return Signature(
        inputs, _select_outputs(tuple(model.outputs), outputs), _batch_size(inputs, batch_size)
    )


def check_output(name: str, shape: tuple[int, ...], rows: int) -> None:
    if shape[:1] != (rows,):
        raise pt.ShapeError(
            f"the output {name!r} has the shape {shape}, but a column needs {rows} rows. List the "
            "outputs that should become columns in outputs="
        )


def _select_outputs(available: Sequence[str], requested: Sequence[str] | None) -> tuple[str, ...]:
    names = tuple(
        available if requested is None else [requested] if isinstance(requested, str) else requested
    )
    if not names or not set(names) <= set(available):
        raise pt.ArgumentError(
            f"the model has the outputs {list(available)}, but {list(names)} were requested"
        )
    if duplicates := [name for name in names if available.count(name) > 1]:
        raise pt.ArgumentError(f"two of the model's outputs are called {duplicates[0]!r}")
    return names


def _batch_size(inputs: Sequence[Input], batch_size: int | None) -> int:
    if not inputs:
        raise pt.ArgumentError("the model has no input to take from a batch")
    if scalars := [x.name for x in inputs if x.shape == ()]:
        raise pt.ShapeError(
            f"the input {scalars[0]!r} has no axis, so it cannot be a column. Record a tape of a "
            "function that closes over its value"
        )
    sizes = {x.name: x.shape[0] for x in inputs if x.shape and isinstance(x.shape[0], int)}
    if batch_size is not None:
        try:
            sizes["batch_size"] = operator.index(batch_size)
        except TypeError:
            raise pt.DTypeError(f"batch_size must be an integer, not {batch_size!r}") from None
    if not sizes:
        raise pt.ArgumentError("the model's first axis is dynamic: give batch_size=")
    if len(set(sizes.values())) > 1 or min(sizes.values()) < 1:
        listed = ", ".join(f"{name} has {size}" for name, size in sizes.items())
        raise pt.ShapeError(f"all inputs must have the same positive batch size, but {listed}")
    return min(sizes.values())
