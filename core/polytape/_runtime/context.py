"""The state of one open device, shared by everything that runs on it."""

from __future__ import annotations

import dataclasses
import itertools
import threading
import weakref
from collections.abc import Callable, Hashable, Iterator, Mapping
from contextlib import contextmanager, suppress
from typing import Any, ClassVar, Protocol, TypeVar

import numpy as np

from polytape._base.dlpack import HOST
from polytape._base.dtypes import Spec
from polytape._base.errors import ArgumentError, DeviceError, PolytapeError
from polytape._base.lru import Lru
from polytape._compiler.driver import Compiler
from polytape._compiler.pacing import Pacer
from polytape._device import DeviceInfo, KernelDevice, Memory, TapeDevice
from polytape._device_spec import DeviceSpec
from polytape._plugins.compiling import open_compiler
from polytape._runtime.borrows import Borrows
from polytape._runtime.error_words import ErrorWords
from polytape._runtime.host_memory import HostMemory
from polytape._runtime.pool import MemoryUse, Pool
from polytape._runtime.recompiles import RecompileCounter
from polytape._runtime.scalars import ScalarCache
from polytape._runtime.scratch import PinnedScratch
from polytape._runtime.storage import Storage, StorageOwner, prepare_to_write, storage_of
from polytape._runtime.uploads import AsyncUploads
from polytape._tape.interpreter import interpret
from polytape._tensor.changes import VersionCounter
from polytape._tensor.dispatch import Operand
from polytape._tensor.recorder import Recorder, raise_escaped
from polytape._tensor.tensor import Tensor

T = TypeVar("T")


class Freeable(Protocol):
    """A buffer, shader or texture that the context counts, and frees when it closes."""

    kind: ClassVar[str]

    def free(self) -> None: ...


