"""The dimensions of a graph: finds their sizes from its arguments, and checks them."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any, TypeVar

from polytape._base.dtypes import Shape
from polytape._base.errors import PolytapeError, ShapeError, TapeError
from polytape._base.op import Table
from polytape._base.registry import registry
from polytape._base.symbolic import polynomials as poly
from polytape._base.symbolic.guards import RELATIONS, Guard, Guards, RecordingGuards
from polytape._base.symbolic.polynomials import Variable
from polytape._base.symbolic.sizes import (
    Size,
    evaluate,
    is_static,
    map_sizes,
    require,
    size_of,
    substitute,
    terms_of,
    variables_in,
)
from polytape._tape.graph import Command, Graph
from polytape._tape.interpreter import table_of

T = TypeVar("T")
Sizes = dict[str, int]  # By the names of the dimensions.


class SizeMismatch(ShapeError):
    """A graph does not hold for these sizes, although another recording of its function may.

    Attributes:
        read: The sizes that the run has read from data, up to the one at fault.
    """

    read: Sequence[int] = ()


def is_guard(command: Command) -> bool:
    return command.op.name == "size_guard"


def is_read(command: Command) -> bool:
    return command.op.name == "read_size"


def variable_of(size: Any) -> Variable | None:
    """Return the dimension that a size is, or None if it is static or derived."""
    found = poly.variables(size.terms) if type(size) is Size else ()
    return found[0] if len(found) == 1 and poly.dimension(found[0]) == size.terms else None


def specialize(graph: Graph, sizes: Mapping[str, int]) -> Graph:
    """Return the graph for these sizes. Its tables become constants if they are then static."""
    graph = substitute(graph, sizes)
    tables = {
        command: table_of(graph, command)
        for command in graph.commands
        if isinstance(command.op.lowering, Table) and is_static(command.attrs)
    }
    if not tables:
        return graph
    constants = {**graph.constants, **{command.result: x for command, x in tables.items()}}
    commands = tuple(command for command in graph.commands if command not in tables)
    return replace(graph, commands=commands, constants=constants)


def finished(nested: T, guards: RecordingGuards) -> T:
    """Apply what a recording has learned to its sizes, which then no longer belong to it."""
    return map_sizes(nested, lambda size: size_of(guards.finished(size.terms)))


def with_guards(graph: Graph, guards: RecordingGuards) -> Graph:
    """Return the finished graph, with a command for each of the recording's guards."""
    commands = [
        Command(
            registry["size_guard"], (), {"difference": size_of(p), "relation": relation}, (), origin
        )
        for (p, relation), origin in guards.strongest().items()
    ]
    return finished(replace(graph, commands=(*commands, *graph.commands)), guards)


def all_commands(graph: Graph) -> Iterable[Command]:
    """Yield the commands, with those of their regions."""
    for command in graph.commands:
        yield command
        for region in command.regions:
            yield from all_commands(region.graph)


def check_definitions(graph: Graph, arguments: int) -> None:
    """Raise TapeError unless each dimension comes from an argument, or is read before its use."""
    names = [variable.name for variable in graph.variables]
    if len(set(names)) < len(names):
        raise TapeError("two dimensions have the same name")
    axes = (size for value in graph.inputs[:arguments] for size in graph.values[value].shape)
    known = set(map(variable_of, axes))

    def check(nested: Any, where: str) -> None:
        for variable in variables_in(nested):
            if variable not in known:
                raise TapeError(f"{where}: the dimension {variable.name!r} has no source")

    check([graph.values[value] for value in graph.inputs], "inputs")
    for position, command in enumerate(graph.commands):
        if is_read(command):
            known.add(variable_of(command.attrs["size"]))
        if not is_guard(command):
            check(command.attrs, f"command {position} ({command.op.name})")
    check(graph, "the tape")
    nested = (
        x for command in graph.commands for r in command.regions for x in all_commands(r.graph)
    )
    if any(is_guard(command) or is_read(command) for command in nested):
        raise TapeError("a region cannot guard or read a size")


