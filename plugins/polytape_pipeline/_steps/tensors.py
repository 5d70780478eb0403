"""The device steps that are implemented with tensor ops."""

from __future__ import annotations

import functools
import inspect
import itertools
import os
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import polytape as pt
from polytape.op import Spec
from polytape.plugin import depend_on
from polytape_media import Frame
from polytape_pipeline._errors import PortError, check_choice, is_number, join_names, unknown_name
from polytape_pipeline._parameters import Parameter
from polytape_pipeline._ports import Output, check_shape
from polytape_pipeline._steps.registry import BUILT_IN_OPS, TENSOR_OPS, floats
from polytape_pipeline._steps.step import (
    ALL_KEYS,
    DeviceStep,
    Recording,
    StepArguments,
    parameter_keywords,
    reference,
)
from polytape_pipeline._values import as_tensor, detached, is_default_key, spec_of

_REDUCTIONS: dict[str, Callable[..., pt.Tensor]] = {
    "sum": TENSOR_OPS["add"],
    "maximum": pt.maximum,
    "minimum": pt.minimum,
}
MERGES = ("average", *_REDUCTIONS, "first", "last", "weighted_average")


class TensorOp(DeviceStep):
    """Applies a registered op to each input. Result k goes to output k, or to the last output."""

    def __init__(
        self,
        name: str,
        inputs: Sequence[str],
        outputs: Sequence[str],
        arguments: Sequence[Any],
        named: Mapping[str, Any],
    ) -> None:
        super().__init__(name, inputs, outputs, [*arguments, *named.values()])
        if name not in TENSOR_OPS:
            raise pt.ArgumentError(unknown_name("tensor op", name, TENSOR_OPS))
        self._function, self._arguments, self._named = TENSOR_OPS[name], arguments, named
        self.keeps_pixel_aspect = name in BUILT_IN_OPS

    @property
    def written(self) -> Sequence[str]:
        return [self.outputs[min(k, len(self.outputs) - 1)] for k in range(len(self.inputs))]

    def check(self, declared: Mapping[str, Parameter]) -> None:
        self._check_arguments()

    def uses(
        self, declared: Mapping[str, Parameter], ports: Mapping[str, Output]
    ) -> dict[str, bool]:
        """Bake in keyword arguments that are not floats, since they are options such as an axis."""
        options = {x[1] for x in map(reference, self._named.values()) if x and x[0] == "param"}
        return {
            name: declared[name].constant or (name in options and declared[name].kind != "float")
            for name in self.parameters
            if name in declared
        }

    def record(self, call: StepArguments, tape: Recording) -> Sequence[Any]:
        self._check_arguments()

        def resolved(argument: Any) -> Any:
            match reference(argument):
                case "param", name:
                    return tape.parameter(name)
                case "tensor", key:
                    return as_tensor(call.tensor_refs[key]).detach()
            return call.resolved(argument)

        arguments = [resolved(x) for x in self._arguments]
        named = {name: resolved(x) for name, x in self._named.items()}
        return [self._function(as_tensor(x).detach(), *arguments, **named) for x in call.inputs]

    def _check_arguments(self) -> None:
        try:
            inspect.signature(self._function).bind(None, *self._arguments, **self._named)
        except TypeError as error:
            raise pt.ArgumentError(f"invalid arguments for {self.name}: {error}") from None


class Function(DeviceStep):
    """Calls a function of tensors and frames, with the parameters in its signature."""

    accepts_missing = True

    def __init__(
        self, function: Callable[..., Any], name: str, inputs: Sequence[str], outputs: Sequence[str]
    ) -> None:
        super().__init__(name, inputs, outputs)
        self._function = function

    def uses(
        self, declared: Mapping[str, Parameter], ports: Mapping[str, Output]
    ) -> dict[str, bool]:
        names = parameter_keywords(self._function, len(self.inputs), declared)
        return {name: declared[name].constant for name in names}

    def record(self, call: StepArguments, tape: Recording) -> Sequence[Any]:
        names = parameter_keywords(self._function, len(self.inputs), call.parameters.values)
        named = {name: tape.parameter(name) for name in names}
        try:
            return self.unpack(depend_on(self._function)(*map(detached, call.inputs), **named))
        except pt.PolytapeError as error:
            tensors = [name for name, x in named.items() if isinstance(x, pt.Tensor)]
            if tensors and isinstance(error, pt.RecordingError | pt.DTypeError):
                error.add_note(
                    f"The function receives the parameters {join_names(tensors)} as tensors. "
                    "Declare a parameter with constant=True to receive its Python value."
                )
            elif isinstance(error, pt.RecordingError):
                error.add_note("Use cpu() for a function that reads values, as NumPy functions do.")
            raise
        except (TypeError, AttributeError) as error:
            if any(isinstance(x, Frame) for x in call.inputs):
                error.add_note("The function receives a Frame. Call its to_rgb() to get a tensor.")
            raise


