"""A loaded model: its weights on an engine, and a cached recording for each input signature."""

from __future__ import annotations

import dataclasses
import functools
import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from types import MappingProxyType
from typing import Any, NamedTuple

import numpy as np
import onnx

import polytape as pt
from polytape.plugin import unguarded
from polytape_onnx._analysis import ModelInfo, analyze
from polytape_onnx._errors import ModelError, error_context
from polytape_onnx._files import TensorReader, decode_model, read_model
from polytape_onnx._graph import Graph
from polytape_onnx._limits import MAX_FIXED_ELEMENTS, Budget
from polytape_onnx._ports import Port, check_input, conflicting_sizes, dimensions_of, example
from polytape_onnx._record import record
from polytape_onnx._values import Value, stored

_KEY = ""  # The name of the argument that is no input of the model.


class _FixedInput(NamedTuple):
    """The value of an input that a recording is specialized for."""

    name: str
    shape: tuple[int, ...]
    dtype: np.dtype
    data: bytes


@dataclasses.dataclass(frozen=True)
class _CacheKey:
    """Selects a recording, together with the types of the run-time inputs."""

    fixed: tuple[_FixedInput, ...]


class Model:
    """An ONNX model with its weights on an engine. `load` creates one.

    The dynamic sizes of its inputs are dimensions, so one compilation serves all of their values.
    It is recorded again for each value of its `fixed_inputs`. Shape arithmetic and operations on
    constants of up to 1,024 elements are folded while recording.

    Initializers are uploaded once and shared by all recordings. On a tape they are state, under
    their ONNX names; scalars and short integer lists become constants instead. A model is pickled
    with its weights, and unpickled onto the current engine.

    Attributes:
        inputs: A `Port` for each required input, by name.
        outputs: A `Port` for each output, by name.
        fixed_inputs: The names of the small inputs that are options: shapes, axes and flags.
        engine: The engine that the model runs on.
    """

    def __init__(
        self,
        info: ModelInfo,
        tensors: Iterable[tuple[str, np.ndarray]],
        device: pt.Engine | str | None,
        cache_size: int,
    ) -> None:
        if cache_size < 0:
            raise pt.ArgumentError("cache_size cannot be negative")
        self.engine = _engine(device)
        self._stored = [(name, stored(name, array, self.engine)) for name, array in tensors]
        self._info, self._cache_size = dataclasses.replace(info, tensors=[]), cache_size
        self.inputs: Mapping[str, Port] = MappingProxyType(info.required)
        self.outputs: Mapping[str, Port] = MappingProxyType(info.outputs)
        self.fixed_inputs = tuple(name for name in info.required if name in info.fixed)
        self._ports, self._needed_by = info.inputs, info.fixed
        # A bound method would form a reference cycle, and keep the weights until the next
        # collection.
        run = functools.partial(_run, info.graph, [x for _, x in self._stored], info.outputs)
        # The second is for calls in which sizes of the same name differ.
        self._jits = [
            pt.jit(run, cache_size=cache_size, dynamic=dimensions_of(self._ports, shared=shared))
            for shared in (True, False)
        ]

    def __call__(
        self, inputs: Mapping[str, Any] | None = None, /, **named: Any
    ) -> dict[str, pt.Tensor]:
        """Run the model, and return a dict of output tensors by name.

        An input must have exactly its declared dtype, or be Python numbers that fit in it. An input
        with an initializer is optional. The model can be called inside a `jit` function, if its
        fixed inputs are host data. Exporters often give unrelated sizes one name, so these may
        differ if the model's ops allow it.

        Args:
            inputs: The inputs by name.
            **named: The inputs as keywords.

        Raises:
            UnsupportedError: For the cases that depend on shapes, values or the device. The
                package's documentation lists them.
            OutOfMemoryError: If the model computes a tensor that is too large for the device.
        """
        key, arguments = self._bind(_merge_inputs(inputs, named))
        with self._function_for(arguments) as function:
            return function(**arguments, **{_KEY: key})

    def tape(self, inputs: Mapping[str, Any] | None = None, /, **named: Any) -> pt.Tape:
        """Record a call as a tape, which runs without the `onnx` package.

        The inputs are given as for a call, but one with a fully static shape can be omitted. The
        tape's arguments are the inputs in the model's order, without the `fixed_inputs`. It
        takes any value of a dynamic size, unless the model holds only for that of the example.

        Raises:
            TapeError: If an input with a dynamic shape, or a fixed input, is omitted.
        """
        given = _merge_inputs(inputs, named)
        self._check_names(given)
        absent = [port for name, port in self.inputs.items() if name not in given]
        needed = [text for text in map(self._describe_missing, absent) if text]
        if needed:
            raise pt.TapeError(f"to be recorded, the model needs {' and '.join(needed)}")
        given |= {port.name: example(port, port.shape or ()) for port in absent}
        key, arguments = self._bind(given)
        with self._function_for(arguments) as function:
            return function.tape(**arguments, **{_KEY: key})

    @contextmanager
    def _function_for(self, arguments: Mapping[str, Any]) -> Iterator[Any]:
        conflict = conflicting_sizes(self._ports, arguments)
        try:
            with self.engine.activate():
                yield self._jits[conflict is not None]
        except pt.ShapeError as error:
            if conflict is None:
                raise
            raise pt.ShapeError(f"{conflict}: {error}") from None

    def __reduce__(self) -> tuple[Any, ...]:
        tensors = [(name, value.known()) for name, value in self._stored]
        return Model, (self._info, tensors, None, self._cache_size)

    def __repr__(self) -> str:
        inputs = ", ".join(f"{name}: {port}" for name, port in self.inputs.items())
        return f"<Model: ({inputs}) -> {', '.join(self.outputs)} on {self.engine.device.id}>"

    def _describe_missing(self, port: Port) -> str | None:
        if port.name in self._needed_by:
            return f"the value of {port.name!r}"
        is_static = port.shape is not None and all(isinstance(size, int) for size in port.shape)
        return None if is_static else f"an example or the shape of {port.name!r} ({port})"

    def _check_names(self, given: Mapping[str, Any]) -> None:
        if unknown := [repr(name) for name in given if name not in self._ports]:
            raise pt.ArgumentError(
                f"there is no input {', '.join(unknown)}; {self._describe_inputs()}"
            )

    def _describe_inputs(self) -> str:
        inputs = ", ".join(f"{name}: {port}" for name, port in self.inputs.items())
        return f"the model takes ({inputs})"

    def _bind(self, given: Mapping[str, Any]) -> tuple[_CacheKey, dict[str, Any]]:
        self._check_names(given)
        if missing := [repr(name) for name in self.inputs if name not in given]:
            raise pt.ArgumentError(
                f"the input {', '.join(missing)} is missing; {self._describe_inputs()}"
            )
        checked = {
            name: check_input(p, given[name]) for name, p in self._ports.items() if name in given
        }
        options = [
            x for x in checked if x in self._needed_by and checked[x].size <= MAX_FIXED_ELEMENTS
        ]
        fixed = tuple(self._fix(name, checked.pop(name)) for name in options)
        return _CacheKey(fixed), checked

    def _fix(self, name: str, x: pt.Tensor | np.ndarray) -> _FixedInput:
        try:
            return _FixedInput(name, x.shape, x.dtype, np.asarray(x).tobytes())
        except pt.RecordingError:
            raise pt.RecordingError(
                f"{self._needed_by[name]} needs the value of the input {name!r}, but the values of "
                "tensors are unknown inside jit. Close over an array, or pass a tuple"
            ) from None


