"""Lowers commands to tensor ops on the engine's named tensors, for `jit` to record."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import polytape as pt
from polytape import Tensor
from polytape_commands._bounds import Bound
from polytape_commands._operands import Bounded, Target, with_shape
from polytape_commands._registry import Field
from polytape_commands._structure import LocatedCommand, Structure, error_in


class Lowering:
    """A function that executes the commands, and collects their scalars' `bounds` as it does."""

    def __init__(
        self, engine: pt.Engine, structure: Structure, buffers: Sequence[bytes], scalars: Tensor
    ) -> None:
        self._buffers = buffers
        self._engine, self._structure, self._scalars = engine, structure, scalars
        self.bounds: list[Bound] = []

    def __call__(self) -> None:
        self.bounds.clear()
        for number, located in enumerate(self._structure.commands):
            opcode = located.command.opcode
            try:
                operands = [self._operand(number, located, *item) for item in opcode.fields.items()]
                opcode.function(*(_match_shapes(operands) if opcode.elementwise else operands))
            except pt.PolytapeError as error:
                raise error_in(self._buffers, number, error) from None

    def _operand(self, number: int, located: LocatedCommand, name: str, field: Field) -> Any:
        given = located.command.operands[name]
        if field.wire == "names":
            return [self._tensor(name, each, field) for each in given]
        if field.wire == "name":
            return None if given is None else self._tensor(name, given, field)
        if name not in located.scalars:
            return given
        position = located.scalars[name]
        value = self._scalars[position]
        if field.wire == "int":
            value = self._scalars[position + 1].astype(pt.int32) * 65536 + value.astype(pt.int32)

        def require(low: float, high: float) -> None:
            offset = located.start + located.command.operand_offsets[name]
            self.bounds.append(Bound(offset, field.wire, low, high, number, name))

        return Bounded(value, require) if field.bounded else value

    def _tensor(self, operand: str, name: str, field: Field) -> Tensor | Target:
        tensor = self._engine.tensor(name)
        if tensor.dtype != pt.float32:
            raise pt.DTypeError(f"{name!r} must be loaded as float32, not {tensor.dtype}")
        value = tensor.detach()
        value.name = operand
        return Target(tensor, value) if field.written else value


def _match_shapes(operands: list[Any]) -> list[Any]:
    """Give all tensor operands of an elementwise command the shape of the first."""
    shape = operands[0].shape

    def match_shape(x: Any) -> Any:
        if isinstance(x, Target):
            return x.with_view(with_shape(x.old, shape))
        # Run-time scalars are the tensors without a name.
        return with_shape(x, shape) if isinstance(x, Tensor) and x.name else x

    return list(map(match_shape, operands))
