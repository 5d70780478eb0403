"""Finds DXC, the current shader compiler of Direct3D 12.

The FXC that comes with Windows is many times slower, and lacks 64-bit integers, fp16 and subgroups.
"""

from __future__ import annotations

import ctypes
import importlib.util
import os
import re
import struct
import sys
import sysconfig
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from polytape.plugin import DeviceInfo

FXC = "FXC"
_VARIABLE = "POLYTAPE_DXC"
_LIBRARY = "dxcompiler.dll"
# wgpu's minimum. An older DXC loads, but needs a second library to sign the shaders that it makes.
_MIN_VERSION = (1, 8, 2502)
# The start of a DLL's version resource: a name, padding, and the signature of `VS_FIXEDFILEINFO`.
_VERSION_MARK = "VS_VERSION_INFO\0\0".encode("utf-16-le") + b"\xbd\x04\xef\xfe"
# Microsoft publishes DXC on PyPI only inside the second package.
_PACKAGE_FOLDERS = {"wgpu": "resources", "onnxruntime_ep_webgpu": ""}
_SDK_ARCHITECTURES = {"win-amd64": "x64", "win-arm64": "arm64", "win32": "x86"}


class Dxc(NamedTuple):
    path: Path
    version: tuple[int, ...]

    def __str__(self) -> str:
        return f"DXC {_dotted(self.version)}"


def uses_fxc(info: DeviceInfo) -> bool:
    """Return whether a listed device compiles its kernels with FXC."""
    return FXC in info.driver.split(", ")


def find_dxc() -> Dxc | None:
    """Return the first DXC that works. Given one that does not, wgpu drops Direct3D 12 silently."""
    chosen = os.environ.get(_VARIABLE, "")
    if chosen.lower() == "off":
        return None
    if chosen:
        path = Path(chosen).absolute()
        try:
            return _checked(path / _LIBRARY if os.path.isdir(path) else path)
        except OSError as error:
            warnings.warn(
                f"{_VARIABLE}={chosen} is ignored: {error}. Set it to the path of {_LIBRARY} "
                f"{_dotted(_MIN_VERSION)} or later, or to 'off'",
                stacklevel=2,
            )
    for folder in _folders():
        if not folder.is_absolute():  # It would depend on the current directory.
            continue
        try:
            return _checked(folder / _LIBRARY)
        except OSError:
            continue
    return None


def _folders() -> Iterator[Path]:
    """Yield the folders that may hold DXC, in order of preference."""
    for package, inside in _PACKAGE_FOLDERS.items():
        found = importlib.util.find_spec(package)
        # A namespace package has no origin, and any folder on `sys.path` can be one.
        if found is not None and found.origin is not None:
            yield Path(found.origin).parent / inside
    yield Path(sys.prefix, "Library", "bin")  # conda's layout.
    kits = Path(os.environ.get("PROGRAMFILES(X86)", ""), "Windows Kits", "10", "bin")
    architecture = _SDK_ARCHITECTURES.get(sysconfig.get_platform(), "x64")
    yield from sorted(kits.glob(f"10.*/{architecture}"), key=_sdk_version, reverse=True)
    yield Path(os.environ.get("VULKAN_SDK", ""), "Bin")
    for entry in os.environ.get("PATH", "").split(os.pathsep):
        yield Path(entry.strip('"'))


def _sdk_version(folder: Path) -> list[int]:
    return [int(number) for number in re.findall(r"\d+", folder.parent.name)]


def _checked(path: Path) -> Dxc:
    """Raise `OSError` unless the file is a recent DXC that this process can load."""
    version = _file_version(path)
    if version < _MIN_VERSION:
        raise OSError(f"its version is {_dotted(version)}")
    if not hasattr(ctypes.CDLL(str(path)), "DxcCreateInstance"):
        raise OSError("it is not DXC")
    return Dxc(path, version)


def _file_version(path: Path) -> tuple[int, ...]:
    """Read a DLL's version without loading it. DXC's own interface gives only the "1.8" of it."""
    _, mark, fields = path.read_bytes().rpartition(_VERSION_MARK)
    if not mark or len(fields) < 12:
        raise OSError("it is not a DLL with a version")
    minor, major, revision, build = struct.unpack_from("<4x4H", fields)
    return major, minor, build, revision


def _dotted(version: tuple[int, ...]) -> str:
    return ".".join(map(str, version))