def load(
    model: str | os.PathLike[str] | bytes | onnx.ModelProto,
    *,
    device: pt.Engine | str | None = None,
    cache_size: int = 32,
) -> Model:
    """Validate an ONNX model and upload its weights.

    External data is read now, and only from the model's folder; the symlinks of Hugging Face's
    cache count as that folder. A data file that is longer than the model needs logs a warning. A
    file of the right size with the wrong contents is detected only if the model has a checksum for
    it.

    Args:
        model: A path, the bytes of a model, or a `ModelProto`.
        device: An engine or a device name. The default is the current engine.
        cache_size: How many of the most recent recordings the model keeps compiled.

    Raises:
        UnsupportedError: Lists every unsupported op, attribute and dtype, including those in
            branches and functions. It is raised before anything is uploaded.
        ModelError: If the model or its external data is incomplete, damaged or inconsistent.

    Example:
        >>> import onnx, polytape_onnx
        >>> proto = onnx.parser.parse_model('''
        ...     <ir_version: 10, opset_import: ["": 18]>
        ...     g (float[n] x) => (float[n] y) { y = Relu(x) }''')
        >>> model = polytape_onnx.load(proto)
        >>> model(x=[-1, 2])["y"].tolist()
        [0.0, 2.0]
        >>> model.inputs["x"].shape
        ('n',)
    """
    if isinstance(model, bytes | onnx.ModelProto):
        with error_context("the model"):
            proto = decode_model(model) if isinstance(model, bytes) else model
            return _build_model(proto, None, device, cache_size)
    if not isinstance(model, str | os.PathLike):
        raise pt.ArgumentError(
            f"load takes a path, bytes or a ModelProto, not {type(model).__name__}"
        )
    with error_context(os.fspath(model)):
        return _build_model(read_model(Path(model)), Path(model), device, cache_size)


def _build_model(
    proto: onnx.ModelProto, path: Path | None, device: pt.Engine | str | None, cache_size: int
) -> Model:
    reader = TensorReader(path)
    info = analyze(proto, reader)
    tensors = ((name, reader.read(name, x)) for name, x in info.tensors)
    model = Model(info, tensors, device, cache_size)
    reader.warn_of_unused_data()
    return model


def _engine(device: pt.Engine | str | None) -> pt.Engine:
    if isinstance(device, pt.Engine):
        return device
    return pt.current_engine() if device is None else pt.Engine(device)


def _merge_inputs(inputs: Mapping[str, Any] | None, named: Mapping[str, Any]) -> dict[str, Any]:
    if inputs is not None and not isinstance(inputs, Mapping):
        raise pt.ArgumentError(
            f"a model takes its inputs by name, as keywords or a dict, not {type(inputs).__name__}"
        )
    if duplicates := named.keys() & (inputs or {}).keys():
        raise pt.ArgumentError(f"the input {min(duplicates)!r} is given twice")
    return {**(inputs or {}), **named}


def _run(
    graph: Graph, values: Sequence[Value], ports: Mapping[str, Port], /, **given: Any
) -> dict[str, pt.Tensor]:
    inputs = {name: Value(x) for name, x in given.items() if name != _KEY}
    for name, shape, dtype, data in given[_KEY].fixed:
        inputs[name] = Value(array=np.frombuffer(data, dtype).reshape(shape))
    with pt.autocast(enabled=False):  # The model declares the dtype of every value.
        results = unguarded(record, graph, inputs, values, Budget())
    outputs = {}
    for name, value in zip(graph.outputs, results, strict=True):
        if not isinstance(value, Value):
            raise pt.UnsupportedError(f"the output {name!r} is a sequence, not a tensor")
        if ports[name].dtype is not None and ports[name].dtype != value.spec.dtype:
            raise ModelError(f"the output {name!r} is declared {ports[name]}, but is {value.spec}")
        outputs[name] = value.recorded()
    return outputs
