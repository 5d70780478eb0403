"""Compiles C source to a shared library, and loads it."""

from __future__ import annotations

import _ctypes
import ctypes
import os
import platform
import shlex
import subprocess
import tempfile
import weakref
from pathlib import Path

from polytape import CompileError, DeviceError
from polytape.plugin import Cache

# Kernels access one array both as scalars and as vec4s, which breaks strict aliasing.
_FLAGS = ("-O1", "-shared", "-fPIC", "-w", "-fno-strict-aliasing", "-fno-math-errno")


class Compiler:
    """The C compiler that the variable `CC` names, or else `cc`."""

    def __init__(self) -> None:
        self._command = shlex.split(os.environ.get("CC") or "cc")
        try:
            done = subprocess.run([*self._command, "--version"], capture_output=True, check=True)
        except (OSError, subprocess.CalledProcessError) as error:
            raise DeviceError(
                f"no C compiler runs ({error}). Install GCC 12 or Clang 15 or later, or set CC"
            ) from None
        self.version = done.stdout.decode(errors="replace").partition("\n")[0]

    def load(self, text: str, cache: Cache) -> ctypes.CDLL:
        """Compile the text unless it is cached, and load it. Dropping the library unloads it."""
        key = f"{self._command} {self.version} {platform.machine()} {_FLAGS}\n{text}"
        with tempfile.TemporaryDirectory() as directory:
            path = Path(directory, "kernels.so")
            if binary := cache.get(key):
                path.write_bytes(binary)
            else:
                self._build(text, path)
                cache.put(key, path.read_bytes())
            try:
                library = ctypes.CDLL(str(path))
            except OSError as error:
                raise CompileError(f"the compiled kernels do not load: {error}") from None
        weakref.finalize(library, _ctypes.dlclose, library._handle).atexit = False
        return library

    def _build(self, text: str, path: Path) -> None:
        command = [*self._command, *_FLAGS, "-x", "c", "-", "-o", str(path), "-lm"]
        done = subprocess.run(command, input=text.encode(), capture_output=True)
        if done.returncode:
            log = done.stderr.decode(errors="replace")
            raise CompileError(f"the C compiler refused it: {log[:2000]}")