class Model(DeviceStep):
    """Runs a tape or an ONNX model. Results are matched by name if possible, else by position."""

    def __init__(
        self, source: Any, name: str, inputs: Sequence[str], outputs: Sequence[str]
    ) -> None:
        super().__init__(name, inputs, outputs)
        if isinstance(source, str | os.PathLike):
            source = Path(source).resolve(strict=True)
            source = source if source.suffix.lower() == ".onnx" else pt.load(source)
        elif not (isinstance(source, pt.Tape | pt.Program) or hasattr(source, "fixed_inputs")):
            raise pt.DTypeError(
                f"a model must be a path, a Tape, a Program or an ONNX Model, not {source!r:.60}: "
                "pass a module or a function to apply()"
            )
        self._source = source

    def record(self, call: StepArguments, tape: Recording) -> Sequence[Any]:
        model = tape.once(functools.partial(self._load, tape.engine))
        inputs = [as_tensor(x).detach() for x in call.inputs]
        if isinstance(model, pt.Program):
            result = model(*inputs)
        elif len(inputs) != len(model.inputs):
            raise PortError(
                f"the model takes {join_names(model.inputs)}, but the step has the inputs "
                f"{join_names(call.keys)}"
            )
        else:
            names = call.keys if set(call.keys) == set(model.inputs) else model.inputs
            _check_order(call.keys, list(names))
            result = model(dict(zip(names, inputs, strict=True)))
        if isinstance(result, Mapping) and not result.keys() >= set(self.outputs):
            _check_order(self.outputs, list(result))
            named = [key for key in self.outputs if not is_default_key(key)]
            if named and len(result) > len(self.outputs):
                missing = next(key for key in self.outputs if key not in result)
                raise PortError(unknown_name("model output", missing, result))
            result = list(result.values())
        several = isinstance(result, list | tuple)
        return self.unpack(tuple(result[: len(self.outputs)]) if several else result)

    def _load(self, engine: pt.Engine) -> Any:
        if isinstance(self._source, Path):
            import polytape_onnx  # This needs the onnx extra.

            return polytape_onnx.load(self._source, device=engine)
        is_tape = isinstance(self._source, pt.Tape)
        return engine.compile(self._source, tune="off") if is_tape else self._source


def _check_order(keys: Sequence[str], names: Sequence[str]) -> None:
    """Raise PortError if a key matched by position has the name of another position."""
    for key, name in zip(keys, names, strict=False):
        if key != name and key in names and not is_default_key(key):
            raise PortError(
                f"{key!r} would be matched with the model's {name!r}: use the model's own names "
                f"({join_names(names)}), or their order"
            )


