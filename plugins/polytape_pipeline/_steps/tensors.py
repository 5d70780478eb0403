"""The steps that are written in tensor ops."""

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
from polytape_pipeline._errors import PortError, is_number, listed, one_of, unknown
from polytape_pipeline._parameters import Parameter
from polytape_pipeline._ports import Output, sizes
from polytape_pipeline._steps.registry import BUILT_IN_OPS, TENSOR_OPS, floats
from polytape_pipeline._steps.step import (
    EVERYTHING,
    DeviceStep,
    Given,
    Recording,
    keywords_of,
    reference,
)
from polytape_pipeline._values import as_tensor, detached, is_default_key, spec_of

_FOLDS: dict[str, Callable[..., pt.Tensor]] = {
    "sum": TENSOR_OPS["add"],
    "maximum": pt.maximum,
    "minimum": pt.minimum,
}
MERGES = ("average", *_FOLDS, "first", "last", "weighted_average")


class TensorOp(DeviceStep):
    """A registered op, once for each input. Result k goes to output k, or to the last."""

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
            raise pt.ArgumentError(unknown("tensor op", name, TENSOR_OPS))
        self._function, self._arguments, self._named = TENSOR_OPS[name], arguments, named
        self.keeps_pixels = name in BUILT_IN_OPS

    @property
    def written(self) -> Sequence[str]:
        return [self.outputs[min(k, len(self.outputs) - 1)] for k in range(len(self.inputs))]

    def check(self, declared: Mapping[str, Parameter]) -> None:
        self._check_arguments()

    def uses(
        self, declared: Mapping[str, Parameter], ports: Mapping[str, Output]
    ) -> dict[str, bool]:
        """A named argument that is no float is an option, such as an axis."""
        options = {x[1] for x in map(reference, self._named.values()) if x and x[0] == "param"}
        return {
            name: known.constant or (name in options and known.kind != "float")
            for name in self.parameters
            if (known := declared.get(name))
        }

    def record(self, given: Given, tape: Recording) -> Sequence[Any]:
        self._check_arguments()

        def resolved(argument: Any) -> Any:
            match reference(argument):
                case "param", name:
                    return tape.parameter(name)
                case "tensor", key:
                    return as_tensor(given.referred[key]).detach()
            return given.resolved(argument)

        arguments = [resolved(x) for x in self._arguments]
        named = {name: resolved(x) for name, x in self._named.items()}
        return [self._function(as_tensor(x).detach(), *arguments, **named) for x in given.inputs]

    def _check_arguments(self) -> None:
        try:
            inspect.signature(self._function).bind(None, *self._arguments, **self._named)
        except TypeError as error:
            raise pt.ArgumentError(f"the arguments do not fit {self.name}: {error}") from None


class Function(DeviceStep):
    """A function of tensors and frames, which gets the parameters that it names."""

    takes_absent = True

    def __init__(
        self, function: Callable[..., Any], name: str, inputs: Sequence[str], outputs: Sequence[str]
    ) -> None:
        super().__init__(name, inputs, outputs)
        self._function = function

    def uses(
        self, declared: Mapping[str, Parameter], ports: Mapping[str, Output]
    ) -> dict[str, bool]:
        names = keywords_of(self._function, len(self.inputs), declared)
        return {name: declared[name].constant for name in names}

    def record(self, given: Given, tape: Recording) -> Sequence[Any]:
        names = keywords_of(self._function, len(self.inputs), given.parameters.values)
        named = {name: tape.parameter(name) for name in names}
        try:
            return self.named(depend_on(self._function)(*map(detached, given.inputs), **named))
        except pt.PolytapeError as error:
            tensors = [name for name, x in named.items() if isinstance(x, pt.Tensor)]
            if tensors and isinstance(error, pt.RecordingError | pt.DTypeError):
                error.add_note(
                    f"It gets the parameters {listed(tensors)} as tensors. Declare one with "
                    "constant=True to get its value."
                )
            elif isinstance(error, pt.RecordingError):
                error.add_note("A function that reads values, as NumPy's do, is a step for cpu().")
            raise
        except (TypeError, AttributeError) as error:
            if any(isinstance(x, Frame) for x in given.inputs):
                error.add_note("It gets a Frame, whose to_rgb() is a tensor.")
            raise


