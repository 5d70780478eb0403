"""Wraps shaders as ops, so that they can be recorded and replayed."""

from __future__ import annotations

import functools
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NoReturn

import numpy as np

from polytape._base.dtypes import Spec
from polytape._base.errors import ArgumentError, DTypeError, UnsupportedError
from polytape._base.op import Samples, Template
from polytape._compiler.loader import Loader
from polytape._kernel.index import Index
from polytape._kernel.scalar import constant
from polytape._raw.contract import Code, Compiled, Parameter, Span, checked_grid
from polytape._tape.graph import Graph
from polytape._templates.candidate import Call, Candidate, Part, Scratch, ceil_div
from polytape._templates.elementwise import per_element_part
from polytape._templates.fused import Fused
from polytape._tensor.dispatch import TensorOp
from polytape._tensor.tensor import Tensor


def compiled(code: Code, loader: Loader) -> Compiled:
    device: Any = loader.device
    return device.compile_shader(code, loader.cache)


def code_op(
    name: str,
    codes: Mapping[str, Code],
    *,
    rule: Callable[..., Spec | list[Spec]] | None = None,
    reference: Callable[..., Any] | None = None,
    outputs: str | Sequence[str] = (),
    grid: Callable[..., int | Sequence[int]] | None = None,
    values: Callable[..., Mapping[str, Any]] | None = None,
    zeroed: bool = True,
    initial: bool = False,
    samples: Samples | None = None,
    kinds: str = "f",
) -> TensorOp:
    """Return an op with a source for each backend. `op.shader` documents the options."""
    outputs = (outputs,) if isinstance(outputs, str) else tuple(outputs)
    has_reference = reference is not None
    shader = _ShaderLowering(
        name, dict(codes), has_reference, outputs, grid, values, zeroed, initial
    )
    lowering = Template(lambda body, limits: (), native=shader.candidates)
    identifiers = {word for code in codes.values() for word in re.findall(r"\w+", code.source)}

    def checked_rule(*operands: Spec, **attrs: Any) -> Spec | list[Spec]:
        if any(isinstance(value, Tensor) for value in attrs.values()):
            raise DTypeError(
                "keywords are baked in, and one is a tensor: give a number, or make it an operand"
            )
        unknown = attrs.keys() - identifiers
        if unknown and not (rule or grid or values):
            raise DTypeError(f"its source has no {min(unknown)!r}")
        if not (rule or operands):
            raise DTypeError("takes at least one tensor, unless it has a rule")
        found = rule(*operands, **attrs) if rule else operands[0]
        results = found if isinstance(found, list) else [found]
        if initial and list(operands[-len(results) :]) != results:
            raise DTypeError(
                f"its last operands are what the results start as: {', '.join(map(str, results))}"
            )
        return found

    return TensorOp(
        name, checked_rule, reference or shader.raise_unsupported, lowering, samples, kinds
    )


