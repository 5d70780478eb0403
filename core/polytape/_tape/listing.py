"""A tape as text."""

from __future__ import annotations

from collections.abc import Iterable

import numpy as np

from polytape._tape.contents import Contents


def listing(tape: Contents) -> str:
    """One line for each argument, state tensor, constant, command and update, with origins."""
    graph = tape.graph

    def typed(values: Iterable[int]) -> str:
        return ", ".join(f"%{value}: {graph.values[value]}" for value in values)

    sources = [f"argument {name!r}" for name in tape.arguments]
    sources += [f"{'shared ' * state.shared}state {state.name!r}" for state in tape.state]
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
        ]
        results = f"{typed(command.results)} = " if command.results else ""
        lines.append(f"{results}{command.op.name}({', '.join(arguments)})")
        if command.origin != origin:
            origin = command.origin
            lines[-1] += f"  # {origin or 'no origin'}"
    lines += [f"{source_of[target]} <- %{value}" for target, value in graph.updates.items()]
    lines.append(" ".join(["return", *(f"%{value}" for value in graph.outputs)]))
    return "\n".join(lines)
