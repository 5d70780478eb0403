"""A user's CUDA C as a kernel on the device."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
from cuda.bindings import driver

from polytape import ArgumentError, CompileError
from polytape.plugin import Cache
from polytape.raw import Code, Span, c_parameter, check_threads, local_parameter
from polytape_cuda import _errors, _launches, _nvrtc, _signatures

_THREADS = 256


class CompiledShader:
    """Make it, and use its calls, with the device current."""

    def __init__(self, code: Code, architecture: str, properties: dict, cache: Cache) -> None:
        cubin, symbol, signature = _nvrtc.compile_shader(code, architecture, cache)
        self._function = _launches.load(cubin, symbol)
        self._handle = driver.CUfunction(self._function.ptr)
        sizes = _argument_sizes(self._handle, len(signature.arguments))
        self.parameters = [
            c_parameter(
                name, i, type, code.source, writable=_signatures.is_writable(type), size=size
            )
            for i, ((name, type), size) in enumerate(zip(signature.arguments, sizes, strict=True))
        ]
        self._arguments, self._shared = list(self.parameters), signature.shared
        if self._shared:
            self.parameters.append(local_parameter(self._shared, len(sizes)))
        most = self._attribute("MAX_THREADS_PER_BLOCK")
        self.threads: Any = code.threads or (min(_THREADS, most), 1, 1)
        check_threads(self.threads, tuple(properties["maxThreadsDim"]), most)
        self.grid: Any = tuple(properties["maxGridSize"])
        self._room = properties["sharedMemPerBlockOptin"] - self._attribute("SHARED_SIZE_BYTES")
        if self._shared:
            _launches.allow_shared_bytes(self._function, self._room)

    def _attribute(self, name: str) -> int:
        attribute = getattr(driver.CUfunction_attribute, f"CU_FUNC_ATTRIBUTE_{name}")
        return driver.cuFuncGetAttribute(attribute, self._handle)[1]

    def call(self, arguments: Mapping[str, Any], grid: tuple[int, int, int]) -> Callable[..., None]:
        """As a library's: it takes the windows' addresses, and a stream."""
        shared = int(np.frombuffer(arguments[self._shared], np.uint32)[0]) if self._shared else 0
        if shared > self._room:
            raise ArgumentError(
                f"{self._shared!r} asks for {shared} bytes of shared memory, "
                f"and there are {self._room}"
            )
        given = [arguments[parameter.name] for parameter in self._arguments]
        for parameter, value in zip(self._arguments, given, strict=True):
            if parameter.kind == "buffer" and not isinstance(value, Span):
                raise ArgumentError(f"{parameter.name!r} is a pointer, and takes a tensor")
        # The driver takes the address of each argument, and has read them when it returns.
        values = [
            np.zeros(1, np.uint64) if isinstance(x, Span) else np.frombuffer(x, np.uint8).copy()
            for x in given
        ]
        pointers = np.array([value.ctypes.data for value in values], np.uint64)
        table, sizes = pointers.ctypes.data * bool(values), (*grid, *self.threads, shared)

        def launch(*addresses: int, alive: object = pointers) -> None:
            for value, x in zip(values, given, strict=True):
                if isinstance(x, Span):
                    value[0] = addresses[x.window]
            (status,) = driver.cuLaunchKernel(self._handle, *sizes, addresses[-1], table, 0)
            if status != driver.CUresult.CUDA_SUCCESS:
                raise _errors.ours(int(status), f"it refused the shader: {status.name}")

        return launch


def _argument_sizes(function: Any, count: int) -> list[int | None]:
    """The driver's, from CUDA 12.4 on. They show whether the source was read rightly."""
    try:
        found = [driver.cuFuncGetParamInfo(function, i) for i in range(count + 1)]
    except RuntimeError:
        return [None] * count
    if [status == driver.CUresult.CUDA_SUCCESS for status, *_ in found] != [True] * count + [False]:
        raise CompileError("the kernel's parameters cannot be read: write them without macros")
    return [size for _, _, size in found[:count]]
