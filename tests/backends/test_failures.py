"""A device recovers after running out of memory, and a lost device reports that and closes."""

import contextlib
import os
import sys

import numpy as np
import pytest

import polytape as pt
from polytape.plugin import Window
from polytape_webgpu import Shader, Texture, _native
from tests.raw.sources import GELU
from tests.support import open_engine, python

MIB = 1 << 20

# A software device uses the process's memory, so a limit on the process really fills it.
FULL = """
import contextlib, resource, sys
import numpy as np, polytape as pt
from polytape_webgpu import Texture

engine = pt.use(pt.Engine(sys.argv[1], strict=True))
data = np.arange(8 << 20, dtype=np.int32)
buffer, out = pt.Buffer.from_array(data), np.zeros_like(data)
double = pt.jit(lambda x: x * 2)
assert double(np.ones(2, np.int32)).tolist() == [2, 2]
calls = [lambda: buffer.write(data), lambda: engine.pinned(1 << 28)]
if sys.argv[1] == "webgpu":
    texture, image = Texture(2048, 4096), data.view(np.uint8).reshape(4096, 2048, 4)
    calls += [lambda: texture.write(image), lambda: Texture.from_array(image)]
engine.clear_caches()
engine.synchronize()
with open("/proc/self/statm") as file:
    used = int(file.read().split()[0]) * resource.getpagesize()
resource.setrlimit(resource.RLIMIT_AS, (used + (280 << 20),) * 2)
held = []
with contextlib.suppress(pt.OutOfMemoryError):
    while True:
        held.append(engine.context.memory.allocate(24 << 20))
for call in calls:
    try:
        call()
        print("done")
    except pt.OutOfMemoryError:
        print("refused")
assert memoryview(buffer.read(out=out)) == memoryview(data)
for one in held:
    engine.context.memory.free(one)
buffer.write(data)
print(double(np.ones(2, np.int32)).tolist())
"""


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="it reads its size from /proc")
@pytest.mark.parametrize(
    ("backend", "outcomes"),
    [("webgpu", "refused " * 4), ("opencl", "done refused ")],
    ids=["webgpu", "opencl"],
)
def test_a_software_device_recovers_from_running_out_of_memory(engines, backend, outcomes):
    if engines(backend).device.kind != "software":
        pytest.skip("a limit on the process does not fill a GPU")
    done = python("-c", FULL, backend)
    assert " ".join(done.stdout.split()) == f"{outcomes}[2, 2]", done.stderr
    assert done.returncode == 0 and not done.stderr


@pytest.mark.slow
def test_a_gpu_recovers_from_running_out_of_memory(backend):
    with open_engine(backend) as engine:
        if engine.device.kind != "discrete":
            pytest.skip("filling this device would fill the host")
        data = np.arange(4 * MIB, dtype=np.int32)
        x, step = pt.asarray(data), pt.jit(lambda x: x.sum(0, dtype=pt.int32) + x)
        expected, held = step(x).numpy(), []
        for size in (min(1024 * MIB, engine.limits.buffer_bytes), 32 * MIB):
            with pytest.raises(pt.OutOfMemoryError):
                while len(held) < 2000:
                    held.append(engine.context.memory.allocate(size))
        with pytest.raises(pt.OutOfMemoryError):
            pt.zeros(256 * MIB, dtype=pt.uint8) + 1
        x.assign(data)
        assert np.array_equal(x.numpy(), data)
        for _ in range(3):
            with contextlib.suppress(pt.OutOfMemoryError):
                assert np.array_equal(step(x).numpy(), expected)
        for buffer in held:
            engine.context.memory.free(buffer)
        assert (pt.zeros(64 * MIB, dtype=pt.int32) + 1)[-1].item() == 1
        assert np.array_equal(step(x).numpy(), expected)


