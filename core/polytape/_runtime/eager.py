"""Compiles eager ops. One that has needed kernels for several shapes gets dynamic sizes.

sum(float32[3, 10]); ...; sum(float32[11, 10])    ->    sum(float32[n, 10]) from then on
"""

from __future__ import annotations

import itertools
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from polytape._base.dtypes import Spec
from polytape._base.errors import PolytapeError
from polytape._base.lru import Lru
from polytape._base.op import Attrs
from polytape._base.symbolic.guards import RecordingGuards
from polytape._base.symbolic.history import SizeHistory
from polytape._base.symbolic.polynomials import Variable
from polytape._base.symbolic.sizes import size_of, substitute
from polytape._runtime.plans import Plans, Settings, compile_static
from polytape._runtime.runner import Runner
from polytape._tape.dimensions import Dimensions, SizeMismatch, finished, with_guards
from polytape._tape.graph import Graph, single

# The attributes in which the built-in ops take dynamic sizes.
_SIZE_ATTRIBUTES = ("shape", "size", "starts", "high")
_STATIC_COMPILATIONS = 4  # Of one op, that have needed new kernels.
# A multiple of 8 from this on that keeps coming back is a model's width, which is worth knowing.
_MIN_WIDTH, _WIDTH_SIGHTINGS, _MAX_WIDTHS = 64, 3, 12
_MAX_GRAPHS = 64


class _Dynamic(NamedTuple):
    """A dynamic graph, and the dimensions of one whose first input has all of the call's sizes."""

    graph: Graph
    dimensions: Dimensions
    plans: Plans


class _Family:
    """The calls of an op that differ only in their sizes."""

    def __init__(self, sizes: Sequence[int]) -> None:
        self.compilations, self.history = 0, SizeHistory(sizes)
        self.sightings: Counter[int] = Counter()
        self.widths: set[int] = set()
        self.graphs: Lru[object, list[_Dynamic]] = Lru(_MAX_GRAPHS)

    def pattern(self, sizes: Sequence[int]) -> tuple[int | str, ...]:
        """Return the name of a dimension for each size that is to be dynamic, or else the size."""
        self.history.add(sizes)
        for size in set(sizes):
            if size >= _MIN_WIDTH and size % 8 == 0 and len(self.widths) < _MAX_WIDTHS:
                self.sightings[size] += 1
                if self.sightings[size] >= _WIDTH_SIGHTINGS:
                    self.widths.add(size)
        return tuple(
            size if leader is None or size < 2 or size in self.widths else f"n{leader}"
            for size, leader in zip(sizes, self.history.leaders, strict=True)
        )


class EagerCompiler:
    """Returns runners for graphs of one command."""

    def __init__(self, capacity: int) -> None:
        self._families: Lru[object, _Family] = Lru(capacity)

    def clear(self) -> None:
        self._families.clear()

    def runner(self, graph: Graph, settings: Settings) -> tuple[Runner, bool]:
        """Return a runner, and whether its kernels are dynamic."""
        compiler, (command,) = settings.context.compiler, graph.commands
        assert compiler is not None
        specs = [graph.values[value] for value in graph.inputs]
        sizes = [*(size for spec in specs for size in spec.shape), *_sizes_in(command.attrs)]
        blank = _with_sizes(specs, command.attrs, itertools.repeat(0))
        key = command.op, command.origin, repr(blank)
        family = self._families.get(key) or self._families.put(key, _Family(sizes))
        pattern = family.pattern(sizes)
        if family.compilations >= _STATIC_COMPILATIONS and any(type(x) is str for x in pattern):
            known = family.graphs.get(pattern) or family.graphs.put(pattern, [])
            runner = _first_runner(known, graph, sizes)
            if runner is None and (new := _generalize(graph, pattern, sizes, settings)):
                known[:] = [new, *known][:_MAX_GRAPHS]
                runner = _first_runner([new], graph, sizes)
            if runner is not None:
                return runner, True
        before = compiler.loader.counts["compiled"]
        runner = compile_static(graph, settings)
        family.compilations += compiler.loader.counts["compiled"] > before
        return runner, False


def _first_runner(known: list[_Dynamic], static: Graph, sizes: Sequence[int]) -> Runner | None:
    for graph, dimensions, plans in known:
        try:
            bound = dimensions.bind([tuple(sizes)])
        except SizeMismatch:
            continue
        if substitute(graph.values, bound) == static.values:
            return plans.uncached_runner(bound)
    return None


def _generalize(
    static: Graph, pattern: Sequence[int | str], sizes: Sequence[int], settings: Settings
) -> _Dynamic | None:
    (command,), guards = static.commands, RecordingGuards(lambda: None)
    named = {x: size for x, size in zip(pattern, sizes, strict=True) if isinstance(x, str)}
    symbols = {x: size_of(guards.declare(Variable(x, 2, None, size))) for x, size in named.items()}
    given = [symbols.get(x, x) for x in pattern]  # type: ignore[arg-type]
    specs, attrs = _with_sizes(
        [static.values[v] for v in static.inputs], command.attrs, iter(given)
    )
    try:
        with guards.active():
            graph = single(command.op, specs, attrs, None, command.origin)
    except (PolytapeError, TypeError):  # The op takes only plain integers there.
        return None
    all_sizes = Graph((Spec(tuple(given), static.values[0].dtype),), (), (0,), ())
    dimensions = Dimensions(with_guards(all_sizes, guards), ["sizes"])
    graph = finished(graph, guards)
    return _Dynamic(graph, dimensions, Plans(graph, settings, dimensions.guards))


def _size_attributes(attrs: Attrs) -> Iterator[tuple[str, Any]]:
    for name in _SIZE_ATTRIBUTES:
        value = attrs.get(name)
        if type(value) is int or (type(value) is tuple and all(type(x) is int for x in value)):
            yield name, value


def _sizes_in(attrs: Attrs) -> Iterator[int]:
    for _, value in _size_attributes(attrs):
        yield from value if type(value) is tuple else [value]


def _with_sizes(
    specs: Sequence[Spec], attrs: Attrs, sizes: Iterator[Any]
) -> tuple[list[Spec], Attrs]:
    def replaced(value: Any) -> Any:
        return tuple(itertools.islice(sizes, len(value))) if type(value) is tuple else next(sizes)

    specs = [Spec(replaced(spec.shape), spec.dtype) for spec in specs]
    return specs, {**attrs, **{name: replaced(x) for name, x in _size_attributes(attrs)}}
