"""Check lowering: drops the checks that cannot fail, and makes the rest set an error word.

check_range(%0, low=0, high=9)    ->    %1 = (%0 < 0) | (%0 > 9)
                                        word <- set_error_word(word, %1, base)
"""

from __future__ import annotations

from collections.abc import Hashable
from typing import NamedTuple

from polytape._base.dtypes import Spec, int32
from polytape._base.errors import PolytapeError
from polytape._base.op import Elementwise, IndexMap
from polytape._compiler.graph.decompose import Rewriter
from polytape._compiler.graph.value_ranges import value_bounds
from polytape._tape.graph import Command, Graph, prune
from polytape._tape.origin import Origin
from polytape._tensor import context
from polytape._tensor.checks import ERRORS, Check, condition_of
from polytape._tensor.recorder import value_of
from polytape._tensor.tensor import Tensor, call

WORD = Spec((), int32)
ADDED_ARGUMENTS = 2  # The base, then the error word.


class Site(NamedTuple):
    """The error to raise if a check fails."""

    error: type[PolytapeError]
    message: str
    origin: Origin | None


def lower_checks(graph: Graph, state: int) -> tuple[Graph, tuple[Site, ...]]:
    """Return the graph without checks, and a site for each check that can fail.

    If there are any, the graph gets two more arguments before its `state`: a base and an error
    word. While the word is 0, the first check to fail sets it to the base plus its site's number,
    counted from 1. The base is an input so that kernels do not depend on it.
    """
    if not any(isinstance(command.op, Check) for command in graph.commands):
        return graph, ()
    checks = _unproved(graph)
    rewriter = Rewriter()
    builder = rewriter.builder
    builder.values, builder.constants = list(graph.values), dict(graph.constants)
    inputs, updates, failures = list(graph.inputs), dict(graph.updates), list[Tensor]()
    with context.setting(context.recording, rewriter), context.no_grad_or_autocast():
        for command in graph.commands:
            if not isinstance(command.op, Check):
                builder.commands.append(command)
            elif command in checks:
                builder.origin = command.origin
                operands = map(rewriter.tensor, command.operands)
                failed = command.op.failed(*operands, **condition_of(command.attrs))
                # A single check needs no reduction, since all threads would store the same number.
                failures.append(failed if len(checks) == 1 else failed.any())
                if len(failures) == len(checks):
                    base, word = builder.value(WORD), builder.value(WORD)
                    inputs[len(inputs) - state : len(inputs) - state] = base, word
                    given = rewriter.tensor(word), _first_failure(failures), rewriter.tensor(base)
                    updates[word] = value_of(call("set_error_word", *given))
    sites = (Site(ERRORS[c.attrs["error"]], c.attrs["message"], c.origin) for c in checks)
    lowered = builder.finish(inputs, graph.outputs, updates)
    return prune(lowered), tuple(sites)


def _unproved(graph: Graph) -> dict[Command, None]:
    """Return the checks that can fail, in order and without duplicates."""
    bounds, found = value_bounds(graph), dict[Hashable, Command]()
    numbers = _value_numbers(graph)
    for command in graph.commands:
        if isinstance(command.op, Check):
            attrs, specs = condition_of(command.attrs), [graph.values[v] for v in command.operands]
            if not command.op.is_proved(specs, [bounds[v] for v in command.operands], attrs):
                operands = tuple(numbers[v] for v in command.operands)
                found.setdefault((command.op, operands, repr(attrs)), command)
    return dict.fromkeys(found.values())


def _value_numbers(graph: Graph) -> list[int]:
    """Number the values so that common subexpressions, such as a KV cache position, are equal."""
    numbers, first = list(range(len(graph.values))), dict[Hashable, int]()
    for command in graph.commands:
        op = command.op
        if isinstance(op.lowering, Elementwise | IndexMap) and not (op.effects or op.is_inline):
            key = op, tuple(numbers[v] for v in command.operands), repr(command.attrs)
            numbers[command.result] = first.setdefault(key, command.result)
    return numbers


def _first_failure(failures: list[Tensor]) -> Tensor:
    """Return the number of the first failure, counted from 1, or 0 if there is none."""
    number = failures[0].astype(int32)
    for later, failed in enumerate(failures[1:], 2):
        number = call("where", failed & (number == 0), later, number)
    return number
