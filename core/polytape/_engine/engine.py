"""The user's handle on an open device, and the choice of the current engine."""

from __future__ import annotations

import logging
import operator
import threading
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, Self, TypeVar

import numpy as np

from polytape._base.dtypes import Spec, as_dtype, float32
from polytape._base.errors import (
    ArgumentError,
    DTypeError,
    OutOfMemoryError,
    PolytapeError,
    ShapeError,
    TapeError,
)
from polytape._compiler.target import Tune, check_tune
from polytape._device import DeviceInfo, KernelDevice, TapeDevice, optional
from polytape._engine.named import NamedTensors
from polytape._engine.opening import open_device
from polytape._engine.program import Program
from polytape._plugins.compiling import check_candidate
from polytape._runtime import lifetime
from polytape._runtime.dynamic import plans_of
from polytape._runtime.error_words import log_errors
from polytape._runtime.executor import DeviceExecutor
from polytape._runtime.pool import MemoryUse
from polytape._runtime.recompiles import fingerprint
from polytape._tape.tape import Tape
from polytape._tape.verify import verify
from polytape._tensor.context import default
from polytape._tensor.tensor import ArrayLike

log = logging.getLogger("polytape")

T = TypeVar("T")
_active: ContextVar[tuple[Engine, ...]] = ContextVar("engines", default=())
_default: Engine | None = None
_default_lock = threading.RLock()


