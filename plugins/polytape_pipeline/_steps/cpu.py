"""The steps that run on the host."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

import polytape as pt
from polytape_pipeline._errors import PortError, count, listed, one_of, unknown
from polytape_pipeline._steps.registry import CPU_OPS, PASSING_OPS
from polytape_pipeline._steps.step import Given, HostStep, keywords_of
from polytape_pipeline._values import Data, admitted, copied

EXECUTORS = ("inline", "thread", "process")


class CpuFunction(HostStep):
    """A function of arrays and frames, which gets the parameters that it names."""

    takes_absent = True

    def __init__(
        self,
        function: Callable[..., Any],
        name: str,
        inputs: Sequence[str],
        outputs: Sequence[str],
        executor: str,
        workers: int,
    ) -> None:
        super().__init__(name, inputs, outputs)
        self.function, self.executor = function, one_of(executor, EXECUTORS, "an executor")
        self.workers = count(workers, "workers")
        if executor == "inline" and workers > 1:
            raise pt.ArgumentError("several workers need the executor 'thread' or 'process'")
        self._keywords: dict[tuple[str, ...], list[str]] = {}

    def run(self, function: Callable[..., Any], given: Given) -> Mapping[str, Data]:
        values = given.parameters.values
        if (names := self._keywords.get(known := tuple(values))) is None:
            names = self._keywords[known] = keywords_of(self.function, len(self.inputs), known)
        try:
            result = function(*given.inputs, **{name: values[name] for name in names})
        except ValueError as error:
            if "read-only" in str(error):
                error.add_note("A CPU step's inputs are shared with other steps: write to a copy.")
            raise
        pairs = zip(self.outputs, self.named(result), strict=True)
        return {key: _owned(x, key, given, fresh=self.executor == "process") for key, x in pairs}


class CpuOp(HostStep):
    """A registered function of arrays by key, whose results give their own keys."""

    takes_frames = False

    def __init__(
        self, name: str, inputs: Sequence[str], outputs: Sequence[str], named: Mapping[str, Any]
    ) -> None:
        super().__init__(name, inputs, outputs, named.values())
        if name not in CPU_OPS:
            raise pt.ArgumentError(unknown("CPU op", name, CPU_OPS))
        self.function, self._named = CPU_OPS[name], named

    @property
    def written(self) -> Sequence[str]:
        return self.outputs or (("output",) if self.name in PASSING_OPS else ())

    def run(self, function: Callable[..., Any], given: Given) -> Mapping[str, Data]:
        arrays = dict(zip(given.keys, given.inputs, strict=True))
        shapes = {key: x.shape for key, x in arrays.items()}
        named = {name: given.resolved(x) for name, x in self._named.items()}
        result = function(arrays, dict(shapes), {**named, **given.parameters.values})
        if not isinstance(result, Mapping):
            raise pt.DTypeError(f"it must return arrays by key, and gave {result!r:.60}")
        written = {}
        for key, x in result.items():
            if not key.endswith("_shape"):
                data = _shaped(key, _owned(x, key, given), result, shapes)
                is_reshaped = key == "input" and data.shape != shapes.get(key, data.shape)
                if is_reshaped and key not in self.outputs:
                    key = f"derived_input_{'x'.join(map(str, data.shape))}"
                written[key] = data
        if len(self.outputs) == 1 and written.keys() == {"output"}:
            return {self.outputs[0]: written["output"]}
        if missing := [key for key in self.outputs if key not in written]:
            raise PortError(f"it must give {missing[0]!r}, and gave {listed(written)}")
        return written


def _owned(result: Any, key: str, given: Given, *, fresh: bool = False) -> Any:
    """The function may fill what it has returned again, so that is copied."""
    if any(result is x for x in given.inputs) and result is not None:
        return result
    data = admitted(result, f"its result {key!r}")
    return data if fresh else copied(data)


def _shaped(
    key: str, data: np.ndarray, result: Mapping[str, Any], inputs: Mapping[str, tuple[int, ...]]
) -> np.ndarray:
    """By `KEY_shape`. Else flat data takes the shape of an input with as many elements."""
    told = result.get(f"{key}_shape", result.get(f"{key}__shape"))
    if told is not None and np.size(told):
        if math.prod(shape := tuple(map(int, np.ravel(told)))) != data.size or min(shape) < 0:
            raise pt.ShapeError(f"{key}_shape is {shape}, and {key} has {data.size} elements")
        return data.reshape(shape)
    if data.ndim > 1:
        return data
    shapes = (inputs.get("input"), inputs.get("output"), *inputs.values())
    shape = next((x for x in shapes if x is not None and math.prod(x) == data.size), (data.size,))
    return data if data.shape == shape else data.reshape(shape)
