"""Checks that a tape is consistent, without allocating its tensors."""

from __future__ import annotations

from collections.abc import Iterable

from polytape._base.dtypes import Spec
from polytape._base.errors import TapeError
from polytape._base.symbolic.bounds import identical
from polytape._base.symbolic.guards import Guards
from polytape._base.tree import Tree, flatten, portable, unflatten
from polytape._tape.contents import Contents
from polytape._tape.dimensions import all_commands, check_definitions
from polytape._tape.graph import Graph
from polytape._tape.origin import MAX_TEXT, is_valid


def verify(tape: Contents) -> None:
    """Raise TapeError unless the graph is valid and the names and the state match it."""
    graph = tape.graph
    with Guards().active():
        verify_graph(graph)
    if not all(is_valid(origin) for origin in {c.origin for c in all_commands(graph)} if origin):
        raise TapeError(
            f"an origin names a directory, or is not printable text of up to {MAX_TEXT} characters"
        )
    if len(tape.arguments) + len(tape.state) != len(graph.inputs):
        raise TapeError(
            "the number of arguments and state tensors differs from the number of inputs"
        )
    if len({state.name for state in tape.state}) != len(tape.state):
        raise TapeError("two state tensors have the same name")
    for state, value in zip(tape.state, graph.inputs[len(tape.arguments) :], strict=True):
        if Spec(state.data.shape, state.data.dtype) != graph.values[value]:
            raise TapeError(f"the data of the state {state.name!r} is not {graph.values[value]}")
    check_definitions(graph, len(tape.arguments))
    _verify_result(portable(tape.result_tree), len(graph.outputs))


def _verify_result(result: Tree, outputs: int) -> None:
    marks, found = [object() for _ in range(outputs)], list[object]()
    try:
        flatten(unflatten(result, iter(marks)), lambda x: type(x) is object, found)
    except (ValueError, TypeError, StopIteration, RuntimeError):
        raise TapeError("the structure of the result does not match the outputs") from None
    if found != marks:
        raise TapeError("the structure of the result leaves outputs out")


def verify_graph(graph: Graph) -> None:
    """Raise TapeError unless the graph is in SSA form and its types match shape inference."""
    defined: set[int] = set()

    def define(values: Iterable[int], where: str) -> None:
        for value in values:
            if value in defined or not 0 <= value < len(graph.values):
                raise TapeError(f"{where}: %{value} is defined twice or is not in the table")
            defined.add(value)

    def specs(values: Iterable[int], where: str) -> list[Spec]:
        for value in values:
            if value not in defined:
                raise TapeError(f"{where}: %{value} is used before it is defined")
        return [graph.values[value] for value in values]

    define(graph.inputs, "inputs")
    define(graph.constants, "constants")
    for position, command in enumerate(graph.commands):
        where = f"command {position} ({command.op.name})"
        operands = specs(command.operands, where)
        define(command.results, where)
        for region in command.regions:
            verify_graph(region.graph)
        try:
            expected = command.op.infer(operands, command.attrs)
        except Exception as error:  # A damaged file can give shape inference any attributes.
            raise TapeError(f"{where}: {error!s:.500}") from None
        # Equal sizes can have different expressions. `check_commands` compares them for each call.
        if specs(command.results, where) != expected:
            raise TapeError(f"{where}: the result should be {', '.join(map(str, expected))}")
    specs(graph.results, "outputs")
    inputs = set(graph.inputs)
    for target, value in graph.updates.items():
        if target not in inputs or not _are_identical(graph.values[target], graph.values[value]):
            raise TapeError(f"updates: %{target} is not an input of the type of %{value}")


def _are_identical(a: Spec, b: Spec) -> bool:
    return a.dtype == b.dtype and identical(a.shape, b.shape)
