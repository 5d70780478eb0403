"""Runs a function once, under the recorder and the tracer."""

from __future__ import annotations

import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from polytape._base import collector
from polytape._base.dtypes import Spec
from polytape._base.errors import RecordingError
from polytape._base.symbolic.guards import RecordingGuards
from polytape._base.symbolic.sizes import size_of
from polytape._base.tree import flatten, unflatten
from polytape._jit.call import Call, arguments_by_name, is_leaf, leaf_names
from polytape._jit.dimensions import Axes
from polytape._jit.effects import Effects
from polytape._jit.export import Export
from polytape._jit.guards import Guards
from polytape._jit.recording import Recording
from polytape._jit.size_reader import SizeReader
from polytape._jit.state import FloatHistory, PythonState, mutation_message
from polytape._jit.tracer import Tracer
from polytape._jit.untraced import Untraced
from polytape._jit.values import MISSING, is_immutable, same
from polytape._tensor import context, lost_writes
from polytape._tensor.number import Number, Term
from polytape._tensor.origins import caller
from polytape._tensor.recorder import Floats, Link, Recorder, value_of
from polytape._tensor.tensor import Tensor, is_tensor


class NeedsRealFloats(RecordingError, TypeError):
    """The function did something with a traced float that only a real float supports."""


class NeedsRealSizes(RecordingError):
    """The function may have done something else with a dynamic size than with a real integer."""


class _NeedsReadValues(NeedsRealSizes):
    """The size may be one that depends on data."""


class Sizes(NamedTuple):
    """The dynamic sizes of a recording.

    Attributes:
        axes: The dimensions of the arguments. It is empty if there are none.
        read: The first sizes that depend on data, if they are known already.
        is_optional: The dimensions were not declared, so a static recording would do as well.
        reads_values: Sizes that depend on data are plain integers, each with a guard.
    """

    axes: Axes = []  # noqa: RUF012
    read: Sequence[int] = ()
    is_optional: bool = False
    reads_values: bool = False


@dataclass(eq=False)
class Capture:
    """The outcome of running the function's Python code. The recorded graph has not run yet.

    Attributes:
        guard_values: What the recording's guards would return for this call.
        why_uncacheable: Why the recording cannot be replayed later. If set, it has no guards.
        why_stateful: Describes Python state that the function both reads and changes. Filling an
            empty slot does not count.
        roll_back: Undoes the function's writes to Python state.
    """

    recording: Recording
    guard_values: list[Any]
    why_uncacheable: str | None
    why_stateful: str | None
    roll_back: Callable[[], None]


def capture(
    function: Callable[..., Any],
    call: Call,
    history: FloatHistory,
    evict: Callable[[Any], None],
    sizes: Sizes,
) -> Capture:
    """Record the call. If tracing its floats fails, record again with them as constants."""
    recorder = Recorder()
    floats = Floats(recorder)
    try:
        # Tracing is suspended at a debugger's prompt, and the recording would get no guards.
        return sys.call_tracing(_capture, (function, call, history, evict, floats, sizes))
    except _NeedsReadValues:
        return capture(function, call, history, evict, sizes._replace(reads_values=True))
    except Exception as error:
        floats_suspected = floats.inspected or (floats.terms and isinstance(error, TypeError))
        if history.constant or not floats_suspected or (sizes.is_optional and not floats.inspected):
            raise
        history.constant = True
        try:
            return capture(function, call, history, evict, sizes)
        except Exception:
            history.constant = False
            raise error from None


def _capture(
    function: Callable[..., Any],
    call: Call,
    history: FloatHistory,
    evict: Callable[[Any], None],
    floats: Floats,
    sizes: Sizes,
) -> Capture:
    recorder, state = floats.recorder, PythonState(floats, history)
    untraced = Untraced(state)
    recorder.floats, recorder.observer = floats, untraced
    recorder.guards = RecordingGuards(caller)
    reader = SizeReader(recorder, sizes.read, gives_values=sizes.reads_values)
    recorder.size_reader = reader
    settings = [(variable, variable.get()) for variable in context.SETTINGS]
    try:
        inputs, links, roots = _make_inputs(
            function,
            call,
            state,
            _input_specs(call, sizes.axes, recorder.guards),
            real_floats=history.constant,
        )
        reader.arguments = list(zip(links, call.arguments, strict=True))
        given = unflatten(call.tree, iter(inputs))
        with recorder.resumed(), collector.paused(), Tracer(state, untraced).active():
            untraced.use_all(roots)
            for kind in _mutable_objects(call.tree):
                if isinstance(kind, type):
                    untraced.use_class(kind)
            result = function(*given[0], **given[1])
            if state.caught_error is not None:
                raise state.caught_error
            untraced.use(result)
            _check_arguments(call, given, inputs, links)
            untraced.finish()
            recording = _build_recording(call, links, roots, result, state)
            untraced.finish()  # Again, to cover the VJPs that have run in the meantime.
        if floats.inspected:
            raise NeedsRealFloats(
                "the function tests the type of a float, which under jit is a tensor too"
            )
        if state.tests_sizes and sizes.is_optional:
            raise NeedsRealSizes("the function may test the type of a size")
        if state.size_test and any(map(any, sizes.axes)):
            raise RecordingError(
                f"{state.size_test} may take the type() of a declared dimension, which is not "
                "int: use isinstance(n, int)"
            )
        if state.tests_sizes and reader.has_read and not sizes.reads_values:
            raise _NeedsReadValues
        guard_values = [x.value if type(x) is Term else x for x in recording.effects.needed]
        if not state.why_uncacheable:
            recording.guards = Guards(state, floats, roots, recording.effects.needed, evict)
        recording.effects.needed = []
        state.restore_floats()
        return Capture(
            recording,
            guard_values,
            state.why_uncacheable,
            state.why_stateful or _why_stateful(state),
            state.roll_back,
        )
    except BaseException:
        for variable, value in settings:  # Ctrl-C may have interrupted a `with` block's exit.
            variable.set(value)
        state.restore_floats()
        state.roll_back()
        raise
    finally:
        recorder.close()


