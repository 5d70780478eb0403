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
from polytape_opencl import _errors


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


def kernel(program: Any, name: str) -> Any:
    """Create a kernel, even if pyopencl's cache database is read-only or damaged."""
    try:
        return cl.Kernel(program, name)
    except (OSError, sqlite3.Error):
        cl._PYOPENCL_NO_CACHE = True
        return cl.Kernel(program, name)
