"""One recording of a function: its graph, the tensors it is tied to, and when it holds."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from polytape._base.dtypes import Spec
from polytape._base.errors import RecordingError
from polytape._base.registry import registry
from polytape._base.tree import Tree, flatten, unflatten
from polytape._engine.backward import Backward
from polytape._engine.bindings import Bindings
from polytape._engine.engine import Engine, current_engine
from polytape._engine.runner import Runner
from polytape._tape.graph import prune
from polytape._tensor.dispatch import Operand
from polytape._tensor.recorder import Link, Recorder, value_of
from polytape._tensor.tensor import Tensor


class Recording:
    """The graph's inputs are the arguments, the `captured` tensors, then gradients that last.

    A tensor that the function is tied to is known by its position in arguments plus `captured`.
    """

    def __init__(
        self, function: Callable[..., Any], tree: Tree, arguments: Sequence[Operand]
    ) -> None:
        recorder, self._bindings = Recorder(), Bindings(function)
        try:
            links = [
                recorder.link(Spec(x.shape, x.dtype), x if isinstance(x, Tensor) else None)
                for x in arguments
            ]
            with recorder.resumed():
                outputs = self._call(function, tree, [link.stand_in for link in links])
                self._finish(recorder, [*links, *recorder.captured], outputs)
            self.captured = [link.source for link in recorder.captured if link.source is not None]
            engine = recorder.engine or current_engine()
            assert isinstance(engine, Engine)
            self.engine = engine
            self._watches, self._touched = list(recorder.watches.values()), recorder.touched
            self._effects = [
                (x, name, getattr(x, name)) for x, name, _ in recorder.effects.values()
            ]
        finally:
            recorder.close()
        self._conditions = self._situation(arguments)

    def _call(self, function: Callable[..., Any], tree: Tree, inputs: list[Tensor]) -> list[Tensor]:
        given, after, found = unflatten(tree, iter(inputs)), list[Tensor](), list[Tensor]()
        try:
            result = function(*given[0], **given[1])
        finally:
            self._bindings.refuse_moves()
        flatten(given, _is_tensor, after)
        if list(map(id, after)) != list(map(id, inputs)):
            raise RecordingError(
                "a replay cannot put tensors into a list or dict that is passed to it: "
                "use assign() on the tensors that are there, or return the new ones"
            )
        self.result = flatten(result, _is_tensor, found)
        return [tensor._live() for tensor in found]

    def _finish(self, recorder: Recorder, links: list[Link], outputs: list[Tensor]) -> None:
        inputs = [link.value for link in links]
        written = {
            position: link
            for position, link in enumerate(links)
            if link.source is not None and value_of(link.stand_in) != link.value
        }
        updates = {link.value: value_of(link.stand_in) for link in written.values()}
        self._plan_gradients(recorder, links, inputs, updates)
        self.graph = prune(recorder.builder.finish(inputs, map(value_of, outputs), updates))
        self._outputs = [tensor.spec for tensor in outputs]
        # A tensor that is written takes the history of its new value, as a result does.
        retied = {i: link for i, link in written.items() if link.stand_in._origin is not None}
        self._retied = list(retied)
        self._cut = [i for i, link in written.items() if link.stand_in is not link.leaf]
        results = [*outputs, *(link.stand_in for link in retied.values())]
        backward = Backward(recorder, inputs, links, results)
        self._backward = backward if backward.outputs else None

    def _plan_gradients(
        self, recorder: Recorder, links: list[Link], inputs: list[int], updates: dict[int, int]
    ) -> None:
        """Add the gradients that come from before the call, or outlast it, to the state."""
        self._grads_read = [i for i, link in enumerate(links) if link.grad_use == "read"]
        self._grads_kept: list[int] = []
        self._grads_dropped: list[int] = []
        for position, link in enumerate(links):
            consumed = link.read_at not in (None, value_of(link.stand_in))
            temporary = link.grad_use == "reset" and consumed
            final = link.stand_in._grad if link.grad_use and not temporary else None
            if link.grad_use and final is None:
                self._grads_dropped.append(position)
            if link.grad is None and final is None:
                continue
            self._grads_kept.append(position)
            value = link.grad.value if link.grad else recorder.builder.value(link.stand_in.spec)
            inputs.append(value)
            if final is not None:
                updates[value] = value_of(final)
                # There was no gradient; adding to zeros makes the tape right for later runs too.
                if link.grad is None and link.grad_use == "read":
                    terms = (value, value_of(final))
                    (updates[value],) = recorder.builder.command(registry["add"], terms, {})

    def _situation(self, arguments: Sequence[Operand]) -> object:
        """What the function could tell apart without reading a tensor's value."""
        tied: list = [*arguments, *self.captured] if self._grads_read else []
        return (
            [(i, id(x)) for i, x in enumerate(arguments) if id(x) in self._touched],
            [tensor._requires_grad if tensor._origin is None else None for tensor in self.captured],
            [tied[position]._grad is None for position in self._grads_read],
        )

    def holds(self, arguments: Sequence[Operand]) -> bool:
        """Whether the function would record the same again."""
        for owner, name, expected in self._watches:
            if getattr(owner, name) != expected:
                return False
        return self._situation(arguments) == self._conditions and not self._bindings.moved()

    def state(self, arguments: Sequence[Operand]) -> list[Tensor]:
        """The state for one run. A gradient is a new tensor, so an earlier one keeps its value."""
        if not self._grads_kept:
            return self.captured
        tied: list = [*arguments, *self.captured]
        grads = []
        for owner in (tied[position] for position in self._grads_kept):
            if owner._grad is None:
                grads.append(Tensor(owner.spec, self.engine._upload(np.zeros(*owner.spec))))
            else:
                grads.append(owner._grad.detach())
            grads[-1].name = owner.name and f"{owner.name}.grad"
        return [*self.captured, *grads]

    def replay(self, runner: Runner, arguments: Sequence[Operand]) -> Any:
        """Run once, and leave gradients and histories as the plain function would."""
        state = self.state(arguments)
        tied: list = [*arguments, *state]
        # Set before the run, so that the old gradient tensors are gone and nothing is copied.
        for position, grad in zip(self._grads_kept, state[len(self.captured) :], strict=True):
            tied[position]._grad = grad
        tie = self._backward and self._backward.before(self.engine, tied)
        results = list(map(Tensor, self._outputs, runner.run(arguments, state)))
        for position in self._grads_dropped:
            tied[position]._grad = None
        for owner, name, value in self._effects:
            vars(owner)[name] = value
        old = [(tied[position], tied[position]._origin) for position in self._cut]
        if tie:
            tie([*results, *(tied[position] for position in self._retied)])
        for tensor, origin in old:
            if tensor._origin is origin:
                tensor._origin = None
        return unflatten(self.result, iter(results))


def _is_tensor(x: object) -> bool:
    return isinstance(x, Tensor)
