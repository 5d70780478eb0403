"""Compiles and launches a user's CUDA C kernel."""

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
    """A loaded kernel. The device must be current while it is created and while it is launched."""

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
        max_threads = self._attribute("MAX_THREADS_PER_BLOCK")
        self.threads: Any = code.threads or (min(_THREADS, max_threads), 1, 1)
        check_threads(self.threads, tuple(properties["maxThreadsDim"]), max_threads)
        self.grid: Any = tuple(properties["maxGridSize"])
        self._max_dynamic_shared = properties["sharedMemPerBlockOptin"] - self._attribute(
            "SHARED_SIZE_BYTES"
        )
        if self._shared:
            _launches.allow_shared_bytes(self._function, self._max_dynamic_shared)

    def _attribute(self, name: str) -> int:
        attribute = getattr(driver.CUfunction_attribute, f"CU_FUNC_ATTRIBUTE_{name}")
        return driver.cuFuncGetAttribute(attribute, self._handle)[1]

    def call(self, arguments: Mapping[str, Any], grid: tuple[int, int, int]) -> Callable[..., None]:
        """Return a function of the windows' addresses and a stream, as for a library call."""
        shared = int(np.frombuffer(arguments[self._shared], np.uint32)[0]) if self._shared else 0
        if shared > self._max_dynamic_shared:
            raise ArgumentError(
                f"{self._shared!r} asks for {shared} bytes of shared memory, "
                f"and there are {self._max_dynamic_shared}"
            )
        given = [arguments[parameter.name] for parameter in self._arguments]
        for parameter, value in zip(self._arguments, given, strict=True):
            if parameter.kind == "buffer" and not isinstance(value, Span):
                raise ArgumentError(f"{parameter.name!r} is a pointer, and takes a tensor")
        # The driver takes the address of each argument, and copies them before it returns.
        values = [
            np.zeros(1, np.uint64) if isinstance(x, Span) else np.frombuffer(x, np.uint8).copy()
            for x in given
        ]
        pointers = np.array([value.ctypes.data for value in values], np.uint64)
        table = pointers.ctypes.data if values else 0
        sizes = (*grid, *self.threads, shared)

        # The default argument keeps the array of pointers alive.
        def launch(*addresses: int, alive: object = pointers) -> None:
            for value, x in zip(values, given, strict=True):
                if isinstance(x, Span):
                    value[0] = addresses[x.window]
            (status,) = driver.cuLaunchKernel(self._handle, *sizes, addresses[-1], table, 0)
            if status != driver.CUresult.CUDA_SUCCESS:
                raise _errors.from_status(int(status), f"it refused the shader: {status.name}")

        return launch


def _argument_sizes(function: Any, count: int) -> list[int | None]:
    """Return the sizes that the driver reports from CUDA 12.4 on, and check their number."""
    try:
        found = [driver.cuFuncGetParamInfo(function, i) for i in range(count + 1)]
    except RuntimeError:
        return [None] * count
    exists = [status == driver.CUresult.CUDA_SUCCESS for status, *_ in found]
    if not all(exists[:count]) or exists[count]:
        raise CompileError("the kernel's parameters cannot be read: write them without macros")
    return [size for _, _, size in found[:count]]
