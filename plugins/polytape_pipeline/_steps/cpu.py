"""The steps that run on the host."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

import polytape as pt
from polytape_pipeline._errors import PortError, check_choice, check_count, join_names, unknown_name
from polytape_pipeline._steps.registry import CPU_OPS, PASSTHROUGH_OPS
from polytape_pipeline._steps.step import HostStep, StepArguments, parameter_keywords
from polytape_pipeline._values import Data, copy_host_data, to_data

EXECUTORS = ("inline", "thread", "process")


class CpuFunction(HostStep):
    """A step that calls a function of arrays and frames, with the parameters in its signature."""

    accepts_missing = True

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
        self.function, self.executor = function, check_choice(executor, EXECUTORS, "an executor")
        self.workers = check_count(workers, "workers")
        if executor == "inline" and workers > 1:
            raise pt.ArgumentError("several workers need the executor 'thread' or 'process'")
        self._keywords: dict[tuple[str, ...], list[str]] = {}

    def run(self, function: Callable[..., Any], call: StepArguments) -> Mapping[str, Data]:
        values = call.parameters.values
        known = tuple(values)
        names = self._keywords.get(known)
        if names is None:
            names = self._keywords[known] = parameter_keywords(
                self.function, len(self.inputs), known
            )
        try:
            result = function(*call.inputs, **{name: values[name] for name in names})
        except ValueError as error:
            if "read-only" in str(error):
                error.add_note("A CPU step's inputs are shared with other steps: write to a copy.")
            raise
        pairs = zip(self.outputs, self.unpack(result), strict=True)
        return {
            key: _copy_result(x, key, call, fresh=self.executor == "process") for key, x in pairs
        }


class CpuOp(HostStep):
    """A step that calls a registered CPU op, which takes and returns arrays by key."""

    takes_frames = False

    def __init__(
        self, name: str, inputs: Sequence[str], outputs: Sequence[str], named: Mapping[str, Any]
    ) -> None:
        super().__init__(name, inputs, outputs, named.values())
        if name not in CPU_OPS:
            raise pt.ArgumentError(unknown_name("CPU op", name, CPU_OPS))
        self.function, self._named = CPU_OPS[name], named

    @property
    def written(self) -> Sequence[str]:
        return self.outputs or (("output",) if self.name in PASSTHROUGH_OPS else ())

    def run(self, function: Callable[..., Any], call: StepArguments) -> Mapping[str, Data]:
        arrays = dict(zip(call.keys, call.inputs, strict=True))
        shapes = {key: x.shape for key, x in arrays.items()}
        named = {name: call.resolved(x) for name, x in self._named.items()}
        result = function(arrays, dict(shapes), {**named, **call.parameters.values})
        if not isinstance(result, Mapping):
            raise pt.DTypeError(f"a CPU op must return a dict of arrays by key, not {result!r:.60}")
        written = {}
        for key, x in result.items():
            if not key.endswith("_shape"):
                data = _reshape_result(key, _copy_result(x, key, call), result, shapes)
                is_reshaped = key == "input" and data.shape != shapes.get(key, data.shape)
                if is_reshaped and key not in self.outputs:
                    key = f"derived_input_{'x'.join(map(str, data.shape))}"
                written[key] = data
        if len(self.outputs) == 1 and written.keys() == {"output"}:
            return {self.outputs[0]: written["output"]}
        if missing := [key for key in self.outputs if key not in written]:
            raise PortError(
                f"the op must produce {missing[0]!r}, but returned {join_names(written)}"
            )
        return written


def _copy_result(result: Any, key: str, call: StepArguments, *, fresh: bool = False) -> Any:
    """Copy a result, because the function may reuse its buffer, unless it is `fresh`."""
    if any(result is x for x in call.inputs) and result is not None:
        return result
    data = to_data(result, f"the result {key!r}")
    return data if fresh else copy_host_data(data)


def _reshape_result(
    key: str, data: np.ndarray, result: Mapping[str, Any], inputs: Mapping[str, tuple[int, ...]]
) -> np.ndarray:
    """Reshape a result to `KEY_shape`, or a flat one to the shape of an input of equal size."""
    declared = result.get(f"{key}_shape", result.get(f"{key}__shape"))
    if declared is not None and np.size(declared):
        shape = tuple(map(int, np.ravel(declared)))
        if math.prod(shape) != data.size or min(shape) < 0:
            raise pt.ShapeError(f"{key}_shape is {shape}, but {key} has {data.size} elements")
        return data.reshape(shape)
    if data.ndim > 1:
        return data
    shapes = (inputs.get("input"), inputs.get("output"), *inputs.values())
    shape = next((x for x in shapes if x is not None and math.prod(x) == data.size), (data.size,))
    return data if data.shape == shape else data.reshape(shape)
