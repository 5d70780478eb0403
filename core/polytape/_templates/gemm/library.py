"""Calls a library's GEMM for a fusion group, with separate kernels for the fused work.

group:  y = relu(exp(a) @ b.T + bias)
steps:  t = exp(a);  u = gemm(t, b by transposed strides, bias);  y = relu(u)
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from polytape._base.dtypes import DType, is_half
from polytape._base.op import IndexMap
from polytape._base.symbolic.sizes import hint, map_fields
from polytape._device_spec import DeviceSpec, MatrixUnit
from polytape._kernel.index import Index
from polytape._tape.graph import Command, Graph
from polytape._templates.candidate import Call, Candidate, Part
from polytape._templates.elementwise import elementwise_part, per_element_part
from polytape._templates.fused import Fused, leaves
from polytape._templates.gemm import pipelined_config
from polytape._templates.gemm.problem import Matmul, Operand
from polytape._templates.tiles.mma import tile_units

_HANDICAP = 1.6
_PREFERRED_FMAS = 1 << 30  # From this size on, a library usually wins in fp16 and bf16.


@dataclass(frozen=True)
class Strides:
    """An operand's strides in elements: between batches, along M or N (`outer`), and along K."""

    batch: int
    outer: int
    inner: int

    def map_sizes(self, visit: Callable[[Any], Any]) -> Strides:
        """Replace its dynamic sizes. This is for the compiler."""
        return map_fields(self, visit, "batch", "outer", "inner")


@dataclass(frozen=True)
class Gemm:
    """A batched matmul for a library: `batch` products of an `m` by `k` and a `k` by `n` matrix.

    The launch has windows for A, B, the bias if there is one, and the result, which is dense and
    row-major. Each operand starts at the start of its window, and has a stride of 1 along one of
    its two axes. With `bias`, a vector of `n` elements is added to every row.
    """

    dtype: DType
    batch: int
    m: int
    n: int
    k: int
    a: Strides
    b: Strides
    bias: bool = False

    def map_sizes(self, visit: Callable[[Any], Any]) -> Gemm:
        """Replace its dynamic sizes. This is for the compiler."""
        return map_fields(self, visit, "batch", "m", "n", "k", "a", "b")


def library_matmul(
    name: str,
    body: Graph,
    spec: DeviceSpec,
    *,
    bias: bool = False,
    accepts: Callable[[Gemm], bool] = lambda gemm: True,
) -> list[Candidate]:
    """Offer a library's GEMM for a fusion group, with elementwise kernels for the fused work.

    The candidate contains a `Call` whose handle is the `Gemm`. The device's `load_call` turns that
    into something that it can launch. The candidate is preferred for large fp16 and bf16 matmuls,
    unless the pipelined GEMM template is likely to be as fast.

    Args:
        name: The name of the candidate and of its call.
        body: The fusion group.
        spec: The device.
        bias: Whether the library can add a bias vector to each row of the result.
        accepts: Returns whether the library supports a problem. It must not use the driver.

    Returns:
        One candidate. There is none if the group is not a matmul, if quantized weights would
        have to be stored unpacked, or if `accepts` refuses.
    """
    matmul = Matmul.of(body)
    if matmul is None or any(command.op.is_inline for command in body.commands):
        return []
    steps: list[Part | Call] = []
    reads, strides = [], []
    for operand in (matmul.a, matmul.b):
        found = _strided(operand, stored=False)
        if found is None:
            steps.append(elementwise_part(body, [operand.value], spec))
            found = _strided(operand, stored=True)
        if found is None:
            return []
        reads.append(found[0])
        strides.append(found[1])
    if len(steps) == 2 and reads[0] == reads[1]:
        return []
    large = hint(matmul.batch * matmul.m * matmul.n * matmul.k) >= _PREFERRED_FMAS
    stored = sum(body.values[value].size for value in reads if value not in body.inputs)
    cheap = hint(stored) <= hint(sum(body.values[value].size for value in body.inputs))
    with_bias = _find_bias(matmul) if bias else None
    result, bias_vector = with_bias or (matmul.result, None)
    if bias_vector is not None:
        if bias_vector not in body.inputs:
            steps.append(elementwise_part(body, [bias_vector], spec))
        reads.append(bias_vector)
    sizes = matmul.batch, matmul.m, matmul.n, matmul.k
    gemm = Gemm(matmul.dtype, *sizes, strides[0], strides[1], bias_vector is not None)
    if not accepts(gemm):
        return []
    steps.append(Call(name, gemm, tuple(reads), (result,)))

    def epilogue(fused: Fused, flats: list[Index]) -> None:
        fused.write(other_outputs, flats, {result: [fused.load(result, flat) for flat in flats]})

    other_outputs = [value for value in body.outputs if value != result]
    if other_outputs:
        steps.append(per_element_part(body, body.values[result].size, spec, epilogue))
    # Our own kernels on asynchronous matrix units match a library's, and need no further passes.
    units = tile_units(spec, matmul.dtype)
    is_matched = bool(units) and (units[0].asynchronous or len(steps) > 1)
    preferred = large and cheap and is_half(matmul.dtype) and not is_matched
    estimate = _cycles(matmul.example, steps, units[0], spec) if units else None
    return [Candidate(name, tuple(steps), preferred=preferred, estimate=estimate)]