class DeviceContext(StorageOwner):
    """Owns a device's lock, memory and caches, and moves tensors to and from it.

    Code that uses the device does so inside `with context.locked():`. The subclass
    `DeviceExecutor` adds the methods that compile and run graphs.

    Attributes:
        engine: The `Engine` that users hold.
        device: Which device this is.
        memory: The device as the backend opened it, or host memory if it takes whole graphs.
        compiler: None if the device takes whole graphs.
        pacer: Prepares the replays of launches. It is None if `compiler` is.
        interpret: Runs a graph on host arrays.
        version: Counts changes to guarded tensors, so that replays can skip their checks.
        resources: The live buffers, shaders and textures.
        named_tensors: The tensors of `Engine.load`, by name.
        random_state: The key and counter of the random generator. Empty until the first draw.
    """

    def __init__(
        self,
        engine: Any,
        device: DeviceInfo,
        opened: KernelDevice | TapeDevice,
        *,
        pool_bytes: int,
        cache_size: int,
        limit_overrides: Mapping[str, Any],
    ) -> None:
        self.engine, self.device = engine, device
        self.lock: threading.RLock = threading.RLock()
        self.version = VersionCounter()
        self.storage_versions = itertools.count()
        self.last_write = next(self.storage_versions)

        self.memory: Memory = HostMemory() if isinstance(opened, TapeDevice) else opened
        spec = dataclasses.replace(
            self.memory.spec, backend=device.backend, name=device.name, driver=device.driver
        )
        self.limits = _with_overrides(spec, limit_overrides)
        self.compiler: Compiler | None = None
        self.pacer: Pacer | None = None
        if not isinstance(opened, TapeDevice):
            self.compiler = open_compiler(opened, self.limits, cache_size)
            self.pacer = Pacer(opened)
        self.interpret = opened.run if isinstance(opened, TapeDevice) else interpret

        exchange = getattr(self.memory, "exchange", None)
        self.dlpack_device = HOST if exchange is None else exchange.place
        self.borrows = Borrows(exchange)
        self.pool = Pool(self.memory, self.limits, pool_bytes)
        self.scalars = ScalarCache(cache_size)
        self.scratch = PinnedScratch(self.memory)
        self.async_uploads = AsyncUploads()
        self.error_words = ErrorWords(self)
        self.recompiles, self.compilations = RecompileCounter(), 0
        self.resources: weakref.WeakSet[Freeable] = weakref.WeakSet()
        self.named_tensors: dict[str, Tensor] = {}
        self.random_state: list[Tensor] = []

        self._plugin_cache: Lru[Hashable, Any] = Lru(cache_size)
        self._unusable: str | None = None  # The reason, if the context cannot be used.
        self._exiting_thread: int | None = None
        self._close_pool = weakref.finalize(self, self.pool.close)
        self._close_pool.atexit = False

    @contextmanager
    def locked(self) -> Iterator[None]:
        """Hold the lock and `make_ready`. Hot paths do the two steps themselves."""
        with self.lock:
            self.make_ready()
            yield

    def make_ready(self) -> None:
        """Check that the device is usable, and process the releases of shared memory.

        Call this after taking the lock, since another thread may close the engine meanwhile.
        """
        if self._unusable or self._exiting_thread:
            self.check_open()
        if self.borrows.has_releases:
            self.borrows.process_releases()

    @property
    def is_open(self) -> bool:
        return self._unusable is None

    def check_open(self) -> None:
        """Raise DeviceError if the engine is unusable. At process exit, end any daemon thread."""
        if self._exiting_thread not in (None, threading.get_ident()):
            raise SystemExit
        if self._unusable:
            raise DeviceError(f"{self.engine} cannot be used: {self._unusable}")

    def check_owner(self, tensor: Tensor) -> None:
        """Raise unless the tensor lives on this device."""
        owner = tensor.impl.executor
        if isinstance(owner, Recorder):
            raise_escaped()
        if owner is not self:
            raise DeviceError(
                f"a tensor of {owner.engine} is used with another engine, {self.engine}: "
                "move it with Tensor.to"
            )

    def allocate(self, spec: Spec) -> Tensor:
        """Return an uninitialized tensor."""
        with self.locked():
            return Tensor(spec, Storage(self, spec.nbytes))

    def new_tensor(self, name: str, array: np.ndarray) -> Tensor:
        """Upload an array as a tensor that has this name when it is state on a tape."""
        tensor = Tensor(Spec(array.shape, array.dtype), self.upload(array))
        tensor.name = name
        return tensor

    def upload(self, array: np.ndarray) -> Storage:
        with self.lock:
            self.make_ready()
            storage = Storage(self, array.nbytes)
            storage.write(array)
            return storage

    def read(self, tensor: Tensor) -> np.ndarray:
        with self.lock:
            self.make_ready()
            if self.error_words.pending:
                return self.error_words.read(storage_of(tensor), tensor.spec)
            return storage_of(tensor).read(tensor.spec)

    def assign(self, tensor: Tensor, value: Operand) -> None:
        """Write resident state in place, so that its replays stay valid. Else share the value."""
        with self.lock:
            self.make_ready()
            target = storage_of(tensor)
            if isinstance(value, Tensor):
                self.check_owner(value)
                if target.resident and storage_of(value).block.buffer is not target.block.buffer:
                    prepare_to_write([tensor])
                    self.memory.copy([(storage_of(value).window, storage_of(tensor).window)])
                elif not target.external_refs:
                    tensor.set_impl(value.impl)
            elif target.resident or target.refcount == 1:
                prepare_to_write([tensor])
                storage_of(tensor).write(value)
            else:
                tensor.set_impl(self.upload(value))

    def raise_device_errors(self, tensor: Tensor) -> None:
        """Raise what reading the tensor would. This waits only if checks are pending."""
        with self.locked():
            self.error_words.raise_pending(storage_of(tensor))

    def synchronize(self) -> None:
        """Wait for all queued work, and raise if one of this thread's checks has failed."""
        with self.locked():
            self.memory.synchronize()
            self.async_uploads.finish()
            self.borrows.process_releases()
            self.error_words.raise_pending()

    def memory_use(self) -> MemoryUse:
        with self.lock:
            self.borrows.process_releases()
            # These belong to no tensor, and should not count as live.
            self.scalars.clear()
            self.error_words.release_spare()
            kinds = [resource.kind for resource in self.resources]
            return dataclasses.replace(
                self.pool.use(),
                live_shaders=kinds.count("shader"),
                live_textures=kinds.count("texture"),
            )

    def cached(self, key: Hashable, make: Callable[[], T]) -> T:
        """Return the cached value for a key, calling `make` if there is none."""
        with self.locked():
            value = self._plugin_cache.get(key)
            return self._plugin_cache.put(key, make()) if value is None else value

    def drop_cached_values(self) -> None:
        """Drop the cached scalars and the values of `cached`, which may hold device memory."""
        self.scalars.clear()
        self._plugin_cache.clear()

    def clear_caches(self) -> None:
        """Empty every in-memory cache, and give pooled memory back to the driver."""
        with self.locked():
            self.async_uploads.finish()
            self.drop_cached_values()
            self.scratch.clear()
            self.error_words.release_spare()
            if self.compiler is not None:
                self.compiler.loader.kernels.clear()
            self.pool.release_cached()

    def close(self) -> list[PolytapeError]:
        """Free everything, and return the errors of failed checks that no read has raised."""
        with self.lock:
            if not self.is_open:
                return []
            errors = self.error_words.drain()
            with suppress(DeviceError):  # A lost device must still close.
                self.clear_caches()
            for resource in list(self.resources):
                resource.free()
            self._unusable = "it is closed: read results inside its `with` block"
            self.named_tensors.clear()
            self.borrows.close(self.memory, self.pool)
            self._close_pool()
            return errors

    def restrict_to_current_thread(self) -> None:
        """Make every other thread exit at its next use of the device. This is for process exit."""
        self._exiting_thread = threading.get_ident()

    def reset_after_fork(self, reason: str) -> None:
        """In a forked child, replace the lock and disable a device that needs a driver."""
        self.lock = threading.RLock()
        if self.compiler is not None:
            self._unusable = reason
            self._close_pool.detach()
            self.borrows = Borrows(None)


def _with_overrides(limits: DeviceSpec, overrides: Mapping[str, Any]) -> DeviceSpec:
    if not isinstance(overrides, Mapping):
        raise ArgumentError(f"limits is a dict of fields, not a {type(overrides).__name__}")
    known = [field.name for field in dataclasses.fields(limits)]
    if unknown := overrides.keys() - known:
        raise ArgumentError(f"no limit is called {min(unknown)!r}; there are: {', '.join(known)}")
    return dataclasses.replace(limits, **overrides)
