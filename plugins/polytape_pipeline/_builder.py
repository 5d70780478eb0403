"""Writes a stage down, step by step."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, Self

import polytape as pt
from polytape_pipeline import _dataflow
from polytape_pipeline._asset import Asset
from polytape_pipeline._errors import PortError, hint, name_of, names_of
from polytape_pipeline._parameters import Parameter
from polytape_pipeline._ports import Input, Output, dtype_of
from polytape_pipeline._stage import Hook, Stage
from polytape_pipeline._steps import tensors, wrapping
from polytape_pipeline._steps.cpu import CpuFunction
from polytape_pipeline._steps.expression import Expression
from polytape_pipeline._steps.shader import Shader
from polytape_pipeline._steps.step import EVERYTHING, Step

Keys = str | Sequence[str] | None


class StageBuilder:
    """Each method returns the builder. A step's `inputs` and `outputs` are a key or several.

    With no `inputs`, a step reads what the one before it wrote, or else `input`.
    """

    def __init__(self, id: str) -> None:
        self._id = name_of(id, "a stage's id")
        self._steps: list[Step] = []
        self._inputs: list[Input] = []
        self._outputs: list[Output] = []
        self._parameters: list[Parameter] = []
        self._assets: list[Asset] = []
        self._hooks: dict[str, list[Hook]] = {"on_start": [], "on_stop": []}
        self._previous: tuple[str, ...] | None = None
        self._temporaries = 0

    def input(self, port: Input | str = "input", *arguments: Any, **options: Any) -> Self:
        """Declare an `Input`, or one of these arguments."""
        self._inputs.append(port if isinstance(port, Input) else Input(port, *arguments, **options))
        return self

    def output(self, port: Output | str = "output", *arguments: Any, **options: Any) -> Self:
        """Declare an `Output`, or one of these arguments."""
        made = port if isinstance(port, Output) else Output(port, *arguments, **options)
        self._outputs.append(made)
        return self

    def parameter(
        self,
        name: str,
        default: Any,
        *,
        min: float | None = None,
        max: float | None = None,
        choices: Collection[Any] | None = None,
        constant: bool = False,
    ) -> Self:
        """Declare a parameter of the default's type.

        A device step gets numbers as tensors, and a change costs no compiling. It gets the value
        of one that is `constant`, and is recorded again for each.
        """
        name = name_of(name, "a parameter's name")
        self._parameters.append(
            Parameter(name, default, min=min, max=max, choices=choices, constant=constant)
        )
        return self

    def asset(self, asset: Asset | str, *arguments: Any, **options: Any) -> Self:
        """Declare an `Asset`, or one of these arguments, which its pipeline holds while it runs."""
        self._assets.append(
            asset if isinstance(asset, Asset) else Asset(asset, *arguments, **options)
        )
        return self

    def on_start(self, hook: Hook) -> Self:
        """Call `hook(pipeline)` at each start, once the assets are loaded."""
        self._hooks["on_start"].append(_function(hook))
        return self

    def on_stop(self, hook: Hook) -> Self:
        """Call `hook(pipeline)` at each stop, after the last frame."""
        self._hooks["on_stop"].append(_function(hook))
        return self

    def op(
        self, name: str, /, *arguments: Any, inputs: Keys = None, outputs: Keys = None, **named: Any
    ) -> Self:
        """A registered tensor op, on each input. An argument may be `"param:NAME"` or the like."""
        keys = self._reads(inputs)
        written = self._writes(outputs, len(keys))
        if len(written) != len(keys):
            raise pt.ArgumentError(f"{name} gives an output for each of its inputs, {keys}")
        return self._add(tensors.TensorOp(name, keys, written, arguments, named))

    def apply(
        self, function: Callable[..., Any], *, inputs: Keys = None, outputs: Keys = None
    ) -> Self:
        """A function of tensors or frames, and of the parameters that it names. It is recorded."""
        keys = self._reads(inputs, everything=True), self._writes(outputs)
        return self._add(tensors.Function(_function(function), _name(function), *keys))

    def expression(self, text: str, *, inputs: Keys = None, outputs: str | None = None) -> Self:
        """Arithmetic on each element `x`, as in a network's `expression_cpu`."""
        keys, written = self._reads(inputs), self._writes(outputs)
        texts = dict.fromkeys(written, name_of(text, "an expression"))
        return self._add(Expression(texts, "expression", keys, written, {}, pads=False))

    def model(self, source: Any, *, inputs: Keys = None, outputs: Keys = None) -> Self:
        """A tape or an ONNX model: its path, or a `Tape`, a `Program` or a `Model`."""
        return self._add(tensors.Model(source, "model", self._reads(inputs), self._writes(outputs)))

    def shader(
        self,
        source: str,
        *,
        inputs: Keys = None,
        outputs: Keys = None,
        constants: Mapping[str, Any] | None = None,
        shape: Sequence[int] | Callable[..., Sequence[int]] | None = None,
        dtype: Any = pt.float32,
        grid: Sequence[int] | Callable[..., Sequence[int]] | None = None,
        workgroup_size: int | None = None,
        reuse: bool = True,
    ) -> Self:
        """WGSL: a whole shader, or the body of a function that gives each element.

        `shape` and `dtype` are the outputs', and `grid` the workgroups. As functions, they are
        as for an `Output`. Without `reuse`, outputs start as zeros for each frame.
        """
        source = name_of(source, "a shader's source")
        keys = self._reads(inputs), self._writes(outputs)
        return self._add(
            Shader(
                source,
                "shader",
                *keys,
                constants or {},
                threads=workgroup_size,
                aligned=wrapping.is_body(source),
                shape=shape,
                dtype=dtype_of(dtype),
                grid=grid,
                reuse=reuse,
                within_input=False,
            )
        )

    def cpu(
        self,
        function: Callable[..., Any],
        *,
        inputs: Keys = None,
        outputs: Keys = None,
        executor: str = "inline",
        workers: int = 1,
    ) -> Self:
        """A function of arrays or frames on the host, and of the parameters that it names.

        On the executor `"thread"` or `"process"`, it runs beside the other steps of later frames.
        """
        keys = self._reads(inputs, everything=True), self._writes(outputs)
        return self._add(
            CpuFunction(_function(function), _name(function), *keys, executor, workers)
        )

    def merge(
        self,
        how: str = "average",
        weights: Mapping[str, float] | None = None,
        *,
        inputs: Keys = None,
        outputs: str | None = None,
    ) -> Self:
        """Values of one shape as one. As the first step, it takes all of the stage's inputs."""
        is_first = inputs is None and self._previous is None
        keys = EVERYTHING if is_first else self._reads(inputs, everything=True)
        return self._add(tensors.Merge(how, weights, keys, self._writes(outputs)))

    def split(
        self,
        outputs: Sequence[str],
        *,
        axis: int = 0,
        sizes: Sequence[int] | None = None,
        inputs: str | None = None,
    ) -> Self:
        """A part for each output along an axis: of these sizes, or else of equal ones."""
        return self._add(tensors.Split(axis, sizes, self._reads(inputs), self._writes(outputs)))

    def build(self) -> Stage:
        """A key that is read and never written becomes an input, and several last ones outputs."""
        for what, declared in (
            ("input", self._inputs),
            ("output", self._outputs),
            ("parameter", self._parameters),
        ):
            names = Counter(x.name for x in declared)
            if twice := [name for name, times in names.items() if times > 1]:
                raise pt.ArgumentError(f"the stage {self._id!r} has the {what} {twice[0]!r} twice")
        parameters = {x.name: x for x in self._parameters}
        for step in self._steps:
            step.check(parameters)
            if unknown := [name for name in step.parameters if name not in parameters]:
                raise pt.ArgumentError(
                    f"the stage {self._id!r} has no parameter {unknown[0]!r}; "
                    f"{hint(unknown[0], parameters)}"
                )
        inputs = self._input_ports()
        stage = Stage(
            self._id,
            self._steps,
            inputs=inputs,
            outputs=self._output_ports(inputs),
            parameters=self._parameters,
            assets=self._assets,
            on_start=self._hooks["on_start"],
            on_stop=self._hooks["on_stop"],
        )
        name = stage._result_names[0]
        is_guess = len(stage._last) > 1 or (stage._last and stage._last_key is None)
        if len(stage.outputs) == 1 and name not in stage._written and is_guess:
            raise PortError(
                f"no step of {self._id!r} writes {name!r}; {hint(name, stage._written)}"
            )
        for _, error in _dataflow.unread_steps(stage):
            error.add_note("A function that is called only for its effects needs outputs=().")
            raise error
        return stage

    def _input_ports(self) -> list[Input]:
        """A stage that declares its inputs can read no others."""
        held = [*EVERYTHING, *(port.name for port in self._inputs)]
        is_closed, free = any(port.asset is None for port in self._inputs), list[str]()
        for step in self._steps:
            for key in step.reads:
                if key not in held and is_closed:
                    raise PortError(
                        f"the step {step.name} of {self._id!r} reads {key!r}, which is no input "
                        f"and is not written before it; {hint(key, held[1:])}"
                    )
                if key not in held and key not in free:
                    free.append(key)
            held += step.outputs
        if any(step.inputs == EVERYTHING for step in self._steps[:1]):
            return self._inputs
        if not self._inputs and free in ([], ["input"]):
            return []
        return [*map(Input, free), *self._inputs]

    def _output_ports(self, inputs: Sequence[Input]) -> list[Output]:
        if not self._outputs and len(self._previous or ()) > 1:
            return [Output(key) for key in self._previous or ()]
        held = [
            *(x.name for x in inputs or [Input()]),
            *(k for x in self._steps for k in x.outputs),
        ]
        for port in self._outputs:
            if len(self._outputs) > 1 and port.name not in held:
                raise PortError(
                    f"no step of {self._id!r} writes {port.name!r}; {hint(port.name, held)}"
                )
        return self._outputs

    def _reads(self, inputs: Keys, *, everything: bool = False) -> tuple[str, ...]:
        if inputs is None:
            declared = tuple(port.name for port in self._inputs)
            has_frame = any(port.asset is None for port in self._inputs)
            return self._previous or (declared if has_frame else ("input", *declared))
        keys = names_of(inputs, "a key")
        if not keys or (EVERYTHING[0] in keys and not (everything and keys == EVERYTHING)):
            raise pt.ArgumentError(
                f"inputs are keys or, for apply, cpu and merge, '*', not {inputs!r}"
            )
        return keys

    def _writes(self, outputs: Keys, count: int = 1) -> tuple[str, ...]:
        if outputs is not None:
            return names_of(outputs, "a key")
        self._temporaries += count
        return tuple(f"temp_{k}" for k in range(self._temporaries - count, self._temporaries))

    def _add(self, step: Step) -> Self:
        self._steps.append(step)
        self._previous = step.outputs or self._previous
        return self


def _function(given: Any) -> Callable[..., Any]:
    if not callable(given):
        raise pt.DTypeError(f"it takes a function, not {given!r:.60}")
    return given


def _name(function: Callable[..., Any]) -> str:
    return getattr(function, "__name__", type(function).__name__)
