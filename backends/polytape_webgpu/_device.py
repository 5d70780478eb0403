"""The WebGPU device. It replays a program as one compute pass, from prepared bind groups."""

from __future__ import annotations

import logging
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import wgpu

from polytape import CompileError, DeviceError, OutOfMemoryError
from polytape.plugin import (
    Cache,
    DeviceInfo,
    KernelDevice,
    Launch,
    Replay,
    Source,
    Window,
    in_parallel,
    prepared_once,
)
from polytape_webgpu import _adapters, _completion, _errors, _native, _persistent, _pinned, _spec
from polytape_webgpu._batching import Batcher, outside_submission
from polytape_webgpu._dialect import dialect_for
from polytape_webgpu._queue import Queue
from polytape_webgpu._readback import CHUNK_BYTES, Reader

if TYPE_CHECKING:
    from polytape.raw import Code, Compiled

_USAGE = wgpu.BufferUsage


# The devices of closed engines, by adapter, are kept for reuse. Vulkan's loader and NVIDIA's driver
# can crash if one thread destroys a device while another creates one.
_idle: dict[int, list[Any]] = {}


def _should_log(record: logging.LogRecord) -> bool:
    """Drop wgpu's warning about kernels that use mappable buffers. Ours are only copied from."""
    return "MAPPABLE_PRIMARY_BUFFERS" not in record.getMessage()


def _is_persistent(source: Source) -> bool:
    return _persistent.VARIABLE in source.text


class _Kernel(NamedTuple):
    pipeline: Any
    group_layout: Any
    is_persistent: bool


