"""Runs a function once, under the recorder and the tracer."""

from __future__ import annotations

import sys
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from polytape._base import collector
from polytape._base.dtypes import Spec
from polytape._base.errors import RecordingError
from polytape._base.tree import flatten, unflatten
from polytape._jit.call import Call, by_name, is_leaf, leaf_names
from polytape._jit.effects import Effects
from polytape._jit.export import Export
from polytape._jit.guards import Guards
from polytape._jit.recording import Recording
from polytape._jit.state import FloatHistory, PythonState, changes
from polytape._jit.tracer import Tracer
from polytape._jit.untraced import Untraced
from polytape._jit.values import MISSING, is_atom, same
from polytape._tensor import context, lost_writes
from polytape._tensor.number import Floats, Number, Term
from polytape._tensor.recorder import Link, Recorder, value_of
from polytape._tensor.tensor import Tensor, is_tensor


class NeedsFloats(RecordingError, TypeError):
    """The function has asked something of a run-time float that only a real one can answer."""


@dataclass(eq=False)
class Capture:
    """A recording whose Python has run, and whose tape has not. It holds all that was read.

    `found` is what its guards would find. It has none if it is `unrepeatable`. `advances` names the
    state that it has read and then changed, other than by a first store.
    """

    recording: Recording
    found: list[Any]
    unrepeatable: str | None
    advances: str | None
    roll_back: Callable[[], None]


def capture(
    function: Callable[..., Any], call: Call, history: FloatHistory, expired: Callable[[Any], None]
) -> Capture:
    """Record the call. If its floats turn out to be needed as such, they become constants."""
    recorder = Recorder()
    floats = Floats(recorder)
    try:
        # At a debugger's prompt tracing is suspended, and the recording would get no guards.
        return sys.call_tracing(_capture, (function, call, history, expired, floats))
    except Exception as error:
        suspect = floats.inspected or (floats.terms and isinstance(error, TypeError))
        if history.constant or not suspect:
            raise
        history.constant = True
        try:
            return capture(function, call, history, expired)
        except Exception:
            history.constant = False
            raise error from None


def _capture(
    function: Callable[..., Any],
    call: Call,
    history: FloatHistory,
    expired: Callable[[Any], None],
    floats: Floats,
) -> Capture:
    recorder, state = floats.recorder, PythonState(floats, history)
    untraced = Untraced(state)
    recorder.floats, recorder.observer = floats, untraced
    settings = [(variable, variable.get()) for variable in context.SETTINGS]
    try:
        inputs, links, roots = _inputs(function, call, state, floats, real=history.constant)
        given = unflatten(call.tree, iter(inputs))
        with recorder.resumed(), collector.paused(), Tracer(state, untraced).active():
            untraced.use_all(roots)
            for kind in _objects(call.tree):
                if isinstance(kind, type):
                    untraced.use_class(kind)
            result = function(*given[0], **given[1])
            if state.swallowed is not None:
                raise state.swallowed
            untraced.use(result)
            _check_arguments(call, given, inputs, links)
            untraced.finish()
            recording = _recording(call, links, roots, result, state)
            untraced.finish()  # Again, for the gradient rules that have run by now.
        if floats.inspected:
            raise NeedsFloats(
                "the function tests the type of a float, which under jit is a tensor too"
            )
        found = [x.value if type(x) is Term else x for x in recording.effects.wanted]
        if not state.unrepeatable:
            recording.guards = Guards(state, floats, roots, recording.effects.wanted, expired)
        recording.effects.wanted = []
        state.restore_floats()
        return Capture(
            recording,
            found,
            state.unrepeatable,
            state.advances or _advances(state),
            state.roll_back,
        )
    except BaseException:
        for variable, value in settings:  # Ctrl-C may have cut a `with` block's exit short.
            variable.set(value)
        state.restore_floats()
        state.roll_back()
        raise
    finally:
        recorder.close()


def _inputs(
    function: Callable[..., Any], call: Call, state: PythonState, floats: Floats, *, real: bool
) -> tuple[list[Any], list[Link], list[Any]]:
    """What the function gets for each leaf, the arguments' links, and the roots of the guards."""
    names = leaf_names(by_name(function, *unflatten(call.tree, iter(call.leaves))), is_leaf)
    inputs, links, roots = list[Any](), list[Link](), list[Any]([function])
    arguments, given = iter(call.arguments), iter(call.given)
    for position, name in enumerate(names):
        if call.is_argument(position):
            x = next(arguments)
            links.append(floats.recorder.link(Spec(x.shape, x.dtype), x if is_tensor(x) else None))
            inputs.append(links[-1].stand_in)
        elif type(x := next(given)) is float and not real:
            inputs.append(floats.source(x, argument=True))
            roots.append(inputs[-1].term)
        else:
            state.adopt(x, name)
            inputs.append(x)
            roots.append(x)
    state.adopt(function, getattr(function, "__name__", "self"))
    for x in _objects((call.tree, context.modes())):
        state.adopt(x, type(x).__name__)
    return inputs, links, roots


def _objects(nested: Any) -> list[Any]:
    found: list[Any] = []
    pending = [nested]
    while pending:
        if isinstance(x := pending.pop(), tuple):
            pending += x
        elif not is_atom(x):
            found.append(x)
    return found


def _check_arguments(call: Call, given: Any, inputs: list[Any], links: list[Link]) -> None:
    """The function gets copies of lists, dicts and arrays, so a change to one would be lost."""
    leaves: list[Any] = []
    tree = flatten(given, is_leaf, leaves, -2)
    if tree != call.tree or list(map(id, leaves)) != list(map(id, inputs)):
        raise RecordingError(
            "a replay cannot change a list or dict that is passed to it: use assign() on the "
            "tensors that are there, return the new values, or keep them in an object"
        )
    arrays = [x for position, x in enumerate(call.leaves) if call.is_argument(position)]
    for x, link in zip(arrays, links, strict=True):
        if not isinstance(x, Tensor | np.generic) and value_of(link.stand_in) != link.value:
            raise RecordingError(
                f"a replay cannot write to the {type(x).__name__} of {link.stand_in.spec} that is "
                "passed to it: pass a tensor, or use `x = x + y` in place of `x += y`"
            )


def _recording(
    call: Call, links: list[Link], roots: list[Any], result: Any, state: PythonState
) -> Recording:
    floats = state.floats
    effects = Effects(state, result, [term for term, _ in floats.inputs])
    floats.closed = True
    lost_writes.report_unread(floats.recorder.written)
    export = Export.of(result, [x for x in roots if type(x) is Term], floats)
    return Recording(floats, call.arguments, links, effects, export)


def _advances(state: PythonState) -> str | None:
    for key, write in state.writes.items():
        read = state.reads.get(key)
        if read and read.value is not None and read.value is not MISSING:
            now = write.slot.get()
            if type(now) is Number or not same(now, read.value):
                return changes(write.label)
    return None