def _input_specs(call: Call, axes: Axes, guards: RecordingGuards) -> list[Spec]:
    specs = [Spec(x.shape, x.dtype) for x in call.arguments]
    variables = dict.fromkeys(variable for own in axes for variable in own if variable)
    symbols = {variable: size_of(guards.declare(variable)) for variable in variables}
    for i, own in enumerate(axes):
        pairs = zip(own, specs[i].shape, strict=True)
        specs[i] = specs[i]._replace(shape=tuple(symbols[x] if x else size for x, size in pairs))
    return specs


def _make_inputs(
    function: Callable[..., Any],
    call: Call,
    state: PythonState,
    specs: Sequence[Spec],
    *,
    real_floats: bool,
) -> tuple[list[Any], list[Link], list[Any]]:
    """Return the value to pass for each leaf, the arguments' links, and the guards' roots."""
    names = leaf_names(
        arguments_by_name(function, *unflatten(call.tree, iter(call.leaves))), is_leaf
    )
    inputs, links, roots = list[Any](), list[Link](), list[Any]([function])
    floats, arguments, given = state.floats, iter(call.arguments), iter(call.python_values)
    for position, name in enumerate(names):
        if call.is_argument(position):
            x = next(arguments)
            links.append(floats.recorder.link(specs[len(links)], x if is_tensor(x) else None))
            inputs.append(links[-1].tracer)
            continue
        x = next(given)
        if type(x) is float and not real_floats:
            inputs.append(floats.source(x, argument=True))
            roots.append(inputs[-1].term)
        else:
            state.mark_external(x, name)
            inputs.append(x)
            roots.append(x)
    state.mark_external(function, getattr(function, "__name__", "self"))
    for x in _mutable_objects((call.tree, context.modes())):
        state.mark_external(x, type(x).__name__)
    return inputs, links, roots


def _mutable_objects(nested: Any) -> list[Any]:
    objects: list[Any] = []
    pending = [nested]
    while pending:
        x = pending.pop()
        if isinstance(x, tuple):
            pending += x
        elif not is_immutable(x):
            objects.append(x)
    return objects


def _check_arguments(call: Call, given: Any, inputs: list[Any], links: list[Link]) -> None:
    """Raise if the function changed a list, dict or array argument, since it gets only copies."""
    leaves: list[Any] = []
    tree = flatten(given, is_leaf, leaves, -2)
    if tree != call.tree or list(map(id, leaves)) != list(map(id, inputs)):
        raise RecordingError(
            "a replay cannot change a list or dict that is passed to it: use assign() on the "
            "tensors that are there, return the new values, or keep them in an object"
        )
    arrays = [x for position, x in enumerate(call.leaves) if call.is_argument(position)]
    for x, link in zip(arrays, links, strict=True):
        if not isinstance(x, Tensor | np.generic) and value_of(link.tracer) != link.value:
            raise RecordingError(
                f"a replay cannot write to the {type(x).__name__} of {link.tracer.spec} that is "
                "passed to it: pass a tensor, or use `x = x + y` in place of `x += y`"
            )


def _build_recording(
    call: Call, links: list[Link], roots: list[Any], result: Any, state: PythonState
) -> Recording:
    floats = state.floats
    effects = Effects(state, result, [term for term, _ in floats.inputs])
    floats.closed = True
    lost_writes.raise_if_unread(floats.recorder.written)
    export = Export.of(result, [x for x in roots if type(x) is Term], floats)
    return Recording(floats, call.arguments, links, effects, export)


def _why_stateful(state: PythonState) -> str | None:
    for key, write in state.writes.items():
        read = state.reads.get(key)
        if read and read.value is not None and read.value is not MISSING:
            now = write.slot.get()
            if type(now) is Number or not same(now, read.value):
                return mutation_message(write.label)
    return None
