import pytest

import polytape as pt
from polytape._plugins import devices
from polytape.plugin import DeviceInfo, prefer_device
from tests.support import python


class FakeBackend:
    def __init__(self, name, *found):
        self.name, self.found = name, found

    def devices(self):
        if not self.found:
            raise pt.DeviceError("its driver is missing. Install it")
        return [DeviceInfo(self.name, i, name, kind) for i, (name, kind) in enumerate(self.found)]


@pytest.fixture
def machine(monkeypatch):
    def set_up(*backends):
        monkeypatch.delenv("POLYTAPE_DEVICE", raising=False)
        monkeypatch.setattr(devices, "_listings", {})
        everything = (*backends, FakeBackend("reference", ("NumPy", "host")))
        monkeypatch.setattr(devices, "backends", lambda: {b.name: b for b in everything})

    return set_up


def test_the_default_is_a_real_gpu_with_discrete_ones_first(machine):
    machine(
        FakeBackend("webgpu", ("Iris", "integrated")),
        FakeBackend("opencl", ("RTX 4090", "discrete")),
    )
    assert devices.find(None).id == "opencl:0"
    machine(FakeBackend("cuda", ("RTX", "discrete")), FakeBackend("webgpu", ("RTX", "discrete")))
    assert devices.find(None).id == "cuda:0"


def test_a_software_device_is_chosen_only_on_request(machine, monkeypatch):
    machine(FakeBackend("cuda"), FakeBackend("webgpu", ("llvmpipe", "software")))
    assert devices.find(None).id == "reference"
    monkeypatch.setenv("POLYTAPE_DEVICE", "webgpu")
    assert devices.find(None).id == "webgpu:0"


def test_prefer_device_wraps_around_equally_good_devices(machine, monkeypatch):
    cards = [("H100", "discrete")] * 3
    machine(FakeBackend("cuda", *cards), FakeBackend("opencl", ("PoCL", "software"), *cards[:2]))
    monkeypatch.setattr(devices, "_preference", 0)
    found = []
    for number in range(4):
        prefer_device(number)
        found.append([devices.find(name).index for name in (None, "opencl", "cuda:h100", "cuda:1")])
    assert found == [[0, 1, 0, 1], [1, 2, 1, 1], [2, 1, 2, 1], [0, 2, 0, 1]]


def test_a_device_is_found_by_backend_index_or_name(machine):
    machine(FakeBackend("opencl", ("PoCL", "software"), ("RTX 4090", "discrete")))
    names = ("opencl", "opencl:0", "OpenCL:pocl", "opencl:4090", "cpu")
    assert [devices.find(n).id for n in names] == [
        "opencl:1",
        "opencl:0",
        "opencl:0",
        "opencl:1",
        "reference",
    ]


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("cuda", "driver is missing. Install it. Or choose one of: opencl:0, reference"),
        ("metal", "no backend is called 'metal'"),
        ("opencl:4", r"there is opencl:0 \(RTX 4090\)"),
    ],
)
def test_a_missing_device_is_an_error_that_suggests_a_fix(machine, name, message):
    machine(FakeBackend("cuda"), FakeBackend("opencl", ("RTX 4090", "discrete")))
    with pytest.raises(pt.DeviceError, match=message):
        devices.find(name)


def test_no_driver_is_touched_until_it_is_needed():
    slow = {"wgpu", "cupy", "pyopencl", "typer"}
    code = f"import sys, polytape as pt; pt.ones(2) + 1; print({slow} & set(sys.modules))"
    assert python("-c", code).stdout == "set()\n"


def test_importing_the_package_loads_no_op_and_no_compiler():
    slow = {"polytape._ops", "polytape._compiler", "polytape._engine", "numpy.random"}
    code = f"import sys, polytape; print({slow} & set(sys.modules), 'matmul' in dir(polytape))"
    assert python("-c", code).stdout == "set() True\n"


@pytest.mark.parametrize(
    "code",
    [
        "from polytape import *; assert add(ones(2), 1).size == 2 and nn.Linear and bfloat16",
        "from polytape.op import registered; assert registered()",
        "from polytape.random import uniform; assert uniform((2,)).size == 2",
    ],
)
def test_any_import_is_enough_to_find_the_ops_and_an_engine(code):
    done = python("-c", code)
    assert done.returncode == 0, done.stderr
