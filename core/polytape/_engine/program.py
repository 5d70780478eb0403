"""A compiled tape."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from types import MappingProxyType
from typing import Any, NoReturn

from polytape._base.dtypes import Spec
from polytape._base.errors import (
    ArgumentError,
    DTypeError,
    GradientError,
    RecordingError,
    ShapeError,
)
from polytape._base.interrupts import uninterrupted
from polytape._base.tree import Tree, unflatten
from polytape._compiler.assemble import Dispatch
from polytape._engine.profiling.kernels import Kernel, describe
from polytape._engine.profiling.profile import Profile, profile
from polytape._engine.runner import Runner
from polytape._tape.contents import State
from polytape._tape.graph import Graph
from polytape._tape.tape import Tape
from polytape._tensor.context import grad_enabled, recording
from polytape._tensor.dispatch import Operand, apply, as_tensor, track
from polytape._tensor.narrowing import host_value
from polytape._tensor.number import Number
from polytape._tensor.tensor import ArrayLike, Tensor


class Program:
    """Call it with the tape's arguments. Each call updates its `state`."""

    def __init__(
        self,
        runner: Runner,
        graph: Graph,
        arguments: Sequence[str],
        state: Mapping[str, Tensor],
        result: Tree,
    ) -> None:
        self._runner, self._graph, self._result = runner, graph, result
        self._arguments = tuple(
            zip(arguments, (graph.values[v] for v in graph.inputs), strict=False)
        )
        self._outputs = [graph.values[value] for value in graph.outputs]
        self._written = graph.only_written(len(arguments))
        self._tensors = list(state.values())
        self.state: Mapping[str, Tensor] = MappingProxyType(dict(state))

    def __call__(self, *inputs: ArrayLike) -> Any:
        if recording.get() is not None:
            results = self._inlined(inputs)
        else:
            operands = self._fitted(inputs)
            if self._graph.updates:
                found = uninterrupted(self._runner.run, operands, self._tensors)
            else:
                found = self._runner.run(operands, self._tensors)
            results = list(map(Tensor, self._outputs, found))
            for position in self._written:
                if isinstance(x := inputs[position], Tensor):
                    x._written()
        tracked = [x._live() for x in inputs if isinstance(x, Tensor) and x.requires_grad]
        if tracked and grad_enabled.get():
            track(results, tracked, _refuse_gradient)
        return unflatten(self._result, iter(results))

    def _inlined(self, inputs: Sequence[ArrayLike]) -> list[Tensor]:
        """Records the commands onto the tape of the `jit` function that has called it."""
        graph = self._graph
        given = dict(
            zip(graph.inputs, map(as_tensor, [*self._fitted(inputs), *self._tensors]), strict=True)
        )
        values: dict[int, Any] = {**graph.constants, **{v: x.detach() for v, x in given.items()}}
        for command in graph.commands:
            results = apply(command.op, [values[v] for v in command.operands], command.attrs)
            values.update(zip(command.results, results, strict=True))
        for target, value in graph.updates.items():
            given[target].assign(values[value])
        return [as_tensor(values[v]).detach() for v in graph.outputs]

    def _fitted(self, inputs: Sequence[ArrayLike]) -> list[Operand]:
        if len(inputs) != len(self._arguments):
            wanted = ", ".join(f"{name}: {spec}" for name, spec in self._arguments)
            raise ArgumentError(f"the program takes ({wanted}), and got {len(inputs)} arguments")
        pairs = zip(inputs, self._arguments, strict=True)
        return [self._fit(x, *argument) for x, argument in pairs]

    def _fit(self, given: ArrayLike, name: str, spec: Spec) -> Operand:
        if type(given) is Number:
            given = given.astype(spec.dtype) if recording.get() else given.item()
        if isinstance(given, Tensor):
            if recording.get() is None:  # Else the recorder checks.
                self._runner.engine._check_owner(given)
            x: Operand = given
        else:
            x = host_value(given, spec.dtype)
        if x.shape != spec.shape or x.dtype != spec.dtype:
            error = ShapeError if x.shape != spec.shape else DTypeError
            raise error(
                f"the argument {name!r} was recorded as {spec}, and got {Spec(x.shape, x.dtype)}"
            )
        return x

    def tape(self) -> Tape:
        """The tape, with the state as it is now."""
        arguments = tuple(name for name, _ in self._arguments)
        return snapshot(self._graph, arguments, self.state, self._result)

    @property
    def kernels(self) -> list[Kernel]:
        """The launches of one run, in order. A device that takes whole tapes has none."""
        engine = self._runner.engine
        steps = () if engine._target is None else describe(self._runner.schedule, engine.limits)
        return [kernel for _, kernel in steps if kernel.kind != "host"]

    @property
    def host_steps(self) -> list[str]:
        """The groups that run on the host between device replays."""
        return [s.name for s in self._runner.schedule.segments if not isinstance(s, tuple)]

    @property
    def candidates(self) -> tuple[str, ...]:
        """The names of all the candidates that were offered for any group."""
        return self._runner.schedule.offered

    @property
    def arena_bytes(self) -> int:
        """The device memory that holds a run's temporaries."""
        return sum(self._runner.schedule.memory.arenas)

    def profile(self, *inputs: ArrayLike) -> Profile:
        """Time each launch, on these arguments or made-up ones and a copy of the state.

        Nothing changes, and no op with effects is run.
        """
        if recording.get() is not None:
            raise RecordingError("a profile cannot be taken inside a jit function")
        arguments = self._fitted(inputs) if inputs else [spec for _, spec in self._arguments]
        return profile(self._runner, arguments, self._tensors)

    def _dispatches(self) -> list[Dispatch]:
        return [d for s in self._runner.schedule.segments if isinstance(s, tuple) for d in s]

    def __repr__(self) -> str:
        return f"<Program: {len(self._dispatches())} kernels on {self._runner.engine.device.id}>"


def _refuse_gradient(*_: object) -> NoReturn:
    raise GradientError(
        "a gradient cannot pass through a Program to its arguments: call a jit function instead, "
        "or detach() the arguments"
    )


def snapshot(
    graph: Graph, arguments: tuple[str, ...], state: Mapping[str, Tensor], result: Tree
) -> Tape:
    """A tape with the present contents of these tensors."""
    stored = tuple(
        State(name, tensor.numpy(), tensor.device._named.get(name) is tensor)
        for name, tensor in state.items()
    )
    return Tape(graph, arguments, stored, result)
