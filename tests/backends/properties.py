"""Builds specs by the backends' own `device_spec`, from properties that stand in for a driver's.

The defaults are an H100's. `PUBLISHED` holds GPUs that Polytape has not run on: their properties
are published figures, and were not captured from a device. To write their files again, run
`python -m tests.backends.properties`.
"""

from types import SimpleNamespace

import polytape_cuda._spec
import polytape_opencl._spec
import polytape_webgpu._spec
from polytape.plugin import DeviceInfo
from tests.support import ROOT

H100 = "NVIDIA H100 80GB HBM3"
AMD, APPLE, BROADCOM, INTEL, NVIDIA = 0x1002, 0x106B, 0x14E4, 0x8086, 0x10DE


def cuda_spec(major=9, minor=0, driver_version=13000, *, name=H100, driver=None, **changes):
    properties = {
        "major": major,
        "minor": minor,
        "maxThreadsPerBlock": 1024,
        "sharedMemPerBlockOptin": {7: 65536, 9: 232448}.get(major, 101376),
        "maxGridSize": (2**31 - 1, 65535, 65535),
        "totalGlobalMem": 85_017_493_504,
        "multiProcessorCount": 132,
        "warpSize": 32,
        "clockRate": 1_980_000,
        "kernelExecTimeoutEnabled": 0,
        "memoryClockRate": 2_619_000,
        "memoryBusWidth": 5120,
        **changes,
    }
    info = DeviceInfo("cuda", 0, name, "discrete", driver or "driver 13000, NVRTC 13.0")
    return polytape_cuda._spec.device_spec(info, properties, driver_version, has_cublaslt=True)


def opencl_device(major=9, **changes):
    properties = {
        "available": 1,
        "compiler_available": 1,
        "endian_little": 1,
        "version": "OpenCL 3.0 CUDA",
        "opencl_c_version": "OpenCL C 1.2 ",
        "profile": "FULL_PROFILE",
        "vendor_id": NVIDIA,
        "extensions": "cl_khr_fp64 cl_nv_device_attribute_query",
        "compute_capability_major_nv": major,
        "compute_capability_minor_nv": 0,
        "kernel_exec_timeout_nv": 0,
        "double_fp_config": 63,
        "max_work_group_size": 1024,
        "max_work_item_sizes": [1024, 1024, 64],
        "local_mem_size": 49152,
        "max_parameter_size": 32764,
        "max_mem_alloc_size": 21_254_373_376,
        "mem_base_addr_align": 4096,
        "max_compute_units": 132,
        "max_clock_frequency": 1980,
    }
    return SimpleNamespace(**properties | changes)


def opencl_spec(major=9, *, name=H100, kind="discrete", driver="NVIDIA CUDA 580.65", **changes):
    info = DeviceInfo("opencl", 0, name, kind, driver)
    return polytape_opencl._spec.device_spec(info, opencl_device(major, **changes))


def webgpu_spec(
    vendor_id=NVIDIA,
    backend_type="Vulkan",
    *,
    name=H100,
    kind="discrete",
    driver="Vulkan 580.65",
    features="shader-int64 shader-f64 subgroup memory-decoration-coherent",
    threads=1024,
    local_bytes=49152,
    bindings=1 << 20,
    binding_bytes=2**31 - 1,
    buffer_bytes=4_292_870_144,
):
    adapter = SimpleNamespace(
        info={"vendor_id": vendor_id, "backend_type": backend_type},
        features=set(features.split()),
        limits={
            "max-compute-invocations-per-workgroup": threads,
            "max-compute-workgroup-size-x": threads,
            "max-compute-workgroup-storage-size": local_bytes,
            "max-compute-workgroups-per-dimension": 65535,
            "max-storage-buffers-per-shader-stage": bindings,
            "max-storage-buffer-binding-size": binding_bytes,
            "max-buffer-size": buffer_bytes,
        },
    )
    return polytape_webgpu._spec.device_spec(DeviceInfo("webgpu", 0, name, kind, driver), adapter)


def _published(name):
    return {"name": f"{name} (from published figures)", "driver": "none: not captured"}


PUBLISHED = {
    "published-apple-m1-metal": webgpu_spec(
        0,
        "Metal",
        **_published("Apple M1"),
        kind="integrated",
        features="shader-int64 subgroup",
        local_bytes=32768,
        bindings=31,
        buffer_bytes=4 << 30,
    ),
    "published-amd-rdna2-vulkan": webgpu_spec(
        AMD, **_published("AMD Radeon RX 6700 XT"), local_bytes=65536, buffer_bytes=2**31 - 1
    ),
    "published-amd-rdna2-opencl": opencl_spec(
        **_published("gfx1031"),
        vendor_id=AMD,
        extensions="cl_khr_fp64",
        max_work_group_size=256,
        local_mem_size=65536,
        max_parameter_size=1024,
        max_mem_alloc_size=10 << 30,
        mem_base_addr_align=1024,
        max_compute_units=20,  # Workgroup processors, of two compute units each.
    ),
    "published-intel-xe-d3d12-fxc": webgpu_spec(
        INTEL,
        "D3D12",
        **_published("Intel(R) Iris(R) Xe Graphics") | {"driver": "none: not captured, FXC"},
        kind="integrated",
        features="",
        local_bytes=32768,
        bindings=64,
        buffer_bytes=2**31 - 1,
    ),
    "published-intel-xe-vulkan": webgpu_spec(
        INTEL,
        **_published("Intel(R) Iris(R) Xe Graphics"),
        kind="integrated",
        features="shader-int64 subgroup",
        local_bytes=32768,
        buffer_bytes=2**31 - 1,
    ),
    "published-nvidia-turing-cuda": cuda_spec(
        7,
        5,
        **_published("NVIDIA GeForce RTX 2060"),
        totalGlobalMem=6 << 30,
        multiProcessorCount=30,
        clockRate=1_680_000,
        kernelExecTimeoutEnabled=1,
        memoryClockRate=7_000_000,
        memoryBusWidth=192,
    ),
    "published-raspberry-pi-vulkan": webgpu_spec(
        BROADCOM,
        **_published("V3D 7.1"),
        kind="integrated",
        features="",
        threads=256,
        local_bytes=16384,
        bindings=8,
        binding_bytes=1 << 30,
        buffer_bytes=1 << 30,
    ),
}

if __name__ == "__main__":
    for file, spec in PUBLISHED.items():
        (ROOT / "tests/data/specs" / f"{file}.json").write_text(spec.to_json())