class Merge(DeviceStep):
    """Combines values of the same shape. Weights are by key or stream id, and default to 1."""

    keeps_pixel_aspect = True

    def __init__(
        self,
        how: str,
        weights: Mapping[str, float] | None,
        inputs: Sequence[str],
        outputs: Sequence[str],
    ) -> None:
        super().__init__(check_choice(how, MERGES, "a merge"), inputs, outputs)
        if len(outputs) != 1:
            raise pt.ArgumentError(f"a merge has one output, not {join_names(outputs)}")
        if (weights is not None) != (how == "weighted_average"):
            raise pt.ArgumentError("weighted_average takes weights, and no other merge does")
        if weights is not None and not (
            isinstance(weights, Mapping) and all(is_number(x) and x >= 0 for x in weights.values())
        ):
            raise pt.ArgumentError(
                f"weights must map names to non-negative numbers, not {weights!r:.60}"
            )
        self.weights = dict(weights or {})

    def check(self, declared: Mapping[str, Parameter]) -> None:
        for name in self.weights if self.inputs != ALL_KEYS else ():
            if not {name, f"stream_{name}"} & set(self.inputs):
                raise pt.ArgumentError(
                    f"the weight {name!r} matches none of the inputs {join_names(self.inputs)}"
                )

    def check_spec(self, specs: Mapping[str, Spec]) -> None:
        if not specs:
            raise PortError("the step has nothing to merge")
        if self.name not in ("first", "last") and len({x.shape for x in specs.values()}) > 1:
            found = join_names(f"{key} is {spec}" for key, spec in specs.items())
            raise PortError(
                f"merged values must have the same shape, but {found}", "SHAPE_INCOMPATIBLE"
            )

    def record(self, call: StepArguments, tape: Recording) -> Sequence[Any]:
        inputs = [as_tensor(x) for x in call.inputs]
        self.check_spec({key: x.spec for key, x in zip(call.keys, inputs, strict=True)})
        if self.name in ("first", "last"):
            return [call.inputs[0 if self.name == "first" else -1]]
        if self.name in _REDUCTIONS:
            # Start with the widest dtype, because two narrow integers would be promoted to float32.
            inputs.sort(key=lambda x: -x.dtype.itemsize)
            # Give a single input the same dtype as a longer sum.
            if self.name == "sum" and len(inputs) == 1:
                inputs.append(pt.zeros_like(inputs[0]))
            return [functools.reduce(_REDUCTIONS[self.name], inputs)]
        self._check_weights(call.keys)
        weights = [
            self.weights.get(key, self.weights.get(key.removeprefix("stream_"), 1))
            for key in call.keys
        ]
        total = sum(weights) or 1
        terms = [floats(x) * (w / total) for x, w in zip(inputs, weights, strict=True)]
        return [functools.reduce(pt.add, terms)]

    def _check_weights(self, keys: Sequence[str]) -> None:
        """Check the weights' keys. Stream ids are checked at start, as a frame may lack one."""
        if len(keys) > 1 and not any(key.startswith("stream_") for key in keys):
            unused = [name for name in self.weights if name not in keys]
            if unused and any(key not in self.weights for key in keys):
                raise PortError(
                    f"the weight {unused[0]!r} matches none of the inputs {join_names(keys)}"
                )


class Split(DeviceStep):
    """Splits a value along an axis into one part for each output, by default of equal sizes."""

    keeps_pixel_aspect = True

    def __init__(
        self, axis: int, parts: Sequence[int] | None, inputs: Sequence[str], outputs: Sequence[str]
    ) -> None:
        super().__init__("split", inputs, outputs)
        parts = None if parts is None else check_shape(parts, "split")
        if len(inputs) != 1 or not outputs or (parts is not None and len(parts) != len(outputs)):
            raise pt.ArgumentError("split takes one input, and a size for each of its outputs")
        self._axis, self._sizes = axis, parts

    def record(self, call: StepArguments, tape: Recording) -> Sequence[Any]:
        x = pt.moveaxis(as_tensor(call.inputs[0]), self._axis, 0)
        parts = self._sizes or [len(x) // len(self.outputs)] * len(self.outputs)
        if sum(parts) != len(x):
            raise pt.ShapeError(
                f"the part sizes {join_names(parts)} do not add up to the axis size {len(x)}"
            )
        spans = itertools.pairwise(itertools.accumulate(parts, initial=0))
        return [pt.moveaxis(x[start:end], 0, self._axis) for start, end in spans]


class History(DeviceStep):
    """Keeps a sliding window of a port's last values along a new first axis."""

    keeps_pixel_aspect = True
    keeps_state = True

    def __init__(self, port: Output) -> None:
        super().__init__("history", [port.name], [port.name])
        self._length = port.history or 1

    def record(self, call: StepArguments, tape: Recording) -> Sequence[Any]:
        x = as_tensor(call.inputs[0])
        kept = tape.state(self.outputs[0], Spec((self._length, *x.shape), x.dtype))
        return [kept.assign(pt.concat([kept[1:], x[None]]))]


class Stack(DeviceStep):
    """Stacks values along a new first axis. Frames are converted to RGB."""

    keeps_pixel_aspect = True

    def record(self, call: StepArguments, tape: Recording) -> Sequence[Any]:
        return [pt.stack([as_tensor(x) for x in call.inputs])]


class ToRgb(DeviceStep):
    """Converts a frame to RGB for a CPU op, which accepts only arrays."""

    keeps_pixel_aspect = True

    def record(self, call: StepArguments, tape: Recording) -> Sequence[Any]:
        return [as_tensor(call.inputs[0])]


class Check(DeviceStep):
    """Runs a port's check at recording time, when the shape of a pending value becomes known."""

    def __init__(self, check_spec: Callable[[Spec], None]) -> None:
        super().__init__("port", ["value"], [])
        self.check_spec = check_spec

    def record(self, call: StepArguments, tape: Recording) -> Sequence[Any]:
        self.check_spec(spec_of(call.inputs[0]))
        return []
