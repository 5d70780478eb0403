"""Builds the `DeviceSpec` of a WebGPU adapter from its limits and features."""

from __future__ import annotations

from typing import Any

from polytape.plugin import DeviceInfo, DeviceSpec
from polytape_webgpu import _direct3d, _hardware, _persistent
from polytape_webgpu._dialect import NVIDIA, NVIDIA_VULKAN

_FEATURE_DTYPES = {"shader-int64": ("int64", "uint64"), "shader-f64": ("float64", "complex128")}
_SUBMISSION_SECONDS = 0.05
# Metal gives each pipeline a limit that falls with its use of registers. wgpu does not report it,
# and a dispatch that exceeds it silently does nothing. This is WebGPU's default limit.
_METAL_THREADS = 256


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
    vendor_id, is_metal = adapter.info["vendor_id"], adapter.info["backend_type"] == "Metal"
    is_nvidia = vendor_id == _hardware.NVIDIA_VENDOR_ID
    missing_dtypes = {
        name
        for feature, names in _FEATURE_DTYPES.items()
        if feature not in features
        for name in names
    }
    cores, costs = _hardware.cores_and_costs(info, vendor_id)
    threads = min(
        limits["max-compute-invocations-per-workgroup"], limits["max-compute-workgroup-size-x"]
    )
    if is_metal or vendor_id == _hardware.APPLE_VENDOR_ID:  # MoltenVK runs on Metal.
        threads = min(threads, _METAL_THREADS)
    local_bytes, chain = limits["max-compute-workgroup-storage-size"], 0
    # A persistent kernel needs a started workgroup to make progress while others wait for it,
    # which not every GPU guarantees.
    if is_nvidia and is_vulkan(adapter) and _persistent.FEATURE in features:
        local_bytes, chain = local_bytes - _persistent.LOCAL_BYTES, _persistent.MAX_BODIES
    # One binding is kept for a persistent kernel's counters. Metal instead counts the uniform
    # buffer of scalars and wgpu's table of buffer sizes among the storage buffers.
    reserved = 2 if is_metal else int(_persistent.FEATURE in features)
    return DeviceSpec(
        backend=info.backend,
        name=info.name,
        driver=info.driver,
        architecture=(NVIDIA_VULKAN if is_vulkan(adapter) else NVIDIA) if is_nvidia else "",
        threads=threads,
        local_bytes=local_bytes,
        grid=limits["max-compute-workgroups-per-dimension"],
        bindings=min(limits["max-storage-buffers-per-shader-stage"] - reserved, 128),
        scalars=1024,
        binding_bytes=limits["max-storage-buffer-binding-size"] // 256 * 256,
        buffer_bytes=limits["max-buffer-size"] // 256 * 256,
        transfer_alignment=4,
        # llvmpipe silently ends a thread's loops after this many iterations in total.
        iterations=65000 if "llvmpipe" in info.name else DeviceSpec.iterations,
        submission_seconds=0.0 if info.kind == "software" else _SUBMISSION_SECONDS,
        dtypes=DeviceSpec.dtypes - missing_dtypes,
        fast_math=True,  # WGSL allows it, and NVIDIA's driver, Mesa and SwiftShader all use it.
        cores=cores,
        cpu=info.kind == "software",
        subgroup=_hardware.smallest_subgroup(info, vendor_id) if "subgroup" in features else 1,
        chain=chain,
        slow_compiler=_direct3d.uses_fxc(info),
        costs=costs,
    )
