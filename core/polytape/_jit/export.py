"""Converts a recording to a tape's graph, in which the device does the arithmetic on floats."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from polytape._base.dtypes import DType, Spec, float32, float64, real_dtype
from polytape._base.errors import RecordingError
from polytape._base.symbolic.guards import Guards
from polytape._base.symbolic.sizes import is_symbolic
from polytape._base.tree import Tree, flatten
from polytape._jit.call import is_container
from polytape._jit.values import is_immutable
from polytape._tape.graph import Graph, prune
from polytape._tensor.dispatch import as_tensor
from polytape._tensor.number import Number, Term
from polytape._tensor.recorder import Floats, Recorder, value_of
from polytape._tensor.tensor import Tensor, is_tensor

_FORMATTERS = (repr, str, format)


@dataclass(eq=False)
class Export:
    """What is needed to turn a recording into a standalone graph.

    Attributes:
        result: The structure of the function's result.
        outputs: For each leaf of the result, a position in the graph's outputs, or a float.
        sources: The float arguments.
        terms: All float expressions, in the order of their evaluation.
        inputs: The float expressions that the recorded graph takes as inputs.
        why_impossible: Why no tape can do what the function does, if that is so.
        has_captured_floats: Whether the recording has inputs that a tape would hold as constants.
    """

    result: Tree
    outputs: list[int | Term | float | tuple[float]]
    sources: list[Term]
    terms: list[Term]
    inputs: list[tuple[Term, DType]]
    why_impossible: str | None
    has_captured_floats: bool

    @classmethod
    def of(cls, result: Any, sources: list[Term], floats: Floats) -> Export:
        leaves: list[Any] = []
        tree = flatten(
            result, lambda x: is_symbolic(x) or not (is_immutable(x) or is_container(x)), leaves
        )
        why_impossible, outputs, count = None, list[Any](), 0
        for x in leaves:
            if type(x) is Number:
                outputs.append(x.term or x.value)
            elif is_symbolic(x):
                outputs.append((x,))
            elif is_tensor(x):
                outputs.append(count)
                count += 1
            else:
                why_impossible = (
                    f"it returns a {type(x).__name__}. Return tensors, in tuples or dicts"
                )
        if any(term.function not in _FORMATTERS for term, _ in floats.conditions):
            why_impossible = (
                "it needs the value of a float argument in Python, as for a branch or an op's "
                "option. Close over that number, or compute with Polytape's functions"
            )
        captured = any(term.function is None and not term.argument for term in floats.terms)
        return cls(
            tree, outputs, sources, floats.terms, list(floats.inputs), why_impossible, captured
        )

    def graph(self, recorded: Graph, is_float: Sequence[bool]) -> Graph:
        """Return a graph whose inputs are the arguments and then the state.

        `is_float` says for each argument whether it is a Python float.
        """
        if not self.sources and self.outputs == list(range(len(recorded.outputs))):
            return recorded
        if len(self.sources) != sum(is_float):
            raise RecordingError("no tape can be made of a function that needs real Python floats")
        recorder = Recorder()
        recorder.builder.values = list(recorded.values)
        recorder.builder.constants = dict(recorded.constants)
        needs_float64 = any(real_dtype(dtype) == float64 for _, dtype in self.inputs)
        spec = Spec((), float64 if needs_float64 else float32)
        tensors = {term: recorder.link(spec, None).tracer for term in self.sources}
        floats = [value_of(x) for x in tensors.values()]
        count = len(is_float) - len(floats)
        with recorder.resumed(), Guards().active():
            self._evaluate(tensors)
            float_inputs = zip(recorded.inputs[count:], self.inputs, strict=False)
            new = {
                place: value_of(tensors[term].astype(dtype))
                for place, (term, dtype) in float_inputs
            }
            recorder.builder.commands += [
                replace(command, operands=tuple(new.get(v, v) for v in command.operands))
                for command in recorded.commands
            ]
            outputs = [
                recorded.outputs[x] if type(x) is int else value_of(_as_tensor(x, tensors))
                for x in self.outputs
            ]
        kinds = iter(recorded.inputs), iter(floats)
        inputs = [next(kinds[x]) for x in is_float] + [*recorded.inputs[count + len(new) :]]
        updates = {target: new.get(value, value) for target, value in recorded.updates.items()}
        return prune(recorder.builder.finish(inputs, [new.get(v, v) for v in outputs], updates))

    def _evaluate(self, tensors: dict[Term, Tensor]) -> None:
        """Record the float expressions as tensor ops, by applying their operators to tensors."""
        for term in self.terms:
            if term.function is not None and term.function not in _FORMATTERS:
                operands = (tensors[x] if type(x) is Term else x for x in term.operands)
                tensors[term] = term.function(*operands)


def _as_tensor(output: Any, tensors: dict[Term, Tensor]) -> Tensor:
    if isinstance(output, tuple):
        return as_tensor(output[0])
    return tensors[output] if isinstance(output, Term) else Number.constant(output).traced()
