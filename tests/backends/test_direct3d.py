"""The choice of Direct3D 12's shader compiler and the order of adapters, on a mock of Windows."""

import functools
import os
import struct
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest

from polytape_webgpu import _adapters, _direct3d
from polytape_webgpu._direct3d import Dxc, find_dxc, uses_fxc

RECENT, OLD = (1, 8, 2502, 8), (1, 8, 2407, 12)


def write_dll(folder, version=RECENT, code=b"DxcCreateInstance"):
    major, minor, build, revision = version
    resource = "VS_VERSION_INFO".encode("utf-16-le") + bytes(4)
    resource += struct.pack("<4I", 0xFEEF04BD, 0x10000, major << 16 | minor, build << 16 | revision)
    path = folder / "dxcompiler.dll"
    folder.mkdir(parents=True, exist_ok=True)
    path.write_bytes(b"MZ" + code + resource + bytes(64))
    return path


def load_dll(path):
    content = Path(path).read_bytes()
    if b"another processor" in content:
        raise OSError("not a valid Win32 application")
    return SimpleNamespace(**({"DxcCreateInstance": 1} if b"DxcCreate" in content else {}))


@pytest.fixture
def folders(tmp_path, monkeypatch):
    """The places that are searched, in order. All are empty."""

    def find_spec(package):
        return SimpleNamespace(origin=str(tmp_path / package / "__init__.py"))

    packages = SimpleNamespace(util=SimpleNamespace(find_spec=find_spec))
    monkeypatch.setattr(_direct3d, "importlib", packages)
    monkeypatch.setattr(_direct3d, "ctypes", SimpleNamespace(CDLL=load_dll))
    monkeypatch.setattr(_direct3d, "sys", SimpleNamespace(prefix=tmp_path / "conda"))
    monkeypatch.setattr(_direct3d, "sysconfig", SimpleNamespace(get_platform=lambda: "win-arm64"))
    monkeypatch.delenv("POLYTAPE_DXC", raising=False)
    monkeypatch.setenv("PROGRAMFILES(X86)", str(tmp_path))
    monkeypatch.setenv("VULKAN_SDK", str(tmp_path / "vulkan"))
    monkeypatch.setenv("PATH", f'{tmp_path / "first"}{os.pathsep}"{tmp_path / "quoted"}"')
    kits = [f"Windows Kits/10/bin/10.0.{build}.0/arm64" for build in (26100, 9200)]
    names = ["wgpu/resources", "onnxruntime_ep_webgpu", "conda/Library/bin", *kits, "vulkan/Bin"]
    return [tmp_path / name for name in (*names, "first", "quoted")]


def test_dxc_is_searched_for_in_order(folders):
    assert find_dxc() is None
    for folder in reversed(folders):
        path = write_dll(folder)
        assert find_dxc() == Dxc(path, RECENT)


BROKEN = {
    "its version is 1.8.2407.12": lambda folder: write_dll(folder, OLD),
    "not a valid Win32": lambda folder: write_dll(folder, code=b"another processor"),
    "it is not DXC": lambda folder: write_dll(folder, code=b""),
    "not a DLL": lambda folder: write_dll(folder).write_text("text"),
    "with a version": lambda folder: os.truncate(write_dll(folder, code=b""), 42),
    "No such file": lambda folder: None,
}


@pytest.mark.parametrize("reason", BROKEN)
def test_a_library_that_cannot_work_is_passed_over(folders, monkeypatch, reason):
    BROKEN[reason](folders[0])
    good = write_dll(folders[-1])
    assert find_dxc().path == good
    monkeypatch.setenv("POLYTAPE_DXC", str(folders[0] / "dxcompiler.dll"))
    with pytest.warns(UserWarning, match=f"POLYTAPE_DXC=.* is ignored: .*{reason}"):
        assert find_dxc().path == good


def test_the_variable_names_a_file_or_a_folder_or_turns_dxc_off(folders, tmp_path, monkeypatch):
    write_dll(folders[0])
    chosen = write_dll(tmp_path / "mine")
    for value in (chosen, chosen.parent):
        monkeypatch.setenv("POLYTAPE_DXC", str(value))
        assert find_dxc().path == chosen
    monkeypatch.setenv("POLYTAPE_DXC", "off")
    assert find_dxc() is None


def test_the_current_directory_is_not_searched(folders, tmp_path, monkeypatch):
    for name in (".", "Bin", "Windows Kits/10/bin/10.0.1.0/arm64"):
        write_dll(tmp_path / "current" / name)
    monkeypatch.chdir(tmp_path / "current")
    monkeypatch.delenv("VULKAN_SDK")
    monkeypatch.delenv("PROGRAMFILES(X86)")
    monkeypatch.setenv("PATH", os.pathsep.join(["", ".", "Bin"]))
    assert find_dxc() is None


