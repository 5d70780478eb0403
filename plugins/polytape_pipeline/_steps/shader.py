"""The step that records a WGSL shader on a tape, between the fused kernels."""

from __future__ import annotations

import math
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import polytape as pt
import polytape_webgpu
from polytape.op import Spec
from polytape_pipeline._errors import PortError, check_count, join_names
from polytape_pipeline._parameters import Parameter
from polytape_pipeline._ports import Output, ShapeRule, check_shape
from polytape_pipeline._steps import shader_wrapper
from polytape_pipeline._steps.preprocessor import Template, referenced_parameters, with_constants
from polytape_pipeline._steps.step import (
    DeviceStep,
    Recording,
    StepArguments,
    parameter_keywords,
    reference,
)
from polytape_pipeline._values import as_tensor

_DEFAULT_WORKGROUP_SIZE = 64
_MAX_WORKGROUPS = 65535  # The maximum number of workgroups along one axis.


class Shader(DeviceStep):
    """A WGSL step. Group 0 binds the inputs and then the outputs, and parameters are constants.

    Args:
        reuse: Start each output with its contents after the previous frame.
        aligned: Require all inputs to have the same number of elements.
        within_input: Run a body only up to the end of the first input, rather than for every
            element of the output.
    """

    backend = "webgpu"

    def __init__(
        self,
        source: str,
        name: str,
        inputs: Sequence[str],
        outputs: Sequence[str],
        constants: Mapping[str, Any],
        *,
        threads: int | None = None,
        shape: Any = None,
        dtype: Any = pt.float32,
        grid: Any = None,
        reuse: bool = True,
        aligned: bool = True,
        within_input: bool = True,
    ) -> None:
        super().__init__(name, inputs, outputs)
        self._source, self._constants, self._dtype = source, dict(constants), dtype
        self._threads, self._shape, self._grid = threads, Output(name, shape).shape, grid
        self.keeps_state, self._aligned, self._within_input = reuse, aligned, within_input

    def check(self, declared: Mapping[str, Parameter]) -> None:
        self._template()

    def uses(
        self, declared: Mapping[str, Parameter], ports: Mapping[str, Output]
    ) -> dict[str, bool]:
        names = {x[1] for x in map(reference, self._constants.values()) if x}
        for rule in (self._grid, *(self._shape_of(key, ports) for key in self.outputs)):
            names.update(_as_rule(rule).parameters(declared))
        names.update(referenced_parameters(self._source, declared))
        return {name: True for name in names if name in declared}

    def record(self, call: StepArguments, tape: Recording) -> Sequence[Any]:
        template, threads = self._template()
        inputs = [as_tensor(x) for x in call.inputs]
        shapes = {key: x.shape for key, x in zip(call.keys, inputs, strict=True)}
        if self._aligned and len({x.size for x in inputs}) > 1:
            found = join_names(f"{key} is {shape}" for key, shape in shapes.items())
            raise PortError(
                f"the shader's inputs must have the same number of elements, but {found}",
                "SHAPE_INCOMPATIBLE",
            )
        parameters = call.parameters.values
        specs = [
            Spec(
                _evaluate_shape(self._shape_of(key, tape.ports), key, shapes, parameters),
                self._dtype,
            )
            for key in self.outputs
        ]
        results = [pt.zeros(spec.shape, dtype=spec.dtype) for spec in specs]
        if not (specs[0].size and all(x.size for x in inputs)):
            return results
        values = self._values(call)
        counts = len(inputs), len(specs), threads
        text = shader_wrapper.complete_shader(
            template.expanded(values), *counts, self._dtype, within_input=self._within_input
        )
        covered = min(inputs[0].size, specs[0].size) if self._within_input else specs[0].size
        if self._grid is not None:  # A custom grid may skip elements.
            covered = 0
        overwrites = text.overwrites and all(spec.size <= covered for spec in specs)
        with _compile(with_constants(text.source, values), len(inputs), tape.engine) as shader:
            bound = _used_bindings(shader, len(inputs), len(specs))
            written = [slot - len(inputs) for slot in bound if slot >= len(inputs)]
            operands = [
                _convert_input(inputs[slot], x) for slot, x in bound.items() if slot < len(inputs)
            ]
            reuse = self.keeps_state and not overwrites
            kept = [tape.state(self.outputs[k], specs[k]) for k in written if reuse]
            if self._grid is None:
                grid = _default_grid(specs[0].size, (shader.threads or [threads])[0], text.source)
            else:
                grid = _evaluate_shape(self._grid, "the grid", shapes, parameters)
            op = shader.as_op(
                "wgsl_step",
                rule=lambda *operands: [specs[k] for k in written],
                outputs=[bound[len(inputs) + k].name for k in written],
                grid=lambda *operands: grid,
                zeroed=not overwrites,
                initial=reuse,
            )
        returned = op(*operands, *kept)
        outputs = returned if len(written) > 1 else [returned]
        for state, result in zip(kept, outputs, strict=False):
            state.assign(result)
        by_index = dict(zip(written, outputs, strict=True))
        return [by_index.get(k, zeros) for k, zeros in enumerate(results)]

    def _template(self) -> tuple[Template, int]:
        if not (self.inputs and self.outputs):
            raise pt.ArgumentError("a shader needs an input and an output: name their keys")
        threads = (
            _DEFAULT_WORKGROUP_SIZE
            if self._threads is None
            else check_count(self._threads, "workgroup_size")
        )
        return Template(self._source), threads

    def _shape_of(self, key: str, ports: Mapping[str, Output]) -> Any:
        return ports[key].shape if self._shape is None and key in ports else self._shape

    def _values(self, call: StepArguments) -> dict[str, Any]:
        """Merge the constants. Stage parameters override them, except for `param:` references."""
        values = {**self._constants, **call.parameters.values}
        for name, value in self._constants.items():
            found = reference(value)
            if found and found[0] == "param":
                values[name] = call.resolved(value)
        return values


