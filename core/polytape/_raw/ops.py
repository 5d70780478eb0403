"""Kernels in a device's own language as ops, which record and replay."""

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
from polytape._compiler.target import Target
from polytape._kernel.index import Index
from polytape._kernel.scalar import constant
from polytape._raw.contract import Code, Compiled, Parameter, Span, checked_grid
from polytape._tape.graph import Graph
from polytape._templates.candidate import Call, Candidate, Part, Scratch, ceil_div
from polytape._templates.fused import Fused
from polytape._templates.map import each_element
from polytape._tensor.dispatch import TensorOp
from polytape._tensor.tensor import Tensor


def compiled(code: Code, target: Target) -> Compiled:
    device: Any = target.device
    return device.compile_shader(code, target.cache)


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
    """An op with this code for each backend. `op.shader` says what the options mean."""
    outputs = (outputs,) if isinstance(outputs, str) else tuple(outputs)
    has_reference = reference is not None
    kernel = _Kernel(name, dict(codes), has_reference, outputs, grid, values, zeroed, initial)
    lowering = Template(lambda body, limits: (), native=kernel.candidates)
    words = {word for code in codes.values() for word in re.findall(r"\w+", code.source)}

    def checked_rule(*operands: Spec, **attrs: Any) -> Spec | list[Spec]:
        if any(isinstance(value, Tensor) for value in attrs.values()):
            raise DTypeError(
                "keywords are baked in, and one is a tensor: give a number, or make it an operand"
            )
        if not (rule or grid or values) and (unknown := attrs.keys() - words):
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

    return TensorOp(name, checked_rule, reference or kernel.refuse, lowering, samples, kinds)


@dataclass(frozen=True)
class _Kernel:
    name: str
    codes: dict[str, Code]
    has_reference: bool
    outputs: tuple[str, ...]
    grid: Callable[..., int | Sequence[int]] | None
    values: Callable[..., Mapping[str, Any]] | None
    zeroed: bool
    initial: bool

    def refuse(self, *operands: np.ndarray, **attrs: Any) -> NoReturn:
        raise UnsupportedError(
            f"the op {self.name} runs only on the backends {list(self.codes)}: give it a source "
            "under this backend's name, or a NumPy reference"
        )

    def candidates(self, body: Graph, target: Target) -> list[Candidate]:
        if target.backend not in self.codes:
            return [] if self.has_reference else self.refuse()
        code, command = self.codes[target.backend], body.commands[-1]
        kernel = target.kernels.get(key := repr(code))
        kernel = kernel or target.kernels.put(key, compiled(code, target))
        operands = [body.values[value] for value in command.operands]
        given = {
            **command.attrs,
            **(self.values(*operands, **command.attrs) if self.values else {}),
        }
        used = [parameter for parameter in kernel.parameters if parameter.used]
        arguments: dict[str, Any] = {
            p.name: self._packed(p, given) for p in used if p.name in given
        }
        count = len(operands) - self.initial * len(command.results)
        inputs, outputs = self._roles(
            [p for p in used if p.name not in given], count, len(command.results)
        )
        steps: list[Part | Call] = []
        scratch, places = Scratch(body), [*command.operands[:count], *command.results]
        for i, parameter in enumerate([*inputs, *outputs]):
            spec = body.values[value := places[i]]
            parameter.check(spec, target.limits.binding_bytes)
            arguments[parameter.name] = Span(i, spec.nbytes)
            if i < len(inputs) and parameter.writable:  # An operand is a value, and must last.
                places[i] = scratch.new(spec.size, spec.dtype)
                visit = functools.partial(_copy, value, places[i])
                steps.append(each_element(body, spec.size, target.limits, visit))
            elif i >= len(inputs) and self.initial:
                visit = functools.partial(_copy, command.operands[i], value)
                steps.append(each_element(body, spec.size, target.limits, visit))
            elif i >= len(inputs) and self.zeroed:
                visit = functools.partial(_clear, value)
                steps.append(each_element(body, spec.size, target.limits, visit))
        if self.grid is not None:
            grid = self.grid(*operands, **command.attrs)
        elif kernel.threads is None or kernel.threads[1:] != (1, 1):
            raise ArgumentError(
                f"the op {self.name} needs grid=, as its threads are {kernel.threads}"
            )
        else:
            grid = ceil_div(body.values[command.results[0]].size, kernel.threads[0])
        if 0 not in (grid := checked_grid(grid, kernel.grid)):
            reads, writes = tuple(places[: len(inputs)]), tuple(places[len(inputs) :])
            steps.append(Call(self.name, kernel.call(arguments, grid), reads, writes))
        return [Candidate("shader", tuple(steps), tuple(scratch))]

    def _packed(self, parameter: Parameter, given: Mapping[str, Any]) -> bytes:
        if parameter.writable or parameter.kind == "resource":
            raise ArgumentError(f"the op {self.name} cannot give {parameter.name!r} a host value")
        data = parameter.convert(given[parameter.name])
        if isinstance(data, np.ndarray) and not data.dtype.names:
            parameter.check(Spec(data.shape, data.dtype), data.nbytes)
        return data if isinstance(data, bytes) else data.tobytes()

    def _roles(
        self, left: list[Parameter], operands: int, results: int
    ) -> tuple[list[Parameter], list[Parameter]]:
        """The parameters for the operands and for the results, of those that have no value."""
        for parameter in left:
            if parameter.kind == "resource":
                raise ArgumentError(
                    f"the op {self.name} has only tensors, and {parameter.name!r} is no buffer"
                )
            if parameter.kind == "value":
                raise ArgumentError(
                    f"the op {self.name} has no value for {parameter.name!r}: give it as a "
                    "keyword in the call, or by values="
                )
        writable = {parameter.name: parameter for parameter in left if parameter.writable}
        names = self.outputs or tuple(writable)[-results:]
        inputs = [parameter for parameter in left if parameter.name not in names]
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