class Engine(NamedTensors):
    """An open device, with its memory pool, caches and named tensors.

    Inside a `with` block, new tensors are made on the engine. The end of the block closes it.
    Threads may share an engine: each op and each `jit` call is atomic, and they take turns. A
    thread that uses an engine which another thread has closed gets a `DeviceError`.

    If the device is lost, every call raises `DeviceError`, but `close` still works. CUDA stays lost
    until the process ends, and a reset of a Vulkan driver may abort the process inside wgpu.

    At exit, the process waits for queued work, and a daemon thread ends at its next use of an
    engine.

    Args:
        device: A `DeviceInfo`, or a name: `backend`, `backend:index` or
            `backend:part-of-its-name`. The default is the device in `POLYTAPE_DEVICE`, or else the
            best GPU, or else the reference. Software devices are used only when asked for.
        strict: Raise an error for work that has no kernel, instead of running it on the host
            with a warning.
        tune: The default autotuning level for `jit` and `compile`: `"off"`, `"quick"` or `"full"`.
            If left out, it is `"quick"` on a GPU and `"off"` elsewhere. `"quick"` times up to
            four promising candidates and those of plugins, only for fusion groups that move 6 MiB
            or multiply 2**26 times and take 1% of a run. It starts no more after 3 seconds.
        pool_bytes: The most freed memory to keep for reuse.
        cache_size: The most kernels to keep in memory. It also bounds the cached eager ops and
            the entries of `cached`.
        limits: Overrides for fields of `engine.limits`, for tests.
        wrap: A function that takes the backend's kernel device and returns one to use in its
            place, for example to log its calls.

    Attributes:
        device: The `DeviceInfo` of the open device.
        limits: The device's limits and features.
        workarounds: The faults that the device's self-test found, and that `limits` avoids.

    Raises:
        DeviceError: If the device does not exist, cannot be opened or fails its self-test.

    Example:
        >>> with pt.Engine("reference") as engine:
        ...     x = pt.ones(3)
        ...     x.device is engine, (x + 1).tolist()
        (True, [2.0, 2.0, 2.0])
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
        check_tune(tune)
        if min(pool_bytes, cache_size) < 0:
            raise ArgumentError(
                f"pool_bytes and cache_size cannot be negative, and got {pool_bytes}, {cache_size}"
            )
        self.device, opened, self.workarounds = open_device(
            device.id if isinstance(device, DeviceInfo) else device
        )
        if wrap is not None and not isinstance(opened, TapeDevice):
            opened = wrap(opened)
        is_gpu = self.device.kind in ("discrete", "integrated")
        # The runtime's state for this device. It is for the core's other packages, not for users.
        self.context: DeviceExecutor = DeviceExecutor(
            self,
            self.device,
            opened,
            strict=strict,
            tune=tune or ("quick" if is_gpu else "off"),
            pool_bytes=pool_bytes,
            cache_size=cache_size,
            limit_overrides=limits or {},
        )
        self.limits = self.context.limits
        lifetime.register(self.context)

    @property
    def strict(self) -> bool:
        """Whether work that has no kernel raises an error instead of running on the host."""
        return self.context.strict

    @strict.setter
    def strict(self, strict: bool) -> None:
        self.context.strict = strict

    @property
    def tune(self) -> Tune:
        """The default autotuning level for `jit` and `compile`."""
        return self.context.tune

    @tune.setter
    def tune(self, tune: Tune) -> None:
        self.context.tune = tune

    @property
    def compilations(self) -> int:
        """How many plans have been compiled, or loaded from disk, for `jit` and for programs.

        Eager ops do not count, and a device that takes whole graphs compiles nothing.
        """
        return self.context.compilations

    def compile(
        self, tape: Tape | bytes, *, tune: Tune | None = None, candidate: str | None = None
    ) -> Program:
        """Compile a tape into a program that starts from the tape's stored state.

        Args:
            tape: A tape or its serialized bytes.
            tune: Overrides the engine's autotuning level.
            candidate: The name of a kernel candidate to use wherever it is offered.
                `Program.candidates` lists the names.

        Raises:
            TapeError: If the tape is invalid.
            ArgumentError: If no fusion group offers `candidate`.

        Example:
            >>> tape = pt.jit(lambda x: x * 2).tape(pt.ones(2))
            >>> program = pt.current_engine().compile(tape)
            >>> program([1.0, 2.0]).tolist()
            [2.0, 4.0]
        """
        return self._program(_verified(tape), tune, candidate)

    def _program(
        self, tape: Tape, tune: Tune | None, candidate: str | None = None, *, now: bool = True
    ) -> Program:
        """Unless `now`, a dynamic tape is first compiled for the sizes of its first call."""
        graph, names = tape.graph, tape.arguments
        runner = self.context.compile(graph, len(tape.state), tune, candidate, names=names)
        if now:
            check_candidate(candidate, *plans_of(runner))
        return Program(runner, graph, names, self._bind_state(tape.state), tape.result_tree)

    def try_compile(self, tape: Tape | bytes, *, tune: Tune | None = None) -> Program | None:
        """Like `compile`, but log any error and return None instead of raising it."""
        try:
            return self.compile(tape, tune=tune)
        except PolytapeError as error:
            log.info("the tape was not compiled: %s", error)
            return None

    def run(self, tape: Tape | bytes, *inputs: ArrayLike) -> Any:
        """Compile a tape and run it once, starting from its stored state.

        Writes to state are discarded, except those to named tensors. To run a tape more than
        once, keep the program that `compile` returns.
        """
        tape = _verified(tape)
        program = self._program(tape, "off", now=False)
        why = "each `run` compiles it. Keep the program that `compile` returns"
        self.context.recompiles.count(fingerprint(tape.graph), "one tape", why)
        return program(*inputs)

    def memory(self) -> MemoryUse:
        """Return how much device memory the engine holds.

        Example:
            >>> with pt.Engine("reference") as engine:
            ...     x = pt.asarray(np.ones(1024, np.float32))
            ...     engine.memory().live_bytes
            4096
        """
        return self.context.memory_use()

    def free_shaders(self) -> int:
        """Free all of the engine's shaders, and return how many there were.

        Ops that were made from shaders keep working.
        """
        with self.context.lock:
            shaders = [x for x in self.context.resources if x.kind == "shader"]
            for shader in shaders:
                shader.free()
            return len(shaders)

    def pinned(
        self, shape: int | Sequence[int], dtype: Any = float32, *, wait: bool = True
    ) -> np.ndarray:
        """Return an uninitialized host array in pinned memory, which uploads with no extra copy.

        Memory is pinned on CUDA, on OpenCL GPUs and on WebGPU over Vulkan. Elsewhere the result
        is a plain array.

        Args:
            shape: The array's shape.
            dtype: The array's dtype.
            wait: If true, a call that receives the array returns only once the array may be
                changed again. If false, the upload may overlap later host work, and the array
                must stay unchanged until `synchronize` or until a result of that call is read.
        """
        try:
            sizes = tuple(map(operator.index, shape if isinstance(shape, Sequence) else [shape]))
        except TypeError:
            raise DTypeError(f"pinned: the shape must be integers, not {shape!r}") from None
        spec = Spec(sizes, as_dtype(dtype))
        if min(spec.shape, default=0) < 0:
            raise ShapeError(f"sizes cannot be negative, and got {spec.shape}")
        with self.context.locked():
            try:
                data = optional(self.context.memory, "pinned")(spec.nbytes)
            except (MemoryError, OverflowError, ValueError) as error:
                raise OutOfMemoryError(f"the host has no room for {spec}: {error}") from None
            if not wait:
                self.context.async_uploads.add(data)
        return data.view(spec.dtype).reshape(spec.shape)

    def synchronize(self) -> None:
        """Wait for all queued work, and raise if a device-side check of this thread has failed.

        A loop does not need this to bound its memory. On WebGPU, a call waits by itself once it
        is about 64 submissions or 64 MiB of uploads ahead of the device. Some Vulkan drivers keep
        the memory of their longest queue, so a process may grow once, by some tens of MiB, when the
        device first falls behind.
        """
        self.context.synchronize()

    def cached(self, key: Hashable, make: Callable[[], T]) -> T:
        """Return the value cached under `key`, calling `make()` if there is none.

        Plugins keep compiled work here. The cache holds `cache_size` entries, and is emptied by
        `clear_caches` and when the device runs out of memory.
        """
        return self.context.cached(key, make)

    def clear_caches(self) -> None:
        """Empty the in-memory caches, and give pooled memory back to the driver."""
        self.context.clear_caches()

    def close(self) -> None:
        """Free everything. The engine's tensors and programs cannot be used afterwards.

        A closed WebGPU engine leaves wgpu's device, and the blocks that its allocator holds in
        reserve, to the next engine.

        Raises:
            PolytapeError: After closing, the error of a failed device-side check that no read
                has reported.
        """
        if errors := self._close():
            log_errors(errors[1:])
            raise errors[0]

    def _close(self) -> list[PolytapeError]:
        global _default
        errors = self.context.close()
        if _default is self:
            _default = None
        return errors

    @contextmanager
    def activate(self) -> Iterator[Self]:
        """Make the engine current inside a `with` block, without closing it at the end."""
        self.__enter__()
        try:
            yield self
        finally:
            _active.set(_active.get()[:-1])

    def __enter__(self) -> Self:
        self.context.check_open()
        _active.set((*_active.get(), self))
        return self

    def __exit__(self, *exception: object) -> None:
        _active.set(_active.get()[:-1])
        if any(exception):  # Raising here would hide the block's own exception.
            log_errors(self._close())
        else:
            self.close()

    def __repr__(self) -> str:
        return f"Engine({self.device.id!r})"


def _verified(tape: Tape | bytes) -> Tape:
    if isinstance(tape, bytes | bytearray | memoryview):
        return Tape.from_bytes(tape)
    if not isinstance(tape, Tape):
        raise TapeError(f"compile takes a Tape or its bytes, not {type(tape).__name__}")
    verify(tape)
    return tape


def use(device: str | DeviceInfo | Engine | None = None) -> Engine:
    """Set the default engine of all threads, and return it.

    New tensors are made on the default engine unless a `with Engine(...)` block is active.

    Args:
        device: An engine, or a device to open a new engine on.
    """
    global _default
    engine = _default = device if isinstance(device, Engine) else Engine(device)
    return engine


def chosen_engine() -> Engine | None:
    """Return the current engine, or None if there is none. This never opens a device."""
    active = _active.get()
    return active[-1] if active else _default


def current_engine() -> Engine:
    """Return the engine that new tensors are made on, opening the default device if needed.

    It is the engine of this thread's innermost `with` block, or else the one given to `use`.
    """
    with _default_lock:
        return chosen_engine() or use()


def open_engines() -> list[Engine]:
    return [context.engine for context in lifetime.open_contexts()]


default.engine = current_engine
