"""`jit`: record a function once for each kind of call, and replay it."""

from __future__ import annotations

import copy
import functools
import inspect
import logging
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, Generic, TypeVar, overload

from polytape._base.dtypes import as_array
from polytape._base.errors import ArgumentError, RecordingError
from polytape._base.lru import Lru
from polytape._base.tree import LEAF, Tree, flatten, unflatten
from polytape._compiler.target import Tune, check_tune
from polytape._engine import current, repeats
from polytape._engine.program import Program, snapshot
from polytape._engine.recording import Recording
from polytape._engine.runner import Runner
from polytape._tape.tape import Tape
from polytape._tensor import context
from polytape._tensor.dispatch import Operand, as_operand, as_tensor
from polytape._tensor.tensor import Tensor

log = logging.getLogger("polytape")

R = TypeVar("R")
_VARIANTS = 8  # Recordings for one kind of call, which differ in flags such as `training`.


def _is_input(x: object) -> bool:
    return isinstance(x, float) or hasattr(type(x), "__array__")


def _flatten_call(args: tuple[Any, ...], kwargs: dict[str, Any], leaves: list[Any]) -> Tree:
    """`flatten((args, kwargs))`, the short way for tensors and for no keywords."""
    positional: list[Any] = ["tuple"]
    for x in args:
        if isinstance(x, Tensor):
            leaves.append(x)
            positional.append(LEAF)
        else:
            positional.append(flatten(x, _is_input, leaves))
    keywords = flatten(kwargs, _is_input, leaves, -1) if kwargs else ("dict", ())
    return ("tuple", tuple(positional), keywords)


@dataclass(eq=False)
class _History:
    """How often a function has been recorded, and its last call. Its bound methods share this."""

    count: int = 0
    call: dict[str, str] = field(default_factory=dict)
    warned: bool = False


@dataclass(eq=False)
class _Entry:
    recording: Recording
    runner: Runner | None = None


