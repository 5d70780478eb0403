"""A compiled tape, ready to be called."""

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
from polytape._base.symbolic.sizes import substitute
from polytape._base.tree import Tree, unflatten
from polytape._profiling.kernels import Kernel, describe
from polytape._profiling.profile import Profile, profile
from polytape._runtime.dynamic import DynamicRunner, plans_of
from polytape._runtime.runner import Runner
from polytape._tape.contents import State
from polytape._tape.dimensions import Dimensions, is_guard, is_read
from polytape._tape.graph import Graph
from polytape._tape.tape import Tape
from polytape._tensor.context import grad_enabled, recording
from polytape._tensor.dispatch import Operand, apply, as_tensor, track
from polytape._tensor.narrowing import host_value
from polytape._tensor.number import Number
from polytape._tensor.regions import in_region
from polytape._tensor.tensor import ArrayLike, Tensor, alias


class Program:
    """A tape that has been compiled for one engine.

    Get one from `Engine.compile` or from a `jit` function's `program` method. Call it with the
    tape's arguments, flattened, as tensors or host data. Each call updates its `state`.

    Inside a `jit` function, a call is inlined into the recording. Gradients do not flow through a
    program to its arguments.

    Attributes:
        state: The tensors that persist between calls, by name.

    Example:
        >>> total = pt.zeros(2)
        >>> program = pt.jit(lambda x: total.assign(total + x)).program(pt.ones(2))
        >>> _ = program([1.0, 2.0]), program([1.0, 2.0])
        >>> total.tolist()
        [2.0, 4.0]
    """

    def __init__(
        self,
        runner: Runner | DynamicRunner,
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
            results = self._inline(inputs)
        else:
            operands = self._check_arguments(inputs)
            runner: Any = self._runner
            outputs: Sequence[Spec] = self._outputs
            if type(runner) is DynamicRunner:
                runner = runner.resolve(operands, self._tensors)
                outputs = runner.outputs
            if self._graph.updates:
                found = uninterrupted(runner.run, operands, self._tensors)
            else:
                found = runner.run(operands, self._tensors)
            results = list(map(Tensor, outputs, found))
            for position in self._written:
                if isinstance(x := inputs[position], Tensor):
                    x.note_write()
        tracked = [x.traced() for x in inputs if isinstance(x, Tensor) and x.requires_grad]
        if tracked and grad_enabled.get() and not in_region():
            track(results, tracked, _refuse_gradient)
        return unflatten(self._result, iter(results))

    def _inline(self, inputs: Sequence[ArrayLike]) -> list[Tensor]:
        """Record the commands onto the tape of the calling `jit` function."""
        graph, arguments = self._graph, self._check_arguments(inputs)
        dimensions = Dimensions(graph, [name for name, _ in self._arguments])
        sizes = dimensions.bind([x.shape for x in arguments])
        given = dict(zip(graph.inputs, map(as_tensor, [*arguments, *self._tensors]), strict=True))
        values: dict[int, Any] = {**graph.constants, **{v: x.detach() for v, x in given.items()}}
        # A region is differentiated by its commands, which cannot refuse a gradient.
        if in_region():
            values |= {v: alias(given[v]) for v in graph.inputs[: len(arguments)]}
        for command in graph.commands:
            operands = [values[v] for v in command.operands]
            if is_read(command):
                dimensions.read(command, as_tensor(operands[0]).item(), sizes)
            elif not is_guard(command):
                attrs = substitute(dict(command.attrs), sizes) if sizes else command.attrs
                values.update(zip(command.results, apply(command.op, operands, attrs), strict=True))
        for target, value in graph.updates.items():
            given[target].assign(values[value])
        results = [as_tensor(values[v]) for v in graph.outputs]
        return results if in_region() else [x.detach() for x in results]

    def _check_arguments(self, inputs: Sequence[ArrayLike]) -> list[Operand]:
        if len(inputs) != len(self._arguments):
            wanted = ", ".join(f"{name}: {spec}" for name, spec in self._arguments)
            raise ArgumentError(f"the program takes ({wanted}), and got {len(inputs)} arguments")
        pairs = zip(inputs, self._arguments, strict=True)
        return [self._check_argument(x, *argument) for x, argument in pairs]

    def _check_argument(self, given: ArrayLike, name: str, spec: Spec) -> Operand:
        if type(given) is Number:
            given = given.astype(spec.dtype) if recording.get() else given.item()
        if isinstance(given, Tensor):
            if recording.get() is None:  # During a recording, the recorder checks this.
                self._runner.context.check_owner(given)
            x: Operand = given
        else:
            x = host_value(given, spec.dtype)
        # The dimensions are checked when they are bound.
        is_static = type(self._runner) is Runner
        fits = x.shape == spec.shape if is_static else len(x.shape) == len(spec.shape)
        if not fits or x.dtype != spec.dtype:
            error = DTypeError if fits else ShapeError
            raise error(
                f"the argument {name!r} was recorded as {spec}, and got {Spec(x.shape, x.dtype)}"
            )
        return x

    def tape(self) -> Tape:
        """Return the program's tape, with a snapshot of the current state."""
        arguments = tuple(name for name, _ in self._arguments)
        return snapshot(self._graph, arguments, self.state, self._result)

    @property
    def kernels(self) -> list[Kernel]:
        """The launches of one run, in order. It is empty on a device that takes whole graphs."""
        steps = (step for plan in plans_of(self._runner) for step in describe(plan))
        return [kernel for _, kernel in steps if kernel.kind != "host"]

    @property
    def host_steps(self) -> list[str]:
        """The names of the fusion groups that run on the host, between device launches."""
        return [step.name for plan in plans_of(self._runner) for step in plan.host_steps]

    @property
    def candidates(self) -> tuple[str, ...]:
        """The names of all kernel candidates that were offered for any fusion group."""
        return tuple(dict.fromkeys(x for plan in plans_of(self._runner) for x in plan.candidates))

    @property
    def arena_bytes(self) -> int:
        """The size of the device memory that holds a run's temporaries."""
        return sum(sum(plan.memory.arenas) for plan in plans_of(self._runner))

    def profile(self, *inputs: ArrayLike) -> Profile:
        """Time each launch, and compare it with the device's roofline.

        The program runs once on copies of its arguments and of the state that it writes, so
        nothing changes. It stops at each distinct launch and times it by the wall clock, which
        means that a tiny kernel shows its launch overhead. A host step is timed on its second run.
        Ops with effects are not run, and their results are generated. Device-side checks are timed
        as the op `set_error_word`, and raise nothing.

        The first profile on an engine also measures the roofline, which briefly needs up to
        550 MiB.

        Args:
            *inputs: The program's arguments. If left out, they are generated: floats between -0.25
                and 1, and integers and bools 0 or 1. Pass real ones where indices or masks matter.

        Example:
            >>> profile = pt.jit(pt.tanh).program(pt.ones(4)).profile()
            >>> len(profile)  # The reference device runs no kernels.
            0
        """
        if recording.get() is not None:
            raise RecordingError("a profile cannot be taken inside a jit function")
        runner, specs = self._runner, [spec for _, spec in self._arguments]
        arguments: Sequence[Operand | Spec] = self._check_arguments(inputs) if inputs else specs
        if isinstance(runner, DynamicRunner):
            if runner.reads_sizes:
                raise ArgumentError("a program that reads a size from data cannot be profiled")
            sizes = runner.last_sizes
            if inputs:
                sizes = runner.dimensions.bind([x.shape for x in arguments])
                runner.dimensions.check_commands(sizes)
            else:
                arguments = substitute(specs, sizes)
            runner = runner.stages[0][1].runner_to_profile(sizes)
        return profile(runner, arguments, self._tensors)

    def __repr__(self) -> str:
        count = sum(len(plan.dispatches) for plan in plans_of(self._runner))
        return f"<Program: {count} kernels on {self._runner.context.device.id}>"


def _refuse_gradient(*_: object) -> NoReturn:
    raise GradientError(
        "a gradient cannot pass through a Program to its arguments: call a jit function instead, "
        "or detach() the arguments"
    )


def snapshot(
    graph: Graph, arguments: tuple[str, ...], state: Mapping[str, Tensor], result: Tree
) -> Tape:
    """Return a tape that stores the current contents of the state tensors."""
    stored = tuple(
        State(name, tensor.numpy(), tensor.device.context.named_tensors.get(name) is tensor)
        for name, tensor in state.items()
    )
    return Tape(graph, arguments, stored, result)
