"""Builds the `DeviceSpec` of a CUDA device from the properties that the driver reports."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import polytape_nvidia
from polytape.plugin import DeviceInfo, DeviceSpec

# From CUDA 12.3 on, a graph preserves programmatic dependent launch between captured kernels.
_DEPENDENT_LAUNCH_DRIVER = 12030
_SUBMISSION_SECONDS = 0.05

# Properties that are read as a `cudaDeviceAttr`, since CUDA 13's `cudaDeviceProp` lacks most.
ATTRIBUTES = {
    "clockRate": 13,
    "kernelExecTimeoutEnabled": 17,
    "memoryClockRate": 36,
    "memoryBusWidth": 37,
}


def device_spec(
    info: DeviceInfo, properties: Mapping[str, Any], driver_version: int, *, has_cublaslt: bool
) -> DeviceSpec:
    """Describe a device by its `cudaDeviceProp`, to which the `ATTRIBUTES` have been added."""
    capability = properties["major"], properties["minor"]
    architecture = polytape_nvidia.architecture(*capability)
    cores = properties["multiProcessorCount"]
    # Clocks are in kHz, and the memory moves the bus's width in bits twice in each cycle.
    bandwidth = properties["memoryClockRate"] * 1e3 * 2 * properties["memoryBusWidth"] / 8
    return DeviceSpec(
        backend=info.backend,
        name=info.name,
        driver=info.driver,
        architecture=architecture,
        threads=properties["maxThreadsPerBlock"],
        local_bytes=properties["sharedMemPerBlockOptin"],
        grid=properties["maxGridSize"][0],
        bindings=256,  # A kernel's arguments, pointers and scalars together, must fit 4096 bytes.
        scalars=500,
        buffer_bytes=properties["totalGlobalMem"],
        transfer_alignment=1,
        submission_seconds=_SUBMISSION_SECONDS if properties["kernelExecTimeoutEnabled"] else 0.0,
        cores=cores,
        subgroup=properties["warpSize"],
        dependent_launch=capability >= (9, 0) and driver_version >= _DEPENDENT_LAUNCH_DRIVER,
        matrix_units=polytape_nvidia.matrix_units(architecture, asynchronous=True),
        async_copies=capability >= (8, 0),
        bulk_copies=capability == (9, 0),
        libraries=("cublaslt",) if has_cublaslt else (),
        costs=polytape_nvidia.costs(architecture, cores, properties["clockRate"] * 1e3, bandwidth),
    )
