"""A device that cannot work is neither listed nor chosen, and the user learns the remedy."""

import json
from types import SimpleNamespace

import pytest

import polytape as pt
from polytape._cli import reports
from polytape._plugins import devices
from polytape.plugin import DeviceInfo
from polytape_opencl._spec import why_unusable
from tests.backends.properties import opencl_device
from tests.support import require

REMEDY = "it is too old. Install another compiler"


def backend(name, *names, kind="discrete", **methods):
    found = [DeviceInfo(name, index, device, kind) for index, device in enumerate(names)]
    return SimpleNamespace(name=name, devices=lambda: found, **methods)


@pytest.fixture
def machine(monkeypatch):
    """Set up these GPUs under CUDA, which cannot use a GTX, and under WebGPU."""

    def set_up(*names, ask=lambda info: REMEDY if "GTX" in info.name else None):
        found = (
            backend("cuda", *names, why_unusable=ask),
            backend("webgpu", *names),
            backend("reference", "NumPy", kind="host"),
        )
        monkeypatch.delenv("POLYTAPE_DEVICE", raising=False)
        monkeypatch.setattr(devices, "_listings", {})
        for module in (devices, reports):
            monkeypatch.setattr(module, "backends", lambda: {b.name: b for b in found})

    return set_up


def test_the_default_falls_to_another_backend_on_the_same_gpu(machine):
    machine("GTX 1080")
    assert [info.id for info in pt.devices()] == ["webgpu:0", "reference"]
    assert devices.find(None).id == "webgpu:0"
    for name in ("cuda", "cuda:0"):
        with pytest.raises(pt.DeviceError, match=rf"\(GTX 1080\) cannot be used: {REMEDY}. Or"):
            pt.Engine(name)


def test_the_other_devices_keep_their_numbers(machine):
    machine("RTX 3060", "GTX 1080", "RTX 4090")
    assert [info.id for info in pt.devices()][:3] == ["cuda:0", "cuda:2", "webgpu:0"]
    assert [devices.find(name).index for name in (None, "cuda", "cuda:2")] == [0, 0, 2]
    for name in ("cuda:1", "cuda:gtx"):
        with pytest.raises(pt.DeviceError, match=f"^cuda:1 .*{REMEDY}. Or choose one of: cuda:0"):
            pt.Engine(name)


@pytest.mark.parametrize("others", [(), ("RTX 4090",)])
def test_the_report_gives_the_remedy_once(machine, capsys, others):
    machine("GTX 1080", *others)
    reports.devices()
    text = capsys.readouterr().out
    assert f"cuda:0 (GTX 1080) cannot be used: {REMEDY}" in text and text.count(REMEDY) == 1
    reports.devices(as_json=True)
    cuda, webgpu, _ = json.loads(capsys.readouterr().out)["backends"]
    assert [(entry["id"], entry["problem"]) for entry in cuda["unusable"]] == [("cuda:0", REMEDY)]
    assert len(cuda["devices"]) == len(others) and not webgpu["unusable"]
    assert (cuda["problem"] is None) == bool(others)


def test_a_device_that_fails_to_answer_does_not_hide_the_others(machine):
    machine("A", "B", ask=lambda info: {1: None}[info.index])
    assert devices.find("cuda").id == "cuda:1"
    with pytest.raises(pt.DeviceError, match="cannot be used: KeyError"):
        devices.find("cuda:0")


def test_a_refused_device_gives_way_to_the_next_best(machine):
    machine("RTX 3060", "RTX 4090")
    chosen = []
    for _ in range(4):
        chosen.append(devices.find(None))
        devices.refuse(chosen[-1], "it skips dispatches")
    assert [info.id for info in chosen] == ["cuda:0", "cuda:1", "webgpu:0", "webgpu:1"]
    assert devices.find(None).id == "reference"
    with pytest.raises(pt.DeviceError, match=r"webgpu:1 \(RTX 4090\) cannot be used: it skips"):
        devices.find("webgpu")


@pytest.mark.parametrize(
    ("capability", "remedy"),
    [
        ((7, 5), None),
        ((9, 0), None),
        ((6, 1), "install the cuda12 extra"),
        ((7, 0), "install the cuda12 extra"),
        ((3, 5), "the webgpu or the opencl backend"),
        ((14, 0), "Upgrade the packages"),
    ],
)
def test_nvrtc_must_support_the_gpu(monkeypatch, capability, remedy):
    try:
        from polytape_cuda import _nvrtc

        assert _nvrtc.why_unsupported(8, 0) is None
    except (ImportError, RuntimeError) as error:
        require("nvrtc", f"NVRTC is missing: {error}")
    cuda_13 = _nvrtc.nvrtc.nvrtcResult.NVRTC_SUCCESS, [75, 80, 86, 89, 90, 100, 120]
    monkeypatch.setattr(_nvrtc.nvrtc, "nvrtcGetSupportedArchs", lambda: cuda_13)
    found = _nvrtc.why_unsupported(*capability)
    assert found is None if remedy is None else remedy in found


@pytest.mark.parametrize(
    ("properties", "reason"),
    [
        ({}, None),
        ({"profile": "EMBEDDED_PROFILE", "extensions": "cles_khr_int64"}, None),
        ({"profile": "EMBEDDED_PROFILE"}, "without 64-bit integers"),
        ({"opencl_c_version": "OpenCL C 1.1 "}, "it has OpenCL C 1.1, and kernels need"),
        ({"version": "OpenCL 1.0 ", "opencl_c_version": None}, "it has OpenCL 1.0"),
        ({"compiler_available": 0}, "no compiler"),
        ({"available": 0}, "not available"),
        ({"endian_little": 0}, "big-endian"),
    ],
)
def test_an_opencl_device_must_be_able_to_run_the_dialect(properties, reason):
    found = why_unusable(opencl_device(**properties))
    assert found is None if reason is None else reason in found
