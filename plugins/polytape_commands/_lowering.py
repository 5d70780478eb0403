"""Turns a structure into a function of the engine's named tensors, which `jit` records."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import polytape as pt
from polytape import Tensor
from polytape_commands._bounds import Bound
from polytape_commands._operands import Bounded, Target, shaped
from polytape_commands._structure import Placed, Structure, error_in
from polytape_commands._table import Field


class Lowering:
    """Call it to do the commands' work. That also finds the `bounds`."""

    def __init__(
        self, engine: pt.Engine, structure: Structure, buffers: Sequence[bytes], scalars: Tensor
    ) -> None:
        self._buffers = buffers
        self._engine, self._structure, self._scalars = engine, structure, scalars
        self.bounds: list[Bound] = []

    def __call__(self) -> None:
        self.bounds.clear()
        for number, placed in enumerate(self._structure.commands):
            opcode = placed.command.opcode
            try:
                operands = [self._operand(number, placed, *item) for item in opcode.fields.items()]
                opcode.function(*(_alike(operands) if opcode.elementwise else operands))
            except pt.PolytapeError as error:
                raise error_in(self._buffers, number, error) from None

    def _operand(self, number: int, placed: Placed, name: str, field: Field) -> Any:
        given = placed.command.operands[name]
        if field.wire == "names":
            return [self._tensor(name, each, field) for each in given]
        if field.wire == "name":
            return None if given is None else self._tensor(name, given, field)
        if name not in placed.scalars:
            return given
        position = placed.scalars[name]
        value = self._scalars[position]
        if field.wire == "int":
            value = self._scalars[position + 1].astype(pt.int32) * 65536 + value.astype(pt.int32)

        def require(low: float, high: float) -> None:
            offset = placed.start + placed.command.places[name]
            self.bounds.append(Bound(offset, field.wire, low, high, number, name))

        return Bounded(value, require) if field.bounded else value

    def _tensor(self, operand: str, name: str, field: Field) -> Tensor | Target:
        tensor = self._engine.tensor(name)
        if tensor.dtype != pt.float32:
            raise pt.DTypeError(f"{name!r} must be loaded as float32, and is {tensor.dtype}")
        value = tensor.detach()
        value.name = operand
        return Target(tensor, value) if field.written else value


def _alike(operands: list[Any]) -> list[Any]:
    """The tensors in the shape of the first."""
    shape = operands[0].shape

    def fitted(x: Any) -> Any:
        if isinstance(x, Target):
            return x.viewed(shaped(x.old, shape))
        # A scalar has no name.
        return shaped(x, shape) if isinstance(x, Tensor) and x.name else x

    return list(map(fitted, operands))
