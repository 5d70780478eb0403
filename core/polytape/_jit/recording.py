"""One recording of a function: its graph, the tensors that it captures, and its replay."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from polytape._base.dtypes import Spec, as_array
from polytape._base.registry import registry
from polytape._base.symbolic.sizes import is_static
from polytape._base.tracing import without_tracing
from polytape._compiler.target import Tune
from polytape._engine.engine import Engine, current_engine
from polytape._jit.backward import Backward
from polytape._jit.effects import Effects
from polytape._jit.export import Export
from polytape._jit.guards import Guards
from polytape._jit.runner_cache import Compiled, RunnerCache
from polytape._runtime.dynamic import DynamicRunner, Resolved, is_dynamic
from polytape._runtime.runner import Runner
from polytape._tape.dimensions import Sizes, finished, with_guards
from polytape._tape.graph import Graph, prune
from polytape._tensor.autograd import FIRST_ORDER
from polytape._tensor.dispatch import Operand, as_tensor
from polytape._tensor.recorder import Floats, Link, Recorder, grad_role, value_of
from polytape._tensor.tensor import Tensor

_NO_SIZES: Sizes = {}


class Recording:
    """A recorded graph, with what is needed to replay it in place of the function.

    The graph's inputs are the arguments, the run-time floats, the `captured` tensors, and then the
    gradients that persist. The lists of positions below all index these inputs.

    Attributes:
        why_stateful: Describes Python state that the function both reads and changes.
        writes: Whether a replay has side effects, and so must not be interrupted.
    """

    guards: Guards
    compiled: Compiled | None = None
    why_stateful: str | None = None

    def __init__(
        self,
        floats: Floats,
        arguments: Sequence[Operand],
        argument_links: list[Link],
        effects: Effects,
        export: Export,
    ) -> None:
        recorder, count = floats.recorder, len(argument_links)
        links = [*argument_links, *floats.inputs.values(), *recorder.captured]
        self.effects, self.export = effects, export
        self._float_dtypes = [dtype for _, dtype in floats.inputs]
        self._build_graph(recorder, links, effects.outputs)
        effects.outputs = []
        assert recorder.guards is not None
        effects.with_sizes, export.outputs = finished(
            (effects.with_sizes, export.outputs), recorder.guards
        )
        self.is_dynamic = is_dynamic(self.graph)
        self.fixed_at = recorder.guards.fixed_at
        self.has_static_arguments = is_static(
            [self.graph.values[x] for x in self.graph.inputs[:count]]
        )
        self._names = [f"argument {i}" for i in range(count)]
        self.captured = [link.source for link in recorder.captured if link.source is not None]
        engine = recorder.engine or current_engine()
        assert isinstance(engine, Engine)
        self.context, self._touched = engine.context, recorder.touched
        self._version = engine.context.version
        self._constants: list[Operand] = []
        self._grads_read_of_arguments = [i for i in self._grads_read if i < count]
        self._captured_with_grad_read: list[Any] = [
            links[i].source for i in self._grads_read if i >= count
        ]
        # Use what the function saw, since another thread may have changed the tensors since.
        absent = [links[i].grad is None for i in self._grads_read]
        self._expected_of_arguments = [
            *self._aliases(arguments),
            *absent[: len(self._grads_read_of_arguments)],
        ]
        self._expected_of_state = (
            [x.grad_role for x in recorder.captured],
            absent[len(self._grads_read_of_arguments) :],
        )
        # A replay can skip its autograd bookkeeping if repeating it would change nothing.
        self._has_fast_path = not (
            self._grads_kept or self._backward or self._requires_grad_changes or self._first_order
        )
        self.writes = (
            bool(self.graph.updates or self._grads_dropped or self._requires_grad_changes)
            or effects.stores
        )
        self._arguments_dropping_grad = [i for i in self._grads_dropped if i < count]
        self._arguments_losing_history = [i for i in self._old_history if i < count]
        self._arguments_written = self.graph.only_written(count)
        self._returns_one_tensor = effects.returns_one_tensor
        # The values of the version counter at which the captured tensors were last checked and run.
        self._checked_at = self._fast_path_at = -1

    def _build_graph(self, recorder: Recorder, links: list[Link], outputs: list[Tensor]) -> None:
        inputs, guards = [link.value for link in links], recorder.guards
        assert guards is not None
        written = {
            position: link
            for position, link in enumerate(links)
            if link.source is not None and value_of(link.tracer) != link.value
        }
        updates = {link.value: value_of(link.tracer) for link in written.values()}
        self._plan_gradients(recorder, links, inputs, updates)
        unpruned = recorder.builder.finish(inputs, map(value_of, outputs), updates)
        self._requires_grad_changes = {
            position: link.leaf.is_grad_leaf
            for position, link in enumerate(links)
            if link.source is not None and link.grad_role is (not link.leaf.is_grad_leaf)
        }
        # A written tensor takes on the autograd history of its new value, as a result does.
        new_history = {i: link for i, link in written.items() if link.tracer.grad_node is not None}
        self._new_history = list(new_history)
        self._old_history = [i for i, link in written.items() if type(link.grad_role) is not bool]
        results = [*outputs, *(link.tracer for link in new_history.values())]
        self._first_order = [i for i, x in enumerate(results) if x.grad_node is FIRST_ORDER]
        backward = Backward(recorder, inputs, links, results)
        self._backward = backward if backward.outputs else None
        # This comes last, since the VJPs may have added guards.
        self.graph: Graph = without_tracing(lambda: with_guards(prune(unpruned), guards))
        self._outputs: Sequence[Spec] = [self.graph.values[value] for value in self.graph.outputs]

    def _plan_gradients(
        self, recorder: Recorder, links: list[Link], inputs: list[int], updates: dict[int, int]
    ) -> None:
        """Add the gradients that exist before the call, or outlive it, to the graph's state."""
        self._grads_read = [i for i, link in enumerate(links) if link.grad_use == "read"]
        self._grads_kept: list[int] = []
        self._grads_dropped: list[int] = []
        for position, link in enumerate(links):
            consumed = link.read_at not in (None, value_of(link.tracer))
            temporary = link.grad_use == "reset" and consumed
            final = link.tracer.stored_grad if link.grad_use and not temporary else None
            if link.grad_use and final is None:
                self._grads_dropped.append(position)
            if link.grad is None and final is None:
                continue
            self._grads_kept.append(position)
            value = link.grad.value if link.grad else recorder.builder.value(link.tracer.spec)
            inputs.append(value)
            if final is not None:
                updates[value] = value_of(final)
                # There was no gradient yet. Adding to zeros makes later runs accumulate.
                if link.grad is None and link.grad_use == "read":
                    terms = (value, value_of(final))
                    (updates[value],) = recorder.builder.command(registry["add"], terms, {})

    def _aliases(self, arguments: Sequence[Any]) -> list[object]:
        """Return the arguments that the function also reaches in another way."""
        aliases: list[object] = []
        for position, x in enumerate(arguments):
            if id(x) in self._touched:
                aliases.append((position, id(x)))
        return aliases

    def tensors_match(self, arguments: Sequence[Any]) -> bool:
        """Return whether the tensors' aliasing and autograd state are as they were recorded."""
        if self._expected_of_arguments or not self._touched.keys().isdisjoint(map(id, arguments)):
            absent = [
                arguments[position].stored_grad is None
                for position in self._grads_read_of_arguments
            ]
            if [*self._aliases(arguments), *absent] != self._expected_of_arguments:
                return False
        if self._checked_at != self._version.value:
            version = self._version.guard(self.captured)
            targets = list(map(grad_role, self.captured))
            if (
                targets,
                [x.stored_grad is None for x in self._captured_with_grad_read],
            ) != self._expected_of_state:
                return False
            self._checked_at = version
        return True

    def compile(self, runners: RunnerCache, tune: Tune | None, *, once: bool = False) -> Compiled:
        """Find or compile the runner. Pass `once` if the recording is likely to run only once."""
        state = len(self.captured) + len(self._grads_kept)
        compiled, constants = runners.find(self.context, self.graph, state, tune, self._names)
        if once:
            runners.keep(compiled)
            self._constants = list(constants)
        else:
            self._constants = [as_tensor(x, self.context) for x in constants]
        self.compiled = compiled
        return compiled

    def state(self, arguments: Sequence[Operand]) -> list[Tensor]:
        """Return the state for one run. Gradients are new tensors, so old ones are unchanged."""
        if not self._grads_kept:
            return self.captured
        tensors: list = [*arguments, *self._float_dtypes, *self.captured]
        grads = []
        for owner in (tensors[position] for position in self._grads_kept):
            if owner.stored_grad is None:
                grads.append(Tensor(owner.spec, self.context.upload(np.zeros(*owner.spec))))
            else:
                grads.append(owner.stored_grad.shallow_copy())
            grads[-1].name = owner.name and f"{owner.name}.grad"
        return [*self.captured, *grads]

    def resolve(self, arguments: Sequence[Any], guard_values: Sequence[Any]) -> Resolved | None:
        """Find the sizes of a call, if the graph has any. Raise SizeMismatch if it cannot run."""
        assert self.compiled is not None
        runner = self.compiled.runner
        if type(runner) is not DynamicRunner:
            return None
        state = self.state(arguments) if runner.reads_sizes else ()
        return runner.resolve(self._inputs(arguments, guard_values), state)

    def _inputs(self, arguments: Sequence[Any], guard_values: Sequence[Any]) -> list[Any]:
        return [*arguments, *map(as_array, guard_values, self._float_dtypes), *self._constants]

    def replay(
        self,
        arguments: Sequence[Any],
        guard_values: Sequence[Any],
        resolved: Resolved | None,
        cache_state: bool = True,
    ) -> Any:
        """Run once, and leave gradients and autograd history as the plain function would.

        The caller holds the engine's lock. Without `cache_state`, the runner keeps no reference
        to the state.
        """
        assert self.compiled is not None
        runner: Any = self.compiled.runner
        inputs, outputs, sizes = arguments, self._outputs, _NO_SIZES
        if resolved is not None:
            runner, outputs, sizes = resolved, resolved.outputs, resolved.sizes
        if self._float_dtypes or self._constants:
            inputs = self._inputs(arguments, guard_values)
        if self._fast_path_at == self._version.value:
            results = list(map(Tensor, outputs, runner.run(inputs, self.captured)))
            for position in self._arguments_dropping_grad:
                arguments[position].set_stored_grad(None)
            for position in self._arguments_losing_history:
                arguments[position].set_grad_node(None)
        else:
            cache_state = cache_state and self._has_fast_path
            version = self._version.guard(self.captured) if cache_state else -1
            results = self._run_with_autograd(
                runner, inputs, self.state(arguments), outputs, sizes, cache_state=cache_state
            )
            self._fast_path_at = version
        for position in self._arguments_written:
            if isinstance(arguments[position], Tensor):
                arguments[position].note_write()
        return (
            results[0]
            if self._returns_one_tensor
            else self.effects.apply(results, guard_values, self.context, sizes)
        )

    def _run_with_autograd(
        self,
        runner: Runner | Resolved,
        inputs: Sequence[Operand],
        state: list[Tensor],
        outputs: Sequence[Spec],
        sizes: Sizes,
        *,
        cache_state: bool,
    ) -> list[Tensor]:
        tensors: list = [*inputs[: len(inputs) - len(self._constants)], *state]
        # Replace the old gradients before the run, so that copy-on-write has nothing to copy.
        for position, grad in zip(self._grads_kept, state[len(self.captured) :], strict=True):
            tensors[position].set_stored_grad(grad)
        attach_vjp = self._backward and self._backward.save_inputs(self.context, tensors, sizes)
        results = list(map(Tensor, outputs, runner.run(inputs, state, cache_state=cache_state)))
        for position in self._grads_dropped:
            if tensors[position].stored_grad is not None:
                tensors[position].set_stored_grad(None)
        old = [(x, x.grad_node) for x in map(tensors.__getitem__, self._old_history) if x.grad_node]
        for (
            position
        ) in self._requires_grad_changes:  # A tensor that is frozen later still gets a gradient.
            tensors[position].set_grad_leaf(True)
        produced = [*results, *(tensors[position] for position in self._new_history)]
        if attach_vjp:
            attach_vjp(produced)
        for position, wanted in self._requires_grad_changes.items():
            tensors[position].set_grad_leaf(wanted)
        for tensor, node in old:
            if tensor.grad_node is node:
                tensor.set_grad_node(None)
        for position in self._first_order:
            produced[position].set_grad_node(FIRST_ORDER)
        return results
