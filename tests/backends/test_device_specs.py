"""Device specs are plain data, from which a backend chooses a dialect without its driver."""

import dataclasses
import json
from types import SimpleNamespace

import pytest

import polytape as pt
import polytape_cuda._spec
import polytape_opencl._spec
import polytape_webgpu._spec
from polytape.plugin import Costs, DeviceInfo, DeviceSpec
from tests.support import ROOT, python, saved_spec

SAVED = {
    "h100-cuda": "DependentLaunchDialect",
    "h100-opencl": "NvidiaDialect",
    "h100-webgpu": "NvidiaDialect",
    "webgpu-default": "WgslDialect",
}
WITHOUT_DRIVERS = """
import sys
sys.modules.update(dict.fromkeys(["cupy", "cuda", "nvmath", "pyopencl", "wgpu"]))
import importlib
from tests.support import saved_spec

for name in sys.argv[1:]:
    spec = saved_spec(name)
    (backend,) = importlib.import_module(f"polytape_{spec.backend}").polytape_backends()
    print(backend.dialect(spec).__name__)
"""


def cuda_spec(major=9, minor=0, driver_version=13000):
    properties = {
        "major": major,
        "minor": minor,
        "maxThreadsPerBlock": 1024,
        "sharedMemPerBlock": 49152,
        "maxGridSize": (2**31 - 1, 65535, 65535),
        "totalGlobalMem": 85_017_493_504,
        "multiProcessorCount": 132,
        "warpSize": 32,
    }
    info = DeviceInfo("cuda", 0, "NVIDIA H100 80GB HBM3", "discrete", "driver 13000, NVRTC 13.0")
    return polytape_cuda._spec.device_spec(info, properties, driver_version, has_cublaslt=True)


def opencl_spec(major=9, extensions="cl_khr_fp64 cl_nv_device_attribute_query"):
    device = SimpleNamespace(
        extensions=extensions,
        compute_capability_major_nv=major,
        compute_capability_minor_nv=0,
        double_fp_config=63,
        max_work_group_size=1024,
        max_work_item_sizes=[1024, 1024, 64],
        local_mem_size=49152,
        max_parameter_size=32764,
        max_mem_alloc_size=21_254_373_376,
        mem_base_addr_align=4096,
        max_compute_units=132,
    )
    info = DeviceInfo("opencl", 0, "NVIDIA H100 80GB HBM3", "discrete", "NVIDIA CUDA 580.65")
    return polytape_opencl._spec.device_spec(info, device)


def webgpu_spec(vendor_id=0x10DE, backend_type="Vulkan"):
    adapter = SimpleNamespace(
        info={"vendor_id": vendor_id, "backend_type": backend_type},
        features={"shader-int64", "shader-f64", "subgroup", "memory-decoration-coherent"},
        limits={
            "max-compute-invocations-per-workgroup": 1024,
            "max-compute-workgroup-size-x": 1024,
            "max-compute-workgroup-storage-size": 49152,
            "max-compute-workgroups-per-dimension": 65535,
            "max-storage-buffers-per-shader-stage": 1 << 20,
            "max-storage-buffer-binding-size": 2**31 - 1,
            "max-buffer-size": 1 << 40,
        },
    )
    info = DeviceInfo("webgpu", 0, "NVIDIA H100 80GB HBM3", "discrete", "Vulkan 580.65")
    return polytape_webgpu._spec.device_spec(info, adapter)


def test_an_engines_spec_names_its_device_and_survives_json(engine):
    spec, info = engine.limits, engine.device
    assert (spec.backend, spec.name, spec.driver) == (info.backend, info.name, info.driver)
    assert {DeviceSpec.from_json(spec.to_json())} == {spec}


@pytest.mark.parametrize("name", SAVED)
def test_a_saved_spec_has_every_field(name):
    text = (ROOT / "tests/data/specs" / f"{name}.json").read_text()
    assert json.loads(saved_spec(name).to_json()) == json.loads(text)


def test_a_saved_spec_gets_its_dialect_without_a_driver():
    done = python("-c", WITHOUT_DRIVERS, *SAVED, cwd=ROOT)
    assert done.stdout.split() == list(SAVED.values()), done.stderr


def test_cuda_features_follow_the_compute_capability_and_the_driver():
    hopper, ampere, turing = cuda_spec(9, 0), cuda_spec(8, 6), cuda_spec(7, 5)
    assert [spec.architecture for spec in (hopper, ampere, turing)] == ["sm_90a", "sm_86", "sm_75"]
    assert hopper.dependent_launch and not ampere.dependent_launch
    assert not cuda_spec(driver_version=12020).dependent_launch
    assert ampere.matrix_units and cuda_spec(12, 0).matrix_units and not turing.matrix_units


def test_only_nvidia_devices_get_nvidias_features_and_costs():
    for spec in (opencl_spec(), webgpu_spec()):
        assert (spec.chain, spec.subgroup, spec.costs.gemm) == (24, 32, cuda_spec().costs.gemm)
    for spec in (opencl_spec(extensions=""), webgpu_spec(vendor_id=0x1002)):
        assert (spec.chain, spec.matrix_units, spec.costs) == (0, (), DeviceSpec().costs)
    assert opencl_spec().costs.binding_seconds and opencl_spec().matrix_units
    assert not opencl_spec(major=6).chain and not webgpu_spec(backend_type="D3D12").chain


def test_fields_that_are_left_out_take_their_defaults():
    spec = DeviceSpec.from_json('{"cores": 4, "costs": {"launch_seconds": 1}}')
    costs = dataclasses.replace(DeviceSpec().costs, launch_seconds=1)
    assert spec == DeviceSpec(cores=4, costs=costs)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("{", "must be JSON text"),
        (None, "must be JSON text"),
        ("[]", "spec must be an object"),
        ('{"thread": 1}', "unknown field 'thread'; its fields are backend"),
        ('{"threads": "256"}', "spec.threads must be an integer"),
        ('{"threads": true}', "spec.threads must be an integer"),
        ('{"threads": 0}', "spec.threads must be greater than 0"),
        ('{"chain": -1}', "spec.chain must be at least 0"),
        ('{"cpu": 1}', "spec.cpu must be true or false"),
        ('{"dtypes": "float32"}', "spec.dtypes must be a list"),
        ('{"dtypes": ["float128"]}', "unknown dtype 'float128'"),
        ('{"costs": {"launch_seconds": NaN}}', "launch_seconds must be a finite number"),
        ('{"matrix_units": [{"op": "x"}]}', r"matrix_units\[0\] lacks the required field 'shape'"),
    ],
)
def test_an_invalid_spec_is_refused_by_the_name_of_its_field(text, message):
    with pytest.raises(pt.ArgumentError, match=message):
        DeviceSpec.from_json(text)


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"cores": 0}, "spec.cores must be greater than 0"),
        ({"threads": "256"}, "spec.threads must be an integer"),
        ({"subgroup": 3}, "spec.subgroup must be a power of two"),
        ({"dtypes": "float32"}, "spec.dtypes must be a list"),
        ({"dtypes": {"flaot32"}}, "unknown dtype 'flaot32'"),
        ({"costs": Costs(bytes_per_second=0)}, "spec.costs.bytes_per_second must be greater"),
    ],
)
def test_a_spec_that_is_made_in_python_is_checked_like_a_saved_one(fields, message):
    with pytest.raises(pt.ArgumentError, match=message):
        DeviceSpec(**fields)
    with pytest.raises(pt.ArgumentError, match=message):
        pt.Engine("reference", limits=fields)