def adapter(name, api="D3D12", kind="DiscreteGPU", ids=(0x1002, 1), shader_model=6):
    info = {"device": name, "backend_type": api, "adapter_type": kind, "vendor": "31.0.101.1"}
    info |= {"description": "24.1", "vendor_id": ids[0], "device_id": ids[1]}
    return SimpleNamespace(info=info, shader_model=shader_model)


WARP = adapter("Microsoft Basic Render Driver", kind="CPU", ids=(0x1414, 0x8C))


class MockWgpu:
    """Has one global instance, whose compiler decides the adapters and their features."""

    __version__ = "0.33.0"

    def __init__(self):
        self._the_instance, self.gpu, self.adapters = None, self, []

    def set_instance_extras(self, **extras):
        if self._the_instance is not None:
            raise RuntimeError("Instance already exists")
        self._the_instance = extras

    def enumerate_adapters_sync(self):
        has_dxc = self._the_instance["dx12_compiler"] == "Dxc"
        return [
            SimpleNamespace(
                info=a.info,
                features={"shader-int64"} if has_dxc or a.info["backend_type"] != "D3D12" else (),
            )
            for a in self.adapters
            if a.shader_model >= 6 or not has_dxc
        ]


@pytest.fixture
def wgpu(folders, monkeypatch):
    mock = MockWgpu()
    monkeypatch.setattr(_adapters, "sys", SimpleNamespace(platform="win32"))
    monkeypatch.setattr(_adapters, "wgpu", mock)
    monkeypatch.setattr(_adapters, "_helpers", mock)
    monkeypatch.setattr(_adapters, "set_instance_extras", mock.set_instance_extras)
    monkeypatch.setattr(_adapters, "_find", functools.cache(_adapters._find.__wrapped__))
    return mock


@pytest.mark.parametrize("adapters", [[adapter("Radeon"), WARP], [WARP]])
def test_dxc_is_given_to_wgpu_and_named_in_the_driver(wgpu, folders, adapters):
    path, wgpu.adapters = write_dll(folders[1]), adapters
    first = _adapters.list_devices()[0]
    assert wgpu._the_instance == {"dx12_compiler": "Dxc", "dxc_path": str(path)}
    assert first.driver == "D3D12 31.0.101.1, DXC 1.8.2502.8, wgpu 0.33.0"
    assert not uses_fxc(first)


def test_without_dxc_only_direct3d_uses_fxc(wgpu):
    wgpu.adapters = [adapter("Radeon"), adapter("Radeon", "Vulkan")]
    vulkan, direct3d = _adapters.list_devices()
    assert wgpu._the_instance == {"dx12_compiler": "Fxc"}
    assert (vulkan.driver, uses_fxc(vulkan)) == ("Vulkan 24.1, wgpu 0.33.0", False)
    assert (direct3d.driver, uses_fxc(direct3d)) == ("D3D12 31.0.101.1, FXC, wgpu 0.33.0", True)


def test_a_gpu_that_dxc_would_hide_gets_fxc(wgpu, folders):
    write_dll(folders[1])
    wgpu.adapters = [adapter("Old", shader_model=5), WARP]
    first = _adapters.list_devices()[0]
    assert (first.name, uses_fxc(first)) == ("Old", True)
    assert wgpu._the_instance == {"dx12_compiler": "Fxc"}


@pytest.mark.parametrize("compiler", ["Fxc", "Dxc"])
def test_an_instance_that_the_program_made_is_kept(wgpu, folders, compiler):
    write_dll(folders[1])
    wgpu.adapters = [adapter("Radeon"), adapter("Radeon", "Vulkan")]
    wgpu.set_instance_extras(dx12_compiler=compiler)
    assert _adapters.list_devices()[1].driver.split(", ")[1] == compiler.upper()
    assert wgpu._the_instance == {"dx12_compiler": compiler}


def test_vulkan_comes_before_direct3d_and_software_last(wgpu):
    layered = "Microsoft Direct3D12 (Radeon)"
    wgpu.adapters = [
        adapter("WARP", kind="IntegratedGPU", ids=(0x1414, 0x8C)),
        adapter(layered, "Vulkan"),
        adapter("Radeon"),
        adapter("Radeon", "OpenGL"),
        adapter("Radeon", "Vulkan"),
    ]
    assert [(d.name, d.driver.split()[0], d.kind) for d in _adapters.list_devices()] == [
        ("Radeon", "Vulkan", "discrete"),
        ("Radeon", "D3D12", "discrete"),
        (layered, "Vulkan", "discrete"),
        ("WARP", "D3D12", "software"),
    ]


def test_the_real_wgpu_has_the_private_instance_that_the_mock_has():
    _adapters.adapters()
    assert sys.modules["wgpu.backends.wgpu_native._helpers"]._the_instance is not None
