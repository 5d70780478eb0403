"""Dead code elimination on the kernel IR.

before:  low = load(a, i);  high = load(a, j);  sum = high + 1;  store(b, k, low)
after:   low = load(a, i);  store(b, k, low)
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Container, Iterator, Sequence
from dataclasses import replace

from polytape._kernel import ir


def walk(statements: Sequence[ir.Statement]) -> Iterator[ir.Statement]:
    """Yield the statements, and those in their loops and branches."""
    for statement in statements:
        yield statement
        if isinstance(statement, ir.Loop | ir.Branch):
            yield from walk(statement.body)


def defined_and_used(statement: ir.Statement) -> tuple[Sequence[ir.Name], Sequence[ir.Term]]:
    """Return the names that a statement sets and the terms that it reads, apart from its body."""
    match statement:
        case ir.Let(target, _, arguments):
            return (target,), arguments
        case ir.Instruction(targets, _, arguments, _, in_place):
            return targets, (*targets, *arguments) if in_place else arguments
        case ir.Assign(target, value):
            return (target,), (value,)
        case ir.Load(targets, _, index):
            return targets, (index,)
        case ir.Store(values, _, index):
            return (), (*values, index)
        case ir.Loop(counter, count):
            return (counter,), (count,)
        case ir.Branch(condition):
            return (), (condition,)
    return (), ()


def without_dead_code(
    statements: Sequence[ir.Statement], optional_loads: Container[ir.Load]
) -> list[ir.Statement]:
    """Drop the definitions, variables and optional loads that nothing depends on.

    Other loads stay, so that a kernel still uses every operand that it binds.
    """

    def is_required(statement: ir.Statement) -> bool:
        if isinstance(statement, ir.Load):
            return statement not in optional_loads
        return not isinstance(statement, ir.Let | ir.Assign)

    sources, pending = defaultdict[ir.Term, list[ir.Term]](list), list[ir.Term]()
    for statement in walk(statements):
        defined, used = defined_and_used(statement)
        if is_required(statement):
            pending += used
        else:
            for name in defined:
                sources[name] += used
    live = set[ir.Term]()
    while pending:
        term = pending.pop()
        live.add(term)
        pending += sources.pop(term, ())

    def swept(block: Sequence[ir.Statement]) -> list[ir.Statement]:
        return [
            replace(x, body=swept(x.body)) if isinstance(x, ir.Loop | ir.Branch) else x
            for x in block
            if is_required(x) or not live.isdisjoint(defined_and_used(x)[0])
        ]

    return swept(statements)
