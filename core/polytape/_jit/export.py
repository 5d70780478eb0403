"""Turns a recording into the graph of a tape, which has no host to work out its floats."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from polytape._base.dtypes import DType, Spec, float32, float64, real_dtype
from polytape._base.errors import RecordingError
from polytape._base.tree import Tree, flatten
from polytape._jit.call import is_container
from polytape._jit.values import is_atom
from polytape._tape.graph import Graph, prune
from polytape._tensor.number import Floats, Number, Term
from polytape._tensor.recorder import Recorder, value_of
from polytape._tensor.tensor import Tensor, is_tensor

_TEXT = (repr, str, format)


@dataclass(eq=False)
class Export:
    """`outputs` has, for each leaf of the `result`, a position in the graph's outputs or a float.

    `refusal` says why no tape can do what the function does. With `closed_floats`, the recording
    has inputs that a tape would hold as constants.
    """

    result: Tree
    outputs: list[int | Term | float]
    sources: list[Term]
    terms: list[Term]
    inputs: list[tuple[Term, DType]]
    refusal: str | None
    closed_floats: bool

    @classmethod
    def of(cls, result: Any, sources: list[Term], floats: Floats) -> Export:
        leaves: list[Any] = []
        tree = flatten(result, lambda x: not (is_atom(x) or is_container(x)), leaves)
        refusal, outputs, count = None, list[int | Term | float](), 0
        for x in leaves:
            if type(x) is Number:
                outputs.append(x.term or x.value)
            elif is_tensor(x):
                outputs.append(count)
                count += 1
            else:
                refusal = f"it returns a {type(x).__name__}. Return tensors, in tuples or dicts"
        if any(term.function not in _TEXT for term, _ in floats.conditions):
            refusal = (
                "it needs the value of a float argument in Python, as for a branch or an op's "
                "option. Close over that number, or compute with Polytape's functions"
            )
        closed = any(term.function is None and not term.argument for term in floats.terms)
        return cls(tree, outputs, sources, floats.terms, list(floats.inputs), refusal, closed)

    def graph(self, recorded: Graph, is_float: Sequence[bool]) -> Graph:
        """With an input for each argument, of which these are floats, and then the state."""
        if not self.sources and self.outputs == list(range(len(recorded.outputs))):
            return recorded
        if len(self.sources) != sum(is_float):
            raise RecordingError("no tape can be made of a function that needs real Python floats")
        recorder = Recorder()
        recorder.builder.values = list(recorded.values)
        recorder.builder.constants = dict(recorded.constants)
        wide = any(real_dtype(dtype) == float64 for _, dtype in self.inputs)
        spec = Spec((), float64 if wide else float32)
        known = {term: recorder.link(spec, None).stand_in for term in self.sources}
        floats = [value_of(x) for x in known.values()]
        count = len(is_float) - len(floats)
        with recorder.resumed():
            self._evaluate(known)
            places = zip(recorded.inputs[count:], self.inputs, strict=False)
            new = {place: value_of(known[term].astype(dtype)) for place, (term, dtype) in places}
            outputs = [
                recorded.outputs[x]
                if type(x) is int
                else value_of(known[x] if isinstance(x, Term) else Number.constant(x)._live())
                for x in self.outputs
            ]
        recorder.builder.commands += [
            replace(command, operands=tuple(new.get(v, v) for v in command.operands))
            for command in recorded.commands
        ]
        kinds = iter(recorded.inputs), iter(floats)
        inputs = [next(kinds[x]) for x in is_float] + [*recorded.inputs[count + len(new) :]]
        updates = {target: new.get(value, value) for target, value in recorded.updates.items()}
        return prune(recorder.builder.finish(inputs, [new.get(v, v) for v in outputs], updates))

    def _evaluate(self, known: dict[Term, Tensor]) -> None:
        """Python's operators serve for tensors too."""
        for term in self.terms:
            if term.function is not None and term.function not in _TEXT:
                operands = (known[x] if type(x) is Term else x for x in term.operands)
                known[term] = term.function(*operands)
