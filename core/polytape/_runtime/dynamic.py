"""Runs a graph that has dimensions: finds their sizes, and a runner for those."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from polytape._base.dtypes import Spec
from polytape._base.lru import Lru
from polytape._base.symbolic.sizes import evaluate
from polytape._compiler.launch.plan import Plan
from polytape._runtime.plans import MAX_SIZES, Plans, Settings
from polytape._runtime.runner import Runner
from polytape._runtime.storage import Storage
from polytape._tape.dimensions import Dimensions, SizeMismatch, Sizes, is_guard, is_read
from polytape._tape.graph import Graph
from polytape._tape.stages import split_into_stages
from polytape._tensor.dispatch import Operand
from polytape._tensor.tensor import Tensor


def is_dynamic(graph: Graph) -> bool:
    return bool(graph.variables) or any(is_read(c) or is_guard(c) for c in graph.commands)


class Resolved(NamedTuple):
    """A call whose sizes are all known. Nothing has been written yet."""

    runner: Runner
    sizes: Sizes
    outputs: Sequence[Spec]
    carried: Sequence[Tensor] = ()  # What the earlier stages have computed for the last.

    def run(
        self, arguments: Sequence[Operand], state: Sequence[Tensor], *, cache_state: bool = True
    ) -> list[Storage]:
        arguments = [*arguments, *self.carried] if self.carried else arguments
        return self.runner.run(arguments, state, cache_state=cache_state)


class DynamicRunner:
    """Resolves the calls of one graph. `names` describe its first arguments in errors.

    Attributes:
        stages: The graph's stages, each with its plans.
        last_sizes: Those of the most recent call, or before any call the examples.
    """

    def __init__(self, graph: Graph, settings: Settings, names: Sequence[str]) -> None:
        self.context, self.dimensions = settings.context, Dimensions(graph, names)
        self.stages = [
            (stage, Plans(stage.graph, settings, self.dimensions.guards))
            for stage in split_into_stages(graph, settings.state)
        ]
        self.last_sizes = {variable.name: variable.example for variable in graph.variables}
        self._count = len(names)
        self._bound: Lru[object, tuple[Sizes, Sequence[Spec] | None]] = Lru(MAX_SIZES)

    @property
    def reads_sizes(self) -> bool:
        return len(self.stages) > 1

    def resolve(
        self,
        arguments: Sequence[Operand],
        state: Sequence[Tensor] = (),
        known: Mapping[str, int] = {},
    ) -> Resolved:
        """Run any stages that find sizes, and compile if need be. Or else raise SizeMismatch."""
        shapes = tuple([x.shape for x in arguments[: self._count]])
        key = (shapes, *known.values())
        with self.context.lock:
            if (bound := self._bound.get(key)) is None:
                sizes = self.dimensions.bind(shapes, known)
                self.dimensions.check_commands(sizes)
                specs = None if self.reads_sizes else _outputs(self.stages[0][0].graph, sizes)
                bound = self._bound.put(key, (sizes, specs))
            sizes, outputs = bound
            carried: Sequence[Tensor] = ()
            if outputs is None:
                sizes = dict(sizes)
                carried = self._read_sizes(arguments, state, sizes)
                outputs = _outputs(self.stages[-1][0].graph, sizes)
            self.last_sizes = sizes
            return Resolved(self.stages[-1][1].runner(sizes), sizes, outputs, carried)

    def _read_sizes(
        self, arguments: Sequence[Operand], state: Sequence[Tensor], sizes: Sizes
    ) -> list[Tensor]:
        """Add the sizes that depend on data, and return what the last stage takes."""
        values: dict[int, Tensor] = {}
        numbers = []
        for stage, plans in self.stages[:-1]:
            assert stage.read is not None
            given = [*arguments, *map(values.__getitem__, stage.takes)]
            found = plans.runner(sizes).run(given, state, cache_state=False)
            scalar, *others = map(Tensor, _outputs(stage.graph, sizes), found)
            values.update(zip(stage.gives, others, strict=True))
            numbers.append(self.context.read(scalar).item())
            try:
                self.dimensions.read(stage.read, numbers[-1], sizes)
                self.dimensions.check_commands(sizes)
            except SizeMismatch as error:
                error.read = numbers
                raise
        return [values[value] for value in self.stages[-1][0].takes]


def _outputs(graph: Graph, sizes: Sizes) -> list[Spec]:
    known: dict[Any, Any] = {}
    specs = map(graph.values.__getitem__, graph.outputs)
    return [Spec(tuple([evaluate(n, sizes, known) for n in x.shape]), x.dtype) for x in specs]


def plans_of(runner: Runner | DynamicRunner) -> list[Plan]:
    """Return the static plan of each stage, at the most recent sizes. This may compile them."""
    if isinstance(runner, Runner):
        return [runner.plan]
    return [plans.describe(runner.last_sizes) for _, plans in runner.stages]
