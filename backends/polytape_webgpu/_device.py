"""A WebGPU device. A replay is one compute pass, encoded from prepared bind groups."""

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
)
from polytape_webgpu import _adapters, _chains, _errors, _native, _pinned
from polytape_webgpu._batching import SUBMISSION_BYTES, Batcher, outside_submission
from polytape_webgpu._dialect import NvidiaDialect, WgslDialect

if TYPE_CHECKING:
    from polytape.raw import Code, Compiled

_USAGE = wgpu.BufferUsage
_PIECE_BYTES = 32 << 20  # Transfers go through staging memory, at most this much at a time.
_LEAST_STAGING_BYTES = 1 << 16


# The devices of closed engines, by adapter, for later ones. Vulkan's loader and NVIDIA's driver can
# crash if one thread destroys a device while another makes one.
_idle: dict[int, list[Any]] = {}


def _is_news(record: logging.LogRecord) -> bool:
    """wgpu warns against kernels that work on mappable buffers, and ours only copy from them."""
    return "MAPPABLE_PRIMARY_BUFFERS" not in record.getMessage()


def _is_chain(source: Source) -> bool:
    return _chains.VARIABLE in source.text


class _Kernel(NamedTuple):
    pipeline: Any
    group_layout: Any
    is_chain: bool


