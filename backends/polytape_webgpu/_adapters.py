"""Finds WebGPU adapters, and puts the best first."""

from __future__ import annotations

import functools
import os
import sys
import tempfile
import threading
from typing import Any, NamedTuple

import wgpu
from wgpu.backends.wgpu_native import _helpers
from wgpu.backends.wgpu_native.extras import set_instance_extras

from polytape import DeviceError
from polytape.plugin import DeviceInfo
from polytape_webgpu import _c_types, _direct3d

_KINDS: dict[str, Any] = {"DiscreteGPU": "discrete", "CPU": "software"}
# WARP's vendor and device. Where it stands in for a missing driver, it is not marked as software.
_WARP = (0x1414, 0x8C)
# Direct3D 12 has these only from shader model 6 on, which FXC cannot compile for.
_DXC_FEATURES = ("shader-f16", "shader-int64", "subgroup")

# Optional features that only users' shaders need.
SHADER_FEATURES = (
    "bgra8unorm-storage",
    "float32-filterable",
    "shader-f16",
    "texture-adapter-specific-format-features",
)
_listing = threading.Lock()


class _Found(NamedTuple):
    adapters: list[Any]
    compiler: str  # The shader compiler of those that use Direct3D 12.


def adapters() -> list[Any]:
    return _found().adapters


def _found() -> _Found:
    with _listing:  # Otherwise two threads could each create wgpu's global instance.
        return _find()


@functools.cache
def _find() -> _Found:
    """The compiler belongs to wgpu's instance. If the program has made that, its choice stands."""
    _c_types.declare_only_named_typedefs()
    if sys.platform == "win32" and _helpers._the_instance is None:
        return _with_best_compiler()
    found = _enumerate()
    features = {name for a in found if _is_direct3d(a) for name in a.features}
    return _Found(found, _direct3d.FXC if features.isdisjoint(_DXC_FEATURES) else "DXC")


def _with_best_compiler() -> _Found:
    """Create wgpu's instance with DXC, unless there is none or it would hide the only GPU."""
    dxc = _direct3d.find_dxc()
    if dxc is None:
        return _with_fxc()
    # wgpu-py miscomputes `dxc_max_shader_model`, but wgpu-native ignores it and asks the library.
    set_instance_extras(dx12_compiler="Dxc", dxc_path=str(dxc.path))
    with_dxc = _Found(_enumerate(), str(dxc))
    if _has_gpu(with_dxc):
        return with_dxc
    # With DXC, wgpu leaves out a GPU whose driver lacks shader model 6.
    instance, _helpers._the_instance = _helpers._the_instance, None
    with_fxc = _with_fxc()
    if _has_gpu(with_fxc) or not any(map(_is_direct3d, with_dxc.adapters)):
        return with_fxc
    _helpers._the_instance = instance
    return with_dxc


def _with_fxc() -> _Found:
    # By default, wgpu would load any dxcompiler.dll, even from the current directory.
    set_instance_extras(dx12_compiler="Fxc")
    return _Found(_enumerate(), _direct3d.FXC)


def _enumerate() -> list[Any]:
    """List the adapters. OpenGL is a last resort: it has the same GPUs with fewer features."""
    # Mesa complains on stderr if this is unset, although compute work does not need the folder.
    unset = sys.platform == "linux" and "XDG_RUNTIME_DIR" not in os.environ
    if unset:
        os.environ["XDG_RUNTIME_DIR"] = tempfile.gettempdir()
    try:
        found = wgpu.gpu.enumerate_adapters_sync()
    finally:
        if unset:
            del os.environ["XDG_RUNTIME_DIR"]
    found = [a for a in found if not a.info["backend_type"].startswith("OpenGL")] or found
    return sorted(found, key=_rank)


def _rank(adapter: Any) -> tuple[bool, bool, bool]:
    """Windows lists a GPU once for each API. Vulkan has more features, and compiles faster.

    The exception is Microsoft's Vulkan driver, which is only a layer over Direct3D 12.
    """
    is_layered = adapter.info["device"].startswith("Microsoft Direct3D12")
    return _kind(adapter) == "software", is_layered, _is_direct3d(adapter)


def _kind(adapter: Any) -> Any:
    info = adapter.info
    if (info["vendor_id"], info["device_id"]) == _WARP:
        return "software"
    return _KINDS.get(info["adapter_type"], "integrated")


def _has_gpu(found: _Found) -> bool:
    return any(_kind(adapter) != "software" for adapter in found.adapters)


def _is_direct3d(adapter: Any) -> bool:
    return bool(adapter.info["backend_type"] == "D3D12")


def _driver(adapter: Any) -> str:
    info = adapter.info
    if _is_direct3d(adapter):  # The description is empty, and "vendor" holds the driver's version.
        return f"D3D12 {info['vendor']}, {_found().compiler}, wgpu {wgpu.__version__}"
    return f"{info['backend_type']} {info['description']}, wgpu {wgpu.__version__}"


def list_devices() -> list[DeviceInfo]:
    if not adapters():
        raise DeviceError(
            "wgpu finds no adapter. Install the GPU's driver for Vulkan or Direct3D 12 or, for the "
            "CPU on Linux, llvmpipe: apt install libvulkan1 mesa-vulkan-drivers"
        )
    return [
        DeviceInfo("webgpu", index, adapter.info["device"], _kind(adapter), _driver(adapter))
        for index, adapter in enumerate(adapters())
    ]
