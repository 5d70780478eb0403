"""Records the body of a loop or a branch as a graph of its own.

What the body takes from outside becomes an input. What it writes there, and whether each of its
checks has failed, become outputs, which the caller assigns afterwards.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from polytape._base.dtypes import Spec, bool_, int32, kind
from polytape._base.errors import GradientError, RecordingError
from polytape._base.op import Attrs, Op
from polytape._base.registry import registry
from polytape._tape.graph import MAX_NESTING, Graph, Region, extract, needed
from polytape._tape.origin import Origin
from polytape._tensor import autograd, lost_writes
from polytape._tensor.checks import ERRORS, Check, condition_of
from polytape._tensor.context import Data, grad_enabled, no_grad_or_autocast, recording
from polytape._tensor.dispatch import apply, as_tensor
from polytape._tensor.recorder import Link, Recorded, Recorder, current_recorder, value_of
from polytape._tensor.tensor import Tensor, call


def in_region() -> bool:
    return isinstance(recording.get(), RegionRecorder)


class RegionRecorder(Recorder):
    """Records a region inside the recording in progress, if there is one.

    A region is differentiated later, by replaying its commands. So wherever autograd would not pass
    a gradient, as after `detach()`, it records a `stop_gradient`.

    Args:
        name: The function that the region belongs to, for errors.
        keeps_checks: False for a region that repeats work whose checks are made elsewhere.
    """

    def __init__(self, name: str, *, keeps_checks: bool = True) -> None:
        super().__init__()
        self.name, self.parent = name, current_recorder()
        self.depth: int = 1 + getattr(self.parent, "depth", 0)
        if self.depth > MAX_NESTING:
            raise RecordingError(f"{name}: loops and branches nest at most {MAX_NESTING} deep")
        if (parent := self.parent) is not None:
            self.engine, self.observer, self.floats = parent.engine, parent.observer, parent.floats
            self._given_origin = parent._given_origin
        self.is_first_order = False  # Whether an output comes from a gradient without a history.
        self._keeps_checks, self._tracks = keeps_checks and parent is not None, grad_enabled.get()
        self._flags: list[tuple[Tensor, Attrs, Origin | None]] = []
        self._active: set[int] = set()  # The values that a gradient could reach an input from.
        self._leaves: dict[int, Tensor] = {}
        # The inputs that the outputs' gradients reach, and those reached only in some branches.
        self.reached, self.optional = set[int](), set[int]()

    def run(self, function: Callable[[list[Tensor]], Sequence[Any]], specs: Sequence[Spec]) -> None:
        """Record a function from tensors of these types to tensors or arrays."""
        try:
            with self.resumed():
                arguments = [self._argument(spec) for spec in specs]
                self.arguments = list(map(value_of, arguments))
                results = [as_tensor(x).traced() for x in function(arguments)]
                self.outputs = [value_of(self._connected(x)) for x in results]
                self._final = {
                    link: value_of(self._connected(link.tracer))
                    for link in self.captured
                    if value_of(link.tracer) != link.value
                }
                edges = [x.grad_edge() for x in (*results, *(link.tracer for link in self._final))]
                nodes, leaves = autograd.history(edges)
                self.is_first_order = autograd.FIRST_ORDER[0] in nodes
                self.reached = self._values_of(leaves)
                self.optional = self._values_of(autograd.optional_leaves(edges, nodes, leaves))
                lost_writes.raise_if_unread(self.written)
        finally:
            self.open = False
        for link in self.captured:
            is_consumed = link.read_at not in (None, value_of(link.tracer))
            is_pending = link.tracer.stored_grad is not None and not is_consumed
            if link.grad_use == "read" or is_pending:
                raise GradientError(
                    f"{self.name}: a tensor's grad cannot enter or leave the function. Reset, "
                    "compute and apply gradients inside it, or use polytape.grad"
                )

    def _values_of(self, leaves: Sequence[Tensor]) -> set[int]:
        return {value_of(leaf) for leaf in leaves if id(leaf) in self._leaves}

    @property
    def output_specs(self) -> list[Spec]:
        return [self.builder.values[value] for value in self.outputs]

    def sources(self, *, written: bool) -> dict[int, Tensor]:
        """Return the outer tensors that the region writes, or those that it only reads, by id."""
        found = (x.source for x in self.captured if (x in self._final) == written)
        return {id(source): source for source in found if source is not None}

    def value_for(self, source: Tensor, *, final: bool = False) -> int:
        """Return the input for an outer tensor or, with `final`, its value at the end."""
        link = self._links.get(id(source)) or self.link(source.spec, source)
        return self._final.get(link, link.value) if final else link.value

    def region(self, inputs: Sequence[int], outputs: Sequence[int]) -> Region:
        graph = self.builder.finish(inputs, outputs, {})
        return Region(extract(graph, needed(graph), inputs, outputs))

    def finish_outside(self) -> None:
        """Record what follows the region's op, once the written tensors have been assigned."""
        for link in self.captured:
            if link.grad_use and link.source is not None:
                link.source.grad = None
        for flag, attrs, origin in self._flags:
            assert self.parent is not None
            with self.parent.with_origin(origin):
                error, message = ERRORS[attrs["error"]], attrs["message"]
                call("check_range", flag.astype(int32), low=0, high=0, error=error, message=message)

    def _argument(self, spec: Spec) -> Tensor:
        leaf = self.tensor(self.builder.value(spec))
        if not (self._tracks and kind(spec.dtype) in "fc"):
            return leaf
        self._activate(leaf)
        argument = self.tensor(value_of(leaf))
        argument.set_grad_node(autograd.identity_node(leaf))
        return argument

    def _activate(self, leaf: Tensor) -> None:
        leaf.set_grad_leaf(True)
        self._leaves[id(leaf)] = leaf
        self._active.add(value_of(leaf))

    def link(self, spec: Spec, source: Tensor | None) -> Link:
        link = super().link(spec, source)
        if self._tracks and link.leaf.is_grad_leaf:
            self._activate(link.leaf)
        return link

    def tracer_for(self, tensor: Tensor) -> Tensor:
        if tensor.impl.executor is self or self.parent is None:
            return super().tracer_for(tensor)
        outer = self.parent.tracer_for(tensor)
        self.engine = self.parent.engine
        return super().tracer_for(outer)

    def _check_owner(self, tensor: Tensor) -> None:
        if self.parent is None:
            super()._check_owner(tensor)

    def read_size(self, tensor: Tensor, name: str = "item", *, low: int | None = None) -> int:
        raise RecordingError(
            f"{self.name}: a size inside the function cannot depend on data. Keep the shape fixed, "
            "as with polytape.where, or compute the size before"
        )

    def apply(
        self, op: Op, operands: Sequence[Tensor | np.ndarray], attrs: Attrs, specs: Sequence[Spec]
    ) -> list[Data]:
        if isinstance(op, Check):
            if self._keeps_checks:
                self._flag(op, operands, attrs)
            return []
        if op.effects:
            raise RecordingError(
                f"{self.name}: the op {op.name} has effects, so it cannot be inside the function"
            )
        given = [self._connected(x) if isinstance(x, Tensor) else x for x in operands]
        results = super().apply(op, given, attrs, specs)
        if any(isinstance(x, Tensor) and value_of(x) in self._active for x in given):
            pairs = zip(results, specs, strict=True)
            self._active.update(x.value for x, spec in pairs if kind(spec.dtype) in "fc")  # type: ignore[attr-defined]
        return results

    def _connected(self, x: Tensor) -> Tensor:
        """Return the tracer, behind a `stop_gradient` if its history does not lead to its value."""
        x = x.traced()
        edge = autograd.skip_identities(x.grad_edge()) if grad_enabled.get() else None
        if value_of(x) not in self._active or isinstance(edge, tuple) or id(edge) in self._leaves:
            return x
        (value,) = self.builder.command(registry["stop_gradient"], [value_of(x)], {}, [x.spec])
        return Tensor(x.spec, Recorded(self, value))

    def _flag(self, check: Check, operands: Sequence[Any], attrs: Attrs) -> None:
        assert self.parent is not None
        flag = Tensor(Spec((), bool_), self.parent.upload(np.zeros((), bool_)))
        self._flags.append((flag, attrs, self.current_origin()))
        with no_grad_or_autocast():
            flag |= check.failed(*operands, **condition_of(attrs)).any()


def replay(recorder: Recorder, graph: Graph, inputs: Sequence[Tensor]) -> dict[int, Tensor]:
    """Record a region's commands under autograd, and return the tensor for each of its values."""
    values = dict(zip(graph.inputs, inputs, strict=True))
    values |= {value: as_tensor(array) for value, array in graph.constants.items()}
    for command in graph.commands:
        with recorder.with_origin(command.origin):
            results = apply(command.op, [values[v] for v in command.operands], command.attrs)
        values.update(zip(command.results, results, strict=True))
    return values
