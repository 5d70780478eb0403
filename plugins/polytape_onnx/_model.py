"""A loaded model: its weights on an engine, and a recording for each kind of call."""

from __future__ import annotations

import dataclasses
import functools
import os
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from types import MappingProxyType
from typing import Any, NamedTuple

import numpy as np
import onnx

import polytape as pt
from polytape_onnx._errors import ModelError, within
from polytape_onnx._files import TensorReader, decode_model, read_model
from polytape_onnx._graph import Graph
from polytape_onnx._limits import SequenceReads
from polytape_onnx._outline import Outline, outline
from polytape_onnx._ports import Port, admitted, example
from polytape_onnx._record import record
from polytape_onnx._values import Value, stored

_FIXED_ELEMENTS = 256  # An input with more than this is data, and no shape or list of axes.


class _Fixed(NamedTuple):
    """The value of an input that a recording is made for."""

    name: str
    shape: tuple[int, ...]
    dtype: np.dtype
    data: bytes


@dataclasses.dataclass(frozen=True)
class _Kind:
    """What selects a recording, beside the types of the run-time inputs that `names` lists."""

    names: tuple[str, ...]
    fixed: tuple[_Fixed, ...]


class Model:
    """Call it with the inputs by name, as keywords or in a mapping, for a dict of the outputs.

    `load` makes one. `inputs` and `outputs` give each one's `dtype` and `shape` by its name, and
    `fixed_inputs` names those whose values select a recording. It is pickled with its weights, and
    unpickled onto the current engine.
    """

    def __init__(
        self,
        found: Outline,
        tensors: Iterable[tuple[str, np.ndarray]],
        device: pt.Engine | str | None,
        cache_size: int,
    ) -> None:
        if cache_size < 0:
            raise pt.ArgumentError("cache_size cannot be negative")
        self.engine = _engine(device)
        self._stored = [(name, stored(name, array, self.engine)) for name, array in tensors]
        self._outline, self._cache_size = dataclasses.replace(found, tensors=[]), cache_size
        self.inputs: Mapping[str, Port] = MappingProxyType(found.required)
        self.outputs: Mapping[str, Port] = MappingProxyType(found.outputs)
        self.fixed_inputs = tuple(name for name in found.required if name in found.fixed)
        self._ports, self._needed_by = found.inputs, found.fixed
        # Not a method, whose cycle would keep the weights until the next garbage collection.
        run = functools.partial(_run, found.graph, [x for _, x in self._stored], found.outputs)
        self._jit = pt.jit(run, cache_size=cache_size)

    def __call__(
        self, inputs: Mapping[str, Any] | None = None, /, **named: Any
    ) -> dict[str, pt.Tensor]:
        kind, arguments = self._bind(_merged(inputs, named))
        with self.engine.activate():
            return self._jit(kind, *arguments)

    def tape(self, inputs: Mapping[str, Any] | None = None, /, **named: Any) -> pt.Tape:
        """The tape for such a call. An input whose shape the model gives in full can be left out.

        Its arguments are the inputs in the model's order, less those in `fixed_inputs`.
        """
        given = _merged(inputs, named)
        self._refuse_unknown(given)
        absent = [port for name, port in self.inputs.items() if name not in given]
        if open_ := [text for port in absent if (text := self._what_is_open(port))]:
            raise pt.TapeError(f"a tape has fixed shapes, so it needs {' and '.join(open_)}")
        given |= {port.name: example(port, port.shape or ()) for port in absent}
        kind, arguments = self._bind(given)
        with self.engine.activate():
            return dataclasses.replace(self._jit.tape(kind, *arguments), arguments=kind.names)

    def __reduce__(self) -> tuple[Any, ...]:
        tensors = [(name, value.known()) for name, value in self._stored]
        return Model, (self._outline, tensors, None, self._cache_size)

    def __repr__(self) -> str:
        inputs = ", ".join(f"{name}: {port}" for name, port in self.inputs.items())
        return f"<Model: ({inputs}) -> {', '.join(self.outputs)} on {self.engine.device.id}>"

    def _what_is_open(self, port: Port) -> str | None:
        if port.name in self._needed_by:
            return f"the value of {port.name!r}"
        closed = port.shape is not None and all(isinstance(size, int) for size in port.shape)
        return None if closed else f"an example or the shape of {port.name!r} ({port})"

    def _refuse_unknown(self, given: Mapping[str, Any]) -> None:
        if unknown := [repr(name) for name in given if name not in self._ports]:
            raise pt.ArgumentError(f"the model has no input {', '.join(unknown)}; {self._takes()}")

    def _takes(self) -> str:
        return f"it takes ({', '.join(f'{name}: {port}' for name, port in self.inputs.items())})"

    def _bind(self, given: Mapping[str, Any]) -> tuple[_Kind, list[pt.Tensor | np.ndarray]]:
        self._refuse_unknown(given)
        if missing := [repr(name) for name in self.inputs if name not in given]:
            raise pt.ArgumentError(
                f"the model lacks its input {', '.join(missing)}; {self._takes()}"
            )
        found = {name: admitted(p, given[name]) for name, p in self._ports.items() if name in given}
        fixed = tuple(self._fix(name, x) for name, x in found.items() if name in self._needed_by)
        running = {name: x for name, x in found.items() if name not in self._needed_by}
        return _Kind(tuple(running), fixed), list(running.values())

    def _fix(self, name: str, x: pt.Tensor | np.ndarray) -> _Fixed:
        if x.size > _FIXED_ELEMENTS:
            raise pt.UnsupportedError(
                f"{self._needed_by[name]} has a shape or a condition that depends on the data: on "
                f"the {x.size} elements of the input {name!r}, where {_FIXED_ELEMENTS} is the most"
            )
        try:
            return _Fixed(name, x.shape, x.dtype, np.asarray(x).tobytes())
        except pt.RecordingError:
            raise pt.RecordingError(
                f"{self._needed_by[name]} needs the value of the input {name!r}, which a jit "
                "function does not have of its tensors: close over an array, or pass a tuple"
            ) from None


