"""Prints a tape or a graph as text."""

from __future__ import annotations

import textwrap
from collections.abc import Iterable, Sequence

import numpy as np

from polytape._base.symbolic.guards import Guard
from polytape._base.symbolic.polynomials import Variable, quoted
from polytape._base.symbolic.sizes import terms_of
from polytape._tape.contents import Contents
from polytape._tape.dimensions import is_guard
from polytape._tape.graph import Graph, Region


def listing(tape: Contents) -> str:
    """Return one line for each argument, state tensor, constant, command and update."""
    sources = [f"argument {name!r}" for name in tape.arguments]
    for state in tape.state:
        sources.append(f"{'shared state' if state.shared else 'state'} {state.name!r}")
    return "\n".join([*map(_declaration, tape.graph.variables), graph_listing(tape.graph, sources)])


def _declaration(variable: Variable) -> str:
    name, low, high, _, step, offset, _ = variable
    limits = [f"min={low}"] if low else []
    if high is not None:
        limits.append(f"max={high}")
    if step > 1:
        limits.append(f"multiple_of={step}" + (f", plus {offset}" if offset else ""))
    return f"dimension {quoted(name)}" + (f" ({', '.join(limits)})" if limits else "")


def graph_listing(graph: Graph, sources: Sequence[str] = ()) -> str:
    """Return the listing of a graph. `sources` describe its inputs."""

    def typed(values: Iterable[int]) -> str:
        return ", ".join(f"%{value}: {graph.values[value]}" for value in values)

    sources = sources or [f"input {i}" for i in range(len(graph.inputs))]
    source_of = dict(zip(graph.inputs, sources, strict=True))
    lines = [f"{typed([value])} = {source}" for value, source in source_of.items()]
    for value, array in graph.constants.items():
        shown = f" {array.ravel()[0]!s}" if array.size == 1 else ""
        lines.append(f"{typed([value])} = constant{shown}")
    origin = None
    for command in graph.commands:
        arguments = [f"%{value}" for value in command.operands]
        arguments += [
            f"{name}={value if isinstance(value, np.dtype) else repr(value)}"
            for name, value in command.attrs.items()
            if type(value) is not Region
        ]
        if is_guard(command):
            arguments = [
                str(Guard(terms_of(command.attrs["difference"]), command.attrs["relation"]))
            ]
        results = f"{typed(command.results)} = " if command.results else ""
        lines.append(f"{results}{command.op.name}({', '.join(arguments)})")
        if command.origin != origin:
            origin = command.origin
            lines[-1] += f"  # {origin or 'no origin'}"
        for name, value in command.attrs.items():
            if type(value) is Region:
                lines += [f"  {name}:", textwrap.indent(graph_listing(value.graph), "    ")]
    lines += [f"{source_of[target]} <- %{value}" for target, value in graph.updates.items()]
    lines.append(" ".join(["return", *(f"%{value}" for value in graph.outputs)]))
    return "\n".join(lines)