def _cycles(matmul: Matmul, steps: list[Part | Call], unit: MatrixUnit, spec: DeviceSpec) -> float:
    """Estimate the library's time, and that of a pass over the result for each other step."""
    gemm, nbytes = spec.costs.gemm, 2 * matmul.body.values[matmul.result].nbytes
    each = gemm.launch_cycles + nbytes / (gemm.cache_bytes_per_cycle * spec.cores)
    # Where our own kernels are as good, a library has to promise enough to pay for loading it.
    handicap = _HANDICAP if unit.asynchronous else 1
    return pipelined_config.roofline_cycles(matmul, unit, spec) * handicap + each * (len(steps) - 1)


def _find_bias(matmul: Matmul) -> tuple[int, int] | None:
    """Return the sum and the vector, if the matmul's only use is to add a vector to its rows."""
    body, value = matmul.body, matmul.result
    while True:
        users = [command for command in body.commands if value in command.operands]
        if len(users) != 1 or value in body.outputs:
            return None
        if users[0].op.lowering != IndexMap(None):
            break
        value = users[0].result
    others = [operand for operand in users[0].operands if operand != value]
    if users[0].op.name != "add" or len(others) != 1 or 1 in (matmul.m, matmul.n):
        return None
    row, column = Index.symbol("row", matmul.batch * matmul.m), Index.symbol("column", matmul.n)
    for vector, flat in leaves(body, [(others[0], row * matmul.n + column)], _is_view):
        if flat == column and body.values[vector].size == matmul.n:
            return users[0].result, vector
    return None


def _is_view(command: Command) -> bool:
    return isinstance(command.op.lowering, IndexMap)


def viewed_input(body: Graph, element: tuple[int, Index]) -> tuple[int, Index] | None:
    """Return the input element that this element is a view of, or None if it is computed."""
    found = leaves(body, [element], _is_view)
    return found[0] if found and found[0][0] in body.inputs else None


def _strided(operand: Operand, *, stored: bool) -> tuple[int, Strides] | None:
    """Return the tensor that holds an operand and the strides, or None if it is not strided.

    With `stored`, the operand is taken as already written to memory.
    """
    symbols = operand.symbols()
    element = operand.element(*symbols)
    found = element if stored else viewed_input(operand.body, element)
    if found is None:
        return None
    value, flat = found
    batch, outer, inner = (flat.stride(symbol) for symbol in symbols)
    if flat != symbols[0] * batch + symbols[1] * outer + symbols[2] * inner:
        return None
    # An axis of one element has no stride of its own.
    if operand.inner == 1:
        inner = 1 if outer != 1 else operand.outer
    if operand.outer == 1:
        outer = 1 if inner != 1 else operand.inner
    dense = (inner == 1 and outer >= operand.inner) or (outer == 1 and inner >= operand.outer)
    return (value, Strides(batch, outer, inner)) if dense else None
