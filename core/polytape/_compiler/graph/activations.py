"""Computes a written-out fp16 or bf16 activation, such as GELU, in float32, and rounds only once.

    %1 = erf(multiply(%0, 0.707))            %1 = astype(%0, float32)
    %2 = multiply(%0, add(%1, 1))      ->    %2 = astype(multiply(%1, add(erf(...), 1)), float16)

The built-in activations do the same. In a GEMM's epilogue, the conversions after each step would
cost as much as the arithmetic. An activation here is a polynomial in one tensor and in bounded
functions of it, such as `erf`, whose last digits already differ from device to device.
"""

from __future__ import annotations

import functools
from collections import defaultdict

from polytape._base.dtypes import float32, is_half
from polytape._compiler.graph.broadcasts import Broadcasts
from polytape._compiler.graph.splice import Replacement, Splicer, Uses, record, splice
from polytape._compiler.target import Target
from polytape._tape.graph import Command, Graph
from polytape._tensor.tensor import Tensor

_BOUNDED = frozenset(("erf", "tanh", "sigmoid"))
_ARITHMETIC = frozenset(("add", "subtract", "multiply", "divide", "pow", "negative", "astype"))
_MAX_COMMANDS = 32
_MAX_OFFSET = 32  # Adding a larger constant is a way to round, as in `(x + 1536) - 1536`.


def widen_activations(graph: Graph, target: Target) -> Graph:
    if not any(command.op.name in _BOUNDED for command in graph.commands):
        return graph
    uses, broadcasts = Uses(graph), Broadcasts(graph)
    argument_of: dict[int, int] = {}
    functions: dict[int, list[Command]] = defaultdict(list)
    for command in uses.commands:
        argument = _argument(graph, broadcasts, argument_of, command)
        if argument is not None:
            argument_of[command.result] = argument
            functions[argument].append(command)

    replacements: dict[Command, Replacement] = {}
    for argument, commands in functions.items():
        *inner, last = commands
        inside = set(commands)
        is_private = all(
            sum(user in inside for user in uses.users(c.result)) == uses.count(c.result)
            for c in inner
        )
        is_activation = any(command.op.name in _BOUNDED for command in inner)
        # A cast of the result that the user wrote has to round.
        is_half_result = is_half(graph.values[last.result].dtype)
        if is_private and is_activation and is_half_result and len(commands) <= _MAX_COMMANDS:
            replacements[last] = functools.partial(_in_float32, graph, argument, commands)
    return splice(graph, replacements)


def _argument(
    graph: Graph, broadcasts: Broadcasts, argument_of: dict[int, int], command: Command
) -> int | None:
    """Return the half-precision tensor that the command is a function of, if it is of only one."""
    name = command.op.name
    if name not in _BOUNDED and name not in _ARITHMETIC:
        return None
    if _relies_on_rounding(graph, broadcasts, command):
        return None
    tensors = [value for value in command.operands if broadcasts.scalar(value) is None]
    arguments = {argument_of.get(value, value) for value in tensors}
    if len(arguments) != 1 or (name in ("divide", "pow") and command.operands[1] in tensors):
        return None
    (argument,) = arguments
    given, result = graph.values[argument], graph.values[command.result]
    is_same = given.shape == result.shape and result.dtype in (given.dtype, float32)
    return argument if is_same and is_half(given.dtype) else None


def _relies_on_rounding(graph: Graph, broadcasts: Broadcasts, command: Command) -> bool:
    """Return whether the command undoes a cast or adds a large constant, as quantization does."""
    if command.op.name == "astype":
        producer = graph.producers.get(command.operands[0])
        return producer is not None and producer.op.name == "astype"
    if command.op.name not in ("add", "subtract"):
        return False
    offsets = map(broadcasts.scalar, command.operands)
    return any(x is not None and abs(x.item()) > _MAX_OFFSET for x in offsets)


def _in_float32(graph: Graph, argument: int, commands: list[Command], splicer: Splicer) -> Tensor:
    wide = {argument: splicer[argument].astype(float32)}
    for command in commands:
        operands = [
            wide[v] if v in wide else splicer[v].astype(float32, copy=False)
            for v in command.operands
        ]
        is_cast = command.op.name == "astype"
        wide[command.result] = operands[0] if is_cast else record(command.op, *operands)
    result = commands[-1].result
    return wide[result].astype(graph.values[result].dtype, copy=False)
