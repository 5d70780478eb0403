"""Gives a recording the sizes that depend on data. For examples, it runs the graph so far."""

from __future__ import annotations

import itertools
from collections.abc import Sequence

from polytape._base.dtypes import as_array
from polytape._base.errors import RecordingError
from polytape._base.registry import registry
from polytape._base.symbolic.guards import scope
from polytape._base.symbolic.polynomials import Variable
from polytape._base.symbolic.sizes import hint, size_of
from polytape._base.tracing import without_tracing
from polytape._engine.engine import current_engine
from polytape._runtime.plans import compile_static
from polytape._tape.dimensions import is_read, specialize
from polytape._tape.graph import extract, needed
from polytape._tensor import context
from polytape._tensor.checks import Check, bounds_of
from polytape._tensor.dispatch import Operand, apply
from polytape._tensor.recorder import Link, Recorder, value_of
from polytape._tensor.tensor import Tensor


class SizeReader:
    """The `size_reader` of a recorder.

    Attributes:
        arguments: The link and the data of each of the call's tensors and arrays.
    """

    def __init__(self, recorder: Recorder, known: Sequence[int], *, gives_values: bool) -> None:
        """`known` has the first sizes, if an earlier run of the same call has read them."""
        self._recorder, self._known = recorder, iter(known)
        self._gives_values = gives_values
        self._sizes: dict[int, int] = {}  # By the value that each was read from.
        self.arguments: list[tuple[Link, Operand]] = []

    @property
    def has_read(self) -> bool:
        return bool(self._sizes)

    def __call__(self, tensor: Tensor, name: str, low: int | None) -> int:
        if value_of(tensor) not in self._sizes:
            self._sizes[value_of(tensor)] = without_tracing(self._read, tensor, name, low)
        return self._sizes[value_of(tensor)]

    def _read(self, tensor: Tensor, name: str, low: int | None) -> int:
        recorder, bounds = self._recorder, bounds_of(tensor.dtype)
        assert recorder.guards is not None
        assert bounds is not None
        for command in recorder.builder.commands:
            if command.op.effects and not (isinstance(command.op, Check) or is_read(command)):
                raise RecordingError(
                    f"a size cannot depend on data after the op {command.op.name}, which has "
                    "effects: compute the size first, or outside the jit function"
                )
        example = next(self._known, None)
        example = self._evaluate(tensor) if example is None else example
        names = (f"{name}{i or ''}" for i in itertools.count())
        name = next(x for x in names if x not in recorder.guards.dimensions)
        variable = Variable(name, bounds[0] if low is None else low, bounds[1], example)
        size = size_of(recorder.guards.declare(variable, from_data=True))
        apply(registry["read_size"], [tensor], {"size": size})
        return size.value() if self._gives_values else size

    def _evaluate(self, tensor: Tensor) -> int:
        recorder, data = self._recorder, self._inputs()
        graph = recorder.builder.finish(data, [value_of(tensor)], {})
        commands = [command for command in needed(graph) if not is_read(command)]
        used = {*graph.outputs, *(value for command in commands for value in command.operands)}
        inputs = [value for value in data if value in used]
        graph = specialize(hint(extract(graph, commands, inputs, graph.outputs)), {})
        device = (recorder.engine or current_engine()).context
        with context.setting(context.recording, None), context.setting(scope, None):
            runner = compile_static(graph, device.eager_settings())
            (found,) = runner.run([data[value] for value in inputs])
            return Tensor(tensor.spec, found).item()

    def _inputs(self) -> dict[int, Operand]:
        recorder = self._recorder
        assert recorder.floats is not None
        data = {link.value: x for link, x in self.arguments}
        for (term, dtype), link in recorder.floats.inputs.items():
            data[link.value] = as_array(term.value, dtype)
        for link in (*(link for link, _ in self.arguments), *recorder.captured):
            if link.source is not None:
                data[link.value] = link.source
                if link.grad is not None and link.source.stored_grad is not None:
                    data[link.grad.value] = link.source.stored_grad
        return data