class Dimensions:
    """Decides for which sizes a graph holds. `names` describe its first inputs in errors.

    The sizes may be those of another recording, if the graph is inlined into it.
    """

    def __init__(self, graph: Graph, names: Sequence[str]) -> None:
        self._graph = graph
        self._axes = [
            (position, axis, size, variable_of(size), f"axis {axis} of {name!r}")
            for position, (name, value) in enumerate(zip(names, graph.inputs, strict=False))
            for axis, size in enumerate(graph.values[value].shape)
        ]
        self._axes.sort(key=lambda entry: entry[3] is None)  # Definitions come first.
        self._guards = {
            Guard(terms_of(c.attrs["difference"]), c.attrs["relation"]): c.origin
            for c in filter(is_guard, graph.commands)
        }
        self._of_rules: list[Guard] | None = None

    @property
    def guards(self) -> list[Guard]:
        return list(self._guards)

    def bind(self, shapes: Sequence[Shape], known: Mapping[str, int] = {}) -> Sizes:
        """Return the sizes that shapes of the right ranks give, or raise SizeMismatch."""
        sizes, sources = dict(known), dict[str, str]()
        for position, axis, expected, variable, where in self._axes:
            self._unify(expected, variable, shapes[position][axis], sizes, sources, where)
        self._check_guards(sizes)
        return sizes

    def read(self, command: Command, found: int, sizes: Sizes) -> None:
        """Add the size that a `read_size` command has found, or raise SizeMismatch."""
        expected, where = command.attrs["size"], f"the size that is read at {command.origin}"
        self._unify(expected, variable_of(expected), found, sizes, {}, where)
        self._check_guards(sizes)

    def _unify(
        self,
        expected: int,
        variable: Variable | None,
        found: int,
        sizes: Sizes,
        sources: dict[str, str],
        where: str,
    ) -> None:
        if variable is None:
            if (value := _value(expected, sizes)) != found:
                wanted = value if is_static(expected) else f"{_text(expected)} = {value}"
                raise SizeMismatch(f"{where} must be {wanted}, and is {found}")
        elif variable.name not in sizes:
            check_bounds(variable, found, where)
            sizes[variable.name], sources[variable.name] = found, f" in {where}"
        elif sizes[variable.name] != found:
            raise SizeMismatch(
                f"the dimension {variable.name!r} is {sizes[variable.name]}"
                f"{sources.get(variable.name, '')}, and {found} in {where}"
            )

    def _check_guards(self, sizes: Sizes) -> None:
        for guard, origin in self._guards.items():
            names = [variable.name for variable in poly.variables(guard.difference)]
            if all(name in sizes for name in names):
                difference = _value(size_of(guard.difference), sizes)
                if not RELATIONS[guard.relation](difference):
                    needs = f"{origin or 'the tape'} was recorded for {guard}"
                    raise SizeMismatch(f"{_listed(names, sizes)}, and {needs}")

    def check_commands(self, sizes: Sizes) -> None:
        """Raise SizeMismatch if shape inference refuses a command whose sizes are all known."""
        known: dict[Any, Any] = {}
        if all(
            guard.holds(sizes, known)
            for guard in self.of_rules
            if all(variable.name in sizes for variable in poly.variables(guard.difference))
        ):
            return
        # A rule may only have taken another path, as it does for an empty tensor.
        for command, operands, results in _typed(substitute(self._graph, sizes)):
            if is_static((operands, command.attrs)):
                try:
                    if command.op.infer(operands, command.attrs) != results:
                        raise ShapeError(f"{command.op.name} gives another shape than recorded")
                except PolytapeError as error:
                    place = f" at {command.origin}" if command.origin else ""
                    raise SizeMismatch(
                        f"{_listed(sizes, sizes)}, which fails{place}: {error}"
                    ) from None

    @property
    def of_rules(self) -> list[Guard]:
        """The guards under which shape inference accepts every command."""
        if self._of_rules is None:
            self._of_rules = guards_of_rules(self._graph)
        return self._of_rules


def guards_of_rules(graph: Graph) -> list[Guard]:
    with Guards().active() as guards:
        seen = set()
        for command, operands, results in _typed(graph):
            key = command.op, tuple(operands), tuple(results), repr(command.attrs)
            if key not in seen and not is_static((operands, results, command.attrs)):
                require(command.op.infer(operands, command.attrs) == results)
            seen.add(key)
    return list(guards.strongest())


def _typed(graph: Graph) -> Iterable[tuple[Command, list[Any], list[Any]]]:
    for command in graph.commands:
        operands, results = (
            [graph.values[v] for v in x] for x in (command.operands, command.results)
        )
        yield command, operands, results
        for region in command.regions:
            yield from _typed(region.graph)


def check_bounds(variable: Variable, size: int, where: str) -> None:
    if variable.admits(size):
        return
    name, low, high, _, step, offset, _ = variable
    wanted = f"at least {low}" if high is None else f"from {low} to {high}"
    if size >= low and (high is None or size <= high):
        wanted = f"{f'{offset} more than ' if offset else ''}a multiple of {step}"
    raise SizeMismatch(f"the dimension {name!r} must be {wanted}, and {where} is {size}")


def _value(size: int, sizes: Sizes) -> int:
    is_plain = all(type(x) is int for x in sizes.values())
    return evaluate(size, sizes, {}) if is_plain else substitute(size, sizes)


def _text(size: int) -> str:
    return poly.text(terms_of(size))


def _listed(names: Iterable[str], sizes: Sizes) -> str:
    return " and ".join(f"the dimension {name!r} is {sizes[name]}" for name in names)
