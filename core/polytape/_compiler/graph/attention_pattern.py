"""Pattern matching for attention that is written out as matmul, softmax and matmul.

    scores  = q @ keys, then any of: scale, add a bias, masked_fill, clamp, cast, reshape
    weights = softmax(scores), then any of: zero the NaNs, cast, reshape
    result  = weights @ v

Nothing else may use the scores or the weights. `attention.py` rewrites what this module finds.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

from polytape._base.dtypes import DType, float64, is_half, kind
from polytape._base.op import IndexMap
from polytape._compiler.graph.broadcasts import Broadcasts
from polytape._compiler.graph.splice import Uses
from polytape._tape.graph import Command, Graph

_MAX_STEPS = 24
_SCALES = 2.0**-20, 2.0**20  # A more extreme factor may be what keeps the scores from overflowing.
_IDENTITIES = ("astype", "copy", "reshape")


class Step(NamedTuple):
    """One command between the first matmul and the softmax.

    Attributes:
        slot: Which of its operands is the scores.
        number: The factor of a scale, the value that a fill writes, or the bound of a clamp.
    """

    kind: Literal["identity", "scale", "bias", "fill", "clamp"]
    command: Command
    slot: int = 0
    number: float = 0.0


class Operand(NamedTuple):
    """A matmul's operand, as `factor` times some views of `base`. Widening casts are left out."""

    base: int
    views: Sequence[Command]
    factor: float


@dataclass(frozen=True)
class Pattern:
    """Attention as it was written.

    Attributes:
        scores: The first matmul.
        steps: What is done to the scores, in order.
        zeroes_nan: Whether weights that are NaN become 0.
        result: The second matmul.
    """

    scores: Command
    steps: Sequence[Step]
    zeroes_nan: bool
    result: Command


