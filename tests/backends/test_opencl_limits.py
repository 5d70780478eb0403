"""OpenCL's limits for each kernel are checked when it is compiled, and not when it is launched."""

import sys

import pytest

import polytape as pt
from polytape._compiler.tuning.disk_cache import DiskCache
from polytape.plugin import Source
from tests.compiler.support import checked
from tests.support import LARGE_GPU, normal, open_engine


@pytest.fixture
def opencl(monkeypatch, tmp_path):
    monkeypatch.setenv("POLYTAPE_CACHE_DIR", str(tmp_path))
    with open_engine("opencl", limits=LARGE_GPU) as engine:
        if engine.limits.architecture:
            pytest.skip("NVIDIA's limits for each kernel are not asked for")
        yield engine


def report(monkeypatch, name, value):
    """Make the driver report this value for every kernel."""
    cl = sys.modules["pyopencl"]
    real, changed = cl.Kernel.get_work_group_info, getattr(cl.kernel_work_group_info, name)

    def get_work_group_info(kernel, asked, device):
        return value if asked == changed else real(kernel, asked, device)

    monkeypatch.setattr(cl.Kernel, "get_work_group_info", get_work_group_info)


def test_a_kernel_with_too_many_threads_gives_way_to_a_smaller_one(opencl, monkeypatch):
    report(monkeypatch, "WORK_GROUP_SIZE", 32)
    inputs = normal(1, 1, 8), normal(1, 64, 8), normal(1, 64, 8)
    program = checked(pt.nn.functional.scaled_dot_product_attention, *inputs)
    assert program.kernels[0].parts == ("attention: decoding-32",)


@pytest.mark.parametrize("threads", [1, 48])
def test_a_graph_is_planned_again_for_the_threads_that_its_kernels_get(
    opencl, monkeypatch, threads
):
    def layer(x, weight):
        functional = pt.nn.functional
        return functional.linear(functional.layer_norm(x, 200), weight), pt.tanh(x)

    report(monkeypatch, "WORK_GROUP_SIZE", threads)
    checked(layer, normal(2, 200), normal(20, 200), tolerance=1e-4)
    assert (pt.asarray([1, 2]) + 1).tolist() == [2, 3]


def test_a_kernel_with_too_much_workgroup_memory_is_refused(opencl, monkeypatch):
    report(monkeypatch, "LOCAL_MEM_SIZE", 1 << 40)
    with pytest.raises(pt.CompileError, match=f"needs {1 << 40} bytes of workgroup memory"):
        pt.asarray([1.0]) + 1


def test_a_kernel_that_cannot_be_created_is_refused(opencl):
    source = Source("missing", "__kernel void other() {}", 1, 0, 0)
    with pytest.raises(pt.CompileError, match="INVALID_KERNEL_NAME"):
        opencl.context.memory.compile([source], DiskCache())


def test_nvidias_answer_of_256_threads_is_not_believed(opencl, monkeypatch):
    report(monkeypatch, "WORK_GROUP_SIZE", 256)
    sources = [Source("wide", "__kernel void wide() {}", 1024, 0, 0)]
    with pytest.raises(pt.CompileError, match=r"needs 1024 threads .* allows it 256"):
        opencl.context.memory.compile(sources, DiskCache())
    monkeypatch.setattr("polytape_opencl._spec.is_nvidia", lambda device: True)
    assert len(opencl.context.memory.compile(sources, DiskCache())) == 1


def test_a_launch_that_is_too_large_does_not_read_as_a_lost_device(opencl, monkeypatch):
    launches = sys.modules["polytape_opencl._launches"]
    statuses, library = [-54], launches._library()
    if library is None:
        pytest.skip("this platform launches through pyopencl")
    enqueue = library.clEnqueueNDRangeKernel
    monkeypatch.setattr(
        library, "clEnqueueNDRangeKernel", lambda *a: statuses.pop() if statuses else enqueue(*a)
    )
    x = pt.asarray([1, 2])
    with pytest.raises(pt.CompileError, match=r"INVALID_WORK_GROUP_SIZE.*still works"):
        x + x
    opencl.context.memory.flush()
    assert (x + x).tolist() == [2, 4]
