"""Fits a library's plain matmul into a fused group."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from polytape._base.dtypes import DType, is_half
from polytape._base.op import IndexMap
from polytape._device import Limits
from polytape._kernel.index import Index
from polytape._tape.graph import Command, Graph
from polytape._templates.candidate import Call, Candidate, Part
from polytape._templates.fused import Fused, leaves
from polytape._templates.map import each_element, map_part
from polytape._templates.product import Factor, Product

_LARGE = 1 << 30  # Multiplications.


@dataclass(frozen=True)
class Strides:
    """Steps in elements between batches, along the axis that stays and along the summed one."""

    batch: int
    outer: int
    inner: int


@dataclass(frozen=True)
class Gemm:
    """`batch` products of m by k and k by n, into a dense row-major result.

    Each factor starts at its window's start, and has a stride of 1 along one of its two axes.
    With `bias`, a third operand of n elements is added to every row.
    """

    dtype: DType
    batch: int
    m: int
    n: int
    k: int
    a: Strides
    b: Strides
    bias: bool = False


def library_matmul(
    name: str, body: Graph, limits: Limits, handle: Callable[[Gemm], Any], *, bias: bool = False
) -> list[Candidate]:
    """The candidate that calls `handle(gemm)`, with maps around it for the fused work.

    There is none if the body is no matmul, if it would have to store unpacked weights, or if
    `handle` gives None. `bias` says that the library can add one. The candidate is preferred for
    a large product of halves.
    """
    product = Product.of(body)
    if product is None or any(command.op.is_inline for command in body.commands):
        return []
    steps: list[Part | Call] = []
    reads, strides = [], []
    for factor in (product.a, product.b):
        found = _strided(factor, stored=False)
        if found is None:
            steps.append(map_part(body, [factor.value], limits))
            found = _strided(factor, stored=True)
        if found is None:
            return []
        reads.append(found[0])
        strides.append(found[1])
    if steps[1:] and reads[0] == reads[1]:
        return []
    large = product.batch * product.m * product.n * product.k >= _LARGE
    stored = sum(body.values[value].size for value in reads if value not in body.inputs)
    cheap = stored <= sum(body.values[value].size for value in body.inputs)
    made, added = (bias and _bias(product)) or (product.result, None)
    if added is not None:
        steps += [map_part(body, [added], limits)] * (added not in body.inputs)
        reads.append(added)
    sizes = product.batch, product.m, product.n, product.k
    call = handle(Gemm(product.dtype, *sizes, strides[0], strides[1], added is not None))
    if call is None:
        return []
    steps.append(Call(name, call, tuple(reads), (made,)))

    def epilogue(fused: Fused, flats: list[Index]) -> None:
        fused.write(rest, flats, {made: [fused.load(made, flat) for flat in flats]})

    rest = [value for value in body.outputs if value != made]
    if rest:
        steps.append(each_element(body, body.values[made].size, limits, epilogue))
    return [Candidate(name, tuple(steps), preferred=large and cheap and is_half(product.dtype))]


def _bias(product: Product) -> tuple[int, int] | None:
    """If all that is done with the product is to add a vector to its rows: the sum, and that."""
    body, value = product.body, product.result
    while True:
        users = [command for command in body.commands if value in command.operands]
        if len(users) != 1 or value in body.outputs:
            return None
        if users[0].op.lowering != IndexMap(None):
            break
        value = users[0].result
    others = [operand for operand in users[0].operands if operand != value]
    if users[0].op.name != "add" or len(others) != 1 or min(product.m, product.n) == 1:
        return None
    row, column = Index.symbol("row", product.batch * product.m), Index.symbol("column", product.n)
    for vector, flat in leaves(body, [(others[0], row * product.n + column)], _is_view):
        if flat == column and body.values[vector].size == product.n:
            return users[0].result, vector
    return None


def _is_view(command: Command) -> bool:
    return isinstance(command.op.lowering, IndexMap)


def viewed_input(body: Graph, element: tuple[int, Index]) -> tuple[int, Index] | None:
    """The element of an input that this one is a view of. None if it has to be computed."""
    found = leaves(body, [element], _is_view)
    return found[0] if found and found[0][0] in body.inputs else None


def _strided(factor: Factor, *, stored: bool) -> tuple[int, Strides] | None:
    """The tensor that holds a factor and its strides there, if a library can read it so."""
    symbols = factor.symbols()
    element = factor.element(*symbols)
    found = element if stored else viewed_input(factor.body, element)
    if found is None:
        return None
    value, flat = found
    batch, outer, inner = (flat._stride(symbol) for symbol in symbols)
    if flat != symbols[0] * batch + symbols[1] * outer + symbols[2] * inner:
        return None
    # An axis of one element has no stride of its own.
    if factor.inner == 1:
        inner = 1 if outer != 1 else factor.outer
    if factor.outer == 1:
        outer = 1 if inner != 1 else factor.inner
    dense = (inner == 1 and outer >= factor.inner) or (outer == 1 and inner >= factor.outer)
    return (value, Strides(batch, outer, inner)) if dense else None