class Matcher:
    def __init__(self, graph: Graph) -> None:
        self.graph, self.uses, self.broadcasts = graph, Uses(graph), Broadcasts(graph)

    def match(self, matmul: Command) -> Pattern | None:
        """Return the attention that ends in this matmul, if there is one."""
        value, uses, zeroes_nan = matmul.operands[0], 1, False
        while (command := self._private_producer(value, uses)) is not None:
            value, uses = command.operands[0], 1
            if self._is_nan_guard(command):
                value, uses, zeroes_nan = command.operands[2], 2, True
            elif not self._is_identity(command):
                break
        found = None if command is None else self._softmax_input(command)
        chain = None if found is None else self._steps(*found, _MAX_STEPS)
        return None if chain is None else Pattern(*chain, zeroes_nan, matmul)

    def operand(self, value: int) -> Operand:
        """Look behind the views, the constant factors and the widening casts of a value."""
        values, views, factor = self.graph.values, list[Command](), 1.0
        found, dtypes = Operand(value, (), factor), {values[value].dtype}
        for _ in range(_MAX_STEPS):
            command = self.graph.producers.get(value)
            if command is None:
                break
            scale = self._scale(command)
            if scale is not None and _SCALES[0] <= factor * scale.number <= _SCALES[1]:
                value, factor = command.operands[scale.slot], factor * scale.number
            elif isinstance(command.op.lowering, IndexMap):
                value, views = command.operands[0], [command, *views]
            elif command.op.name in ("astype", "copy"):
                value = command.operands[0]
            else:
                break
            dtypes.add(values[value].dtype)
            if all(holds(dtype, values[value].dtype) for dtype in dtypes):
                found = Operand(value, views, factor)
        return found

    def _private_producer(self, value: int, uses: int = 1) -> Command | None:
        """Return the value's producer, unless the value has more uses than the pattern's."""
        command = self.graph.producers.get(value)
        is_private = command and command.operands and self.uses.count(value) == uses
        return command if is_private and kind(self.graph.values[value].dtype) == "f" else None

    def _is_identity(self, command: Command) -> bool:
        """Return whether the command keeps each row of floats, apart from rounding."""
        if command.op.name not in _IDENTITIES:
            return False
        before, after = (self.graph.values[v] for v in (command.operands[0], command.result))
        return kind(before.dtype) == "f" and before.shape[-1:] == after.shape[-1:]

    def _is_nan_guard(self, command: Command) -> bool:
        if command.op.name != "where":
            return False
        condition, zero, weights = command.operands
        test = self.graph.producers.get(condition)
        return (
            test is not None
            and (test.op.name, test.operands) == ("isnan", (weights,))
            and self.uses.count(condition) == 1
            and self._number(zero) == 0
            and self._keeps_shape(command, 2)
        )

    def _softmax_input(self, command: Command) -> tuple[int, int] | None:
        """Return the input of a softmax over the last axis, and how often the softmax reads it."""
        if command.op.name == "softmax":
            is_last = command.attrs["axis"] == len(self.graph.values[command.result].shape) - 1
            if not is_last:
                return None
            return self._unshifted(command.operands[0]) or (command.operands[0], 1)
        if command.op.name != "divide" or not self._is_by_row(command, "sum"):
            return None
        exp = self._private_producer(command.operands[0], 2)
        return self._unshifted(exp.operands[0]) if exp and exp.op.name == "exp" else None

    def _unshifted(self, value: int) -> tuple[int, int] | None:
        """Match `x - max(x)`, which reads `x` twice."""
        shift = self._private_producer(value)
        if shift is None or shift.op.name != "subtract" or not self._is_by_row(shift, "max"):
            return None
        return shift.operands[0], 2

    def _is_by_row(self, command: Command, reduction: str) -> bool:
        """Return whether the second operand is this reduction of each row of the first."""
        rows, value = command.operands
        shape, is_reduced = self.graph.values[rows].shape, False
        if not shape or self.graph.values[value].shape != (*shape[:-1], 1):
            return False
        while value != rows:
            producer = self._private_producer(value)
            if producer is None:
                return False
            if producer.op.name == reduction and not is_reduced:
                is_reduced = producer.attrs["axes"] == (len(shape) - 1,)
                if not is_reduced or self.graph.values[producer.operands[0]].shape != shape:
                    return False
            elif producer.op.name not in _IDENTITIES:
                return False
            value = producer.operands[0]
        return is_reduced

    def _steps(self, value: int, uses: int, limit: int) -> tuple[Command, list[Step]] | None:
        """Return the matmul that these scores come from, and the steps from there."""
        command = self._private_producer(value, uses)
        if command is None or not limit:
            return None
        if command.op.name == "matmul":
            return command, []
        for step in self._readings(command):
            found = self._steps(command.operands[step.slot], 1, limit - 1)
            if found is not None:
                return found[0], [*found[1], step]
        return None

    def _readings(self, command: Command) -> list[Step]:
        """Return the steps that the command could be, one for each operand that may be scores."""
        if self._is_identity(command):
            return [Step("identity", command)]
        scale, name = self._scale(command), command.op.name
        if scale is not None:
            return [scale]
        if name in ("add", "subtract"):
            slots = (0, 1) if name == "add" else (0,)
            return [Step("bias", command, i) for i in slots if self._keeps_shape(command, i)]
        if name not in ("where", "maximum"):
            return []
        slots, steps = (1, 2) if name == "where" else (0, 1), []
        for slot, other in (slots, slots[::-1]):
            number = self._number(command.operands[other])
            if number is not None and self._keeps_shape(command, slot):
                steps.append(Step("fill" if name == "where" else "clamp", command, slot, number))
        return steps

    def _scale(self, command: Command) -> Step | None:
        for slot in {"multiply": (0, 1), "divide": (0,)}.get(command.op.name, ()):
            number = self._number(command.operands[1 - slot])
            if number and _SCALES[0] <= number <= _SCALES[1] and self._keeps_shape(command, slot):
                factor = number if command.op.name == "multiply" else 1 / number
                return Step("scale", command, slot, factor)
        return None

    def _keeps_shape(self, command: Command, slot: int) -> bool:
        return self.graph.values[command.operands[slot]] == self.graph.values[command.result]

    def _number(self, value: int) -> float | None:
        scalar = self.broadcasts.scalar(value)
        if scalar is None or kind(scalar.dtype) != "f" or math.isnan(scalar):
            return None
        return float(scalar)


def holds(wide: DType, narrow: DType) -> bool:
    """Return whether both dtypes are floats, and the first holds every value of the second."""
    if kind(wide) != "f" or kind(narrow) != "f":
        return False
    return wide in (narrow, float64) or (is_half(narrow) and not is_half(wide))
