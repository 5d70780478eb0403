"""Recurrent layers with their default activations, unrolled."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Literal

import polytape as pt
from polytape import Tensor
from polytape.nn import functional as F
from polytape_onnx._limits import check_parts
from polytape_onnx._ops.conventions import widened
from polytape_onnx._table import converts

_Direction = Literal["forward", "reverse", "bidirectional"]
# From the direction's number, the input's share of the gates and the states, to the next states.
_Cell = Callable[[int, Tensor, list[Tensor]], list[Tensor]]


def _unrolled(
    cell: _Cell,
    x: Tensor,
    weights: tuple[Tensor, Tensor, Tensor | None],
    lengths: Tensor | None,
    initial: Sequence[Tensor | None],
    direction: _Direction,
    layout: int,
    hidden_size: int | None,
) -> tuple[Tensor, ...]:
    """The hidden states of all steps, and then the last of each state."""
    (w, r, bias), ways = weights, {"forward": [1], "reverse": [-1], "bidirectional": [1, -1]}
    if len(w) != len(ways[direction]) or hidden_size not in (None, r.shape[2]):
        raise pt.ShapeError(f"weights of {r.shape} are not {direction} with {hidden_size} features")
    wide = widened(pt.moveaxis(x, 1, 0) if layout else x)
    check_parts(len(wide), "steps to unroll")
    if lengths is not None:  # The look-up raises for a length that the sequence does not have.
        lengths = pt.take(pt.arange(len(wide) + 1), pt.where(lengths < 0, len(wide) + 1, lengths))
    zeros = pt.zeros((wide.shape[1], r.shape[2]), dtype=wide.dtype)
    outputs, finals = [], []
    for way, step in enumerate(ways[direction]):
        gates = F.linear(wide, w[way], None if bias is None else bias[way, : w.shape[1]])
        states = [zeros if s is None else widened(s[:, way] if layout else s[way]) for s in initial]
        hidden = []
        for time in range(len(wide))[::step]:
            new = cell(way, gates[time], states)
            if lengths is None:
                states = new
                hidden.append(new[0])
            else:
                running = (time < lengths)[:, None]
                states = [pt.where(running, a, b) for a, b in zip(new, states, strict=True)]
                hidden.append(pt.where(running, new[0], 0))
        outputs.append(pt.stack(hidden[::step]))
        empty = None if lengths is None else (lengths == 0)[:, None]
        finals.append(states if empty is None else [pt.where(empty, 0, s) for s in states])
    y = pt.stack(outputs, axis=1)
    last = (pt.stack(states, axis=layout) for states in zip(*finals, strict=True))
    return tuple(z.astype(x.dtype) for z in (pt.moveaxis(y, 2, 0) if layout else y, *last))


def _recurrence(h: Tensor, r: Tensor, bias: Tensor | None, way: int, rows: slice) -> Tensor:
    return F.linear(h, r[way, rows], None if bias is None else bias[way, r.shape[1] :][rows])


def _gates(x: Tensor, count: int) -> tuple[Tensor, ...]:
    return pt.unstack(x.reshape(len(x), count, x.shape[1] // count), axis=1)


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

    def cell(way: int, gates: Tensor, states: list[Tensor]) -> list[Tensor]:
        activation = known[activations[way] if activations else "Tanh"]
        return [activation(gates + _recurrence(states[0], r, bias, way, slice(None)))]

    return _unrolled(cell, x, (w, r, bias), lengths, [h], direction, layout, hidden_size)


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

    def cell(way: int, gates: Tensor, states: list[Tensor]) -> list[Tensor]:
        (old,) = states
        keep, reset = _gates(F.sigmoid(gates[:, first] + _recurrence(old, r, bias, way, first)), 2)
        if linear_before_reset:
            carried = reset * _recurrence(old, r, bias, way, last)
        else:
            carried = _recurrence(reset * old, r, bias, way, last)
        return [(1 - keep) * pt.tanh(gates[:, last] + carried) + keep * old]

    return _unrolled(cell, x, (w, r, bias), lengths, [h], direction, layout, hidden_size)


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
    def gate(total: Tensor, memory: Tensor, way: int, number: int) -> Tensor:
        peeks = None if peepholes is None else _gates(peepholes, 3)[number][way]
        return F.sigmoid(total if peeks is None else total + peeks * memory)

    def cell(way: int, gates: Tensor, states: list[Tensor]) -> list[Tensor]:
        hidden, old = states
        take, show, keep, fresh = _gates(gates + _recurrence(hidden, r, bias, way, slice(None)), 4)
        new = gate(keep, old, way, 2) * old + gate(take, old, way, 0) * pt.tanh(fresh)
        return [gate(show, new, way, 1) * pt.tanh(new), new]

    return _unrolled(cell, x, (w, r, bias), lengths, [h, c], direction, layout, hidden_size)
