"""Describes attention, or its gradient, to a backend that has kernels for plain strided rows."""

from __future__ import annotations

import math
from dataclasses import dataclass

from polytape._base.dtypes import DType
from polytape._device import Limits
from polytape._kernel.index import Digit, Index, Symbol, flatten, unflatten
from polytape._tape.graph import Graph
from polytape._templates.candidate import Part
from polytape._templates.library import viewed_input
from polytape._templates.map import map_part

_OPERANDS = {
    "attention": ("query", "key", "value"),
    "attention_gradient": ("grad", "query", "key", "value", "result"),
}
_ALIGNMENT = 8  # Elements.


@dataclass(frozen=True)
class Rows:
    """The tensor that holds an operand. A head's first row is at `start`, in C over `head`."""

    value: int
    start: str
    stride: int


@dataclass(frozen=True)
class PlainAttention:
    """Attention with no mask but a causal one, no dropout, and values as wide as the keys.

    Every row starts at a multiple of 8 elements, once the steps `before` have run. The results,
    which are the body's outputs, are dense.
    """

    dtype: DType
    heads: int
    queries: int
    keys: int
    depth: int
    causal: bool
    scale: float
    operands: dict[str, Rows]
    before: tuple[Part, ...]


def library_attention(body: Graph, limits: Limits) -> PlainAttention | None:
    """None unless the body is such attention, or its gradient, which has `grad` among operands."""
    command = body.commands[-1]
    names = _OPERANDS.get(command.op.name, ())
    if not names or len(names) != len(command.operands):
        return None
    given = dict(zip(names, command.operands, strict=True))
    (*batch, queries, depth), dtype = body.values[command.result]
    keys = body.values[given["key"]].shape[-2]
    if body.values[given["key"]].shape[-1] != depth or depth % _ALIGNMENT or not all(batch):
        return None
    if body.values[given["value"]].shape[-1] != depth:
        return None
    operands, before = {}, {}
    for name, value in given.items():
        rows = _rows(body, value, batch, stored=False)
        if rows is None:
            before[value] = map_part(body, [value], limits)
            rows = _rows(body, value, batch, stored=True)
        if rows is None:
            return None
        operands[name] = rows
    sizes = math.prod(batch), queries, keys, depth
    attrs = command.attrs["causal"], command.attrs["scale"]
    return PlainAttention(dtype, *sizes, *attrs, operands, tuple(before.values()))


def _rows(body: Graph, value: int, batch: list[int], *, stored: bool) -> Rows | None:
    shape = body.values[value].shape
    head, row = Index.symbol("head", math.prod(batch)), Index.symbol("row", shape[-2])
    column = Index.symbol("column", shape[-1])
    index = [*unflatten(head, batch), row, column]
    if len(shape) > 2 and shape[-3] > 1:
        index[-3] //= batch[-1] // shape[-3]  # Several heads may share keys and values.
    element = value, flatten(index[len(index) - len(shape) :], shape)
    found = element if stored else viewed_input(body, element)
    if found is None:
        return None
    value, flat = found
    stride = flat._stride(row)
    start = flat - row * stride - column
    text = _in_c(start)
    if text is None or (start + row * stride) % _ALIGNMENT != Index() or flat.high >= 2**31:
        return None
    return Rows(value, text, stride)


def _in_c(index: Index) -> str | None:
    """None if it depends on more than the head, or is clamped."""
    terms = [str(index.constant)]
    for atom, factor in index.terms.items():
        match atom:
            case Symbol(key="head"):
                terms.append(f"head * {factor}")
            case Digit(base, divisor, modulus) if text := _in_c(base):
                terms.append(f"{text} / {divisor}{f' % {modulus}' * bool(modulus)} * {factor}")
            case _:
                return None
    return f"({' + '.join(terms)})"
