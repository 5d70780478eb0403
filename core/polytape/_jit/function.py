"""`jit`: record a function once for each kind of call, and replay it."""

from __future__ import annotations

import copy
import functools
import inspect
import threading
import weakref
from collections.abc import Callable, Sequence
from typing import Any, Generic, TypeVar, overload

from polytape._base.errors import ArgumentError, RecordingError
from polytape._base.interrupts import uninterrupted
from polytape._base.lru import Lru
from polytape._base.tree import flatten, unflatten
from polytape._compiler.target import Tune, check_tune
from polytape._engine import repeats
from polytape._engine.program import Program, snapshot
from polytape._jit.call import Call, by_name, is_input, leaf_names
from polytape._jit.capture import Capture, capture
from polytape._jit.diagnosis import History
from polytape._jit.recording import Recording
from polytape._jit.state import FloatHistory
from polytape._jit.variants import Variants
from polytape._tape.graph import Graph
from polytape._tape.tape import Tape
from polytape._tensor import context
from polytape._tensor.dispatch import as_tensor
from polytape._tensor.number import Number
from polytape._tensor.tensor import Tensor, is_tensor

R = TypeVar("R")
_STALE: Any = object()


class Jit(Generic[R]):
    """A function under `jit`. Call it as the function itself."""

    def __init__(self, function: Callable[..., R], tune: Tune | None, cache_size: int) -> None:
        if not callable(function):
            raise ArgumentError(f"jit takes a function, not {type(function).__name__}")
        if inspect.isgeneratorfunction(function) or inspect.iscoroutinefunction(function):
            raise ArgumentError(
                "jit takes a function that returns its results, and not a generator or a "
                "coroutine: put jit on the work of one step"
            )
        check_tune(tune)
        if not isinstance(cache_size, int) or cache_size < 1:
            raise ArgumentError(f"cache_size is a positive integer, not {cache_size!r}")
        functools.update_wrapper(self, function, updated=())
        self._function, self._tune = function, tune
        self._cache: Lru[object, Variants] = Lru(cache_size)
        self._bound: tuple[object, ...] = ()
        self._history = History(function)
        self._lock = threading.RLock()  # For running the function's Python, or its stores.

    def __get__(self, instance: object, owner: type | None = None) -> Jit[R]:
        if instance is None or self._bound:
            return self
        method = object.__new__(type(self))
        vars(method).update(vars(self))
        method._bound = (instance,)
        return method

    def __getstate__(self) -> tuple[Any, ...]:
        """A copy of a model gets recordings of its own."""
        return self._function, self._tune, self._cache.capacity, self._bound

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        Jit.__init__(self, *state[:3])
        self._bound = state[3]

    def __call__(self, *args: Any, **kwargs: Any) -> R:
        if context.recording.get() is not None:
            return self._inlined((*self._bound, *args), kwargs)
        call = Call(self._bound + args, kwargs)
        result = self._replayed(call)
        while result is _STALE:
            with self._lock:  # Another thread may have made the recording meanwhile.
                result = self._replayed(call, locked=True)
                result = self._recorded(call) if result is _STALE else result
        return result

    def tape(self, *args: Any, **kwargs: Any) -> Tape:
        """The tape for such a call, with the state as it is now. Nothing is run."""
        recording, _, graph, names, state = self._example(args, kwargs)
        return snapshot(graph, names, state, recording.export.result)

    def program(self, *args: Any, **kwargs: Any) -> Program:
        """The program that such a call replays, over the same state. Nothing is run."""
        recording, variants, graph, names, state = self._example(args, kwargs)
        own = graph is recording.graph and (
            recording.compiled or self._compile(recording, variants)
        )
        if own and not own.lifted:
            runner = own.runner
        else:
            runner = recording.engine._runner(graph, len(state), self._tune)
        return Program(runner, graph, names, state, recording.export.result)

    def clear_cache(self) -> None:
        """Forget all recordings, and free their programs."""
        self._cache.clear()

    def _inlined(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> R:
        leaves: list[Any] = []
        tree = flatten((args, kwargs), is_input, leaves, -2)
        inputs = [
            Number.constant(x) if type(x) is float else x if is_tensor(x) else as_tensor(x)
            for x in leaves
        ]
        args, kwargs = unflatten(tree, iter(inputs))
        context.watch(self._history, "function")  # So the outer recording guards what that reads.
        return self._function(*args, **kwargs)

    def _variants(self, call: Call) -> Variants | None:
        try:
            return self._cache.get(call.key())
        except TypeError as error:
            raise ArgumentError(
                "an argument of a jit function is a tensor, an array, a float, something "
                f"hashable, or a tuple, list or dict of these: {error}"
            ) from None

    def _replayed(self, call: Call, *, locked: bool = False) -> Any:
        if (variants := self._variants(call)) is None:
            return _STALE
        for recording in variants.recordings:
            if recording.effects.stores and not locked:
                with self._lock:
                    return self._replayed(call, locked=True)
            found = recording.guards.check(self._function, call.given)
            if isinstance(found, int):
                continue
            with recording.engine._lock:
                if not recording.tensors_hold(call.arguments):
                    continue
                if recording.compiled is None:
                    self._compile(recording, variants)
                if recording.writes:
                    return uninterrupted(recording.replay, call.arguments, found)
                return recording.replay(call.arguments, found)
        return _STALE

    def _recorded(self, call: Call) -> Any:
        """Run the function's Python and then its tape. If the tape is not run, nothing changes."""
        variants = self._variants(call) or Variants()
        why, replaced = variants.sort_out(self._function, call.given)
        self._history.note(call, why, bound=bool(self._bound), cache=self._cache)
        results: list[Any] = []
        taken = self._capture(call, variants, variants.floats)
        try:
            recording = taken.recording
            self._compile(recording, variants, once=bool(taken.unrepeatable or taken.advances))
            del replaced  # Until now, they kept their runners for the new recording.
            with recording.engine._lock:
                if recording.tensors_hold(call.arguments):
                    run = functools.partial(recording.replay, call.arguments, taken.found, False)
                    uninterrupted(lambda: results.append(run()))
        finally:
            if not results:
                taken.roll_back()
        return results[0] if results else _STALE

    def _capture(self, call: Call, variants: Variants, floats: FloatHistory) -> Capture:
        expired = variants.expiry()
        taken = capture(self._function, call, floats, expired)
        taken.recording.advances, variants.unrepeatable = taken.advances, taken.unrepeatable
        if not taken.unrepeatable:
            variants.add(taken.recording, expired)
        # The key is taken only now, as recording may have opened the default engine.
        variants.live_in(self._cache, call.key(), [x for x in call.kinds if type(x) is weakref.ref])
        return taken

    def _compile(self, recording: Recording, variants: Variants, *, once: bool = False) -> Any:
        engine = recording.engine
        if self._history.count == 1 and not self._bound:
            kind = getattr(self._function, "__code__", None), repeats.fingerprint(recording.graph)
            if engine._repeats.is_replaced(kind, self):
                why = "it is given to jit anew each time. Keep the result, or what holds that"
                engine._repeats.note(kind, self._history.name, why)
        return recording.compile(variants.runners, self._tune, once=once)

    def _example(
        self, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> tuple[Recording, Variants, Graph, tuple[str, ...], dict[str, Tensor]]:
        if context.recording.get() is not None:
            raise RecordingError("a tape cannot be taken inside a jit function")
        # Copies, so that each argument is an input of its own even if two are one tensor.
        tensors: list[Any] = []
        tree = flatten(((*self._bound, *args), kwargs), is_tensor, tensors, -2)
        args, kwargs = unflatten(tree, map(copy.copy, tensors))
        call = Call(args, kwargs)
        with self._lock:
            variants = self._variants(call) or Variants()
            recording = variants.for_tape(self._function, call) or self._unrun(call, variants)
        if why := recording.advances or recording.export.refusal:
            raise RecordingError(f"no tape can be made of {self._history.name}: {why}")
        inputs = [kind for kind, x in zip(call.kinds, call.leaves, strict=True) if is_input(x)]
        graph = recording.export.graph(recording.graph, [kind is float for kind in inputs])
        names = leaf_names(by_name(self._function, args, kwargs), is_input)
        return recording, variants, graph, names, _named(recording.state(call.arguments))

    def _unrun(self, call: Call, variants: Variants) -> Recording:
        """A recording in which the floats that the function closes over are constants."""
        self._history.note(call, None, bound=bool(self._bound), cache=self._cache)
        graphs = []
        for _ in range(2):  # The first may have filled a cache, or read what differs each time.
            taken = self._capture(call, variants, FloatHistory())
            taken.roll_back()
            if not taken.unrepeatable:
                return taken.recording
            graphs.append(taken.recording.graph.signature)
        if graphs[0] != graphs[1]:
            taken.recording.advances = taken.advances or taken.unrepeatable
        return taken.recording


def _named(state: Sequence[Tensor]) -> dict[str, Tensor]:
    """The engine's named tensors keep their names; other state is numbered where names clash."""
    reserved = {t.name for t in state if t.device._named.get(t.name) is t}
    named: dict[str, Tensor] = {}
    counts: dict[str, int] = {}
    for tensor in state:
        name = base = tensor.name or "state"
        while name in named or (name in reserved and tensor.device._named[name] is not tensor):
            counts[base] = counts.get(base, 0) + 1
            name = f"{base}.{counts[base]}"
        named[name] = tensor
    return named


@overload
def jit(
    function: Callable[..., R], /, *, tune: Tune | None = ..., cache_size: int = ...
) -> Jit[R]: ...
@overload
def jit(
    *, tune: Tune | None = ..., cache_size: int = ...
) -> Callable[[Callable[..., R]], Jit[R]]: ...
def jit(
    function: Callable[..., Any] | None = None, /, *, tune: Tune | None = None, cache_size: int = 32
) -> Any:
    """Record a function at its first call, and replay it as fused kernels from then on.

    Tensors, arrays and floats among the arguments are run-time inputs, and tensors that it closes
    over are state. It is recorded again for other shapes, dtypes or remaining arguments, and when
    anything else that it read has changed. The last `cache_size` kinds of call are kept. `tune`
    overrides the engine's setting.
    """
    if function is None:
        return lambda function: Jit(function, tune, cache_size)
    return Jit(function, tune, cache_size)
