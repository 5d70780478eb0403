"""RNN, GRU and LSTM with their default activations, as a `scan` over time."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Literal

import polytape as pt
from polytape import Tensor
from polytape.nn import functional as F
from polytape_onnx._ops.common import upcast
from polytape_onnx._registry import converts

_Direction = Literal["forward", "reverse", "bidirectional"]
# Maps (direction index, input projection, states) to the next states.
_Cell = Callable[[int, Tensor, list[Tensor]], list[Tensor]]


def _run(
    cell: _Cell,
    x: Tensor,
    weights: tuple[Tensor, Tensor, Tensor | None],
    lengths: Tensor | None,
    initial: Sequence[Tensor | None],
    direction: _Direction,
    layout: int,
    hidden_size: int | None,
) -> tuple[Tensor, ...]:
    """Return the hidden states of all time steps, followed by the final value of each state."""
    (w, r, bias), strides = weights, {"forward": [1], "reverse": [-1], "bidirectional": [1, -1]}
    if len(w) != len(strides[direction]) or hidden_size not in (None, r.shape[2]):
        raise pt.ShapeError(f"weights of {r.shape} are not {direction} with {hidden_size} features")
    wide = upcast(pt.moveaxis(x, 1, 0) if layout else x)
    if lengths is not None:  # This lookup raises for a length that is out of range.
        lengths = pt.take(
            pt.arange(wide.shape[0] + 1), pt.where(lengths < 0, wide.shape[0] + 1, lengths)
        )
    zeros = pt.zeros((wide.shape[1], r.shape[2]), dtype=wide.dtype)
    active = None if lengths is None else (pt.arange(wide.shape[0])[:, None] < lengths)[..., None]
    outputs, finals = [], []
    for pass_index, stride in enumerate(strides[direction]):
        gates = F.linear(
            wide, w[pass_index], None if bias is None else bias[pass_index, : w.shape[1]]
        )
        states = [
            zeros if s is None else upcast(s[:, pass_index] if layout else s[pass_index])
            for s in initial
        ]
        step = functools.partial(_step, functools.partial(cell, pass_index))
        states, hidden = pt.scan(step, states, (gates, active), reverse=stride < 0)
        outputs.append(hidden if active is None else pt.where(active, hidden, 0))
        empty = None if lengths is None else (lengths == 0)[:, None]
        finals.append(states if empty is None else [pt.where(empty, 0, s) for s in states])
    y = pt.stack(outputs, axis=1)
    last = (pt.stack(states, axis=layout) for states in zip(*finals, strict=True))
    return tuple(z.astype(x.dtype) for z in (pt.moveaxis(y, 2, 0) if layout else y, *last))


def _step(
    cell: Callable[..., list[Tensor]], states: list[Tensor], given: tuple[Tensor, Tensor | None]
) -> tuple[list[Tensor], Tensor]:
    new, active = cell(given[0], states), given[1]
    if active is not None:
        new = [pt.where(active, a, b) for a, b in zip(new, states, strict=True)]
    return new, new[0]


def _recurrence(h: Tensor, r: Tensor, bias: Tensor | None, pass_index: int, rows: slice) -> Tensor:
    return F.linear(
        h, r[pass_index, rows], None if bias is None else bias[pass_index, r.shape[1] :][rows]
    )


def _gates(x: Tensor, count: int) -> tuple[Tensor, ...]:
    return pt.unstack(x.reshape(x.shape[0], count, x.shape[1] // count), axis=1)


@converts("RNN")
def rnn(
    x: Tensor,
    w: Tensor,
    r: Tensor,
    bias: Tensor | None = None,
    lengths: Tensor | None = None,
    h: Tensor | None = None,
    *,
    activations: tuple[str, ...] = (),
    direction: _Direction = "forward",
    hidden_size: int | None = None,
    layout: Literal[0, 1] = 0,
) -> tuple[Tensor, ...]:
    known: dict[str, Callable[..., Tensor]] = {"Tanh": pt.tanh, "Relu": F.relu}
    if unknown := set(activations) - known.keys():
        raise pt.UnsupportedError(f"the activation {min(unknown)} is not supported")

    def cell(pass_index: int, gates: Tensor, states: list[Tensor]) -> list[Tensor]:
        activation = known[activations[pass_index] if activations else "Tanh"]
        return [activation(gates + _recurrence(states[0], r, bias, pass_index, slice(None)))]

    return _run(cell, x, (w, r, bias), lengths, [h], direction, layout, hidden_size)


@converts("GRU")
def gru(
    x: Tensor,
    w: Tensor,
    r: Tensor,
    bias: Tensor | None = None,
    lengths: Tensor | None = None,
    h: Tensor | None = None,
    *,
    direction: _Direction = "forward",
    hidden_size: int | None = None,
    layout: Literal[0, 1] = 0,
    linear_before_reset: int = 0,
) -> tuple[Tensor, ...]:
    first, last = slice(2 * r.shape[2]), slice(2 * r.shape[2], None)

    def cell(pass_index: int, gates: Tensor, states: list[Tensor]) -> list[Tensor]:
        (old,) = states
        update, reset = _gates(
            F.sigmoid(gates[:, first] + _recurrence(old, r, bias, pass_index, first)), 2
        )
        if linear_before_reset:
            carried = reset * _recurrence(old, r, bias, pass_index, last)
        else:
            carried = _recurrence(reset * old, r, bias, pass_index, last)
        return [(1 - update) * pt.tanh(gates[:, last] + carried) + update * old]

    return _run(cell, x, (w, r, bias), lengths, [h], direction, layout, hidden_size)


@converts("LSTM")
def lstm(
    x: Tensor,
    w: Tensor,
    r: Tensor,
    bias: Tensor | None = None,
    lengths: Tensor | None = None,
    h: Tensor | None = None,
    c: Tensor | None = None,
    peepholes: Tensor | None = None,
    *,
    direction: _Direction = "forward",
    hidden_size: int | None = None,
    input_forget: Literal[0] = 0,
    layout: Literal[0, 1] = 0,
) -> tuple[Tensor, ...]:
    def gate(total: Tensor, cell_state: Tensor, pass_index: int, number: int) -> Tensor:
        peephole = None if peepholes is None else _gates(peepholes, 3)[number][pass_index]
        return F.sigmoid(total if peephole is None else total + peephole * cell_state)

    def cell(pass_index: int, gates: Tensor, states: list[Tensor]) -> list[Tensor]:
        hidden, old = states
        input_gate, output_gate, forget_gate, candidate = _gates(
            gates + _recurrence(hidden, r, bias, pass_index, slice(None)), 4
        )
        new = gate(forget_gate, old, pass_index, 2) * old + gate(
            input_gate, old, pass_index, 0
        ) * pt.tanh(candidate)
        return [gate(output_gate, new, pass_index, 1) * pt.tanh(new), new]

    return _run(cell, x, (w, r, bias), lengths, [h, c], direction, layout, hidden_size)
