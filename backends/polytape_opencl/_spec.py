"""Builds the `DeviceSpec` of an OpenCL device from the properties that the driver reports."""

from __future__ import annotations

import dataclasses
from typing import Any

import polytape_nvidia
from polytape.plugin import Costs, DeviceInfo, DeviceSpec
from polytape_opencl import _persistent
from polytape_opencl._dialect import uses_ptx

# Each buffer argument makes a launch through NVIDIA's driver take longer on the host.
_NVIDIA_COSTS = dataclasses.replace(polytape_nvidia.COSTS, binding_seconds=0.4e-6)


def device_spec(info: DeviceInfo, device: Any) -> DeviceSpec:
    """Describe a `pyopencl.Device`."""
    architecture, costs = "", Costs()
    if "cl_nv_device_attribute_query" in device.extensions:
        capability = device.compute_capability_major_nv, device.compute_capability_minor_nv
        architecture, costs = polytape_nvidia.architecture(*capability), _NVIDIA_COSTS
    missing_dtypes = set() if device.double_fp_config else {"float64", "complex128"}
    return DeviceSpec(
        backend=info.backend,
        name=info.name,
        driver=info.driver,
        architecture=architecture,
        threads=min(device.max_work_group_size, device.max_work_item_sizes[0]),
        local_bytes=min(device.local_mem_size, 48 << 10) - 64,  # NVIDIA reserves a few bytes.
        grid=1 << 22,
        # Three quarters of the argument bytes go to bindings, at 16 bytes each.
        bindings=device.max_parameter_size * 3 // 64,
        scalars=device.max_parameter_size // 16,
        buffer_bytes=device.max_mem_alloc_size,
        alignment=max(DeviceSpec.alignment, device.mem_base_addr_align // 8),  # For sub-buffers.
        transfer_alignment=1,
        dtypes=DeviceSpec.dtypes - missing_dtypes,
        cores=device.max_compute_units,
        cpu=info.kind == "software",
        subgroup=32 if uses_ptx(architecture) else 1,
        # PoCL 3.1 corrupts memory when different branches of a kernel have their own barriers.
        branch_barriers="Portable Computing Language" not in info.driver,
        chain=_persistent.MAX_BODIES if uses_ptx(architecture) else 0,
        matrix_units=polytape_nvidia.matrix_units(architecture),
        costs=costs,
    )
