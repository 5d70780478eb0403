"""Calls wgpu-native's C functions on the hot paths, where wgpu's Python objects are too slow.

`libf` raises the driver's errors and `lib` does not. An error in a compute pass is raised when its
encoder is finished.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

import numpy as np
import wgpu
from wgpu.backends.wgpu_native._api import GPUBindGroup, GPUCommandEncoder, GPUShaderModule, libf
from wgpu.backends.wgpu_native._ffi import ffi, lib

from polytape.plugin import Window
from polytape_webgpu import _errors

NULL = ffi.NULL
_STAGING = lib.WGPUBufferUsage_MapWrite | lib.WGPUBufferUsage_CopySrc
# A pipeline, its bind groups with their numbers, and the grid.
Dispatch = tuple[Any, tuple[tuple[int, Any], ...], tuple[int, int, int]]


def encoder(device: Any) -> Any:
    return lib.wgpuDeviceCreateCommandEncoder(device._internal, NULL)


def wrapped_encoder(device: Any, encoder: Any) -> Any:
    """Return wgpu's Python object for an encoder, which stays the caller's to submit."""
    lib.wgpuCommandEncoderAddRef(encoder)
    return GPUCommandEncoder("", encoder, device)


def submit(device: Any, encoder: Any) -> int:
    """Submit an encoder's commands, and return the submission's index.

    An error during submission, such as a reused command buffer or a lost device, aborts the
    process. For a lost device, finishing the encoder raises before that can happen.
    """
    try:
        commands = libf.wgpuCommandEncoderFinish(encoder, NULL)
        submission = libf.wgpuQueueSubmitForIndex(device.queue._internal, 1, [commands])
        lib.wgpuCommandBufferRelease(commands)
        return submission
    finally:
        lib.wgpuCommandEncoderRelease(encoder)


def validate(device: Any, dispatch: Dispatch) -> None:
    """Raise any error that a dispatch would. Submit an empty grid, as wgpu leaks unsent work."""
    trial = encoder(device)
    compute = begin_pass(trial)
    try:
        encode_dispatches([(*dispatch[:2], (0, 0, 0))], compute)
    finally:
        end_pass(compute)
    submit(device, trial)


def begin_pass(encoder: Any) -> Any:
    return lib.wgpuCommandEncoderBeginComputePass(encoder, NULL)


def end_pass(compute: Any) -> None:
    lib.wgpuComputePassEncoderEnd(compute)
    lib.wgpuComputePassEncoderRelease(compute)


def bind_group(device: Any, layout: Any, windows: Sequence[Window]) -> Any:
    """Bind buffers to consecutive numbers from 0."""
    entries = ffi.new("WGPUBindGroupEntry[]", len(windows))
    for number, (buffer, offset, size) in enumerate(windows):
        entry = entries[number]
        entry.binding, entry.buffer = number, buffer._internal
        entry.offset, entry.size = offset, size
    descriptor = ffi.new("WGPUBindGroupDescriptor *")
    descriptor.layout, descriptor.entries = layout._internal, entries
    descriptor.entryCount = len(windows)
    return GPUBindGroup("", libf.wgpuDeviceCreateBindGroup(device._internal, descriptor), device)


def encode_dispatches(dispatches: Sequence[Dispatch], compute: Any) -> None:
    set_pipeline = lib.wgpuComputePassEncoderSetPipeline
    set_bind_group = lib.wgpuComputePassEncoderSetBindGroup
    dispatch = lib.wgpuComputePassEncoderDispatchWorkgroups
    for pipeline, groups, (x, y, z) in dispatches:
        set_pipeline(compute, pipeline._internal)
        for number, group in groups:
            set_bind_group(compute, number, group._internal, 0, NULL)
        dispatch(compute, x, y, z)


def encode_copies(pairs: Sequence[tuple[Window, Window]], encoder: Any) -> None:
    for source, target in pairs:
        ends = (source.buffer._internal, source.offset, target.buffer._internal, target.offset)
        lib.wgpuCommandEncoderCopyBufferToBuffer(encoder, *ends, source.size)


def can_stage(device: Any, nbytes: int) -> bool:
    """Return whether there is room for the staging buffer of a write of this size."""
    descriptor = ffi.new("WGPUBufferDescriptor *")
    descriptor.size, descriptor.usage = nbytes, _STAGING
    try:
        lib.wgpuBufferRelease(libf.wgpuDeviceCreateBuffer(device._internal, descriptor))
    except wgpu.GPUError:
        return False
    return True


def write(device: Any, buffer: Any, offset: int, data: np.ndarray) -> None:
    queue, source = device.queue._internal, ffi.from_buffer(data)
    libf.wgpuQueueWriteBuffer(queue, buffer._internal, offset, source, len(source))


def is_valid(device: Any, buffer: Any) -> bool:
    """Return False if wgpu knows that the device is lost. A write of no bytes only checks that."""
    try:
        libf.wgpuQueueWriteBuffer(device.queue._internal, buffer._internal, 0, NULL, 0)
    except wgpu.GPUError:
        return False
    return True


def poll(device: Any) -> None:
    """Make the callbacks that are due, without blocking.

    The C function's result is unusable: it sets only the lowest of the four declared bytes.
    """
    lib.wgpuDevicePoll(device._internal, False, NULL)


def stop_polling_all_devices() -> None:
    """Keep wgpu's Python package from polling our devices whenever anyone opens another one.

    One of ours may be lost. The package does not need that poll: it makes it only after requests
    for adapters and devices, which are answered at once.
    """
    libf.wgpuInstanceProcessEvents = lambda instance: None


def leak(device: Any) -> None:
    lib.wgpuDeviceAddRef(device._internal)


def work_done_callback(device: Any, function: Callable[[], int]) -> Any:
    """Wrap a function for `on_work_done`. It must be a built-in, or Ctrl-C could be lost in it.

    C lets the function ignore the callback's arguments, and the caller ignore its result.
    """
    # wgpu can call it until the device is released, so the device owns it.
    device.work_done_callback = ffi.callback("uint64_t(void)", function)
    info = ffi.new("WGPUQueueWorkDoneCallbackInfo *")
    info.mode = lib.WGPUCallbackMode_AllowProcessEvents
    info.callback = ffi.cast("WGPUQueueWorkDoneCallback", device.work_done_callback)
    return info[0]


def on_work_done(device: Any, callback: Any) -> None:
    """Have the first poll after the end of the latest submission make the call."""
    lib.wgpuQueueOnSubmittedWorkDone(device.queue._internal, callback)


def mapped_callback(device: Any, function: Callable[[int], None]) -> Any:
    """Wrap a built-in function for `request_mapping`, as above. It receives the status."""
    device.mapped_callback = ffi.callback("void(WGPUMapAsyncStatus)", function)
    info = ffi.new("WGPUBufferMapCallbackInfo *")
    info.mode = lib.WGPUCallbackMode_AllowProcessEvents
    info.callback = ffi.cast("WGPUBufferMapCallback", device.mapped_callback)
    return info[0]


def request_mapping(buffer: Any, size: int, callback: Any) -> None:
    """Have the first poll after the buffer's last use map it for reading."""
    libf.wgpuBufferMapAsync(buffer._internal, lib.WGPUMapMode_Read, 0, size, callback)