class Model(DeviceStep):
    """A tape or an ONNX model. Its results go by name if the outputs are such, else in order."""

    def __init__(
        self, source: Any, name: str, inputs: Sequence[str], outputs: Sequence[str]
    ) -> None:
        super().__init__(name, inputs, outputs)
        if isinstance(source, str | os.PathLike):
            source = Path(source).resolve(strict=True)
            source = source if source.suffix.lower() == ".onnx" else pt.load(source)
        elif not (isinstance(source, pt.Tape | pt.Program) or hasattr(source, "fixed_inputs")):
            raise pt.DTypeError(
                f"a model is a path, a Tape, a Program or an ONNX Model, not {source!r:.60}: "
                "give a module or a function to apply"
            )
        self._source = source

    def record(self, given: Given, tape: Recording) -> Sequence[Any]:
        model = tape.once(functools.partial(self._opened, tape.engine))
        inputs = [as_tensor(x).detach() for x in given.inputs]
        if isinstance(model, pt.Program):
            result = model(*inputs)
        elif len(inputs) != len(model.inputs):
            raise PortError(
                f"it takes {listed(model.inputs)}, and has the inputs {listed(given.keys)}"
            )
        else:
            names = given.keys if set(given.keys) == set(model.inputs) else model.inputs
            _check_order(given.keys, list(names))
            result = model(dict(zip(names, inputs, strict=True)))
        if isinstance(result, Mapping) and not result.keys() >= set(self.outputs):
            _check_order(self.outputs, list(result))
            named = [key for key in self.outputs if not is_default_key(key)]
            if named and len(result) > len(self.outputs):
                absent = next(key for key in self.outputs if key not in result)
                raise PortError(unknown("output of the model", absent, result))
            result = list(result.values())
        several = isinstance(result, list | tuple)
        return self.named(tuple(result[: len(self.outputs)]) if several else result)

    def _opened(self, engine: pt.Engine) -> Any:
        if isinstance(self._source, Path):
            import polytape_onnx  # It needs an extra.

            return polytape_onnx.load(self._source, device=engine)
        is_tape = isinstance(self._source, pt.Tape)
        return engine.compile(self._source, tune="off") if is_tape else self._source


def _check_order(keys: Sequence[str], names: Sequence[str]) -> None:
    """Keys that go by position must not carry the name of another position."""
    for key, name in zip(keys, names, strict=False):
        if key != name and key in names and not is_default_key(key):
            raise PortError(
                f"{key!r} would stand for the model's {name!r}: use the model's own names "
                f"({listed(names)}), or their order"
            )


