"""Device specs are plain data, from which a backend chooses a dialect without its driver."""

import dataclasses
import json

import pytest

import polytape as pt
import polytape_nvidia
from polytape.plugin import Costs, DeviceSpec
from tests.backends.properties import (
    AMD,
    APPLE,
    INTEL,
    NVIDIA,
    PUBLISHED,
    cuda_spec,
    opencl_spec,
    webgpu_spec,
)
from tests.support import ROOT, python, saved_spec

SAVED = {
    "h100-cuda": "DependentLaunchDialect",
    "h100-opencl": "NvidiaDialect",
    "h100-webgpu": "NvidiaVulkanDialect",
    "webgpu-default": "BrowserDialect",
    "chromium-swiftshader": "BrowserDialect",
    "published-amd-rdna2-opencl": "OpenClDialect",
    "published-apple-m1-metal": "WgslDialect",
    "published-nvidia-turing-cuda": "CudaDialect",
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


def test_an_engines_spec_names_its_device_and_survives_json(engine):
    spec, info = engine.limits, engine.device
    assert (spec.backend, spec.name, spec.driver) == (info.backend, info.name, info.driver)
    assert {DeviceSpec.from_json(spec.to_json())} == {spec}


@pytest.mark.parametrize("path", sorted(ROOT.glob("tests/data/specs/*.json")), ids=lambda p: p.stem)
def test_a_saved_spec_has_every_field(path):
    assert json.loads(saved_spec(path.stem).to_json()) == json.loads(path.read_text())


def test_the_saved_specs_are_what_the_backends_make():
    h100 = {"h100-cuda": cuda_spec(), "h100-opencl": opencl_spec(), "h100-webgpu": webgpu_spec()}
    for name, spec in (h100 | PUBLISHED).items():
        assert saved_spec(name) == spec, name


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
        assert (spec.chain, spec.subgroup, spec.costs.gemm.fmas_per_cycle) == (24, 32, 128)
    assert opencl_spec().costs.gemm == cuda_spec().costs.gemm != webgpu_spec().costs.gemm
    for spec in (opencl_spec(extensions=""), webgpu_spec(vendor_id=AMD)):
        typical = DeviceSpec.typical("discrete", spec.cores)
        assert (spec.chain, spec.matrix_units, spec.costs) == (0, (), typical.costs)
    assert opencl_spec().costs.binding_seconds and opencl_spec().matrix_units
    assert not opencl_spec(major=6).chain and not webgpu_spec(backend_type="D3D12").chain


@pytest.mark.parametrize(
    ("vendor_id", "backend_type", "name", "size"),
    [
        (NVIDIA, "D3D12", "NVIDIA GeForce RTX 3060", 32),
        (AMD, "Vulkan", "AMD Radeon RX 580", 32),
        (INTEL, "Vulkan", "Intel(R) UHD Graphics 620", 8),
        (0, "Metal", "Apple M2 Pro", 32),
        (0, "Metal", "Intel(R) Iris(TM) Plus Graphics", 4),
        (0, "Metal", "Apple Paravirtual device", 4),
        (0x13B5, "Vulkan", "Mali-G71", 4),
        (0x10005, "Vulkan", "llvmpipe (LLVM 15.0.6, 256 bits)", 8),
        (0x10005, "Vulkan", "llvmpipe (LLVM 15.0.6, 128 bits)", 4),
    ],
)
def test_a_webgpu_subgroup_is_the_smallest_of_its_family(vendor_id, backend_type, name, size):
    assert webgpu_spec(vendor_id, backend_type, name=name).subgroup == size
    assert webgpu_spec(vendor_id, backend_type, name=name, features="").subgroup == 1


def test_metal_gets_only_the_threads_that_every_pipeline_can_have():
    assert webgpu_spec(0, "Metal").threads == webgpu_spec(APPLE, "Vulkan").threads == 256
    assert webgpu_spec(0, "Metal", threads=128).threads == 128
    assert webgpu_spec(AMD).threads == 1024


def test_webgpu_is_guarded_against_fast_math_and_the_other_backends_need_not_be():
    assert webgpu_spec().fast_math and not (cuda_spec().fast_math or opencl_spec().fast_math)
    for vendor_id, backend_type in ((NVIDIA, "D3D12"), (AMD, "Vulkan"), (0, "Metal")):
        assert webgpu_spec(vendor_id, backend_type).fast_math


@pytest.mark.parametrize("limit", [4, 8, 31])
def test_bindings_leave_room_for_what_the_driver_and_the_backend_bind(limit):
    assert webgpu_spec(AMD, bindings=limit, features="").bindings == limit
    assert webgpu_spec(bindings=limit).bindings == limit - 1
    assert webgpu_spec(0, "Metal", bindings=limit).bindings == limit - 2


@pytest.mark.parametrize("size", [256, 1024, 4352, 32764])
def test_the_most_opencl_arguments_fit_the_devices_bytes(size):
    spec = opencl_spec(max_parameter_size=size)
    assert 16 * spec.bindings + 4 * ((spec.scalars + 2) // 2 * 2) + 8 <= size


def test_work_is_split_wherever_a_watchdog_may_run():
    watched = (
        webgpu_spec(),
        webgpu_spec(INTEL, kind="integrated"),
        opencl_spec(extensions=""),
        opencl_spec(kernel_exec_timeout_nv=1),
        cuda_spec(kernelExecTimeoutEnabled=1),
    )
    software = webgpu_spec(0, kind="software"), opencl_spec(extensions="", kind="software")
    assert {spec.submission_seconds for spec in watched} == {0.05}
    assert {spec.submission_seconds for spec in (*software, opencl_spec(), cuda_spec())} == {0}


@pytest.mark.parametrize(
    ("name", "kind", "gpu_class", "cores"),
    [
        ("Apple M3 Max", "integrated", "unified", 24),
        ("Mali-G610", "integrated", "mobile", 4),
        ("Adreno (TM) 740", "integrated", "mobile", 4),
        ("AMD Radeon 780M", "integrated", "integrated", 6),
        ("AMD Radeon RX 7600", "discrete", "discrete", 48),
    ],
)
def test_a_gpu_gets_the_costs_of_its_class(name, kind, gpu_class, cores):
    typical = DeviceSpec.typical(gpu_class, cores)
    opencl = opencl_spec(name=name, kind=kind, extensions="", max_compute_units=cores)
    for spec in (webgpu_spec(0, name=name, kind=kind), opencl):
        assert (spec.cores, spec.costs) == (cores, typical.costs)


def test_intels_execution_units_are_not_taken_for_cores():
    spec = opencl_spec(vendor_id=INTEL, kind="integrated", extensions="", max_compute_units=24)
    assert spec.cores == 3


def test_nvidias_throughputs_follow_the_card():
    turing = PUBLISHED["published-nvidia-turing-cuda"].costs
    assert (turing.ops_per_second, turing.bytes_per_second) == (1920 * 1.68e9, 336e9)
    pascal = opencl_spec(major=6, max_compute_units=56, max_clock_frequency=1000).costs
    assert (pascal.ops_per_second, pascal.bytes_per_second) == (3584e9, 168e9)
    assert cuda_spec(8, 7, clockRate=0, memoryClockRate=0).costs.bytes_per_second == 132 * 3e9
    assert webgpu_spec(name="NVIDIA GeForce GTX 1660").costs.ops_per_second == 3e12
    for spec in (cuda_spec(memoryBusWidth=6144), webgpu_spec(name="NVIDIA H200")):
        costs = dataclasses.replace(spec.costs, gemm=polytape_nvidia.COSTS.gemm)
        assert costs == polytape_nvidia.COSTS


def test_a_typical_spec_needs_a_known_class_and_some_cores():
    with pytest.raises(pt.ArgumentError, match="gpu_class must be one of discrete, unified"):
        DeviceSpec.typical("laptop")
    with pytest.raises(pt.ArgumentError, match="cores must be greater than 0"):
        DeviceSpec.typical("mobile", 0)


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