class WebGpuDevice(KernelDevice):
    def __init__(self, info: DeviceInfo) -> None:
        adapter = _adapters.adapters()[info.index]
        self.limits = _adapters.limits(adapter, info)
        self.dialect = NvidiaDialect if _adapters.is_nvidia(adapter) else WgslDialect
        pins = _pinned.FEATURE in adapter.features and _adapters.is_vulkan(adapter)
        features = _adapters.features(adapter) + [_pinned.FEATURE] * pins
        features += [name for name in _adapters.FOR_SHADERS if name in adapter.features]
        logging.getLogger("wgpu").addFilter(_is_news)
        self._idle = _idle.setdefault(info.index, [])
        try:
            self._device = (self._idle and self._idle.pop()) or adapter.request_device_sync(
                required_features=features, required_limits=adapter.limits
            )
        except (RuntimeError, wgpu.GPUError) as error:
            raise DeviceError(f"{info} does not open: {error}") from None
        self._layouts: dict[tuple[int, bool], tuple[Any, Any]] = {}
        self._batcher = Batcher(self._device)
        self._pinned = _pinned.Pinned(self._device) if pins else None
        # A GPU with memory of its own stages its writes in the host's when that is full.
        self._shares_memory = info.kind != "discrete"
        self._staging = self._new_staging(_LEAST_STAGING_BYTES)
        self._counters = Window(self.allocate(_chains.BYTES), 0, _chains.BYTES)

    def allocate(self, size: int) -> Any:
        usage = _USAGE.STORAGE | _USAGE.UNIFORM | _USAGE.COPY_SRC | _USAGE.COPY_DST
        return self.with_room(partial(self._device.create_buffer, size=size, usage=usage))

    def with_room(self, make: Callable[[], Any]) -> Any:
        """What `make` gives. Memory that was freed comes back only when its work has ended."""
        with suppress(OutOfMemoryError), _errors.translated():
            return make()
        self.synchronize()
        with _errors.translated():
            return make()

    def check_staging(self, nbytes: int) -> None:
        """Call it before a write: wgpu gives up the device if it finds no room to stage one."""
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
        with _errors.translated():
            self._batcher.flush()  # A write goes before all of the next submission.
            for start in range(0, len(data), _PIECE_BYTES):
                piece = data[start : start + _PIECE_BYTES]
                if len(piece) % 4:
                    piece = np.pad(piece, (0, -len(piece) % 4))
                self.check_staging(len(piece))
                _native.write(self._device, window.buffer, window.offset + start, piece)
                self._batcher.count(len(piece))
                if len(data) > _PIECE_BYTES:
                    self.synchronize()

    def upload(self, window: Window, data: np.ndarray) -> Callable[[], None]:
        if self._pinned is None or (source := self._pinned.window(data)) is None:
            self.write(window, data)
            return lambda: None
        with _errors.translated():
            submission = self._batcher.flush(partial(_native.encode_copies, [(source, window)]))
        return partial(self._wait, submission)

    def fence(self) -> Callable[[], object]:
        with _errors.translated():
            return partial(self._wait, self._batcher.send())

    def _wait(self, submission: int | None) -> None:
        with _errors.translated():
            _native.wait(self._device, submission)

    def pinned(self, size: int) -> np.ndarray:
        if self._pinned is None or not 0 < size < self.limits.buffer_bytes - 16:
            return np.empty(size, np.uint8)
        return self.with_room(partial(self._pinned.new, size))

    def read(self, window: Window, size: int) -> np.ndarray:
        self.read_into(window, data := np.empty(size, np.uint8))
        return data

    def read_into(self, window: Window, data: np.ndarray) -> None:
        if self._staging.size < (needed := min(len(data), _PIECE_BYTES)):
            with suppress(OutOfMemoryError):  # A full device is read in smaller pieces.
                self._staging = self._new_staging(1 << (needed - 1).bit_length())
        with _errors.translated():
            for start in range(0, len(data), self._staging.size):
                piece = data[start : start + self._staging.size]
                size = len(piece) + -len(piece) % 4
                source = Window(window.buffer, window.offset + start, size)
                target = Window(self._staging, 0, size)
                self._batcher.flush(partial(_native.encode_copies, [(source, target)]))
                _native.read_mapped(self._device, self._staging, piece)

    def _new_staging(self, size: int) -> Any:
        with _errors.translated():
            return self._device.create_buffer(size=size, usage=_USAGE.MAP_READ | _USAGE.COPY_DST)

    def copy(self, pairs: Sequence[tuple[Window, Window]]) -> None:
        with _errors.translated():
            self._batcher.add(partial(_native.encode_copies, pairs))

    def synchronize(self) -> None:
        with _errors.translated():
            self._batcher.finish()

    def close(self) -> None:
        outside_submission(self._retire)

    def _retire(self) -> None:
        with suppress(_errors.LostError), _errors.translated():
            self.synchronize()
            self._counters.buffer.destroy()
            self._staging.destroy()
            self._batcher.send()  # Memory comes back only with a submission.
            self.synchronize()
            self._idle.append(self._device)

    def compile(self, sources: Sequence[Source], cache: Cache) -> list[Any]:
        """wgpu gives no machine code to keep, so the disk cache is left to the driver's own."""
        with _errors.translated():
            layouts = [self._layout(s.slots + _is_chain(s), s.scalars > 0) for s in sources]
        # A GPU's driver compiles on the calling thread, and a software one when it runs.
        return list((map if self.limits.cpu else in_parallel)(self._compile, sources, layouts))

    def compile_shader(self, code: Code, cache: Cache) -> Compiled:
        from polytape_webgpu._compiled import CompiledShader  # Most programs have no shader.

        with _errors.translated():
            return CompiledShader(self._device, code)

    @contextmanager
    def queued(self) -> Iterator[Any]:
        """wgpu's device, for work that goes after all that is queued."""
        with _errors.translated():
            self._batcher.flush()
            yield self._device

    def submit(self, commands: Any) -> None:
        """Call it inside `queued`, to send off one of wgpu's command buffers."""
        self._device.queue.submit([commands])
        self._batcher.count(SUBMISSION_BYTES)

    def send_written(self, nbytes: int) -> None:
        """Call it inside `queued`, after a write to wgpu's queue."""
        self._batcher.send()
        self._batcher.count(nbytes)

    def _compile(self, source: Source, layouts: tuple[Any, Any]) -> _Kernel:
        group_layout, layout = layouts
        try:
            module = _native.shader_module(self._device, source.text)
            stage = {"module": module, "entry_point": "main"}
            pipeline = self._device.create_compute_pipeline(layout=layout, compute=stage)
            return _Kernel(pipeline, group_layout, _is_chain(source))
        except wgpu.GPUError as error:
            _errors.raise_if_of_the_device(error)
            raise CompileError(f"wgpu refused it: {error}") from None

    def _layout(self, slots: int, scalars: bool) -> tuple[Any, Any]:
        """Every slot is writable: a launch may not bind one buffer in both ways."""
        if (slots, scalars) not in self._layouts:
            kinds = ["storage"] * slots + ["uniform"] * scalars
            entries = [
                {"binding": i, "visibility": wgpu.ShaderStage.COMPUTE, "buffer": {"type": kind}}
                for i, kind in enumerate(kinds)
            ]
            group = self._device.create_bind_group_layout(entries=entries)
            layout = self._device.create_pipeline_layout(bind_group_layouts=[group])
            self._layouts[slots, scalars] = group, layout
        return self._layouts[slots, scalars]

    def prepare(self, launches: Sequence[Launch]) -> Replay:
        with _errors.translated():
            groups = {id(launch): launch for launch in launches}
            bound = {key: self._bind(launch) for key, launch in groups.items()}
        dispatches = [bound[id(launch)] for launch in launches]

        def replay() -> None:
            try:  # Entering `translated` would be a good part of a small replay's time.
                self._batcher.dispatch(dispatches)
            except wgpu.GPUError:
                with _errors.translated():
                    raise

        return replay

    def _holding(self, data: bytes) -> Window:
        """A new buffer with these bytes, which lasts as long as what it is bound to."""
        self.check_staging(len(data))
        usage = _USAGE.UNIFORM | _USAGE.STORAGE
        return Window(self._device.create_buffer_with_data(data=data, usage=usage), 0, len(data))

    def _bind(self, launch: Launch) -> _native.Dispatch:
        if not isinstance(launch.kernel, _Kernel):
            return launch.kernel.shader.bound(launch.kernel, launch.windows, self._holding)
        windows = [*launch.windows, *[self._counters] * launch.kernel.is_chain]
        if launch.scalars:
            data = np.array([*launch.scalars, *[0] * (-len(launch.scalars) % 4)], np.int32)
            windows.append(self._holding(data.tobytes()))
        entries = [{"binding": i, "resource": w._asdict()} for i, w in enumerate(windows)]
        group = self._device.create_bind_group(layout=launch.kernel.group_layout, entries=entries)
        return launch.kernel.pipeline, ((0, group),), (*launch.grid, 1)
