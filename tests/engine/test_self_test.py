"""The self-test finds each known trap of a driver, and works around it or refuses the device."""

import dataclasses
import json

import numpy as np
import pytest

import polytape as pt
from polytape._plugins import devices
from polytape_webgpu import _dialect
from tests.support import open_engine, python


@pytest.fixture
def driver(monkeypatch, tmp_path):
    """Return a function that alters the WebGPU driver. Nothing of it has been tested before."""
    open_engine("webgpu").close()
    from polytape_webgpu._device import WebGpuDevice

    monkeypatch.setenv("POLYTAPE_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(devices, "_listings", {})
    compiled, initialize, compile_ = [], WebGpuDevice.__init__, WebGpuDevice.compile

    def alter(rewrite=lambda source: source.text, **fields):
        def initialize_altered(device, info):
            initialize(device, info)
            device.spec = dataclasses.replace(device.spec, **fields)

        def compile_altered(device, sources, cache):
            compiled.extend(sources)
            altered = [dataclasses.replace(x, text=rewrite(x)) for x in sources]
            return compile_(device, altered, cache)

        monkeypatch.setattr(WebGpuDevice, "__init__", initialize_altered)
        monkeypatch.setattr(WebGpuDevice, "compile", compile_altered)
        return compiled

    return alter


def skipping_above(threads):
    """Like Metal, where a launch of more threads than its pipeline allows does nothing."""

    def rewrite(source):
        skip = f"if (opaque == 0u && {source.threads} > {threads}) {{ return; }}"
        return source.text.replace("opaque = group.z;", f"opaque = group.z; {skip}")

    return rewrite


@pytest.mark.parametrize("cpu", [True, False])
def test_a_sound_driver_is_tested_once_by_one_kernel(driver, cpu):
    compiled = driver(cpu=cpu)
    for _ in range(2):
        with pt.Engine("webgpu") as engine:
            assert engine.workarounds == ()
    assert [source.name.startswith("self_test") for source in compiled] == [True]


def test_skipped_launches_lower_the_thread_limit_from_then_on(driver):
    compiled = driver(skipping_above(64), threads=256, cpu=False)
    x = np.arange(50_000, dtype=np.float32) % 7
    for _ in range(2):
        with pt.Engine("webgpu", strict=True, tune="off") as engine:
            assert engine.limits.threads == 64
            assert engine.workarounds[0] == "it silently skips a launch of 256 threads"
            assert (pt.asarray(x) * 2).sum().item() == 2 * x.sum()
    assert sum(source.name.startswith("self_test") for source in compiled) == 3


def test_fast_math_that_the_backend_does_not_know_of_is_guarded(driver):
    def reassociating(source):
        """Drop the constants of `(a - 1e9) + 1e9`, unless there are guards."""
        return source.text if "keep(v" in source.text else source.text.replace("1000000000.0", "0.")

    driver(reassociating, fast_math=False)
    with pt.Engine("webgpu", strict=True) as engine:
        assert engine.limits.fast_math and "fast math" in engine.workarounds[0]
        assert pt.jit(lambda x: (x - 1e9) + 1e9)(np.ones(1, np.float32)).item() == 0


def test_subgroups_that_are_smaller_than_reported_are_not_used(driver):
    if pt.Engine("webgpu").limits.subgroup == 1:
        pytest.skip("this device has no subgroups")
    driver(lambda source: source.text.replace("u32(127i)", "u32(3i)"), subgroup=128, threads=256)
    with pt.Engine("webgpu") as engine:
        assert engine.workarounds == ("its subgroups do not have 128 threads",)
        assert engine.limits.subgroup == 1


def test_a_loop_that_is_ended_early_lowers_the_iteration_limit(driver):
    driver(lambda source: source.text.replace("< 70000i", "< 30000i"), iterations=2**62)
    with pt.Engine("webgpu") as engine:
        assert engine.workarounds == ("it silently ends a loop after 30000 iterations",)
        assert 29000 < engine.limits.iterations < 30000


def test_a_device_that_cannot_be_worked_around_is_refused_by_name(driver, monkeypatch):
    compiled, names = driver(skipping_above(0)), [x for x in pt.devices() if x.backend == "webgpu"]
    with pytest.raises(pt.DeviceError, match="skips a launch of 32 threads") as error:
        pt.Engine(names[0])
    assert names[0].name in str(error.value) and names[0].driver in str(error.value)

    monkeypatch.setattr(devices, "_listings", {})  # As in a new process.
    compiled.clear()
    assert names[0] not in pt.devices()
    with pytest.raises(pt.DeviceError, match="skips a launch"):
        pt.Engine(names[0])
    assert not compiled

    monkeypatch.setattr(devices, "_listings", {})
    monkeypatch.setenv("POLYTAPE_SELF_TEST", "off")
    pt.Engine(names[0]).close()


def test_a_repeated_test_replaces_the_stored_outcome(driver, monkeypatch):
    def opens(mode):
        monkeypatch.setattr(devices, "_listings", {})  # As in a new process.
        monkeypatch.setenv("POLYTAPE_SELF_TEST", mode)
        try:
            pt.Engine("webgpu:0").close()
        except pt.DeviceError:
            return False
        return True

    assert opens("")
    driver(skipping_above(0))
    assert [opens(""), opens("repeat"), opens("")] == [True, False, False]
    driver()
    assert [opens(""), opens("repeat"), opens("")] == [False, True, True]


def test_the_default_passes_over_a_gpu_that_fails(driver, monkeypatch, caplog):
    backend = devices.backends()["webgpu"]
    gpu = dataclasses.replace(backend.devices()[0], kind="discrete")
    monkeypatch.setattr(backend, "devices", lambda: [gpu])
    both = {"webgpu": backend, "reference": devices.backends()["reference"]}
    monkeypatch.setattr(devices, "backends", lambda: both)
    monkeypatch.delenv("POLYTAPE_DEVICE")
    driver(skipping_above(0))
    with pt.Engine() as engine:
        assert engine.device.id == "reference"
    assert f"reference (NumPy) is used, because {gpu} cannot be" in caplog.text


def test_a_dialect_that_cannot_print_the_test_is_not_refused(driver, monkeypatch):
    driver()
    for dialect in (_dialect.WgslDialect, _dialect.NvidiaDialect):
        monkeypatch.setattr(dialect, "OPS", {**dialect.OPS, "isnan": None})
    with pt.Engine("webgpu", strict=True) as engine:
        assert engine.workarounds == () and (pt.ones(1) + 1).item() == 2


@pytest.mark.slow
def test_an_opencl_driver_that_forces_fast_math_is_refused(engines, tmp_path):
    if "Portable Computing Language" not in engines("opencl").device.driver:
        pytest.skip("only PoCL can be made to")
    forced = {
        "POCL_EXTRA_BUILD_FLAGS": "-cl-fast-relaxed-math",
        "POLYTAPE_CACHE_DIR": str(tmp_path),
    }
    opening = "-c", "import polytape as pt; pt.Engine('opencl')"
    assert python(*opening, env={"POLYTAPE_CACHE_DIR": str(tmp_path)}).returncode == 0
    done = python(*opening, env=forced)  # The pass that is cached was without the flag.
    assert "DeviceError" in done.stderr and "fast math changes the value" in done.stderr
    listed = json.loads(python("-m", "polytape", "devices", "--json", env=forced).stdout)
    (opencl,) = (x for x in listed["backends"] if x["backend"] == "opencl")
    assert not opencl["devices"] and "fast math" in opencl["problem"]
