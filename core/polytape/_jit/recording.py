"""One recording of a function: its graph, the tensors it is tied to, and its replay."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from polytape._base.dtypes import as_array
from polytape._base.registry import registry
from polytape._base.tracing import without_tracing
from polytape._compiler.target import Tune
from polytape._engine.engine import Engine, current_engine
from polytape._engine.runner import Runner
from polytape._jit.backward import Backward
from polytape._jit.effects import Effects
from polytape._jit.export import Export
from polytape._jit.guards import Guards
from polytape._jit.runners import Compiled, Runners
from polytape._tape.graph import prune
from polytape._tensor import changes
from polytape._tensor.autograd import FIRST_ORDER
from polytape._tensor.dispatch import Operand, as_tensor
from polytape._tensor.number import Floats
from polytape._tensor.recorder import Link, Recorder, role, value_of
from polytape._tensor.tensor import Tensor


class Recording:
    """The graph's inputs are the arguments, the floats, the `captured` tensors, then gradients.

    A tensor that the function is tied to is known by its position among those inputs.
    """

    guards: Guards
    compiled: Compiled | None = None
    advances: str | None = None  # Names the Python state that it reads and then changes.

    def __init__(
        self,
        floats: Floats,
        arguments: Sequence[Operand],
        given: list[Link],
        effects: Effects,
        export: Export,
    ) -> None:
        recorder, count = floats.recorder, len(given)
        links = [*given, *floats.inputs.values(), *recorder.captured]
        self.effects, self.export = effects, export
        self._float_dtypes = [dtype for _, dtype in floats.inputs]
        self._finish(recorder, links, effects.outputs)
        effects.outputs = []
        self.captured = [link.source for link in recorder.captured if link.source is not None]
        engine = recorder.engine or current_engine()
        assert isinstance(engine, Engine)
        self.engine, self._touched = engine, recorder.touched
        self._constants: list[Operand] = []
        self._read_given = [i for i in self._grads_read if i < count]
        self._read_captured: list[Any] = [links[i].source for i in self._grads_read if i >= count]
        # As the function saw them, since another thread may have changed them by now.
        absent = [links[i].grad is None for i in self._grads_read]
        self._of_given = [*self._aliases(arguments), *absent[: len(self._read_given)]]
        self._of_state = [x.was_target for x in recorder.captured], absent[len(self._read_given) :]
        # What a replay does to gradients and histories, it may find done already.
        self._steady = not (self._grads_kept or self._backward or self._flags or self._first_order)
        self.writes = (
            bool(self.graph.updates or self._grads_dropped or self._flags) or effects.stores
        )
        self._given_dropped = [i for i in self._grads_dropped if i < count]
        self._given_cut = [i for i in self._cut if i < count]
        self._given_written = self.graph.only_written(count)
        self._is_plain = effects.gives_one_tensor
        self._checked = self._settled = -1  # As of these `changes`, for the captured tensors.

    def _finish(self, recorder: Recorder, links: list[Link], outputs: list[Tensor]) -> None:
        inputs = [link.value for link in links]
        written = {
            position: link
            for position, link in enumerate(links)
            if link.source is not None and value_of(link.stand_in) != link.value
        }
        updates = {link.value: value_of(link.stand_in) for link in written.values()}
        self._plan_gradients(recorder, links, inputs, updates)
        whole = recorder.builder.finish(inputs, map(value_of, outputs), updates)
        self.graph = without_tracing(prune, whole)
        self._outputs = [tensor.spec for tensor in outputs]
        self._flags = {
            position: link.leaf._is_target
            for position, link in enumerate(links)
            if link.source is not None and link.was_target is (not link.leaf._is_target)
        }
        # A tensor that is written takes the history of its new value, as a result does.
        retied = {i: link for i, link in written.items() if link.stand_in._origin is not None}
        self._retied = list(retied)
        self._cut = [i for i, link in written.items() if type(link.was_target) is not bool]
        results = [*outputs, *(link.stand_in for link in retied.values())]
        self._first_order = [i for i, x in enumerate(results) if x._history is FIRST_ORDER]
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

    def _aliases(self, arguments: Sequence[Any]) -> list[object]:
        """The arguments that the function also reaches by another way."""
        found: list[object] = []
        for position, x in enumerate(arguments):
            if id(x) in self._touched:
                found.append((position, id(x)))
        return found

    def tensors_hold(self, arguments: Sequence[Any]) -> bool:
        """Whether the tensors are as the function saw them, apart from their values."""
        if self._of_given or not self._touched.keys().isdisjoint(map(id, arguments)):
            absent = [arguments[position]._gradient is None for position in self._read_given]
            if [*self._aliases(arguments), *absent] != self._of_given:
                return False
        if self._checked != changes.latest:
            stamp = changes.tie(self.captured)
            targets = list(map(role, self.captured))
            if (targets, [x._gradient is None for x in self._read_captured]) != self._of_state:
                return False
            self._checked = stamp
        return True

    def compile(self, runners: Runners, tune: Tune | None, *, once: bool = False) -> Compiled:
        """With `once`, it is likely to run only once."""
        state = len(self.captured) + len(self._grads_kept)
        compiled, constants = runners.find(self.engine, self.graph, state, tune)
        if once:
            runners.keep(compiled)
            self._constants = list(constants)
        else:
            self._constants = [as_tensor(x, self.engine) for x in constants]
        self.compiled = compiled
        return compiled

    def state(self, arguments: Sequence[Operand]) -> list[Tensor]:
        """The state for one run. A gradient is a new tensor, so an earlier one keeps its value."""
        if not self._grads_kept:
            return self.captured
        tied: list = [*arguments, *self._float_dtypes, *self.captured]
        grads = []
        for owner in (tied[position] for position in self._grads_kept):
            if owner._grad is None:
                grads.append(Tensor(owner.spec, self.engine._upload(np.zeros(*owner.spec))))
            else:
                grads.append(owner._grad._copy())
            grads[-1].name = owner.name and f"{owner.name}.grad"
        return [*self.captured, *grads]

    def replay(self, arguments: Sequence[Any], found: Sequence[Any], lasting: bool = True) -> Any:
        """Run once, and leave gradients and histories as the plain function would.

        The caller holds the engine's lock. Unless `lasting`, the runner keeps none of the state.
        """
        assert self.compiled is not None
        runner, inputs = self.compiled.runner, arguments
        if self._float_dtypes or self._constants:
            inputs = [*arguments, *map(as_array, found, self._float_dtypes), *self._constants]
        if self._settled == changes.latest:
            results = list(map(Tensor, self._outputs, runner.run(inputs, self.captured)))
            for position in self._given_dropped:
                arguments[position]._grad = None
            for position in self._given_cut:
                arguments[position]._origin = None
        else:
            lasting = lasting and self._steady
            stamp = changes.tie(self.captured) if lasting else -1
            results = self._run_and_tie(runner, inputs, self.state(arguments), lasting=lasting)
            self._settled = stamp
        for position in self._given_written:
            if isinstance(arguments[position], Tensor):
                arguments[position]._written()
        return results[0] if self._is_plain else self.effects.apply(results, found, self.engine)

    def _run_and_tie(
        self, runner: Runner, inputs: Sequence[Operand], state: list[Tensor], *, lasting: bool
    ) -> list[Tensor]:
        tied: list = [*inputs[: len(inputs) - len(self._constants)], *state]
        # Set before the run, so that the old gradient tensors are gone and nothing is copied.
        for position, grad in zip(self._grads_kept, state[len(self.captured) :], strict=True):
            tied[position]._grad = grad
        tie = self._backward and self._backward.before(self.engine, tied)
        results = list(map(Tensor, self._outputs, runner.run(inputs, state, lasting=lasting)))
        for position in self._grads_dropped:
            if tied[position]._gradient is not None:
                tied[position]._grad = None
        old = [(x, x._history) for x in map(tied.__getitem__, self._cut) if x._history]
        for position in self._flags:  # A gradient reaches one that was frozen only afterwards.
            tied[position]._requires_grad = True
        made = [*results, *(tied[position] for position in self._retied)]
        if tie:
            tie(made)
        for position, wanted in self._flags.items():
            tied[position]._requires_grad = wanted
        for tensor, origin in old:
            if tensor._origin is origin:
                tensor._origin = None
        for position in self._first_order:
            made[position]._origin = FIRST_ORDER
        return results
