"""Builds programs and makes their kernels, without pyopencl's own caches getting in the way."""

from __future__ import annotations

import sqlite3
import warnings
from collections.abc import Sequence
from typing import Any

import pyopencl as cl

from polytape import CompileError
from polytape_opencl import _errors


def built(program: Any, options: Sequence[str]) -> Any:
    """The program, or a CompileError with the compiler's log."""
    # The filters are the whole process's, so other threads' warnings must go on passing.
    with warnings.catch_warnings(action="ignore", category=cl.CompilerWarning):
        try:
            return program.build(list(options), cache_dir=False)
        except cl.Error as error:
            if (status := _errors.status_of(error)) in _errors.NO_MEMORY:
                raise _errors.ours(status, error) from None
            raise CompileError(f"the OpenCL compiler refused it: {error}") from None


def kernel(program: Any, name: str) -> Any:
    """pyopencl looks each one up in a database, and fails if that is read-only or damaged."""
    try:
        return cl.Kernel(program, name)
    except (OSError, sqlite3.Error):
        cl._PYOPENCL_NO_CACHE = True
        return cl.Kernel(program, name)
