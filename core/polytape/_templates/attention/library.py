"""Describes attention, or its gradient, for a backend's hand-written kernels.

group:   attention(transpose(q), k * 2, v)
result:  q and v by their strides, after a kernel that stores k * 2
"""

from __future__ import annotations

import math
from dataclasses import dataclass

from polytape._base.dtypes import DType
from polytape._device_spec import DeviceSpec
from polytape._kernel.index import Digit, Index, Symbol, flatten, unflatten
from polytape._tape.graph import Graph
from polytape._templates.candidate import Part
from polytape._templates.elementwise import elementwise_part
from polytape._templates.gemm.library import viewed_input

_OPERANDS = {
    "attention": ("query", "key", "value"),
    "attention_gradient": ("grad", "query", "key", "value", "result"),
}
_ALIGNMENT = 8  # In elements.


@dataclass(frozen=True)
class Rows:
    """Where the rows of an attention operand are in memory.

    Attributes:
        value: The tensor that holds them.
        start: A C expression in the variable `head` for the position of that head's first row.
        stride: The distance between rows, in elements.
    """

    value: int
    start: str
    stride: int


@dataclass(frozen=True)
class PlainAttention:
    """Attention with at most a causal mask, no dropout, and values as wide as the keys.

    The results are the fusion group's outputs, and are dense.

    Attributes:
        dtype: The dtype of the operands and the results.
        heads: The number of heads in the whole batch.
        queries: The number of queries in each head.
        keys: The number of keys in each head.
        depth: The head dimension.
        causal: Whether a query attends only to the keys up to its own position.
        scale: The factor on the dot products.
        operands: `query`, `key` and `value`, and for the gradient also `grad` and `result`. Every
            row starts at a multiple of 8 elements.
        before: The kernels that must run first, to store the operands that are not strided views.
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


def library_attention(body: Graph, spec: DeviceSpec) -> PlainAttention | None:
    """Describe a fusion group that is plain attention or its gradient, or else return None."""
    command = body.commands[-1]
    names = _OPERANDS.get(command.op.name, ())
    if not names or len(names) != len(command.operands) or command.attrs.get("heads_last"):
        return None
    if body.variables:  # Its addresses are C text.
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
            before[value] = elementwise_part(body, [value], spec)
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
        index[-3] //= batch[-1] // shape[-3]  # Grouped-query attention shares keys and values.
    element = value, flatten(index[len(index) - len(shape) :], shape)
    found = element if stored else viewed_input(body, element)
    if found is None:
        return None
    value, flat = found
    stride = flat.stride(row)
    start = flat - row * stride - column
    text = _c_expression(start)
    if text is None or (start + row * stride) % _ALIGNMENT != Index() or flat.high >= 2**31:
        return None
    return Rows(value, text, stride)


def _c_expression(index: Index) -> str | None:
    """Print an index as C, or return None if it is clamped or depends on more than the head."""
    terms = [str(index.constant)]
    for atom, factor in index.terms.items():
        match atom:
            case Symbol(key="head"):
                terms.append(f"head * {factor}")
            case Digit(base, divisor, modulus) if text := _c_expression(base):
                remainder = f" % {modulus}" if modulus else ""
                terms.append(f"{text} / {divisor}{remainder} * {factor}")
            case _:
                return None
    return f"({' + '.join(terms)})"
