"""Compiles and launches a user's OpenCL C kernel."""

from __future__ import annotations

import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import pyopencl as cl

from polytape import ArgumentError, CompileError
from polytape.plugin import Window
from polytape.raw import Code, Parameter, Span, c_parameter, check_threads, local_parameter
from polytape_opencl import _programs, _spec

_THREADS = 256
_SPACE = cl.kernel_arg_address_qualifier


class CompiledShader:
    def __init__(self, context: Any, device: Any, code: Code, options: Sequence[str]) -> None:
        self._context, self._device = context, device
        program = _build(context, code, options)
        names = [name for name in program.kernel_names.split(";") if name]
        self._kernel = kernel = _programs.kernel(program, code.choose(names))
        self.parameters = [_parameter(kernel, i, code.source) for i in range(kernel.num_args)]
        self._local = {p.name for p in self.parameters if _space(kernel, p.slot[1]) == _SPACE.LOCAL}
        info = cl.kernel_work_group_info
        required, max_threads, local_bytes = (
            kernel.get_work_group_info(name, device)
            for name in (info.COMPILE_WORK_GROUP_SIZE, info.WORK_GROUP_SIZE, info.LOCAL_MEM_SIZE)
        )
        required = tuple(required) if any(required) else None
        self.threads: Any = code.threads or required or (min(_THREADS, max_threads), 1, 1)
        if required not in (None, self.threads):
            raise ArgumentError(f"the kernel requires {required} threads, and not {self.threads}")
        # NVIDIA's driver reports 256 for every kernel, but refuses a launch that is too large.
        nvidia = _spec.is_nvidia(device)
        max_threads = device.max_work_group_size if nvidia else max_threads
        check_threads(self.threads, tuple(device.max_work_item_sizes[:3]), max_threads)
        self.grid: Any = (2**31 - 1, *[65535 if nvidia else 2**31 - 1] * 2)
        self._free_local_bytes = device.local_mem_size - local_bytes
        if self._free_local_bytes < 0:
            raise CompileError(
                f"the shader needs {local_bytes} bytes of workgroup memory, and the device has "
                f"{device.local_mem_size}"
            )

    def call(self, arguments: Mapping[str, Any], grid: tuple[int, int, int]) -> Call:
        sizes = {name: int(np.frombuffer(arguments[name], np.uint32)[0]) for name in self._local}
        if sum(sizes.values()) > self._free_local_bytes:
            raise ArgumentError(
                f"{', '.join(sizes)} ask for {sum(sizes.values())} bytes of workgroup memory, and "
                f"there are {self._free_local_bytes}"
            )
        return Call(self, {**arguments, **{n: cl.LocalMemory(x) for n, x in sizes.items()}}, grid)

    def bound(self, call: Call, windows: Sequence[Window], queue: Any) -> Callable[[], None]:
        """Return a function that queues the call. Calls share one kernel object, for speed."""
        values = [self._value(p, call.arguments[p.name], windows) for p in self.parameters]
        for i, (parameter, value) in enumerate(zip(self.parameters, values, strict=True)):
            try:
                self._kernel.set_arg(i, value)
            except cl.LogicError as error:
                raise ArgumentError(
                    f"{parameter.name!r} does not take its value: {error}"
                ) from None
        sizes = tuple(n * m for n, m in zip(call.grid, self.threads, strict=True))

        def enqueue() -> None:
            for i, value in enumerate(values):
                self._kernel.set_arg(i, value)
            try:
                cl.enqueue_nd_range_kernel(queue, self._kernel, sizes, self.threads)
            except cl.LogicError as error:
                raise ArgumentError(f"the shader cannot run on {sizes} threads: {error}") from None

        return enqueue

    def _value(self, parameter: Parameter, value: Any, windows: Sequence[Window]) -> Any:
        if isinstance(value, Span):
            buffer, offset, _ = windows[value.window]
            return buffer.get_sub_region(offset, value.size) if offset else buffer
        if parameter.kind == "buffer":
            flags = cl.mem_flags.READ_ONLY | cl.mem_flags.COPY_HOST_PTR
            return cl.Buffer(self._context, flags, hostbuf=value)
        return value


class Call(NamedTuple):
    """The `Launch.kernel` of a user's shader."""

    shader: CompiledShader
    arguments: Mapping[str, Any]
    grid: tuple[int, int, int]


def _build(context: Any, code: Code, options: Sequence[str]) -> Any:
    """Always build from source, since a cached binary does not keep its arguments' names."""
    macros = [f"-D{name}={value}" for name, value in code.macros]
    try:
        program = cl.Program(context, code.source)
        return _programs.built(program, [*options, "-cl-kernel-arg-info", *macros])
    except CompileError as error:
        log = re.sub(r"\S*(\.cl|<kernel>|<source>):", "source:", str(error))
        log = log.rpartition(">:\n")[2].partition("(options:")[0]
        line = re.search(r"source:(\d+):\d+[^\n]*error|error: source:(\d+)", log)
        raise code.refusal(log, int(line[1] or line[2]) if line else None) from None


def _space(kernel: Any, position: int) -> int:
    return kernel.get_arg_info(position, cl.kernel_arg_info.ADDRESS_QUALIFIER)


def _parameter(kernel: Any, position: int, source: str) -> Parameter:
    info, space = cl.kernel_arg_info, _space(kernel, position)
    name, type, qualifiers = (
        kernel.get_arg_info(position, x) for x in (info.NAME, info.TYPE_NAME, info.TYPE_QUALIFIER)
    )
    if space == _SPACE.LOCAL:
        return local_parameter(name, position)
    if re.fullmatch(r"(image\d\w+|sampler|queue)_t", type):
        raise CompileError(f"{name} is an {type}, and only buffers and values can be bound")
    writable = space == _SPACE.GLOBAL and not qualifiers & cl.kernel_arg_type_qualifier.CONST
    return c_parameter(name, position, type, source, writable=writable, padded=True)
