"""An open device, with its memory, its caches and its named tensors."""

from __future__ import annotations

import dataclasses
import functools
import gc
import logging
import operator
import threading
import weakref
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from typing import TYPE_CHECKING, Any, Self, TypeVar

import numpy as np

from polytape._base import collector
from polytape._base.dlpack import HOST
from polytape._base.dtypes import Spec, as_dtype, float32
from polytape._base.errors import (
    ArgumentError,
    DeviceError,
    DTypeError,
    OutOfMemoryError,
    PolytapeError,
    ShapeError,
    TapeError,
)
from polytape._base.lru import Lru
from polytape._base.op import Attrs, IndexMap, Op
from polytape._compiler import compile_graph
from polytape._compiler.cache import DiskCache
from polytape._compiler.checks import lower_checks
from polytape._compiler.target import Options, Target, Tune, check_tune
from polytape._device import DeviceInfo, KernelDevice, Limits, Memory, TapeDevice, optional
from polytape._engine import current, devices, extensions, handoff, lifetime
from polytape._engine.faults import Faults, report_unraised
from polytape._engine.host_memory import HostMemory
from polytape._engine.host_step import whole_graph
from polytape._engine.loans import Loans
from polytape._engine.named import NamedTensors
from polytape._engine.numbers import Numbers
from polytape._engine.pool import MemoryUse, Pool
from polytape._engine.program import Program
from polytape._engine.repeats import Repeats, fingerprint
from polytape._engine.runner import Runner
from polytape._engine.scratch import Scratch
from polytape._engine.storage import Storage, prepare_to_write, storage_of
from polytape._engine.uploads import Unwaited
from polytape._tape.graph import Graph, single
from polytape._tape.interpreter import interpret
from polytape._tape.tape import Tape
from polytape._tape.verify import verify
from polytape._tensor import context
from polytape._tensor.checks import Check
from polytape._tensor.dispatch import Operand
from polytape._tensor.origins import caller
from polytape._tensor.recorder import Recorder, escaped
from polytape._tensor.tensor import ArrayLike, Tensor

if TYPE_CHECKING:
    from polytape._engine.resources import Resource

log = logging.getLogger("polytape")

T = TypeVar("T")
_opening = threading.RLock()
_MANY_SHAPES = 1000  # Of one eager op.
_RESHAPE = IndexMap(None)