@dataclass(frozen=True)
class _ShaderLowering:
    name: str
    codes: dict[str, Code]
    has_reference: bool
    outputs: tuple[str, ...]
    grid: Callable[..., int | Sequence[int]] | None
    values: Callable[..., Mapping[str, Any]] | None
    zeroed: bool
    initial: bool

    def raise_unsupported(self, *operands: np.ndarray, **attrs: Any) -> NoReturn:
        raise UnsupportedError(
            f"the op {self.name} runs only on the backends {list(self.codes)}: give it a source "
            "under this backend's name, or a NumPy reference"
        )

    def candidates(self, body: Graph, loader: Loader) -> list[Candidate]:
        if loader.spec.backend not in self.codes:
            return [] if self.has_reference else self.raise_unsupported()
        code, command = self.codes[loader.spec.backend], body.commands[-1]
        key = repr(code)
        kernel = loader.kernels.get(key) or loader.kernels.put(key, compiled(code, loader))
        operands = [body.values[value] for value in command.operands]
        given = {
            **command.attrs,
            **(self.values(*operands, **command.attrs) if self.values else {}),
        }
        used = [parameter for parameter in kernel.parameters if parameter.used]
        arguments: dict[str, Any] = {p.name: self._pack(p, given) for p in used if p.name in given}
        count = len(operands) - len(command.results) if self.initial else len(operands)
        inputs, outputs = self._assign_buffers(
            [p for p in used if p.name not in given], count, len(command.results)
        )
        steps: list[Part | Call] = []
        scratch, bound_values = Scratch(body), [*command.operands[:count], *command.results]
        for i, parameter in enumerate([*inputs, *outputs]):
            value = bound_values[i]
            spec = body.values[value]
            parameter.check(spec, loader.spec.binding_bytes)
            arguments[parameter.name] = Span(i, spec.nbytes)
            if i < len(inputs) and parameter.writable:  # An operand must not change, so copy it.
                bound_values[i] = scratch.new(spec.size, spec.dtype)
                visit = functools.partial(_copy, value, bound_values[i])
                steps.append(per_element_part(body, spec.size, loader.spec, visit))
            elif i >= len(inputs) and self.initial:
                visit = functools.partial(_copy, command.operands[i], value)
                steps.append(per_element_part(body, spec.size, loader.spec, visit))
            elif i >= len(inputs) and self.zeroed:
                visit = functools.partial(_clear, value)
                steps.append(per_element_part(body, spec.size, loader.spec, visit))
        if self.grid is not None:
            grid = self.grid(*operands, **command.attrs)
        elif kernel.threads is None or kernel.threads[1:] != (1, 1):
            raise ArgumentError(
                f"the op {self.name} needs grid=, as its threads are {kernel.threads}"
            )
        else:
            grid = ceil_div(body.values[command.results[0]].size, kernel.threads[0])
        grid = checked_grid(grid, kernel.grid)
        if 0 not in grid:
            reads, writes = tuple(bound_values[: len(inputs)]), tuple(bound_values[len(inputs) :])
            steps.append(Call(self.name, kernel.call(arguments, grid), reads, writes))
        return [Candidate("shader", tuple(steps), tuple(scratch))]

    def _pack(self, parameter: Parameter, given: Mapping[str, Any]) -> bytes:
        if parameter.writable or parameter.kind == "resource":
            raise ArgumentError(f"the op {self.name} cannot give {parameter.name!r} a host value")
        data = parameter.convert(given[parameter.name])
        if isinstance(data, np.ndarray) and not data.dtype.names:
            parameter.check(Spec(data.shape, data.dtype), data.nbytes)
        return data if isinstance(data, bytes) else data.tobytes()

    def _assign_buffers(
        self, unbound: list[Parameter], operands: int, results: int
    ) -> tuple[list[Parameter], list[Parameter]]:
        """Split the parameters that have no host value into operands and results."""
        for parameter in unbound:
            if parameter.kind == "resource":
                raise ArgumentError(
                    f"the op {self.name} has only tensors, and {parameter.name!r} is no buffer"
                )
            if parameter.kind == "value":
                raise ArgumentError(
                    f"the op {self.name} has no value for {parameter.name!r}: give it as a "
                    "keyword in the call, or by values="
                )
        writable = {parameter.name: parameter for parameter in unbound if parameter.writable}
        names = self.outputs or tuple(writable)[-results:]
        inputs = [parameter for parameter in unbound if parameter.name not in names]
        if len(set(names) & writable.keys()) != results or len(names) != results:
            raise ArgumentError(
                f"the op {self.name} needs a writable buffer for each of {results} results, and "
                f"has {list(names)}; its shader may write {list(writable)}"
            )
        if len(inputs) != operands:
            raise ArgumentError(
                f"the op {self.name} has its results in {list(names)}, which leaves "
                f"{[p.name for p in inputs]} for operands and keywords, and got {operands} operands"
            )
        return inputs, [writable[name] for name in names]


def _copy(source: int, target: int, fused: Fused, flats: list[Index]) -> None:
    fused.store(target, flats, [fused.load(source, flat) for flat in flats])


def _clear(target: int, fused: Fused, flats: list[Index]) -> None:
    fused.store(target, flats, [constant(0, fused.memory[target].dtype)] * len(flats))
