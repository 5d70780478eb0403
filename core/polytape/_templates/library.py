"""Fits a library's plain matmul into a fused group."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from polytape._base.dtypes import DType
from polytape._base.op import IndexMap
from polytape._device import Limits
from polytape._kernel.index import Index
from polytape._tape.graph import Graph
from polytape._templates.candidate import Call, Candidate, Part
from polytape._templates.fused import Fused, leaves
from polytape._templates.map import each_element, map_part
from polytape._templates.product import Factor, Product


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
    """

    dtype: DType
    batch: int
    m: int
    n: int
    k: int
    a: Strides
    b: Strides


def library_matmul(
    name: str, body: Graph, limits: Limits, handle: Callable[[Gemm], Any]
) -> list[Candidate]:
    """The candidate that calls `handle(gemm)`, with maps around it for the fused work.

    There is none if the body is no matmul, if it would have to store unpacked weights, or if
    `handle` gives None.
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
    call = handle(Gemm(product.dtype, product.batch, product.m, product.n, product.k, *strides))
    if call is None or (steps[1:] and reads[0] == reads[1]):
        return []
    steps.append(Call(name, call, tuple(reads), (product.result,)))

    def epilogue(fused: Fused, flats: list[Index]) -> None:
        totals = [fused.load(product.result, flat) for flat in flats]
        fused.write(rest, flats, {product.result: totals})

    rest = [value for value in body.outputs if value != product.result]
    if rest:
        steps.append(each_element(body, body.values[product.result].size, limits, epilogue))
    return [Candidate(name, tuple(steps))]


def _strided(factor: Factor, *, stored: bool) -> tuple[int, Strides] | None:
    """The tensor that holds a factor and its strides there, if a library can read it so."""
    body, symbols = factor.body, factor.symbols()
    found = [factor.element(*symbols)]
    if not stored:
        found = leaves(body, found, lambda command: isinstance(command.op.lowering, IndexMap))
        if not found or found[0][0] not in body.inputs:
            return None
    value, flat = found[0]
    batch, outer, inner = (flat.stride(symbol) for symbol in symbols)
    if flat != symbols[0] * batch + symbols[1] * outer + symbols[2] * inner:
        return None
    # An axis of one element has no stride of its own.
    if factor.inner == 1:
        inner = 1 if outer != 1 else factor.outer
    if factor.outer == 1:
        outer = 1 if inner != 1 else factor.inner
    dense = (inner == 1 and outer >= factor.inner) or (outer == 1 and inner >= factor.outer)
    return (value, Strides(batch, outer, inner)) if dense else None