class Engine(NamedTensors):
    """Opens a device. Inside `with`, new tensors are made on it, and at the end it is closed.

    With `strict`, work that would fall back to the host is an error. `tune` is the default for
    `jit` and `compile`. `pool_bytes` bounds the freed memory that is kept for reuse, and
    `cache_size` the kernels and eager ops that are kept. `limits` overrides fields of the device's.
    `wrap` is given a device that runs kernels, and returns one to use in its place.
    """

    def __init__(
        self,
        device: str | DeviceInfo | None = None,
        *,
        strict: bool = False,
        tune: Tune | None = None,
        pool_bytes: int = 1 << 30,
        cache_size: int = 1024,
        limits: Mapping[str, Any] | None = None,
        wrap: Callable[[KernelDevice], KernelDevice] | None = None,
    ) -> None:
        super().__init__()
        check_tune(tune)
        if min(pool_bytes, cache_size) < 0:
            raise ArgumentError("pool_bytes and cache_size cannot be negative")
        self.device = devices.find(device.id if isinstance(device, DeviceInfo) else device)
        self.strict = strict
        self.tune = tune or ("quick" if self.device.kind in ("discrete", "integrated") else "off")
        backend = devices.backends()[self.device.backend]
        with devices.lock:
            opened = backend.open(self.device)
        if wrap is not None and not isinstance(opened, TapeDevice):
            opened = wrap(opened)
        self._memory: Memory = HostMemory() if isinstance(opened, TapeDevice) else opened
        self.limits = _overridden(self._memory.limits, limits or {})
        self._pool = Pool(self._memory, self.limits, pool_bytes)
        self._pool.make_room = functools.partial(_make_room, weakref.ref(self))
        self._loans = Loans(getattr(self._memory, "exchange", None))
        self._place = HOST if self._loans.exchange is None else self._loans.exchange.place
        self._eager: Lru[object, tuple[Runner, Sequence[Spec]]] = Lru(cache_size)
        self._numbers = Numbers(cache_size)
        self._kept: Lru[object, Any] = Lru(cache_size)
        self._interpret = opened.run if isinstance(opened, TapeDevice) else interpret
        self._target = None
        if not isinstance(opened, TapeDevice):
            identity = f"{self.device.backend} {self.device.name} {self.device.driver}"
            shown = dataclasses.replace(self.limits, dtypes=frozenset())
            offers = extensions.candidates_for(opened, self.limits)
            caches = DiskCache(), Lru[str, Any](cache_size)
            self._target = Target(
                opened, self.device.backend, self.limits, f"{identity} {shown}", *caches, offers
            )
        self._unwaited = Unwaited()
        self._faults = Faults()
        self._scratch = Scratch(self._memory)
        self._resources: weakref.WeakSet[Resource] = weakref.WeakSet()
        self._random: list[Tensor] = []
        self._lock = threading.RLock()
        self._unusable: str | None = None
        self._last_thread: int | None = None  # The one that may go on while the process ends.
        self._repeats = Repeats()
        self._release = weakref.finalize(self, self._pool.close)
        self._release.atexit = False
        lifetime.opened(self)

    def compile(
        self, tape: Tape | bytes, *, tune: Tune | None = None, candidate: str | None = None
    ) -> Program:
        """A program that starts from the tape's state. `candidate` is used wherever offered."""
        if isinstance(tape, bytes | bytearray | memoryview):
            tape = Tape.from_bytes(tape)
        elif isinstance(tape, Tape):
            verify(tape)
        else:
            raise TapeError(f"compile takes a Tape or its bytes, not {type(tape).__name__}")
        runner = self._runner(tape.graph, len(tape.state), tune, candidate)
        if candidate not in (None, *runner.schedule.offered):
            offered = ", ".join(runner.schedule.offered) or "none"
            raise ArgumentError(f"no candidate is called {candidate!r}; this tape has: {offered}")
        return Program(runner, tape.graph, tape.arguments, self._bind(tape.state), tape._result)

    def try_compile(self, tape: Tape | bytes, *, tune: Tune | None = None) -> Program | None:
        """As `compile`, with None in place of an error, which is logged."""
        try:
            return self.compile(tape, tune=tune)
        except PolytapeError as error:
            log.info("the tape was not compiled: %s", error)
            return None

    def run(self, tape: Tape | bytes, *inputs: ArrayLike) -> Any:
        """Run a tape once, from its stored state. Only named tensors keep what it writes."""
        program = self.compile(tape, tune="off")
        why = "each `run` compiles it. Keep the program that `compile` gives"
        self._repeats.note(fingerprint(program._graph), "one tape", why)
        return program(*inputs)

    def memory(self) -> MemoryUse:
        """What this engine holds on the device."""
        with self._lock:
            self._loans.settle()
            self._numbers.clear()  # They belong to no tensor, and should not count as live.
            self._faults.release_spare()
            kinds = [resource.kind for resource in self._resources]
            counts = {f"live_{kind}s": kinds.count(kind) for kind in ("shader", "texture")}
            return dataclasses.replace(self._pool.use(), **counts)

    def free_shaders(self) -> int:
        """Free every shader of this engine, and say how many there were. Ops go on working."""
        with self._lock:
            shaders = [resource for resource in self._resources if resource.kind == "shader"]
            for shader in shaders:
                shader.free()
            return len(shaders)

    def pinned(
        self, shape: int | Sequence[int], dtype: Any = float32, *, wait: bool = True
    ) -> np.ndarray:
        """An uninitialized host array that uploads with no further copy, where the driver can.

        Without `wait`, a call that is given it may return while the upload still goes on. The
        array must then stay as it is until `synchronize`, or until a result of that call is read.
        """
        try:
            sizes = tuple(map(operator.index, shape if isinstance(shape, Sequence) else [shape]))
        except TypeError:
            raise DTypeError(f"pinned: the shape must be integers, not {shape!r}") from None
        spec = Spec(sizes, as_dtype(dtype))
        if min(spec.shape, default=0) < 0:
            raise ShapeError(f"sizes cannot be negative, and got {spec.shape}")
        with self._guard():
            try:
                data = optional(self._memory, "pinned")(spec.nbytes)
            except (MemoryError, OverflowError, ValueError) as error:
                raise OutOfMemoryError(f"the host has no room for {spec}: {error}") from None
            if not wait:
                self._unwaited.add(data)
        return data.view(spec.dtype).reshape(spec.shape)

    def synchronize(self) -> None:
        """Wait for all queued work, and raise if a check of this thread's has failed."""
        with self._guard():
            self._memory.synchronize()
            self._unwaited.finish()
            self._loans.settle()
            self._faults.raise_pending()

    def cached(self, key: Hashable, make: Callable[[], T]) -> T:
        """For plugins: what `make` gave for this key, kept within `cache_size` like a kernel."""
        with self._guard():
            found = self._kept.get(key)
            return self._kept.put(key, make()) if found is None else found

    def clear_caches(self) -> None:
        """Drop the kept kernels and eager ops, and give pooled memory back to the driver."""
        with self._guard():
            self._unwaited.finish()
            self._eager.clear()
            self._numbers.clear()
            self._kept.clear()
            self._scratch.clear()
            self._faults.release_spare()
            if self._target is not None:
                self._target.kernels.clear()
            self._pool.release_cached()

    def close(self) -> None:
        """Free everything. Its tensors and programs cannot be used afterwards.

        It then raises the error of a failed check that no read has reported.
        """
        if errors := self._close():
            report_unraised(errors[1:])
            raise errors[0]

    def _close(self) -> list[PolytapeError]:
        errors = []
        with self._lock:
            if self._unusable is None:
                errors = self._faults.drain()
                with suppress(DeviceError):  # A device that is lost must still close.
                    self.clear_caches()
                for resource in list(self._resources):
                    resource.free()
                self._unusable = "it is closed: read results inside its `with` block"
                self._named.clear()
                self._loans.close(self)
                self._release()
        current.forget(self)
        return errors

    @contextmanager
    def activate(self) -> Iterator[Self]:
        """As `with engine:`, but the engine stays open afterwards."""
        self.__enter__()
        try:
            yield self
        finally:
            current.pop()

    def __enter__(self) -> Self:
        self._check_open()
        current.push(self)
        return self

    def __exit__(self, *exception: object) -> None:
        current.pop()
        if any(exception):  # It must not be replaced.
            report_unraised(self._close())
        else:
            self.close()

    def __repr__(self) -> str:
        return f"Engine({self.device.id!r})"

    @contextmanager
    def _guard(self) -> Iterator[None]:
        """For using the device. Where a microsecond counts, take `_lock` and call `_check`."""
        with self._lock:
            self._check()
            yield

    def _check(self) -> None:
        """Under the lock, since another thread may close the engine while this one waits for it."""
        if self._unusable or self._last_thread:
            self._check_open()
        if self._loans.unsettled:
            self._loans.settle()

    def _check_open(self) -> None:
        if self._last_thread not in (None, threading.get_ident()):
            raise SystemExit
        if self._unusable:
            raise DeviceError(f"{self} cannot be used: {self._unusable}")

    def _check_owner(self, tensor: Tensor) -> None:
        owner = tensor._data.executor
        if isinstance(owner, Recorder):
            escaped()
        if owner is not self:
            raise DeviceError(
                f"a tensor of {owner} is used with another engine, {self}: move it with Tensor.to"
            )

    def _runner(
        self,
        graph: Graph,
        state: int,
        tune: Tune | None,
        candidate: str | None = None,
        *,
        eager: bool = False,
    ) -> Runner:
        check_tune(tune)
        with self._guard(), collector.paused():
            graph, sites = lower_checks(graph, state)
            if self._target is None:
                return Runner(self, whole_graph(graph), state, resident=False, sites=sites)
            options = Options(tune or self.tune, self.strict, candidate, any_size=eager)
            make = functools.partial(compile_graph, extensions.rewrite(graph), state, self._target)
            schedule = self._pool.with_room(lambda: make(options), "more kernels")
            return Runner(self, schedule, state, resident=not eager, sites=sites)

    def _apply(
        self, op: Op, operands: Sequence[Operand], attrs: Attrs, specs: Sequence[Spec]
    ) -> list[Storage]:
        """An eager op is a cached graph of one command."""
        for x in operands:
            if isinstance(x, Tensor) and x._data.executor is not self:
                self._check_owner(x)
        if op.lowering == _RESHAPE and isinstance(operands[0], Tensor):
            return [storage_of(operands[0])]
        types = [Spec(x.shape, x.dtype) for x in operands]
        key: tuple[object, ...] = (op, repr(attrs) if attrs else "", *types)
        origin = None
        if isinstance(op, Check):  # Its error names the line, so each line has its own runner.
            key += (origin := caller(),)
        with self._guard():
            known = self._eager.get(key)
            if known is None:
                graph = single(op, types, attrs, specs, origin)
                if self._target is not None and specs:
                    why = "its shapes or its arguments keep changing. Pad tensors to a few shapes"
                    self._repeats.note(op, f"the op {op.name}", why, _MANY_SHAPES)
                known = self._eager.put(key, (self._runner(graph, 0, "off", eager=True), specs))
            return known[0].launch(operands, ())

    def _repeat(self, op: Op, operands: Sequence[Operand], attrs: Attrs) -> list[Tensor] | None:
        key: list[object] = [op, repr(attrs) if attrs else ""]
        for x in operands:
            if not isinstance(x, Tensor):
                key.append((x.shape, x.dtype))
            elif x._data.executor is self:
                key.append(x.spec)
            else:
                return None
        with self._lock:
            if self._unusable or self._last_thread or not (known := self._eager.get(tuple(key))):
                return None
            runner, specs = known
            found = runner.launch(operands, ())
        return [Tensor(specs[0], found[0])] if len(found) == 1 else list(map(Tensor, specs, found))

    def _upload(self, array: np.ndarray) -> Storage:
        with self._lock:
            self._check()
            storage = Storage(self, array.nbytes)
            storage.write(array)
            return storage

    def _read(self, tensor: Tensor) -> np.ndarray:
        with self._lock:
            self._check()
            if self._faults.pending:
                return self._faults.read(storage_of(tensor), tensor.spec)
            return storage_of(tensor).read(tensor.spec)

    def _raise_faults(self, tensor: Tensor) -> None:
        """Raise what a read of this tensor would. It waits only if checks are pending."""
        with self._guard():
            self._faults.raise_pending(storage_of(tensor))

    def _assign(self, tensor: Tensor, value: Operand) -> None:
        """State is written where it is, to keep replays valid. Other tensors only change hands."""
        with self._lock:
            self._check()
            target = storage_of(tensor)
            if isinstance(value, Tensor):
                self._check_owner(value)
                if target.resident and storage_of(value).block.buffer is not target.block.buffer:
                    prepare_to_write([tensor])
                    self._memory.copy([(storage_of(value).window, storage_of(tensor).window)])
                elif not target.shares:
                    tensor._hold(value._data)
            elif target.resident or target.holders == 1:
                prepare_to_write([tensor])
                storage_of(tensor).write(value)
            else:
                tensor._hold(self._upload(value))

    def _export(self, tensor: Tensor, *request: Any) -> Any:
        self._raise_faults(tensor)
        return handoff.export(self, tensor, *request)

    def _cuda_interface(self, tensor: Tensor) -> dict[str, Any]:
        self._raise_faults(tensor)
        return handoff.cuda_interface(self, tensor)


def _make_room(needy: weakref.ref[Engine]) -> None:
    """Drop all that is only kept: garbage, plugins' caches, and the pools of idle engines."""
    if (engine := needy()) is not None:
        engine._numbers.clear()
        engine._kept.clear()
    gc.collect()
    for other in lifetime.open_engines():
        if other._target is not None and other._lock.acquire(blocking=False):
            try:
                if other._unusable is None:
                    other._pool.release_cached()
                    other._memory.synchronize()
            finally:
                other._lock.release()


def _overridden(limits: Limits, changes: Mapping[str, Any]) -> Limits:
    known = [field.name for field in dataclasses.fields(limits)]
    if unknown := changes.keys() - known:
        raise ArgumentError(f"no limit is called {min(unknown)!r}; there are: {', '.join(known)}")
    return dataclasses.replace(limits, **changes)


def use(device: str | DeviceInfo | Engine | None = None) -> Engine:
    """Make an engine the one for new tensors outside any `with Engine(...)`, and return it."""
    return current.set_default(device if isinstance(device, Engine) else Engine(device))


def current_engine() -> Engine:
    """The engine that new tensors are made on. Opens the default device if there is none yet."""
    with _opening:
        return current.chosen() or use()


context.default.engine = current_engine