def failing(monkeypatch, owner, name, error, times=1):
    real, errors = getattr(owner, name), [error] * times

    def call(*arguments, **options):
        if errors:
            raise errors.pop()
        return real(*arguments, **options)

    monkeypatch.setattr(owner, name, call)
    return errors


@pytest.fixture
def webgpu():
    with open_engine("webgpu") as engine:
        yield engine


@pytest.fixture
def no_memory():
    import wgpu

    return wgpu.GPUValidationError("Validation Error\n\nCaused by:\n    Not enough memory left.")


def test_a_compilation_that_ran_out_of_memory_is_retried(webgpu, monkeypatch, no_memory):
    x = pt.asarray([1.0, 2])
    for work in (lambda: x * x, lambda: Shader(GELU["webgpu"])):
        device = webgpu.context.memory._device
        failing(monkeypatch, device, "create_compute_pipeline", no_memory, times=3)
        with pytest.raises(pt.OutOfMemoryError):
            work()
    assert (x * x).tolist() == [1, 4]


def test_a_texture_allocation_releases_the_pools_cache(webgpu, monkeypatch, no_memory):
    pt.asarray(np.ones(MIB, np.uint8))
    assert webgpu.memory().cached_bytes >= MIB
    failing(monkeypatch, webgpu.context.memory._device, "create_texture", no_memory, times=2)
    texture = Texture.from_array(np.ones((2, 2, 4), np.uint8))
    assert webgpu.memory().cached_bytes < MIB and texture.read().all()


def test_a_full_webgpu_device_is_read_in_small_chunks(webgpu, monkeypatch, no_memory):
    data = np.random.default_rng(0).integers(256, size=MIB + 3, dtype=np.uint8)
    x = pt.asarray(data)
    left = failing(monkeypatch, webgpu.context.memory._device, "create_buffer", no_memory)
    assert np.array_equal(x.numpy(), data) and not left


def test_a_write_that_cannot_be_staged_changes_nothing(webgpu, monkeypatch):
    buffer = pt.Buffer.from_array([1, 2])
    monkeypatch.setattr(webgpu.context.memory, "_shares_memory", True)
    monkeypatch.setattr(_native, "can_stage", lambda device, nbytes: False)
    with pytest.raises(pt.OutOfMemoryError, match="stage 8 bytes"):
        buffer.write([3, 4])
    assert buffer.read().tolist() == [1, 2]


LOST = """
import logging, numpy as np, polytape as pt
from polytape_webgpu import Shader, Texture

logging.getLogger("wgpu").disabled = True
engine = pt.use("webgpu")
x, texture, step = pt.ones(4), Texture(4096, 4096), pt.jit(lambda x: x + 1)
step(x)
engine.synchronize()
engine.context.memory._device.destroy()
for call in (
    engine.synchronize,
    x.numpy,
    lambda: x.assign(np.ones(4, np.float32)),
    lambda: step(x).numpy(),
    lambda: x * x,
    lambda: pt.asarray(np.ones(9999)),
    lambda: Texture(2, 2),
    lambda: Shader("@compute @workgroup_size(1) fn main() {}"),
):
    try:
        call()
    except pt.DeviceError as error:
        print("device is lost, so open a new engine" in str(error) or error)
texture.free()
engine.close()
with pt.Engine("webgpu"):
    print(pt.asarray([1]).item() == 1)
"""


@pytest.mark.slow
def test_a_lost_webgpu_device_raises_and_can_be_closed(engines):
    engines("webgpu")
    done = python("-c", LOST)
    assert (done.stdout.split(), done.stderr, done.returncode) == (["True"] * 9, "", 0)


@pytest.fixture
def opencl():
    with open_engine("opencl") as engine:
        yield engine


def cl_error(name):
    import pyopencl as cl

    code = getattr(cl.status_code, name)
    return cl.RuntimeError(cl._cl._ErrorRecord(msg=name, code=code, routine="test"))