class WebGpuDevice(KernelDevice):
    def __init__(self, info: DeviceInfo) -> None:
        adapter = _adapters.adapters()[info.index]
        self.spec = _spec.device_spec(info, adapter)
        self.dialect = dialect_for(self.spec)
        can_pin = _pinned.FEATURE in adapter.features and _spec.is_vulkan(adapter)
        features = _spec.kernel_features(adapter)
        if can_pin:
            features.append(_pinned.FEATURE)
        features += [name for name in _adapters.SHADER_FEATURES if name in adapter.features]
        logging.getLogger("wgpu").addFilter(_should_log)
        _native.stop_polling_all_devices()
        self._idle = _idle.setdefault(info.index, [])
        try:
            self._device = (self._idle and self._idle.pop()) or adapter.request_device_sync(
                required_features=features, required_limits=adapter.limits
            )
        except (RuntimeError, wgpu.GPUError) as error:
            raise DeviceError(f"{info} does not open: {error}") from None
        self._layouts: dict[tuple[int, bool], tuple[Any, Any]] = {}
        self.may_drop_work = _completion.is_needed(adapter)
        with _errors.translated():
            self._queue = Queue(self._device, info.kind)
            counter = _completion.CompletionCounter(self._device) if self.may_drop_work else None
        self._batcher = Batcher(self._queue, counter)
        self._reader = Reader(self._queue, self._batcher, counter)
        self._pinned = _pinned.Pinned(self._queue) if can_pin else None
        # A discrete GPU can stage its writes in host memory even when its own memory is full.
        self._shares_memory = info.kind != "discrete"
        self._counters = Window(self.allocate(_persistent.BYTES), 0, _persistent.BYTES)

    def allocate(self, size: int) -> Any:
        usage = _USAGE.STORAGE | _USAGE.UNIFORM | _USAGE.COPY_SRC | _USAGE.COPY_DST
        return self.with_room(partial(self._device.create_buffer, size=size, usage=usage))

    def with_room(self, make: Callable[[], Any]) -> Any:
        """Call `make`. If memory is short, wait for freed buffers to be reclaimed and retry."""
        with suppress(OutOfMemoryError), self._queue.lock, _errors.translated():
            return make()
        self.synchronize()
        with self._queue.lock, _errors.translated():
            return make()

    def check_staging(self, nbytes: int) -> None:
        """Raise if a write cannot be staged. wgpu would lose the device if it tried and failed."""
        if self._shares_memory and not _native.can_stage(self._device, nbytes):
            self.synchronize()
            if not _native.can_stage(self._device, nbytes):
                raise OutOfMemoryError(f"the WebGPU device has no room to stage {nbytes} bytes")

    def free(self, buffer: Any) -> None:
        outside_submission(partial(self._destroy, buffer))

    def _destroy(self, buffer: Any) -> None:
        with suppress(_errors.LostError), _errors.translated():
            self._batcher.send()  # A write that is still pending would fail.
        buffer.destroy()

    def write(self, window: Window, data: np.ndarray) -> None:
        with self._queue.lock, _errors.translated():
            self._batcher.flush()  # A write takes effect before all of the next submission.
            for start in range(0, len(data), CHUNK_BYTES):
                chunk = data[start : start + CHUNK_BYTES]
                if len(chunk) % 4:
                    chunk = np.pad(chunk, (0, -len(chunk) % 4))
                self.check_staging(len(chunk))
                _native.write(self._device, window.buffer, window.offset + start, chunk)
                self._batcher.count(len(chunk))
                if len(data) > CHUNK_BYTES:
                    self.synchronize()

    def upload(self, window: Window, data: np.ndarray) -> Callable[[], None]:
        if self._pinned is None or (source := self._pinned.window(data)) is None:
            self.write(window, data)
            return lambda: None
        with _errors.translated():
            submission = self._batcher.flush(partial(_native.encode_copies, [(source, window)]))
        return partial(self._queue.wait, submission)

    def fence(self) -> Callable[[], object]:
        with _errors.translated():
            return partial(self._queue.wait, self._batcher.send(), spin=False)

    def flush(self) -> None:
        with _errors.translated():
            self._batcher.flush()

    def pinned(self, size: int) -> np.ndarray:
        if self._pinned is None or not 0 < size < self.spec.buffer_bytes - 16:
            return np.empty(size, np.uint8)
        return self.with_room(partial(self._pinned.new, size))

    def read(self, window: Window, size: int) -> np.ndarray:
        data = np.empty(size, np.uint8)
        self.read_into(window, data)
        return data

    def read_into(self, window: Window, data: np.ndarray) -> None:
        with _errors.translated():
            self._reader.read_into(window, data)

    def copy(self, pairs: Sequence[tuple[Window, Window]]) -> None:
        with _errors.translated():
            self._batcher.add(partial(_native.encode_copies, pairs))

    def synchronize(self) -> None:
        with _errors.translated():
            self._reader.synchronize()

    def close(self) -> None:
        outside_submission(self._retire)

    def _retire(self) -> None:
        with suppress(_errors.LostError), _errors.translated():
            self.synchronize()
            self._counters.buffer.destroy()
            self._reader.close()
            self._batcher.send()  # wgpu reclaims memory only on a submission.
            self.synchronize()
            self._idle.append(self._device)

    def compile(self, sources: Sequence[Source], cache: Cache) -> list[Any]:
        """wgpu does not expose machine code, so caching on disk is left to the driver."""
        with self._queue.lock, _errors.translated():
            layouts = [self._layout(s.slots + _is_persistent(s), s.scalars > 0) for s in sources]
            # A GPU driver compiles on the calling thread, but a software one at the first launch.
            return list((map if self.spec.cpu else in_parallel)(self._compile, sources, layouts))

    def compile_shader(self, code: Code, cache: Cache) -> Compiled:
        from polytape_webgpu._compiled import CompiledShader  # Most programs have no shader.

        with self._queue.lock, _errors.translated():
            return CompiledShader(self._device, code)

    @contextmanager
    def queued(self) -> Iterator[Any]:
        """Yield wgpu's device, for work that must come after everything queued so far."""
        with self._queue.lock, _errors.translated():
            self._batcher.flush()
            yield self._device

    def submit(self, encode: Callable[[Any], None]) -> None:
        """Submit what `encode` records with one of wgpu's command encoders."""
        with _errors.translated():
            self._batcher.flush()  # An error in these commands must not lose the batch.
            self._batcher.flush(lambda x: encode(_native.wrapped_encoder(self._device, x)))

    def send_written(self, nbytes: int) -> None:
        """Send a write that was made to wgpu's queue. Call this inside `queued`."""
        self._batcher.count(nbytes)
        self._batcher.send()

    def _compile(self, source: Source, layouts: tuple[Any, Any]) -> _Kernel:
        group_layout, layout = layouts
        try:
            module = _native.shader_module(self._device, source.text)
            stage = {"module": module, "entry_point": "main"}
            pipeline = self._device.create_compute_pipeline(layout=layout, compute=stage)
            return _Kernel(pipeline, group_layout, _is_persistent(source))
        except wgpu.GPUError as error:
            _errors.raise_if_device_failed(error)
            raise CompileError(f"wgpu refused it: {error}") from None

    def _layout(self, slots: int, scalars: bool) -> tuple[Any, Any]:
        """Declare every slot writable, since a launch may not bind one buffer in both modes."""
        if (slots, scalars) not in self._layouts:
            kinds = ["storage"] * slots
            if scalars:
                kinds.append("uniform")
            entries = [
                {"binding": i, "visibility": wgpu.ShaderStage.COMPUTE, "buffer": {"type": kind}}
                for i, kind in enumerate(kinds)
            ]
            group = self._device.create_bind_group_layout(entries=entries)
            layout = self._device.create_pipeline_layout(bind_group_layouts=[group])
            self._layouts[slots, scalars] = group, layout
        return self._layouts[slots, scalars]

    def prepare(self, launches: Sequence[Launch]) -> Replay:
        with self._queue.lock, _errors.translated():
            self._queue.raise_if_lost()
            uniforms = self._uniforms(launches)
            dispatches = prepared_once(partial(self._bind, uniforms), launches)

        def replay() -> None:
            try:  # Entering `translated` would take much of a small replay's time.
                self._batcher.dispatch(dispatches)
            except wgpu.GPUError:
                with _errors.translated():
                    raise

        return replay

    def _buffer_with(self, data: bytes) -> Window:
        """Return a new buffer with these bytes. It lives as long as the bind group that uses it."""
        self.check_staging(len(data))
        usage = _USAGE.UNIFORM | _USAGE.STORAGE
        buffer = self._device.create_buffer_with_data(data=data, usage=usage)
        self._batcher.count(len(data))  # wgpu fills it by a write.
        return Window(buffer, 0, len(data))

    def _uniforms(self, launches: Sequence[Launch]) -> dict[tuple[int, ...], Window]:
        """Return where the scalars of each launch are. One buffer holds them all."""
        data, places = bytearray(), {}
        alignment = self._device.limits["min-uniform-buffer-offset-alignment"]
        for scalars in dict.fromkeys(x.scalars for x in launches if isinstance(x.kernel, _Kernel)):
            if scalars:
                data += bytes(-len(data) % alignment)
                packed = np.array([*scalars, *[0] * (-len(scalars) % 4)], np.int32).tobytes()
                places[scalars] = len(data), len(packed)
                data += packed
        buffer = self._buffer_with(bytes(data)).buffer if data else None
        return {scalars: Window(buffer, *place) for scalars, place in places.items()}

    def _bind(self, uniforms: dict[tuple[int, ...], Window], launch: Launch) -> _native.Dispatch:
        if not isinstance(launch.kernel, _Kernel):
            call = launch.kernel
            return call.shader.bound(
                call, launch.windows, self._buffer_with, self._batcher.validate
            )
        windows = list(launch.windows)
        if launch.kernel.is_persistent:
            windows.append(self._counters)
        if launch.scalars:
            windows.append(uniforms[launch.scalars])
        group = _native.bind_group(self._device, launch.kernel.group_layout, windows)
        return launch.kernel.pipeline, ((0, group),), (*launch.grid, 1)
