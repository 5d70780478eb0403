"""Builds the `DeviceSpec` of a WebGPU adapter from its limits and features."""

from __future__ import annotations

import os
from typing import Any

import polytape_nvidia
from polytape.plugin import Costs, DeviceInfo, DeviceSpec
from polytape_webgpu import _persistent
from polytape_webgpu._dialect import NVIDIA

_FEATURE_DTYPES = {"shader-int64": ("int64", "uint64"), "shader-f64": ("float64", "complex128")}
_NVIDIA_VENDOR_ID = 0x10DE


def kernel_features(adapter: Any) -> list[str]:
    """Return the adapter's optional features that generated kernels use."""
    wanted = (*_FEATURE_DTYPES, "subgroup", _persistent.FEATURE)
    found = {name for name in wanted if name in adapter.features}
    if "shader-int64" not in found:
        found.discard("shader-f64")  # Kernels test a float64 for NaN through its bits.
    return sorted(found)


def is_vulkan(adapter: Any) -> bool:
    return bool(adapter.info["backend_type"] == "Vulkan")


def device_spec(info: DeviceInfo, adapter: Any) -> DeviceSpec:
    """Describe a `wgpu.GPUAdapter`."""
    limits, features = adapter.limits, kernel_features(adapter)
    is_nvidia = adapter.info["vendor_id"] == _NVIDIA_VENDOR_ID
    missing_dtypes = {
        name
        for feature, names in _FEATURE_DTYPES.items()
        if feature not in features
        for name in names
    }
    # WebGPU does not report the number of cores. Autotuning makes up for a wrong guess.
    cores = {"software": os.cpu_count() or 1, "discrete": 96}.get(info.kind, 16)
    subgroup = 1
    if "subgroup" in features:
        # The subgroup size can vary between kernels, and 4 is the smallest that WebGPU allows.
        subgroup = 32 if is_nvidia else 4
    local_bytes, chain = limits["max-compute-workgroup-storage-size"], 0
    # A persistent kernel needs a started workgroup to make progress while others wait for it,
    # which not every GPU guarantees.
    if is_nvidia and is_vulkan(adapter) and _persistent.FEATURE in features:
        local_bytes, chain = local_bytes - _persistent.LOCAL_BYTES, _persistent.MAX_BODIES
    # One binding is kept for a persistent kernel's counters. Metal instead counts the uniform
    # buffer of scalars and wgpu's table of buffer sizes among the storage buffers.
    reserved = 2 if adapter.info["backend_type"] == "Metal" else 1
    return DeviceSpec(
        backend=info.backend,
        name=info.name,
        driver=info.driver,
        architecture=NVIDIA if is_nvidia else "",
        threads=min(
            limits["max-compute-invocations-per-workgroup"], limits["max-compute-workgroup-size-x"]
        ),
        local_bytes=local_bytes,
        grid=limits["max-compute-workgroups-per-dimension"],
        bindings=max(min(limits["max-storage-buffers-per-shader-stage"] - reserved, 128), 8),
        scalars=1024,
        binding_bytes=limits["max-storage-buffer-binding-size"] // 256 * 256,
        buffer_bytes=limits["max-buffer-size"] // 256 * 256,
        transfer_alignment=4,
        # llvmpipe silently ends a thread's loops after this many iterations in total.
        iterations=65000 if "llvmpipe" in info.name else DeviceSpec.iterations,
        dtypes=DeviceSpec.dtypes - missing_dtypes,
        cores=cores,
        cpu=info.kind == "software",
        subgroup=subgroup,
        chain=chain,
        costs=polytape_nvidia.COSTS if is_nvidia else Costs(),
    )