def mapped_address(buffer: Any, size: int, statuses: list[int]) -> Any:
    if statuses != [lib.WGPUMapAsyncStatus_Success]:
        raise _errors.LostError("a buffer cannot be read")
    return lib.wgpuBufferGetConstMappedRange(buffer._internal, 0, size)


def unmap(buffer: Any) -> None:
    """End a mapping, or cancel the request for one."""
    with suppress(wgpu.GPUError):  # There was neither.
        libf.wgpuBufferUnmap(buffer._internal)


def word_at(address: Any) -> int:
    return int(ffi.cast("uint32_t *", address)[0])


def copy_from(address: Any, offset: int, into: np.ndarray) -> None:
    ffi.memmove(into, ffi.cast("char *", address) + offset, len(into))


def as_integer(address: Any) -> int:
    return int(ffi.cast("uintptr_t", address))


def shader_module(device: Any, text: str) -> Any:
    """Create a module without run-time checks. Generated kernels are in range and terminate."""
    code = ffi.new("char[]", text.encode())
    source = ffi.new("WGPUShaderSourceWGSL *")
    source.chain.sType = lib.WGPUSType_ShaderSourceWGSL
    source.code.data, source.code.length = code, len(code) - 1
    descriptor = ffi.new("WGPUShaderModuleDescriptor *")
    descriptor.nextInChain = ffi.cast("WGPUChainedStruct *", source)
    checks = lib.WGPUShaderRuntimeChecks_None
    return GPUShaderModule(
        "", libf.wgpuDeviceCreateShaderModuleTrusted(device._internal, descriptor, checks), device
    )
