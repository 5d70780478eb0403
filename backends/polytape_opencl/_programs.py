"""Builds programs and creates their kernels, without depending on pyopencl's own caches."""

from __future__ import annotations

import sqlite3
import threading
import warnings
from collections.abc import Sequence
from contextlib import ExitStack
from typing import Any

import pyopencl as cl

from polytape import CompileError
from polytape.plugin import Source, ThreadLimitError
from polytape_opencl import _errors, _spec


class _Quiet:
    """Suppresses pyopencl's warning about compiler output while any thread is building.

    Warning filters are global to the process, so threads cannot each set and restore their own.
    """

    def __init__(self) -> None:
        self._lock, self._builders, self._filters = threading.Lock(), 0, ExitStack()

    def __enter__(self) -> None:
        with self._lock:
            if not self._builders:
                hidden = warnings.catch_warnings(action="ignore", category=cl.CompilerWarning)
                self._filters.enter_context(hidden)
            self._builders += 1

    def __exit__(self, *exception: object) -> None:
        with self._lock:
            self._builders -= 1
            if not self._builders:
                self._filters.close()


_quiet = _Quiet()


def built(program: Any, options: Sequence[str]) -> Any:
    """Build and return the program, or raise a CompileError with the compiler's log."""
    with _quiet:
        try:
            return program.build(list(options), cache_dir=False)
        except cl.Error as error:
            if (status := _errors.status_of(error)) in _errors.NO_MEMORY:
                raise _errors.from_status(status, error) from None
            raise CompileError(f"the OpenCL compiler refused it: {error}") from None


def check_limits(program: Any, source: Source, device: Any) -> None:
    """Create the source's kernel, and raise a CompileError if the device could not launch it."""
    info = cl.kernel_work_group_info
    try:
        created = kernel(program, source.name)
        # NVIDIA's driver reports 256 threads for every kernel. Its compiler fits a kernel's
        # registers to the required size, and refuses too much workgroup memory.
        if _spec.is_nvidia(device):
            return
        threads = created.get_work_group_info(info.WORK_GROUP_SIZE, device)
        local_bytes = created.get_work_group_info(info.LOCAL_MEM_SIZE, device)
    except cl.Error as error:
        if (status := _errors.status_of(error)) in _errors.NO_MEMORY:
            raise _errors.from_status(status, error) from None
        raise CompileError(f"the OpenCL driver refused it: {error}") from None
    if source.threads > threads:
        raise ThreadLimitError(
            f"the kernel needs {source.threads} threads in a workgroup, and the OpenCL driver "
            f"allows it {threads}",
            threads,
        )
    if local_bytes > device.local_mem_size:
        raise CompileError(
            f"the kernel needs {local_bytes} bytes of workgroup memory, and the device has "
            f"{device.local_mem_size}"
        )


def kernel(program: Any, name: str) -> Any:
    """Create a kernel, even if pyopencl's cache database is read-only or damaged."""
    try:
        return cl.Kernel(program, name)
    except (OSError, sqlite3.Error):
        cl._PYOPENCL_NO_CACHE = True
        return cl.Kernel(program, name)