class Merge(DeviceStep):
    """Values of one shape as one. Weights go by key or by stream, and are 1 where left out."""

    keeps_pixels = True

    def __init__(
        self,
        how: str,
        weights: Mapping[str, float] | None,
        inputs: Sequence[str],
        outputs: Sequence[str],
    ) -> None:
        super().__init__(one_of(how, MERGES, "a merge"), inputs, outputs)
        if len(outputs) != 1:
            raise pt.ArgumentError(f"a merge has one output, not {listed(outputs)}")
        if (weights is not None) != (how == "weighted_average"):
            raise pt.ArgumentError("weighted_average takes weights, and no other merge does")
        if weights is not None and not (
            isinstance(weights, Mapping) and all(is_number(x) and x >= 0 for x in weights.values())
        ):
            raise pt.ArgumentError(f"weights are numbers from 0 on by name, not {weights!r:.60}")
        self.weights = dict(weights or {})

    def check(self, declared: Mapping[str, Parameter]) -> None:
        for name in self.weights if self.inputs != EVERYTHING else ():
            if not {name, f"stream_{name}"} & set(self.inputs):
                raise pt.ArgumentError(f"the weight {name!r} is for none of {listed(self.inputs)}")

    def admit(self, specs: Mapping[str, Spec]) -> None:
        if not specs:
            raise PortError("it has nothing to merge")
        if self.name not in ("first", "last") and len({x.shape for x in specs.values()}) > 1:
            found = listed(f"{key} is {spec}" for key, spec in specs.items())
            raise PortError(f"what is merged has one shape, and {found}", "SHAPE_INCOMPATIBLE")

    def record(self, given: Given, tape: Recording) -> Sequence[Any]:
        inputs = [as_tensor(x) for x in given.inputs]
        self.admit({key: x.spec for key, x in zip(given.keys, inputs, strict=True)})
        if self.name in ("first", "last"):
            return [given.inputs[0 if self.name == "first" else -1]]
        if self.name in _FOLDS:
            inputs.sort(key=lambda x: -x.dtype.itemsize)  # Narrow integers would add up to floats.
            if self.name == "sum" and len(inputs) == 1:  # It gets the dtype of a longer sum.
                inputs.append(pt.zeros_like(inputs[0]))
            return [functools.reduce(_FOLDS[self.name], inputs)]
        self._check_weights(given.keys)
        weights = [
            self.weights.get(key, self.weights.get(key.removeprefix("stream_"), 1))
            for key in given.keys
        ]
        total = sum(weights) or 1
        terms = [floats(x) * (w / total) for x, w in zip(inputs, weights, strict=True)]
        return [functools.reduce(pt.add, terms)]

    def _check_weights(self, keys: Sequence[str]) -> None:
        """A stream may be absent from one frame, so a start checks the names of streams."""
        if len(keys) > 1 and not any(key.startswith("stream_") for key in keys):
            unused = [name for name in self.weights if name not in keys]
            if unused and any(key not in self.weights for key in keys):
                raise PortError(f"the weight {unused[0]!r} is for none of {listed(keys)}")


class Split(DeviceStep):
    """A part for each output along an axis: of these sizes, or else of equal ones."""

    keeps_pixels = True

    def __init__(
        self, axis: int, parts: Sequence[int] | None, inputs: Sequence[str], outputs: Sequence[str]
    ) -> None:
        super().__init__("split", inputs, outputs)
        parts = None if parts is None else sizes(parts, "split")
        if len(inputs) != 1 or not outputs or (parts is not None and len(parts) != len(outputs)):
            raise pt.ArgumentError("split takes one input, and a size for each of its outputs")
        self._axis, self._sizes = axis, parts

    def record(self, given: Given, tape: Recording) -> Sequence[Any]:
        x = pt.moveaxis(as_tensor(given.inputs[0]), self._axis, 0)
        parts = self._sizes or [len(x) // len(self.outputs)] * len(self.outputs)
        if sum(parts) != len(x):
            raise pt.ShapeError(f"parts of {listed(parts)} do not make the {len(x)} of its axis")
        spans = itertools.pairwise(itertools.accumulate(parts, initial=0))
        return [pt.moveaxis(x[start:end], 0, self._axis) for start, end in spans]


class History(DeviceStep):
    """The last values of a port, along a new first axis."""

    keeps_pixels = True
    keeps_state = True

    def __init__(self, port: Output) -> None:
        super().__init__("history", [port.name], [port.name])
        self._slices = port.history or 1

    def record(self, given: Given, tape: Recording) -> Sequence[Any]:
        x = as_tensor(given.inputs[0])
        kept = tape.state(self.outputs[0], Spec((self._slices, *x.shape), x.dtype))
        return [kept.assign(pt.concat([kept[1:], x[None]]))]


class Stack(DeviceStep):
    """Values along a new first axis. Frames become their RGB."""

    keeps_pixels = True

    def record(self, given: Given, tape: Recording) -> Sequence[Any]:
        return [pt.stack([as_tensor(x) for x in given.inputs])]


class Colours(DeviceStep):
    """A frame's RGB, for a CPU function that takes only arrays."""

    keeps_pixels = True

    def record(self, given: Given, tape: Recording) -> Sequence[Any]:
        return [as_tensor(given.inputs[0])]


class Check(DeviceStep):
    """A port's check of a value whose shape is known only once its tape is recorded."""

    def __init__(self, admit: Callable[[Spec], None]) -> None:
        super().__init__("port", ["value"], [])
        self.admit = admit

    def record(self, given: Given, tape: Recording) -> Sequence[Any]:
        self.admit(spec_of(given.inputs[0]))
        return []
