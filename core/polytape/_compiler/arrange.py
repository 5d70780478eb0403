"""Stores a large factor of halves in plain order, where views leave it with no plain strides.

A library that multiplies on tensor cores could not read it. Stored here, it is written by the
kernel that makes it, and once for all the products that need it.
"""

from __future__ import annotations

from dataclasses import replace

from polytape._base.dtypes import is_half
from polytape._base.op import Contraction
from polytape._base.registry import registry
from polytape._device import Limits
from polytape._kernel.index import Index, Symbol, flatten
from polytape._tape.graph import Command, Graph
from polytape._templates.fused import leaves

_LARGE = 1 << 30  # Multiplications.


def arrange(graph: Graph, limits: Limits) -> Graph:
    tangled: set[int | None] = set()
    for command in graph.commands if limits.tensor_cores else ():
        if isinstance(command.op.lowering, Contraction):
            terms, result = (
                graph.values[command.operands[0]].shape[-1],
                graph.values[command.result],
            )
            if is_half(result.dtype) and result.size * terms >= _LARGE:
                tangled.update(_first_tangled(graph, value) for value in command.operands)
    if tangled <= {None}:
        return graph
    values, commands, new = list(graph.values), list[Command](), dict[int, int]()

    def add(name: str, operand: int, like: int, origin: Command, **attrs: object) -> int:
        values.append(values[like])
        changes = {"operands": (operand,), "attrs": attrs, "results": (len(values) - 1,)}
        commands.append(replace(origin, op=registry[name], **changes))  # type: ignore[arg-type]
        return len(values) - 1

    for command in graph.commands:
        commands.append(replace(command, operands=tuple(new.get(v, v) for v in command.operands)))
        if command.results and (value := command.result) in tangled:
            stored = new[value] = add("laid_out", value, value, command)
            # Later readers of what it is a view of get a view of it, so that one copy lasts.
            while (view := graph.producers.get(value)) and _moves_axes(view):
                (value,) = view.operands
                if view.op.name == "reshape":
                    stored = add("reshape", stored, value, view, shape=values[value].shape)
                else:
                    back = tuple(map(view.attrs["axes"].index, range(len(view.attrs["axes"]))))
                    stored = add("permute_dims", stored, value, view, axes=back)
            if view is not None and view.op.has_kernels:
                new[value] = stored
    return replace(graph, values=tuple(values), commands=tuple(commands))


def _moves_axes(command: Command) -> bool:
    return command.op.name in ("reshape", "permute_dims")


def _first_tangled(graph: Graph, value: int) -> int | None:
    """The earliest of the views behind a value that joins axes which lie apart in memory."""
    found = None
    while (view := graph.producers.get(value)) and _moves_axes(view):
        shape = graph.values[value].shape
        position = flatten([Index.symbol(axis, size) for axis, size in enumerate(shape)], shape)
        for _, flat in leaves(graph, [(value, position)], _moves_axes):
            found = found if all(isinstance(atom, Symbol) for atom in flat.terms) else value
        (value,) = view.operands
    # The windows of a convolution are many times its input, and are never worth storing.
    return None if view and view.op.name == "slide" else found
