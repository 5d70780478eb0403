"""Calls wgpu-native's C functions on the hot paths, where wgpu's Python objects are too slow.

This is the only module that reaches below wgpu's public API. `libf` raises the driver's errors and
`lib` does not. An error in a compute pass is raised when its encoder is finished.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
import wgpu
from wgpu.backends.wgpu_native._api import GPUShaderModule, libf
from wgpu.backends.wgpu_native._ffi import ffi, lib

from polytape.plugin import Window, uninterrupted
from polytape_webgpu import _errors

NULL = ffi.NULL
_STAGING = lib.WGPUBufferUsage_MapWrite | lib.WGPUBufferUsage_CopySrc
# A pipeline, its bind groups with their numbers, and the grid.
Dispatch = tuple[Any, tuple[tuple[int, Any], ...], tuple[int, int, int]]


def encoder(device: Any) -> Any:
    return lib.wgpuDeviceCreateCommandEncoder(device._internal, NULL)


def submit(device: Any, encoder: Any) -> int:
    """Submit an encoder's commands, and return the submission's index for `wait`.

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


def wait(device: Any, submission: int | None = None) -> None:
    until = NULL if submission is None else ffi.new("WGPUSubmissionIndex *", submission)
    libf.wgpuDevicePoll(device._internal, True, until)


@ffi.callback("void(WGPUMapAsyncStatus, WGPUStringView, void *, void *)")  # type: ignore[untyped-decorator]
def _on_mapped(status: int, message: object, result: object, unused: object) -> None:
    ffi.cast("int *", result)[0] = status


def read_mapped(device: Any, buffer: Any, into: np.ndarray) -> None:
    """Wait for a staging buffer, and copy its first bytes into an array."""
    size = len(into) + -len(into) % 8
    uninterrupted(_while_mapped, device, buffer, size, lambda x: ffi.memmove(into, x, len(into)))


def mapped_address(device: Any, buffer: Any) -> int:
    """Map the buffer briefly, and return the address that it had."""
    address = partial(ffi.cast, "uintptr_t")
    return int(uninterrupted(_while_mapped, device, buffer, buffer.size, address))


def _while_mapped(device: Any, buffer: Any, size: int, use: Callable[[Any], Any]) -> Any:
    """Call `use` on the mapping. Callers must defer Ctrl-C, or the callback may never report."""
    status = ffi.new("int *", 0)
    fields = {
        "mode": lib.WGPUCallbackMode_AllowProcessEvents,
        "callback": _on_mapped,
        "userdata1": status,
    }
    callback = ffi.new("WGPUBufferMapCallbackInfo *", fields)
    try:
        libf.wgpuBufferMapAsync(buffer._internal, lib.WGPUMapMode_Read, 0, size, callback[0])
        while not status[0]:
            wait(device)
        if status[0] != lib.WGPUMapAsyncStatus_Success:
            raise _errors.LostError("a buffer cannot be read")
        return use(lib.wgpuBufferGetConstMappedRange(buffer._internal, 0, size))
    finally:
        lib.wgpuBufferUnmap(buffer._internal)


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
