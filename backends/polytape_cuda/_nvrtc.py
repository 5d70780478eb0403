"""Compiles CUDA C to machine code with NVRTC, which needs no GPU."""

from __future__ import annotations

import re
from collections.abc import Sequence
from contextlib import suppress
from typing import TYPE_CHECKING, Any

from cuda.bindings import nvrtc

from polytape import CompileError
from polytape.plugin import Cache, Source, in_parallel
from polytape_cuda import _signatures
from polytape_cuda._dialect import LIMIT_REGISTERS
from polytape_cuda._signatures import Signature

if TYPE_CHECKING:
    from polytape.raw import Code

_REFUSED = "NVRTC refused it: "
_OLDEST_IN_CUDA_12 = 50
_NO_SPILLS = b"--ptxas-options=--warn-on-spills", b"--ptxas-options=--warning-as-error"


def version() -> str:
    return "{}.{}".format(*_checked(nvrtc.nvrtcVersion()))


def why_unsupported(major: int, minor: int) -> str | None:
    """If this NVRTC cannot compile for a compute capability, return the reason and the fix."""
    (supported,) = _checked(nvrtc.nvrtcGetSupportedArchs())
    wanted = 10 * major + minor
    if wanted in supported:
        return None
    if wanted > min(supported):
        fix = "Upgrade the packages of the cuda13 extra, and the driver"
    elif wanted >= _OLDEST_IN_CUDA_12:
        fix = (
            "Uninstall cupy-cuda13x, and install the cuda12 extra instead: "
            'pip install ".[cuda12]" in Polytape\'s source folder'
        )
    else:
        fix = "Use this GPU through the webgpu or the opencl backend"
    return f"NVRTC {version()} does not compile for its compute capability, {major}.{minor}. {fix}"


def compile_all(sources: Sequence[Source], architecture: str, cache: Cache) -> list[bytes]:
    """Return a cubin for each source. Those that are not cached are compiled in parallel."""
    options = _options(architecture)
    keys = [f"nvrtc {version()} {options}\n{source.text}" for source in sources]
    cubins = [cache.get(key) or b"" for key in keys]
    missing = [i for i, cubin in enumerate(cubins) if not cubin]
    built = in_parallel(lambda i: _compile_kernel(sources[i].text, options), missing)
    for i, cubin in zip(missing, built, strict=True):
        cubins[i] = cubin
        cache.put(keys[i], cubin)
    return cubins


def _compile_kernel(text: str, options: list[bytes]) -> bytes:
    """Keep to a kernel's register limit, unless that spills or this NVRTC predates 12.4."""
    if LIMIT_REGISTERS in text:
        with suppress(CompileError):
            return _compile(text, [*options, f"-D{LIMIT_REGISTERS}".encode(), *_NO_SPILLS])[0]
    return _compile(text, options)[0]


def compile_shader(code: Code, architecture: str, cache: Cache) -> tuple[bytes, str, Signature]:
    """Return the cubin of a user's source, and its entry point's symbol and signature."""
    kernels, folder = _signatures.kernels(code.source), _include_folder()
    options = _options(architecture)
    if folder:
        options.append(f"-I{folder}".encode())
    options += [f"-D{name}={value}".encode() for name, value in code.macros]
    # A source with no entry point may have a syntax error, which the compiler explains best.
    entry = code.choose(list(kernels)) if kernels else None
    key = f"nvrtc {version()} {options} {entry}\n{code.source}"
    # Do not trust the cache if the source includes a user's file, which may have changed.
    found = None if re.search(r'#\s*include\s*"', code.source) else cache.get(key)
    if found is None:
        try:
            found = b"\0".join(_compile(code.source, options, entry)[::-1])
        except CompileError as error:
            log = str(error).removeprefix(_REFUSED)
            line = re.search(r"kernel\.cu\((\d+)\): (catastrophic )?error", log)
            raise code.refusal(log, int(line[1]) if line else None) from None
        cache.put(key, found)
    symbol, _, cubin = found.partition(b"\0")
    return cubin, symbol.decode(), kernels[code.choose(list(kernels))]


def _include_folder() -> str | None:
    """Return the folder of CUDA's own headers, such as cuda_fp16.h."""
    try:
        from cuda.pathfinder import find_nvidia_header_directory

        return find_nvidia_header_directory("cudart")
    except (ImportError, RuntimeError):
        return None


def _options(architecture: str) -> list[bytes]:
    return [f"--gpu-architecture={architecture}".encode(), b"--std=c++17"]


def _compile(text: str, options: list[bytes], entry: str | None = None) -> tuple[bytes, bytes]:
    """Return the cubin and, if an entry point is named, its mangled symbol."""
    (program,) = _checked(nvrtc.nvrtcCreateProgram(text.encode(), b"kernel.cu", 0, [], []))
    try:
        if entry:
            _checked(nvrtc.nvrtcAddNameExpression(program, entry.encode()))
        (status,) = nvrtc.nvrtcCompileProgram(program, len(options), options)
        if status != nvrtc.nvrtcResult.NVRTC_SUCCESS:
            log = _fetch(program, nvrtc.nvrtcGetProgramLogSize, nvrtc.nvrtcGetProgramLog)
            raise CompileError(_REFUSED + log[:-1].decode(errors="replace"))
        symbol = _checked(nvrtc.nvrtcGetLoweredName(program, entry.encode()))[0] if entry else b""
        return _fetch(program, nvrtc.nvrtcGetCUBINSize, nvrtc.nvrtcGetCUBIN), symbol
    finally:
        nvrtc.nvrtcDestroyProgram(program)


def _fetch(program: Any, get_size: Any, get_data: Any) -> bytes:
    data = bytearray(*_checked(get_size(program)))
    _checked(get_data(program, data))
    return bytes(data)


def _checked(returned: Sequence[Any]) -> Sequence[Any]:
    if returned[0] != nvrtc.nvrtcResult.NVRTC_SUCCESS:
        raise CompileError(f"NVRTC failed with {returned[0].name}")
    return returned[1:]
