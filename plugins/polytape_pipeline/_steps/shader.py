"""A WGSL shader as a step, which replays on a tape between the fused kernels."""

from __future__ import annotations

import math
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import polytape as pt
import polytape_webgpu
from polytape.op import Spec
from polytape_pipeline._errors import PortError, count, listed
from polytape_pipeline._parameters import Parameter
from polytape_pipeline._ports import Output, ShapeRule, sizes
from polytape_pipeline._steps import wrapping
from polytape_pipeline._steps.directives import Template, named_by, with_constants
from polytape_pipeline._steps.step import DeviceStep, Given, Recording, keywords_of, reference
from polytape_pipeline._values import as_tensor

_THREADS = 64
_GROUPS = 65535  # On one axis.


class Shader(DeviceStep):
    """Group 0 binds the inputs and then the outputs, by position. Parameters are constants.

    With `reuse`, an output starts as it was after the last frame. With `aligned`, all inputs have
    as many elements. A body runs for each element of its output that is `within_input`, or for all.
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
        names.update(named_by(self._source, declared))
        return {name: True for name in names if name in declared}

    def record(self, given: Given, tape: Recording) -> Sequence[Any]:
        template, threads = self._template()
        inputs = [as_tensor(x) for x in given.inputs]
        shapes = {key: x.shape for key, x in zip(given.keys, inputs, strict=True)}
        if self._aligned and len({x.size for x in inputs}) > 1:
            found = listed(f"{key} is {shape}" for key, shape in shapes.items())
            raise PortError(
                f"its inputs must have as many elements, and {found}", "SHAPE_INCOMPATIBLE"
            )
        parameters = given.parameters.values
        specs = [
            Spec(_computed(self._shape_of(key, tape.ports), key, shapes, parameters), self._dtype)
            for key in self.outputs
        ]
        results = [pt.zeros(spec.shape, dtype=spec.dtype) for spec in specs]
        if not (specs[0].size and all(x.size for x in inputs)):
            return results
        values = self._values(given)
        counts = len(inputs), len(specs), threads
        text = wrapping.whole(
            template.expanded(values), *counts, self._dtype, within_input=self._within_input
        )
        covered = min(inputs[0].size, specs[0].size) if self._within_input else specs[0].size
        covered *= self._grid is None
        overwrites = text.overwrites and all(spec.size <= covered for spec in specs)
        with _compiled(with_constants(text.source, values), len(inputs), tape.engine) as shader:
            bound = _bound(shader, len(inputs), len(specs))
            written = [slot - len(inputs) for slot in bound if slot >= len(inputs)]
            operands = [_fitted(inputs[slot], x) for slot, x in bound.items() if slot < len(inputs)]
            reuse = self.keeps_state and not overwrites
            kept = [tape.state(self.outputs[k], specs[k]) for k in written if reuse]
            if self._grid is None:
                grid = _spread(specs[0].size, (shader.threads or [threads])[0], text.source)
            else:
                grid = _computed(self._grid, "the grid", shapes, parameters)
            op = shader.as_op(
                "wgsl_step",
                rule=lambda *operands: [specs[k] for k in written],
                outputs=[bound[len(inputs) + k].name for k in written],
                grid=lambda *operands: grid,
                zeroed=not overwrites,
                initial=reuse,
            )
        given_back = op(*operands, *kept)
        outputs = given_back if len(written) > 1 else [given_back]
        for state, result in zip(kept, outputs, strict=False):
            state.assign(result)
        made = dict(zip(written, outputs, strict=True))
        return [made.get(k, zeros) for k, zeros in enumerate(results)]

    def _template(self) -> tuple[Template, int]:
        if not (self.inputs and self.outputs):
            raise pt.ArgumentError("a shader needs an input and an output: name their keys")
        threads = _THREADS if self._threads is None else count(self._threads, "workgroup_size")
        return Template(self._source), threads

    def _shape_of(self, key: str, ports: Mapping[str, Output]) -> Any:
        return ports[key].shape if self._shape is None and key in ports else self._shape

    def _values(self, given: Given) -> dict[str, Any]:
        """The stage's parameters beat the step's own, but for those that refer to another."""
        values = {**self._constants, **given.parameters.values}
        for name, value in self._constants.items():
            if (found := reference(value)) and found[0] == "param":
                values[name] = given.resolved(value)
        return values


def _as_rule(given: Any) -> ShapeRule:
    if isinstance(given, ShapeRule):
        return given
    if given is None:
        return ShapeRule(lambda shapes, values: next(iter(shapes.values())), lambda known: ())
    if not callable(given):
        return ShapeRule(lambda shapes, values: given, lambda known: ())
    function: Callable[..., Any] = given
    return ShapeRule(
        lambda shapes, values: function(
            shapes, **{name: values[name] for name in keywords_of(function, 1, values)}
        ),
        lambda known: keywords_of(function, 1, known),
    )


def _computed(
    rule: Any, what: str, shapes: Mapping[str, tuple[int, ...]], parameters: Mapping[str, Any]
) -> tuple[int, ...]:
    return sizes(_as_rule(rule).compute(shapes, parameters), what)


def _compiled(source: str, inputs: int, engine: pt.Engine) -> polytape_webgpu.Shader:
    """Any buffer may be written. An input that is not stays read-only, and so needs no copy."""
    with polytape_webgpu.Shader(wrapping.with_access(source), device=engine) as writable:
        read = [x.name for x in writable.parameters if x.slot < (0, inputs)]
    try:
        return polytape_webgpu.Shader(wrapping.with_access(source, read), device=engine)
    except pt.CompileError:
        return polytape_webgpu.Shader(wrapping.with_access(source), device=engine)


def _bound(shader: polytape_webgpu.Shader, inputs: int, outputs: int) -> dict[int, Any]:
    """The variables that it uses, by slot."""
    used = [x for x in shader.parameters if x.used]
    for variable in used:
        if variable.slot >= (0, inputs + outputs):
            raise PortError(
                f"nothing goes to {variable.name!r}, at @group({variable.slot[0]}) "
                f"@binding({variable.slot[1]}): group 0 has {inputs} inputs and {outputs} outputs"
            )
    if not any(x.slot[1] >= inputs for x in used):
        raise PortError(f"the shader uses no output: the first is at @binding({inputs})")
    return {x.slot[1]: x for x in used}


def _fitted(x: pt.Tensor, variable: Any) -> pt.Tensor:
    """A buffer of f32 takes any numbers by their value. Any other takes them as they are."""
    return x.astype(pt.float32) if variable.dtypes == (pt.float32,) and x.dtype.kind != "c" else x


def _spread(elements: int, threads: int, source: str) -> tuple[int, ...]:
    """A thread for each element, along x and then y. A shader that ignores y would miss some."""
    groups = math.ceil(elements / threads)
    if groups > _GROUPS and not re.search(r"\.\s*x?yz?\b|\[1u?\]|num_workgroups", source):
        raise pt.ShapeError(
            f"{elements} elements need over {_GROUPS} workgroups of {threads}, and the shader "
            "reads only x: use larger ones, or the index id.x + id.y * num_workgroups.x * size"
        )
    return min(groups, _GROUPS), math.ceil(groups / _GROUPS)
