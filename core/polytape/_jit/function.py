"""`jit`: records a function once for each call signature, and replays it."""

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
from polytape._base.symbolic.sizes import is_static
from polytape._base.tree import flatten, unflatten
from polytape._compiler.target import Tune, check_tune
from polytape._engine.program import Program, snapshot
from polytape._jit.call import Call, arguments_by_name, is_input, leaf_names
from polytape._jit.capture import Capture, Sizes, capture
from polytape._jit.dimensions import Declared, Dynamic
from polytape._jit.history import RecordingHistory
from polytape._jit.recording import Recording
from polytape._jit.state import FloatHistory
from polytape._jit.variants import DynamicVariants, Evictor, Variants, why_sizes_differ
from polytape._runtime import recompiles
from polytape._tape.dimensions import SizeMismatch
from polytape._tape.graph import Graph
from polytape._tape.tape import Tape
from polytape._tensor import context
from polytape._tensor.dispatch import as_tensor
from polytape._tensor.number import Number
from polytape._tensor.tensor import Tensor, is_tensor

R = TypeVar("R")
_MISS: Any = object()


class Jit(Generic[R]):
    """A function wrapped by `jit`. Call it like the function itself."""

    def __init__(
        self,
        function: Callable[..., R],
        tune: Tune | None,
        cache_size: int,
        dynamic: Dynamic = None,
    ) -> None:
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
        self._dynamic, self._declared = dynamic, Declared(dynamic)
        self._cache: Lru[object, Variants] = Lru(cache_size)
        self._dynamic_cache: Lru[object, DynamicVariants] = Lru(cache_size)
        self._bound: tuple[object, ...] = ()
        self._history = RecordingHistory(function)
        self._lock = threading.RLock()  # Held while recording, and while repeating stores.

    def __get__(self, instance: object, owner: type | None = None) -> Jit[R]:
        if instance is None or self._bound:
            return self
        method = object.__new__(type(self))
        vars(method).update(vars(self))
        method._bound = (instance,)
        return method

    def __getstate__(self) -> tuple[Any, ...]:
        """Leave the cache out, so that a copy of a model gets its own recordings."""
        return self._function, self._tune, self._cache.capacity, self._bound, self._dynamic

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        Jit.__init__(self, *state[:3], *state[4:])
        self._bound = state[3]

    def __call__(self, /, *args: Any, **kwargs: Any) -> R:
        if context.recording.get() is not None:
            return self._inline((*self._bound, *args), kwargs)
        call = Call(self._bound + args, kwargs)
        result = self._try_replay(call)
        read: list[int] = []
        while result is _MISS:
            with self._lock:  # Another thread may have made the recording meanwhile.
                result = self._try_replay(call, locked=True)
                result = self._record_and_run(call, read) if result is _MISS else result
        return result

    def tape(self, /, *args: Any, **kwargs: Any) -> Tape:
        """Return the tape for a call with these arguments, without running it.

        A tape runs without Python. It stores the current value of everything that the function
        reads, and repeats none of its writes to Python state. A float argument becomes a float32
        input, or float64 if it meets such a tensor, and the device does its arithmetic.

        Raises:
            RecordingError: If the function changes Python state that it reads, records a different
                graph each time, or needs the value of a float argument in Python.

        Example:
            >>> tape = pt.jit(lambda x, scale: x * scale).tape(pt.ones(3), 2.0)
            >>> tape.arguments
            ('x', 'scale')
        """
        recording, _, graph, names, state = self._trace(args, kwargs)
        return snapshot(graph, names, state, recording.export.result)

    def program(self, /, *args: Any, **kwargs: Any) -> Program:
        """Return the program that a call with these arguments replays, without running it.

        The program shares its state with the function. It has the same restrictions as `tape`.
        """
        recording, variants, graph, names, state = self._trace(args, kwargs)
        compiled = None
        if graph is recording.graph and not recording.is_dynamic:
            compiled = recording.compiled or self._compile(recording, variants)
        if compiled and not compiled.lifted:
            runner = compiled.runner
        else:
            runner = recording.context.compile(graph, len(state), self._tune, names=names)
        return Program(runner, graph, names, state, recording.export.result)

    def clear_cache(self) -> None:
        """Forget all recordings, and free their programs."""
        self._cache.clear()
        self._dynamic_cache.clear()

    def _inline(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> R:
        leaves: list[Any] = []
        tree = flatten((args, kwargs), is_input, leaves, -2)
        inputs = [
            Number.constant(x) if type(x) is float else x if is_tensor(x) else as_tensor(x)
            for x in leaves
        ]
        args, kwargs = unflatten(tree, iter(inputs))
        context.guard_attribute(
            self._history, "function"
        )  # The outer recording must guard the function.
        return self._function(*args, **kwargs)

    def _variants(self, call: Call) -> Variants | None:
        try:
            return self._cache.get(call.key())
        except TypeError as error:
            raise ArgumentError(
                "an argument of a jit function is a tensor, an array, a float, something "
                f"hashable, or a tuple, list or dict of these: {error}"
            ) from None

    def _try_replay(self, call: Call, *, locked: bool = False) -> Any:
        """Replay the first recording whose guards pass, or return `_MISS`."""
        variants = self._variants(call)
        result = _MISS if variants is None else self._replay_any(variants, call, locked)
        if result is _MISS and (variants := self._dynamic_cache.get(call.key_without_sizes())):
            return self._replay_any(variants, call, locked)
        return result

    def _replay_any(self, variants: Variants, call: Call, locked: bool) -> Any:
        for recording in variants.recordings:
            if recording.effects.stores and not locked:
                with self._lock:
                    return self._replay_any(variants, call, True)
            guard_values = recording.guards.check(self._function, call.python_values)
            if isinstance(guard_values, int):
                continue
            with recording.context.lock:
                if not recording.tensors_match(call.arguments):
                    continue
                if recording.compiled is None:
                    self._compile(recording, variants)
                try:
                    resolved = (
                        recording.resolve(call.arguments, guard_values)
                        if recording.is_dynamic
                        else None
                    )
                except SizeMismatch:
                    continue
                if recording.writes:
                    return uninterrupted(recording.replay, call.arguments, guard_values, resolved)
                return recording.replay(call.arguments, guard_values, resolved)
        return _MISS

    def _record_and_run(self, call: Call, read: list[int]) -> Any:
        """Record the function and run the graph. If it is not run, undo the function's stores.

        `read` has the sizes that an earlier attempt has read from data, and gets this one's.
        """
        static = self._variants(call) or Variants()
        general = self._dynamic_variants(call)
        static.floats = general.floats
        why, replaced = static.diagnose_miss(self._function, call)
        why_else, others = general.diagnose_miss(self._function, call)
        why = why or why_else or general.why_static
        self._history.count_recording(call, why, bound=bool(self._bound), cache=self._cache)
        results: list[Any] = []
        captured, variants = self._capture_generally(call, static, general, read)
        try:
            recording = captured.recording
            self._compile(
                recording, variants, once=bool(captured.why_uncacheable or captured.why_stateful)
            )
            del (
                replaced,
                others,
            )  # They were kept so that the new recording could reuse their runners.
            with recording.context.lock:
                if recording.tensors_match(call.arguments):
                    given = call.arguments, captured.guard_values
                    run = functools.partial(
                        recording.replay, *given, recording.resolve(*given), False
                    )
                    uninterrupted(lambda: results.append(run()))
        except SizeMismatch as error:
            # A size can differ from its example, since the two runs may round differently.
            if results or len(error.read) <= len(read):
                raise
            read[:] = error.read
        finally:
            if not results:
                captured.roll_back()
        return results[0] if results else _MISS

    def _dynamic_variants(self, call: Call) -> DynamicVariants:
        found = self._dynamic_cache.get(call.key_without_sizes())
        return found or DynamicVariants(self._cache.capacity, call)

    def _capture_generally(
        self, call: Call, static: Variants, general: DynamicVariants, read: Sequence[int]
    ) -> tuple[Capture, Variants]:
        """Record with the axes that have changed as dimensions. The first shapes stay static."""
        declared = self._declared.axes(self._function, call, None)
        history, error = general.history, None
        if (
            self._declared.generalizes
            and not general.needs_real_sizes
            and context.replicas.get() is None  # The checks of data parallelism need all sizes.
            and (self._declared.dims or tuple(call.sizes) != history.first)
        ):
            before = history.leaders
            history.add(call.sizes)
            axes = self._declared.axes(self._function, call, history)
            if axes != declared:
                try:
                    return self._capture(
                        call, static, general, general.floats, Sizes(axes, read, True)
                    )
                except Exception as caught:
                    history.leaders, error = before, type(caught)
        found = self._capture(call, static, general, general.floats, Sizes(declared, read))
        general.needs_real_sizes |= error is not None
        return found

    def _capture(
        self,
        call: Call,
        static: Variants,
        general: DynamicVariants,
        floats: FloatHistory,
        sizes: Sizes,
    ) -> tuple[Capture, Variants]:
        evict = Evictor()
        captured = capture(self._function, call, floats, evict, sizes)
        recording = captured.recording
        variants = static if recording.has_static_arguments else general
        recording.why_stateful = captured.why_stateful
        variants.why_uncacheable = captured.why_uncacheable
        general.why_static = why_sizes_differ(recording) if variants is static else None
        if not captured.why_uncacheable:
            variants.add(recording, evict)
        # The keys are computed last, because recording may have opened the default engine.
        owners = [x for x in call.signature if type(x) is weakref.ref]
        general.store_in(self._dynamic_cache, call.key_without_sizes(), owners)
        if variants is static:
            static.store_in(self._cache, call.key(), owners)
        return captured, variants

    def _compile(self, recording: Recording, variants: Variants, *, once: bool = False) -> Any:
        counter = recording.context.recompiles
        if self._history.count == 1 and not self._bound:
            code = getattr(self._function, "__code__", None)
            key = code, recompiles.fingerprint(recording.graph)
            if counter.replaces_owner(key, self):
                why = "it is passed to jit again each time. Keep the function that jit returns"
                counter.count(key, self._history.name, why)
        return recording.compile(variants.runners, self._tune, once=once)

    def _trace(
        self, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> tuple[Recording, Variants, Graph, tuple[str, ...], dict[str, Tensor]]:
        if context.recording.get() is not None:
            raise RecordingError("a tape cannot be taken inside a jit function")
        # Copy the tensors, so that one tensor that is passed twice becomes two inputs.
        tensors: list[Any] = []
        tree = flatten(((*self._bound, *args), kwargs), is_tensor, tensors, -2)
        args, kwargs = unflatten(tree, map(copy.copy, tensors))
        call = Call(args, kwargs)
        with self._lock:
            variants = self._variants(call) or Variants()
            recording = None if self._declared.dims else variants.for_tape(self._function, call)
            if recording is None:
                recording, variants = self._record_only(call, variants)
        why = recording.why_stateful or recording.export.why_impossible
        for name in (x for x in recording.fixed_at if self._declared.is_required(x)):
            why = why or (
                f"{recording.fixed_at[name] or 'an op'} holds for only one size of the dimension "
                f"{name!r}. A Python loop, len() and a match with a static size all do that. Use "
                "shape[0] and polytape.scan, or leave that axis static"
            )
        if not why and not is_static(
            [recording.graph.values[x] for x in recording.graph.inputs[len(call.arguments) :]]
        ):
            why = "it keeps the grad of a dynamic argument as state. Return polytape.grad instead"
        if why:
            raise RecordingError(f"no tape can be made of {self._history.name}: {why}")
        inputs = [kind for kind, x in zip(call.signature, call.leaves, strict=True) if is_input(x)]
        graph = recording.export.graph(recording.graph, [kind is float for kind in inputs])
        names = leaf_names(arguments_by_name(self._function, args, kwargs), is_input)
        return recording, variants, graph, names, _name_state(recording.state(call.arguments))

    def _record_only(self, call: Call, static: Variants) -> tuple[Recording, Variants]:
        """Record without running, with the floats that the function closes over as constants."""
        self._history.count_recording(call, None, bound=bool(self._bound), cache=self._cache)
        graphs, sizes = [], Sizes(self._declared.axes(self._function, call, None))
        for _ in range(2):  # Try twice, since the first call may only have filled a cache.
            captured, variants = self._capture(
                call, static, self._dynamic_variants(call), FloatHistory(), sizes
            )
            captured.roll_back()
            if not captured.why_uncacheable:
                return captured.recording, variants
            graphs.append(captured.recording.graph.signature)
        if graphs[0] != graphs[1]:
            captured.recording.why_stateful = captured.why_stateful or captured.why_uncacheable
        return captured.recording, variants


def _name_state(state: Sequence[Tensor]) -> dict[str, Tensor]:
    """Name the state tensors. Named tensors keep their names, and other clashes get numbers."""
    reserved = {t.name: t for t in state if t.device.context.named_tensors.get(t.name) is t}
    named: dict[str, Tensor] = {}
    counts: dict[str, int] = {}
    for tensor in state:
        name = base = tensor.name or "state"
        while name in named or reserved.get(name, tensor) is not tensor:
            counts[base] = counts.get(base, 0) + 1
            name = f"{base}.{counts[base]}"
        named[name] = tensor
    return named


@overload
def jit(
    function: Callable[..., R],
    /,
    *,
    dynamic: Dynamic = ...,
    tune: Tune | None = ...,
    cache_size: int = ...,
) -> Jit[R]: ...
@overload
def jit(
    *, dynamic: Dynamic = ..., tune: Tune | None = ..., cache_size: int = ...
) -> Callable[[Callable[..., R]], Jit[R]]: ...
def jit(
    function: Callable[..., Any] | None = None,
    /,
    *,
    dynamic: Dynamic = None,
    tune: Tune | None = None,
    cache_size: int = 32,
) -> Any:
    """Record a function at its first call, and replay it as fused kernels from then on.

    A `jit` function returns the plain function's results or raises, with two exceptions. Output,
    such as `print`, logging or appending to a list that it does not read, happens only while
    recording. And gradients that it zeroes, computes and applies are left as None.

    **Arguments.** Tensors, arrays, NumPy scalars and Python floats are run-time inputs. Tuples,
    lists, dicts, their subclasses, and objects with JAX's `tree_flatten` and `tree_unflatten` are
    taken item by item. Any other argument must be hashable, and is part of the *call signature*,
    along with ranks, dtypes, `no_grad`, `autocast` and `random.stream`. A module that is passed
    as an argument is not kept alive. Tensors that the function reaches in any other way are state,
    which each replay reads and writes by reference.

    **Sizes.** The first call is compiled for its shapes. An axis whose size then changes becomes
    dynamic, and one more compilation serves all of its sizes. Inside the function such a size acts
    as an `int`. A branch on it is recorded once for each side, and what needs its value, such as
    `range` or `len`, once for each value. The same holds for a size that depends on data, as from
    `nonzero` or the `item()` of an integer tensor, which each replay reads on the host.

    **Guards.** Everything else that the function or its callees read is checked before each
    replay: globals, closure variables, attributes and items at any depth, inherited class
    attributes, and the elements of NumPy arrays. A container that is iterated or passed to other
    code counts as read in full. If a guard fails, the function is recorded again. The last eight
    recordings of each signature are kept. Tracing uses `sys.settrace`, and debuggers and coverage
    tools keep working. Code that Polytape calls from other threads, or as the body of a host op,
    is not part of the recording.

    **Floats.** A float that the function reads from Python state becomes a run-time input once it
    has changed. Arithmetic among such floats is Python's own, in double precision. Next to a
    tensor, the result takes the tensor's dtype. NumPy floats keep their dtype. A float argument
    also has a tensor's methods, and if returned becomes a 0-d tensor that keeps all its digits. A
    branch on a float is recorded once for each side. If Python needs the value itself, as for
    `math.exp`, formatting, a type test or an op's option, each value gets its own recording.

    **Effects.** Each call, including the first, performs writes to tensors, random draws, changes
    of `requires_grad`, `train()` and `eval()`, and stores to globals, attributes and items exactly
    once. A function that changes Python state that it also reads is recorded again whenever that
    state is new. Calls of native code outside NumPy and the pure parts of the standard library
    count as such state. Recordings that differ only in constants share a compiled program. A
    warning names the cause after ten recordings, or a quarter of `cache_size` if that is more.

    **Atomicity.** A call happens completely or not at all, and threads take turns. Ctrl-C and
    SIGTERM handlers take effect before or after a step. A second Ctrl-C, a second later,
    interrupts a step that hangs. If a recording fails, its stores are undone. A later call never
    overwrites an earlier result. A `jit` call inside another is inlined.

    Args:
        function: The function or method. Leave it out to use `jit` as a decorator with options.
        dynamic: Axes that are dynamic from the first call on, and on a tape. It maps an argument's
            name to a `Dim` or a name for each such axis, as in `{"x": {0: "batch"}}` or
            `{"x": ("batch", None)}`. With False, each shape is compiled on its own.
        tune: Overrides the engine's autotuning level: `"off"`, `"quick"` or `"full"`.
        cache_size: How many call signatures to keep.

    Returns:
        A callable that also has the methods `tape`, `program` and `clear_cache`.

    Example:
        >>> total = pt.zeros(2)
        >>> @pt.jit
        ... def accumulate(x, scale):
        ...     total.assign(total + x * scale)
        ...     return total.sum()
        >>> accumulate(pt.ones(2), 1.0).item(), accumulate(pt.ones(2), 2.0).item()
        (2.0, 6.0)
    """
    if function is None:
        return lambda function: Jit(function, tune, cache_size, dynamic)
    return Jit(function, tune, cache_size, dynamic)
