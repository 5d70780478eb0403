"""Layout assignment: makes a large half-precision operand contiguous if strides cannot express it.

    %2 = reshape(permute_dims(%1))       %2 = laid_out(reshape(permute_dims(%1)))
    %3 = matmul(%2, %w)             ->   %3 = matmul(%2, %w)

A BLAS library reads only strided matrices, and a reshape that merges permuted axes is not one.
The op `laid_out` is a contiguous copy that is never inlined. The kernel that computes the operand
writes it, once for all the GEMMs that read it.
"""

from __future__ import annotations

from dataclasses import replace

from polytape._base.dtypes import is_half
from polytape._base.op import Attrs, Contraction
from polytape._base.registry import registry
from polytape._base.symbolic.sizes import hint
from polytape._compiler.target import Target
from polytape._kernel.index import Index, Symbol, flatten
from polytape._tape.graph import Command, Graph
from polytape._templates.fused import leaves

_MIN_MULTIPLICATIONS = 1 << 30


def make_gemm_operands_contiguous(graph: Graph, target: Target) -> Graph:
    if not target.spec.matrix_units:
        return graph
    gemms = [command for command in graph.commands if _is_large_half_gemm(graph, command)]
    unstrided = {_first_unstrided_view(graph, value) for gemm in gemms for value in gemm.operands}
    if unstrided <= {None}:
        return graph
    values, commands, renamed = list(graph.values), list[Command](), dict[int, int]()

    def add(name: str, operand: int, like: int, source: Command, attrs: Attrs) -> int:
        values.append(values[like])
        commands.append(
            Command(registry[name], (operand,), attrs, (len(values) - 1,), source.origin)
        )
        return len(values) - 1

    for command in graph.commands:
        operands = tuple(renamed.get(value, value) for value in command.operands)
        commands.append(replace(command, operands=operands))
        if not command.results or command.result not in unstrided:
            continue
        value = command.result
        copy = renamed[value] = add("laid_out", value, value, command, {})
        # Invert the views, so that later users read the copy and the original can be freed.
        producer = graph.producers.get(value)
        while producer is not None and _is_reshape_or_permute(producer):
            (value,) = producer.operands
            if producer.op.name == "reshape":
                copy = add("reshape", copy, value, producer, {"shape": values[value].shape})
            else:
                axes = producer.attrs["axes"]
                inverse = tuple(map(axes.index, range(len(axes))))
                copy = add("permute_dims", copy, value, producer, {"axes": inverse})
            producer = graph.producers.get(value)
        if producer is not None and producer.op.has_kernels:
            renamed[value] = copy
    return replace(graph, values=tuple(values), commands=tuple(commands))


def _is_large_half_gemm(graph: Graph, command: Command) -> bool:
    if not isinstance(command.op.lowering, Contraction):
        return False
    result, k = graph.values[command.result], graph.values[command.operands[0]].shape[-1]
    return is_half(result.dtype) and hint(result.size * k) >= _MIN_MULTIPLICATIONS


def _is_reshape_or_permute(command: Command) -> bool:
    return command.op.name in ("reshape", "permute_dims")


def _first_unstrided_view(graph: Graph, value: int) -> int | None:
    """Return the earliest view behind a value that merges axes which are not adjacent in memory."""
    found, producer = None, graph.producers.get(value)
    while producer is not None and _is_reshape_or_permute(producer):
        shape = graph.values[value].shape
        index = flatten([Index.symbol(axis, size) for axis, size in enumerate(shape)], shape)
        for _, address in leaves(graph, [(value, index)], _is_reshape_or_permute):
            if not all(isinstance(atom, Symbol) for atom in address.terms):
                found = value
        (value,) = producer.operands
        producer = graph.producers.get(value)
    # `slide` is a convolution's im2col view. That is many times its input, so it is never stored.
    return None if producer is not None and producer.op.name == "slide" else found
