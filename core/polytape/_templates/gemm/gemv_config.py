"""Decides which matmuls the GEMV template takes, and how it divides them among threads."""

from __future__ import annotations

import math
from dataclasses import dataclass

from polytape._base.dtypes import float32, widened
from polytape._base.symbolic.sizes import hint, is_static
from polytape._device_spec import DeviceSpec
from polytape._kernel.index import Index, any_index
from polytape._kernel.instructions import WIDE
from polytape._tape.graph import Graph
from polytape._templates.candidate import (
    ceil_div,
    ceil_power_of_two,
    floor_power_of_two,
    modest_local_bytes,
)
from polytape._templates.elementwise import workgroup_size
from polytape._templates.fused import Element, is_pointwise, leaves
from polytape._templates.gemm.problem import Matmul, Operand
from polytape._templates.reduce.problem import Space, reductions_of
from polytape._templates.reduce.workgroup import workgroup_reduce_bytes

MAX_VECTORS = 8
_MAX_WEIGHTS = 96
_MAX_ACCUMULATORS = 32
_MAX_ROWS = 8
_MAX_K_PER_THREAD = 64
_FEW_WAVES = 32
_MIN_WEIGHTS = 24  # With fewer, a thread's loads do not keep memory busy.
_VECTOR_COPIES_PER_CORE = 16  # Each workgroup evaluates all vectors, so this bounds their number.


@dataclass(frozen=True)
class GemvConfig:
    """How one kernel divides the work.

    Attributes:
        lanes: The threads of a team, which share the K axis of the same rows of the matrix.
        rows: The rows of the matrix that a team multiplies at a time.
        run: The consecutive elements along K that a thread loads at a time.
        teams: The teams in a workgroup. Their rows together are a block.
        blocks: The blocks that a workgroup multiplies, one after another.
        workgroups: The size of the grid.
        chunk: The vectors that are multiplied at a time, a power of two.
        staged: The workgroup evaluates the vectors once, into workgroup memory.
    """

    lanes: int
    rows: int
    run: int
    teams: int
    blocks: int
    workgroups: int
    chunk: int
    staged: bool

    @property
    def vector_evaluations(self) -> int:
        """How often the whole grid evaluates each element of a vector."""
        return self.workgroups * (1 if self.staged else self.teams)


