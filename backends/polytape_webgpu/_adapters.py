"""Finds WebGPU adapters, and reads their limits."""

from __future__ import annotations

import functools
import os
import sys
import tempfile
import threading
from typing import Any

import wgpu

from polytape import DeviceError
from polytape.plugin import DeviceInfo, Limits
from polytape_webgpu import _chains

_KINDS: dict[str, Any] = {"DiscreteGPU": "discrete", "CPU": "software"}
_FEATURE_DTYPES = {"shader-int64": ("int64", "uint64"), "shader-f64": ("float64", "complex128")}

# What a user's shaders may need, and generated kernels do not.
FOR_SHADERS = (
    "bgra8unorm-storage",
    "float32-filterable",
    "shader-f16",
    "texture-adapter-specific-format-features",
)
_listing = threading.Lock()


def adapters() -> list[Any]:
    with _listing:  # Two threads would each make wgpu's one instance.
        return _listed()


@functools.cache
def _listed() -> list[Any]:
    """OpenGL lists the same GPUs again with fewer features, so it is only a last resort."""
    # Mesa complains on stderr if this is unset, though computing needs no such folder.
    unset = sys.platform == "linux" and "XDG_RUNTIME_DIR" not in os.environ
    if unset:
        os.environ["XDG_RUNTIME_DIR"] = tempfile.gettempdir()
    try:
        found = wgpu.gpu.enumerate_adapters_sync()
    finally:
        if unset:
            del os.environ["XDG_RUNTIME_DIR"]
    found = [a for a in found if not a.info["backend_type"].startswith("OpenGL")] or found
    return sorted(found, key=lambda adapter: adapter.info["adapter_type"] == "CPU")


def list_devices() -> list[DeviceInfo]:
    if not adapters():
        raise DeviceError(
            "wgpu finds no adapter. Install the GPU's driver for Vulkan or Direct3D 12 or, for the "
            "CPU on Linux, llvmpipe: apt install libvulkan1 mesa-vulkan-drivers"
        )
    return [
        DeviceInfo(
            "webgpu",
            index,
            info["device"],
            _KINDS.get(info["adapter_type"], "integrated"),
            f"{info['backend_type']} {info['description']}, wgpu {wgpu.__version__}",
        )
        for index, info in enumerate(adapter.info for adapter in adapters())
    ]


def features(adapter: Any) -> list[str]:
    """The optional features that kernels use, as far as the adapter has them."""
    found = {
        name for name in (*_FEATURE_DTYPES, "subgroup", _chains.FEATURE) if name in adapter.features
    }
    if "shader-int64" not in found:
        found.discard("shader-f64")  # A float64 is tested for NaN by its bits.
    return sorted(found)


def is_nvidia(adapter: Any) -> bool:
    return bool(adapter.info["vendor_id"] == 0x10DE)


def is_vulkan(adapter: Any) -> bool:
    return bool(adapter.info["backend_type"] == "Vulkan")


def limits(adapter: Any, info: DeviceInfo) -> Limits:
    own, present = adapter.limits, features(adapter)
    lacking = {name for f, names in _FEATURE_DTYPES.items() if f not in present for name in names}
    # WebGPU does not tell, and the tuner makes up for a wrong guess.
    cores = {"software": os.cpu_count() or 1, "discrete": 96}.get(info.kind, 16)
    # A workgroup that has started must go on while others wait for it, which not every GPU ensures.
    chained = is_nvidia(adapter) and is_vulkan(adapter) and _chains.FEATURE in present
    # Metal counts the uniform with the scalars among its buffers, and wgpu's table of their sizes.
    spare = 2 if adapter.info["backend_type"] == "Metal" else 1
    return Limits(
        threads=min(
            own["max-compute-invocations-per-workgroup"], own["max-compute-workgroup-size-x"]
        ),
        local_bytes=own["max-compute-workgroup-storage-size"] - _chains.LOCAL_BYTES * chained,
        grid=own["max-compute-workgroups-per-dimension"],
        bindings=max(min(own["max-storage-buffers-per-shader-stage"] - spare, 128), 8),
        scalars=1024,
        binding_bytes=own["max-storage-buffer-binding-size"] // 256 * 256,
        buffer_bytes=own["max-buffer-size"] // 256 * 256,
        grain=4,
        # llvmpipe silently ends a thread's loops after this many iterations in all.
        iterations=65000 if "llvmpipe" in info.name else Limits.iterations,
        # The width of a subgroup can differ by kernel; 4 is the least that WebGPU allows.
        subgroup=(32 if is_nvidia(adapter) else 4) if "subgroup" in present else 1,
        cores=cores,
        chain=_chains.LENGTH * chained,
        cpu=info.kind == "software",
        dtypes=Limits.dtypes - lacking,
    )
