"""One recording of a function: its graph, the tensors it is tied to, and when it holds."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from polytape._base import collector
from polytape._base.dtypes import Spec
from polytape._base.errors import RecordingError
from polytape._base.registry import registry
from polytape._base.tree import Tree, flatten, unflatten
from polytape._engine.backward import Backward
from polytape._engine.bindings import Bindings
from polytape._engine.engine import Engine, current_engine
from polytape._engine.runner import Runner
from polytape._tape.graph import prune
from polytape._tensor import changes
from polytape._tensor.dispatch import Operand
from polytape._tensor.recorder import Link, Recorder, value_of
from polytape._tensor.tensor import Tensor, is_tensor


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
            with recorder.resumed(), collector.paused():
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
        count = len(arguments)
        self._read_given = [i for i in self._grads_read if i < count]
        self._read_captured = [self.captured[i - count] for i in self._grads_read if i >= count]
        self._conditions = self._of_arguments(arguments), self._of_captured()
        # What a replay does to gradients and histories, it may find done already.
        self._repeatable = not (self._grads_kept or self._backward)
        self._given_dropped = [i for i in self._grads_dropped if i < count]
        self._given_cut = [i for i in self._cut if i < count]
        self._checked = self._settled = -1  # As of these `changes`, for the captured tensors.

    def _call(self, function: Callable[..., Any], tree: Tree, inputs: list[Tensor]) -> list[Tensor]:
        given, after, found = unflatten(tree, iter(inputs)), list[Tensor](), list[Tensor]()
        try:
            result = function(*given[0], **given[1])
        finally:
            self._bindings.refuse_moves()
        flatten(given, is_tensor, after, -2)  # Each argument starts at the depth 0.
        if list(map(id, after)) != list(map(id, inputs)):
            raise RecordingError(
                "a replay cannot put tensors into a list or dict that is passed to it: "
                "use assign() on the tensors that are there, or return the new ones"
            )
        self.result = flatten(result, is_tensor, found)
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

    def _of_arguments(self, arguments: Sequence[Any]) -> list[object]:
        """What the function could tell apart without reading a tensor's value."""
        found: list[object] = []
        for position, x in enumerate(arguments):
            if id(x) in self._touched:
                found.append((position, id(x)))
        for position in self._read_given:
            found.append(arguments[position]._grad is None)
        return found

    def _of_captured(self) -> object:
        return (
            [tensor._is_target if tensor._history is None else None for tensor in self.captured],
            [tensor._gradient is None for tensor in self._read_captured],
        )

    def holds(self, arguments: Sequence[Operand]) -> bool:
        """Whether the function would record the same again."""
        for owner, name, expected in self._watches:
            if getattr(owner, name) != expected:
                return False
        if self._of_arguments(arguments) != self._conditions[0] or self._bindings.moved():
            return False
        if self._checked != changes.latest:
            stamp = changes.tie(self.captured)
            if self._of_captured() != self._conditions[1]:
                return False
            self._checked = stamp
        return True

    def change(self) -> str | None:
        """Why it no longer holds, where that is not the arguments."""
        for owner, name, expected in self._watches:
            if getattr(owner, name) != expected:
                what = "an option" if name.startswith("_") else f"the {name!r}"
                return f"{what} of a {type(owner).__name__} keeps changing"
        if moved := self._bindings.moved():
            return f"{moved[0]} now means another tensor. Use {moved[0]}.assign(...)"
        if self._of_captured() != self._conditions[1]:
            return "a tensor that it closes over has gained or lost a gradient or a history"
        return None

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
        if self._settled == changes.latest:
            results = list(map(Tensor, self._outputs, runner.run(arguments, self.captured)))
            given: Sequence[Any] = arguments
            for position in self._given_dropped:
                given[position]._grad = None
            for position in self._given_cut:
                given[position]._origin = None
        else:
            stamp = changes.tie(self.captured) if self._repeatable else -1
            results = self._run_and_tie(runner, arguments)
            self._settled = stamp
        for owner, name, value in self._effects:
            vars(owner)[name] = value
        return unflatten(self.result, iter(results))

    def _run_and_tie(self, runner: Runner, arguments: Sequence[Operand]) -> list[Tensor]:
        state = self.state(arguments)
        tied: list = [*arguments, *state]
        # Set before the run, so that the old gradient tensors are gone and nothing is copied.
        for position, grad in zip(self._grads_kept, state[len(self.captured) :], strict=True):
            tied[position]._grad = grad
        tie = self._backward and self._backward.before(self.engine, tied)
        found = runner.run(arguments, state, lasting=self._repeatable)
        results = list(map(Tensor, self._outputs, found))
        for position in self._grads_dropped:
            if tied[position]._gradient is not None:
                tied[position]._grad = None
        old = [(x, x._history) for x in map(tied.__getitem__, self._cut) if x._history]
        if tie:
            tie([*results, *(tied[position] for position in self._retied)])
        for tensor, origin in old:
            if tensor._origin is origin:
                tensor._origin = None
        return results