def load(
    model: str | os.PathLike[str] | bytes | onnx.ModelProto,
    *,
    device: pt.Engine | str | None = None,
    cache_size: int = 32,
) -> Model:
    """Check a model and put its weights on a device, by default the current engine.

    It is recorded and compiled for each set of input shapes, and the last `cache_size` are kept.
    """
    if isinstance(model, bytes | onnx.ModelProto):
        with within("the model"):
            proto = decode_model(model) if isinstance(model, bytes) else model
            return _opened(proto, None, device, cache_size)
    if not isinstance(model, str | os.PathLike):
        raise pt.ArgumentError(
            f"load takes a path, bytes or a ModelProto, not {type(model).__name__}"
        )
    with within(os.fspath(model)):
        return _opened(read_model(Path(model)), Path(model), device, cache_size)


def _opened(
    proto: onnx.ModelProto, path: Path | None, device: pt.Engine | str | None, cache_size: int
) -> Model:
    reader = TensorReader(path)
    found = outline(proto, reader)
    tensors = ((name, reader.read(name, x)) for name, x in found.tensors)
    model = Model(found, tensors, device, cache_size)
    reader.warn_of_surplus()
    return model


def _engine(device: pt.Engine | str | None) -> pt.Engine:
    if isinstance(device, pt.Engine):
        return device
    return pt.current_engine() if device is None else pt.Engine(device)


def _merged(inputs: Mapping[str, Any] | None, named: Mapping[str, Any]) -> dict[str, Any]:
    if inputs is not None and not isinstance(inputs, Mapping):
        raise pt.ArgumentError(
            f"a model takes its inputs by name, as keywords or a dict, not {type(inputs).__name__}"
        )
    if twice := named.keys() & (inputs or {}).keys():
        raise pt.ArgumentError(f"the input {min(twice)!r} is given twice")
    return {**(inputs or {}), **named}


def _run(
    graph: Graph, values: Sequence[Value], ports: Mapping[str, Port], kind: _Kind, *xs: pt.Tensor
) -> dict[str, pt.Tensor]:
    inputs = {name: Value(x) for name, x in zip(kind.names, xs, strict=True)}
    for name, shape, dtype, data in kind.fixed:
        inputs[name] = Value(array=np.frombuffer(data, dtype).reshape(shape))
    with pt.autocast(enabled=False):  # A model says which dtype each of its values has.
        results = record(graph, inputs, values, SequenceReads())
    outputs = {}
    for name, value in zip(graph.outputs, results, strict=True):
        if not isinstance(value, Value):
            raise pt.UnsupportedError(f"the output {name!r} is a sequence, and no tensor")
        if ports[name].dtype is not None and ports[name].dtype != value.spec.dtype:
            raise ModelError(f"the output {name!r} is declared {ports[name]}, and is {value.spec}")
        outputs[name] = value.recorded()
    return outputs