class Jit(Generic[R]):
    """A function under `jit`. Call it as the function itself."""

    def __init__(self, function: Callable[..., R], tune: Tune | None, cache_size: int) -> None:
        if not callable(function):
            raise ArgumentError(f"jit takes a function, not {type(function).__name__}")
        check_tune(tune)
        if not isinstance(cache_size, int) or cache_size < 1:
            raise ArgumentError(f"cache_size is a positive integer, not {cache_size!r}")
        functools.update_wrapper(self, function, updated=())
        self._function, self._tune = function, tune
        self._entries: Lru[object, list[_Entry]] = Lru(cache_size)
        self._bound: tuple[object, ...] = ()
        self._history = _History()

    def __get__(self, instance: object, owner: type | None = None) -> Jit[R]:
        if instance is None or self._bound:
            return self
        method = object.__new__(type(self))
        vars(method).update(vars(self))
        method._bound = (instance,)
        return method

    def __deepcopy__(self, memo: dict[int, object]) -> Jit[R]:
        """A copy of a model gets recordings of its own."""
        twin = Jit(copy.deepcopy(self._function, memo), self._tune, self._entries.capacity)
        twin._bound = copy.deepcopy(self._bound, memo)
        return twin

    def __call__(self, *args: Any, **kwargs: Any) -> R:
        leaves: list[Any] = []
        tree = _flatten_call(self._bound + args, kwargs, leaves)
        if context.recording.get() is not None:
            args, kwargs = unflatten(tree, map(as_tensor, leaves))
            return self._function(*args, **kwargs)
        for position, x in enumerate(leaves):
            if not isinstance(x, Tensor):
                leaves[position] = as_array(x)
        entry = self._entry(tree, leaves)
        return entry.recording.replay(entry.runner or self._compile(entry, leaves), leaves)

    def tape(self, *args: Any, **kwargs: Any) -> Tape:
        """The tape for such a call, with the state as it is now. Nothing is run."""
        entry, arguments, names = self._example(args, kwargs)
        recording = entry.recording
        return snapshot(
            recording.graph, names, _named(recording.state(arguments)), recording.result
        )

    def program(self, *args: Any, **kwargs: Any) -> Program:
        """The program that such a call replays, over the same state. Nothing is run."""
        entry, arguments, names = self._example(args, kwargs)
        recording, runner = entry.recording, entry.runner or self._compile(entry, arguments)
        state = _named(recording.state(arguments))
        return Program(runner, recording.graph, names, state, recording.result)

    def clear_cache(self) -> None:
        """Forget all recordings, as is needed after changing Python values that they baked in."""
        self._entries.clear()

    def _example(
        self, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> tuple[_Entry, list[Operand], tuple[str, ...]]:
        if context.recording.get() is not None:
            raise RecordingError("a tape cannot be taken inside a jit function")
        leaves: list[Any] = []
        args = (*self._bound, *args)
        tree = _flatten_call(args, kwargs, leaves)
        # Copies, so that each argument is an input of its own even if two are one tensor.
        arguments = [copy.copy(x) if isinstance(x, Tensor) else as_operand(x) for x in leaves]
        return self._entry(tree, arguments), arguments, _names(self._function, args, kwargs)

    def _entry(self, tree: Tree, arguments: list[Operand]) -> _Entry:
        engine = None
        first: dict[int, int] = {}
        kinds: list[object] = []
        for position, x in enumerate(arguments):
            if isinstance(x, Tensor):
                engine = x._data.executor
                same = first.setdefault(id(x), position)
                kinds.append((x.spec, engine, same, x._is_target, x._history is None))
            else:
                kinds.append((x.shape, x.dtype))
        key = (tree, tuple(kinds), context.modes(), engine or current.chosen())
        try:
            entries = self._entries.get(key) or []
        except TypeError as error:
            raise ArgumentError(
                "an argument of a jit function is a tensor, an array, a float, something "
                f"hashable, or a tuple, list or dict of these: {error}"
            ) from None
        for entry in entries:
            if entry.recording.holds(arguments):
                return entry
        self._note_recording(tree, arguments, entries)
        entry = _Entry(Recording(self._function, tree, arguments))
        # Recording may have opened the default engine.
        self._entries.put((*key[:-1], engine or current.chosen()), [entry, *entries][:_VARIANTS])
        return entry

    def _note_recording(self, tree: Tree, arguments: list[Operand], stale: list[_Entry]) -> None:
        """A method is recorded for each instance, which is no fault while all of them are kept."""
        history, room = self._history, self._entries.capacity
        if history.warned:
            return
        given = _by_name(self._function, *unflatten(tree, iter(arguments)))
        before, history.call = history.call, repeats.outline(given, _is_input)
        owner = next(iter(given)) if self._bound else ""
        if before and before.get(owner) != history.call.get(owner) and len(self._entries) < room:
            return
        history.count += 1
        if history.count < max(repeats.OFTEN, room // 4):
            return
        history.warned = True
        why = (stale and stale[0].recording.change()) or repeats.difference(before, history.call)
        if self._bound and before.get(owner) != history.call.get(owner):
            why = f"{owner!r} was {before.get(owner)}, and more instances call it than cache_size"
        why = why or "its cache was cleared, or its engine or a mode such as no_grad has changed"
        log.warning(
            "%s has been recorded %d times, which is slow: %s", self._name, history.count, why
        )

    @property
    def _name(self) -> str:
        name = getattr(self._function, "__qualname__", type(self._function).__name__)
        return name.rpartition("<locals>.")[2]

    def _compile(self, entry: _Entry, arguments: list[Operand]) -> Runner:
        graph, engine = entry.recording.graph, entry.recording.engine
        if self._history.count == 1 and not self._bound:
            kind = getattr(self._function, "__code__", None), repeats.fingerprint(graph)
            if engine._repeats.is_replaced(kind, self):
                why = "it is given to jit anew each time. Keep the result, or what holds that"
                engine._repeats.note(kind, self._name, why)
        entry.runner = engine._runner(graph, len(graph.inputs) - len(arguments), self._tune)
        return entry.runner


def _by_name(
    function: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any]
) -> dict[str, Any]:
    try:
        parameters = inspect.signature(function).parameters.values()
        known = [
            p.name for p in parameters if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)
        ]
    except (TypeError, ValueError):
        known = []
    return {known[i] if i < len(known) else f"arg{i}": x for i, x in enumerate(args)} | kwargs


def _names(function: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any]) -> tuple:
    """A name for each run-time input: its parameter's, numbered if that holds several."""
    names = []
    for name, value in _by_name(function, args, kwargs).items():
        leaves: list[Any] = []
        flatten(value, _is_input, leaves)
        names += [name] if _is_input(value) else [f"{name}.{i}" for i in range(len(leaves))]
    return tuple(names)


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
    over are state. It is recorded again for other shapes, dtypes or remaining arguments, and the
    last `cache_size` kinds of call are kept. `tune` overrides the engine's setting.
    """
    if function is None:
        return lambda function: Jit(function, tune, cache_size)
    return Jit(function, tune, cache_size)