def max_weights(spec: DeviceSpec) -> int:
    """Return how many elements of the matrix a thread can hold in registers."""
    return min(_MAX_WEIGHTS, spec.costs.thread_registers // 2)


def operands(matmul: Matmul) -> tuple[Operand, Operand]:
    """Return the operand that holds the vectors, and the matrix."""
    return (matmul.a, matmul.b) if hint(matmul.m) <= hint(matmul.n) else (matmul.b, matmul.a)


def configs(matmul: Matmul, spec: DeviceSpec, *, costly_vectors: bool = False) -> list[GemvConfig]:
    """Return the configurations that fit the device, best first. There are none for a GEMM."""
    vectors, matrix = operands(matmul)
    if (
        spec.cpu
        or not matmul.is_static
        or matmul.batch > 1
        or vectors.outer > MAX_VECTORS
        or matrix.outer < 16
        or widened(matmul.dtype) != float32
        or matmul.k % 4
        or not 64 <= matmul.k <= _MAX_K_PER_THREAD * workgroup_size(spec)
        or not matrix.inner_contiguous
    ):
        return []
    size, bits = matrix.outer * matrix.inner, matrix.matrix.bits
    # The weights for each thread: more for a larger matrix, until they fill 48 registers. A small
    # slice of a large tensor appears to have very many bits, hence the lower bound.
    room = 32 * min(48, max_weights(spec)) // max(bits, 4)
    weights = max(min(max(size // (spec.cores * 512), _MIN_WEIGHTS), room), 2)
    costly = costly_vectors or _arithmetic_before(vectors) > 1
    found = (_config(matmul, spec, bits, n, costly) for n in (weights, weights * 2, weights // 2))
    return list(dict.fromkeys(config for config in found if config is not None))


def accepts_reductions(body: Graph, spec: DeviceSpec) -> bool:
    """Return whether the GEMV can run the body's reductions, such as a norm's, in its prologue.

    The threads that stage a vector also reduce the row with the same number, and finish that
    vector's results. So nothing may need a reduction's result for any other row.
    """
    matmul = Matmul.of(body, with_reductions=True)
    if matmul is None or not configs(matmul, spec):
        return False
    vectors, matrix = operands(matmul)
    vector, row = any_index("vector", vectors.outer), any_index("row", matrix.outer)
    inner, reductions = any_index("inner", matmul.k), reductions_of(body)
    spaces = [Space.of(body, command) for command in reductions]
    if not is_static(spaces[0].length):
        return False
    if any((x.rows, x.length) != (vectors.outer, spaces[0].length) for x in spaces):
        return False
    column = any_index("column", spaces[0].length)
    element = spaces[0].flat(vector, column)
    roots: list[Element] = [
        vectors.element(Index(), vector, inner),
        matrix.element(Index(), row, inner),
        *((value, result_index(matmul, vector, row)) for value in body.outputs),
        *((command.operands[0], element) for command in reductions),
    ]
    reduced = {command.result for command in reductions}
    return (
        all(space.flat(vector, column) == element for space in spaces)
        and all(index == vector for value, index in leaves(body, roots) if value in reduced)
        and (vectors.outer == 1 or reduced.isdisjoint(dict(leaves(body, roots[1:2]))))
    )


def result_index(matmul: Matmul, vector: Index, row: Index) -> Index:
    """Return where the product of a vector and a row of the matrix lies in the result."""
    return vector * matmul.n + row if operands(matmul)[0].left else row * matmul.n + vector


def _config(
    matmul: Matmul, spec: DeviceSpec, bits: int, weights: int, costly: bool
) -> GemvConfig | None:
    """Return the configuration that wastes least with about so many weights for each thread."""
    vectors, matrix = operands(matmul)
    threads, padded_vectors = workgroup_size(spec), ceil_power_of_two(vectors.outer)
    # With several vectors a thread takes more rows and less of K, to reuse each vector element.
    reuse = min(vectors.outer, 4)
    k_target = max(weights // reuse, min(weights, _MIN_WEIGHTS))
    weights = max(weights, min(weights * reuse, max_weights(spec)))
    run = _run_length(matmul.k, bits, k_target)
    if bits == 16 and spec.async_copies and matmul.k % WIDE == 0:
        run = WIDE
        # Unless there are many waves, two short rows finish sooner than one long one.
        if matrix.outer * matmul.k < _FEW_WAVES * spec.cores * threads * weights:
            k_target = min(k_target, 32)

    def k_per_thread(lanes: int) -> int:
        return ceil_div(matmul.k, lanes * run) * run

    def cost(lanes: int) -> float:
        own = k_per_thread(lanes)
        padding, excess = own * lanes / matmul.k, max(own / min(k_target, _MAX_K_PER_THREAD), 1)
        return padding * excess * (1 + 6 / own) * (1 + 2 / lanes)

    lanes = min((1 << i for i in range(threads.bit_length())), key=cost)
    own, teams = k_per_thread(lanes), threads // lanes
    # Each workgroup evaluates the vectors, so one for each core is best where its rows fit.
    accumulators = min(_MAX_ACCUMULATORS, spec.costs.thread_registers // 4)
    max_rows = min(_MAX_ROWS, accumulators // padded_vectors)
    rows = ceil_div(matrix.outer, teams * spec.cores)
    if rows > max_rows or rows * own > min(3 * weights, max_weights(spec) * max(16 // bits, 1)):
        rows = floor_power_of_two(min((weights + own // 8) // own, max_rows))
    total_blocks = ceil_div(matrix.outer, teams * rows)
    blocks = ceil_div(total_blocks * padded_vectors, _VECTOR_COPIES_PER_CORE * spec.cores)

    def largest_chunk(*, staged: bool) -> int:
        """Return the most vectors that workgroup memory has room for, or 0."""
        per_vector = 4 * (threads // min(lanes, spec.subgroup) * rows + matmul.k * staged)
        dtypes = [matmul.body.values[c.result].dtype for c in reductions_of(matmul.body)]
        chunk = min(padded_vectors, threads)
        while chunk:
            scratch = (
                workgroup_reduce_bytes(x, threads // chunk, threads, spec.subgroup) for x in dtypes
            )
            if chunk * per_vector + sum(scratch) <= modest_local_bytes(spec):
                break
            chunk //= 2
        return chunk

    # A persistent kernel's loads may bypass the L1 cache, which makes long runs slow to gather.
    costly = costly or (spec.chain > 0 and run > 4)
    room = largest_chunk(staged=True)
    # Staging in several chunks adds barriers, which pays only if it saves several evaluations.
    staged = costly and room > 0 and (room == padded_vectors or teams > 2)
    staged = staged or bool(reductions_of(matmul.body))
    chunk = largest_chunk(staged=staged)
    if not chunk:
        return None
    if not staged or chunk < padded_vectors:
        blocks = 1  # The weights then stay in registers, and are read once for all chunks.
    return GemvConfig(
        lanes, rows, run, teams, blocks, ceil_div(total_blocks, blocks), chunk, staged
    )


def _run_length(k: int, bits: int, weights: int) -> int:
    """Return how many weights to load at once: a vec4, or up to 16 bytes of packed ones."""
    packed = [n for n in (8, 16, 32) if n * bits <= 128 and k % n == 0 and 3 * n <= weights]
    run = max(packed, default=4) if bits < 16 else 4
    return max(run, math.gcd(32 // bits, k)) if bits < 8 else run


def _arithmetic_before(operand: Operand) -> int:
    """Count the commands, views aside, that compute an operand."""
    needed, count = {operand.value}, 0
    for command in reversed(operand.body.commands):
        if command.result in needed:
            needed.update(command.operands)
            count += command.op.is_elementwise or not is_pointwise(command)
    return count
