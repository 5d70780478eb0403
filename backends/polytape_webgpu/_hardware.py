"""Infers what WebGPU does not report about a device from its vendor and its name."""

from __future__ import annotations

import dataclasses
import os
import re

import polytape_nvidia
from polytape.plugin import Costs, DeviceInfo, DeviceSpec

NVIDIA_VENDOR_ID = 0x10DE
APPLE_VENDOR_ID = 0x106B

# The smallest subgroup on any GPU of a vendor. AMD's have 32 or 64 threads, and Intel's 8 to 32.
_SUBGROUPS = {NVIDIA_VENDOR_ID: 32, 0x1002: 32, 0x8086: 8}
# Metal reports no vendor, so Apple's chips are known by name. Each tier has at least so many cores.
_APPLE_CHIP = re.compile(r"Apple M\d+( Pro| Max| Ultra)?")
_APPLE_CORES = {None: 7, " Pro": 14, " Max": 24, " Ultra": 48}
_MOBILE = re.compile(r"Adreno|Apple A\d|Immortalis|Mali|PowerVR|Tegra|V3D|Vivante|Xclipse")
_NVIDIA_DATA_CENTER = re.compile(r"\bG?[HB][123]00\b")
_NVIDIA_CORES, _NVIDIA_DATA_CENTER_CORES = 96, 132
# Through WGSL, steps, stores and launches cost more than in C, and accumulators spill sooner.
_NVIDIA_GEMM = dataclasses.replace(
    polytape_nvidia.COSTS.gemm,
    step_cycles=700,
    launch_cycles=7000,
    cache_bytes_per_cycle=5,
    local_load_fmas=0.5,
    load_cycles_per_byte=0.03,
    store_cycles=0.3,
    slice_cycles=0.1,
    registers_per_accumulator=1.7,
    stall_threads=10,
)


def smallest_subgroup(info: DeviceInfo, vendor_id: int) -> int:
    """Return a size that every subgroup has at least. The real size can vary between kernels.

    `WGPUAdapterInfo` has fields for the sizes, but wgpu-native 29 never fills them in.
    """
    if re.match(r"Apple [AM]\d", info.name):
        return 32
    if vector := re.match(r"llvmpipe .*\b(128|256|512) bits", info.name):
        return int(vector[1]) // 32
    return _SUBGROUPS.get(vendor_id, 4)  # WebGPU allows none smaller.


def cores_and_costs(info: DeviceInfo, vendor_id: int) -> tuple[int, Costs]:
    """Guess them from the class of the device. Autotuning makes up for a wrong guess."""
    if info.kind == "software":
        return os.cpu_count() or 1, Costs()
    if chip := _APPLE_CHIP.match(info.name):
        typical = DeviceSpec.typical("unified", _APPLE_CORES[chip[1]])
    elif _MOBILE.search(info.name):
        typical = DeviceSpec.typical("mobile")
    else:
        typical = DeviceSpec.typical("discrete" if info.kind == "discrete" else "integrated")
    if vendor_id != NVIDIA_VENDOR_ID or info.kind != "discrete":
        return typical.cores, typical.costs
    if _NVIDIA_DATA_CENTER.search(info.name):
        costs = dataclasses.replace(polytape_nvidia.COSTS, gemm=_NVIDIA_GEMM)
        return _NVIDIA_DATA_CENTER_CORES, costs
    return _NVIDIA_CORES, dataclasses.replace(typical.costs, gemm=_NVIDIA_GEMM)