@pytest.mark.parametrize(
    "status", ["MEM_OBJECT_ALLOCATION_FAILURE", "OUT_OF_HOST_MEMORY", "OUT_OF_RESOURCES"]
)
def test_opencl_reports_a_lazy_allocation_failure_at_once(opencl, monkeypatch, status):
    failing(monkeypatch, sys.modules["pyopencl"], "enqueue_fill_buffer", cl_error(status), 3)
    with pytest.raises(pt.OutOfMemoryError, match=status):
        opencl.context.memory.allocate(256)
    window = Window(opencl.context.memory.allocate(256), 0, 256)  # The retry succeeds.
    opencl.context.memory.write(window, np.ones(4, np.uint8))
    assert opencl.context.memory.read(window, 4).all()


@pytest.mark.parametrize(
    ("status", "error", "words"),
    [(-4, pt.OutOfMemoryError, "out of memory"), (-5, pt.DeviceError, "may be lost")],
)
def test_a_refused_opencl_launch_reports_its_cause(opencl, monkeypatch, status, error, words):
    statuses, library = [status], sys.modules["polytape_opencl._launches"]._library()
    if library is None:
        pytest.skip("this platform launches through pyopencl")
    enqueue = library.clEnqueueNDRangeKernel
    monkeypatch.setattr(
        library, "clEnqueueNDRangeKernel", lambda *a: statuses.pop() if statuses else enqueue(*a)
    )
    x = pt.asarray([1, 2])
    with pytest.raises(error, match=words):
        x + x
    assert (x + x).tolist() == [2, 4]


@pytest.mark.slow
def test_pyopencls_own_cache_may_be_damaged(engines, tmp_path):
    engines("opencl")
    code = "import polytape as pt; pt.use('opencl'); print((pt.asarray([1]) + 1).item())"
    environment = {"XDG_CACHE_HOME": str(tmp_path), "PYOPENCL_NO_CACHE": "0"}
    assert python("-c", code, env=environment).stdout == "2\n"
    if not (databases := list(tmp_path.glob("pytools/*.sqlite"))):
        pytest.skip("this platform keeps the cache elsewhere")
    for path in databases:
        path.write_bytes(os.urandom(5000))
    done = python("-c", code, env=environment)
    assert done.stdout == "2\n", done.stderr


@pytest.fixture
def cuda():
    with open_engine("cuda") as engine:
        yield engine


def test_a_failed_cuda_graph_capture_falls_back_and_is_retried(cuda, monkeypatch):
    from cupy.cuda import runtime

    launches, graphs = sys.modules["polytape_cuda._launches"], []
    capture = launches.capture
    monkeypatch.setattr(launches, "capture", lambda *a: graphs.append(capture(*a)) or graphs[-1])
    left = failing(monkeypatch, launches, "capture", runtime.CUDARuntimeError(2))
    x = pt.zeros((64, 64))
    step = pt.jit(lambda: x.assign(x.mean(0) + x.mean(1, keepdims=True) - x + 1))
    for _ in range(6):
        step()
    assert (x.numpy() == 6).all() and not left and len(graphs) == 1


def test_cuda_recovers_when_a_staging_buffer_or_a_workspace_does_not_fit(cuda, monkeypatch):
    from cupy.cuda import runtime

    pinned, add = cuda.pinned(MIB, pt.uint8), pt.jit(lambda x: x + 1)
    pinned[:] = 1
    add(np.zeros(MIB, np.uint8))
    left = failing(monkeypatch, runtime, "malloc", runtime.CUDARuntimeError(2))
    assert (add(pinned).numpy() == 2).all() and not left

    pytest.importorskip("nvmath")
    failing(monkeypatch, runtime, "malloc", runtime.CUDARuntimeError(2))
    with pytest.raises(pt.OutOfMemoryError), cuda.context.memory._current:
        cuda.context.memory._library()
    x = np.ones((256, 256), np.float32)
    program = cuda.compile(pt.jit(pt.matmul).tape(x, x), candidate="cublaslt")
    assert (program(x, x).numpy() == 256).all()
