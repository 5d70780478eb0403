"""Builds the `DeviceSpec` of an OpenCL device from the properties that the driver reports."""

from __future__ import annotations

import dataclasses
import re
from typing import Any

import polytape_nvidia
from polytape.plugin import Costs, DeviceInfo, DeviceSpec
from polytape_opencl import _persistent
from polytape_opencl._dialect import uses_ptx

# Each buffer argument makes a launch through NVIDIA's driver take longer on the host.
_NVIDIA_BINDING_SECONDS = 0.4e-6
_SUBMISSION_SECONDS = 0.05
_INTEL_VENDOR_ID = 0x8086
_MOBILE = re.compile("Adreno|Immortalis|Mali|PowerVR|V3D|VideoCore|Vivante", re.IGNORECASE)


def is_nvidia(device: Any) -> bool:
    return "cl_nv_device_attribute_query" in device.extensions


def why_unusable(device: Any) -> str | None:
    """If the generated kernels cannot run on a `pyopencl.Device`, return the reason and the fix."""
    if not device.available:
        return "its driver reports that it is not available. Check that it is connected and on"
    if not device.compiler_available:
        return "its driver has no compiler. Install the vendor's full OpenCL driver"
    # A device of OpenCL 1.0 cannot be asked for the version of its language.
    language = device.version if _version(device.version) < (1, 1) else device.opencl_c_version
    if _version(language) < (1, 2):
        return (
            f"it has {language.strip()}, and kernels need OpenCL C 1.2. Install a newer driver, "
            "such as the vendor's or Mesa's Rusticl"
        )
    if not device.endian_little:
        return "it is big-endian, and tensors are little-endian. Choose another device"
    if "EMBEDDED" in device.profile and "cles_khr_int64" not in device.extensions:
        return (
            "it has the embedded profile without 64-bit integers. Use it through the webgpu backend"
        )
    return None


def _version(text: str) -> tuple[int, int]:
    match = re.search(r"(\d+)\.(\d+)", text)
    return (int(match[1]), int(match[2])) if match else (0, 0)


def device_spec(info: DeviceInfo, device: Any) -> DeviceSpec:
    """Describe a `pyopencl.Device`."""
    architecture, local_bytes = "", min(device.local_mem_size, 48 << 10)
    has_watchdog = info.kind != "software"
    if is_nvidia(device):
        capability = device.compute_capability_major_nv, device.compute_capability_minor_nv
        architecture = polytape_nvidia.architecture(*capability)
        local_bytes -= 64  # The driver reserves a few bytes.
        has_watchdog = bool(device.kernel_exec_timeout_nv)
    cores, costs = _cores_and_costs(info, device, architecture)
    # Three quarters of the argument bytes go to bindings, at 16 bytes each. The scalars take the
    # rest, less their padding and the pointer to a persistent kernel's counters.
    bindings = device.max_parameter_size * 3 // 64
    scalars = (device.max_parameter_size - 16 * bindings - 16) // 4
    missing_dtypes = set() if device.double_fp_config else {"float64", "complex128"}
    return DeviceSpec(
        backend=info.backend,
        name=info.name,
        driver=info.driver,
        architecture=architecture,
        threads=min(device.max_work_group_size, device.max_work_item_sizes[0]),
        local_bytes=local_bytes,
        grid=1 << 22,
        bindings=bindings,
        scalars=scalars,
        buffer_bytes=device.max_mem_alloc_size,
        alignment=max(DeviceSpec.alignment, device.mem_base_addr_align // 8),  # For sub-buffers.
        transfer_alignment=1,
        submission_seconds=_SUBMISSION_SECONDS if has_watchdog else 0.0,
        dtypes=DeviceSpec.dtypes - missing_dtypes,
        cores=cores,
        cpu=info.kind == "software",
        subgroup=32 if uses_ptx(architecture) else 1,
        # PoCL 3.1 corrupts memory when different branches of a kernel have their own barriers.
        branch_barriers="Portable Computing Language" not in info.driver,
        chain=_persistent.MAX_BODIES if uses_ptx(architecture) else 0,
        matrix_units=polytape_nvidia.matrix_units(architecture),
        async_copies=polytape_nvidia.compute_capability(architecture) >= (8, 0),
        costs=costs,
    )


def _cores_and_costs(info: DeviceInfo, device: Any, architecture: str) -> tuple[int, Costs]:
    cores = device.max_compute_units
    if info.kind == "software":
        return cores, Costs()
    if is_nvidia(device):
        costs = polytape_nvidia.costs(architecture, cores, device.max_clock_frequency * 1e6)
        return cores, dataclasses.replace(costs, binding_seconds=_NVIDIA_BINDING_SECONDS)
    if device.vendor_id == _INTEL_VENDOR_ID:
        cores = max(cores // 8, 1)  # It counts execution units, of which a workgroup has 8 or more.
    if _MOBILE.search(info.name):
        typical = DeviceSpec.typical("mobile", cores)
    elif re.match(r"Apple M\d", info.name):
        typical = DeviceSpec.typical("unified", cores)
    else:
        typical = DeviceSpec.typical("discrete" if info.kind == "discrete" else "integrated", cores)
    return cores, typical.costs
