"""Finds WebGPU adapters."""

from __future__ import annotations

import functools
import os
import sys
import tempfile
import threading
from typing import Any

import wgpu

from polytape import DeviceError
from polytape.plugin import DeviceInfo

_KINDS: dict[str, Any] = {"DiscreteGPU": "discrete", "CPU": "software"}

# Optional features that only users' shaders need.
SHADER_FEATURES = (
    "bgra8unorm-storage",
    "float32-filterable",
    "shader-f16",
    "texture-adapter-specific-format-features",
)
_listing = threading.Lock()


def adapters() -> list[Any]:
    with _listing:  # Otherwise two threads could each create wgpu's global instance.
        return _enumerate()


@functools.cache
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