def _as_rule(shape: Any) -> ShapeRule:
    if isinstance(shape, ShapeRule):
        return shape
    if shape is None:
        return ShapeRule(lambda shapes, values: next(iter(shapes.values())), lambda known: ())
    if not callable(shape):
        return ShapeRule(lambda shapes, values: shape, lambda known: ())
    function: Callable[..., Any] = shape
    return ShapeRule(
        lambda shapes, values: function(
            shapes, **{name: values[name] for name in parameter_keywords(function, 1, values)}
        ),
        lambda known: parameter_keywords(function, 1, known),
    )


def _evaluate_shape(
    rule: Any, what: str, shapes: Mapping[str, tuple[int, ...]], parameters: Mapping[str, Any]
) -> tuple[int, ...]:
    return check_shape(_as_rule(rule).compute(shapes, parameters), what)


def _compile(source: str, inputs: int, engine: pt.Engine) -> polytape_webgpu.Shader:
    """Compile a shader, with read-only inputs if it does not write them, which avoids copies."""
    with polytape_webgpu.Shader(shader_wrapper.with_access(source), device=engine) as writable:
        read = [x.name for x in writable.parameters if x.slot < (0, inputs)]
    try:
        return polytape_webgpu.Shader(shader_wrapper.with_access(source, read), device=engine)
    except pt.CompileError:
        return polytape_webgpu.Shader(shader_wrapper.with_access(source), device=engine)


def _used_bindings(shader: polytape_webgpu.Shader, inputs: int, outputs: int) -> dict[int, Any]:
    """Return the variables that the shader uses, by binding number."""
    used = [x for x in shader.parameters if x.used]
    for variable in used:
        if variable.slot >= (0, inputs + outputs):
            raise PortError(
                f"nothing is bound to {variable.name!r} at @group({variable.slot[0]}) "
                f"@binding({variable.slot[1]}): group 0 has {inputs} inputs and {outputs} outputs"
            )
    if not any(x.slot[1] >= inputs for x in used):
        raise PortError(f"the shader uses no output: the first is at @binding({inputs})")
    return {x.slot[1]: x for x in used}


def _convert_input(x: pt.Tensor, variable: Any) -> pt.Tensor:
    """Convert real numbers for an f32 buffer. Other buffers take the data unchanged."""
    return x.astype(pt.float32) if variable.dtypes == (pt.float32,) and x.dtype.kind != "c" else x


def _default_grid(elements: int, threads: int, source: str) -> tuple[int, ...]:
    """Return a grid with one thread for each element, overflowing from x into y."""
    groups = math.ceil(elements / threads)
    if groups > _MAX_WORKGROUPS and not re.search(r"\.\s*x?yz?\b|\[1u?\]|num_workgroups", source):
        raise pt.ShapeError(
            f"{elements} elements need more than {_MAX_WORKGROUPS} workgroups of {threads}, but "
            "the shader reads only x: use larger workgroups, or the index id.x + id.y * "
            "num_workgroups.x * size"
        )
    return min(groups, _MAX_WORKGROUPS), math.ceil(groups / _MAX_WORKGROUPS)
