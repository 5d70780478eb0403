"""Sharing memory with PyTorch, CuPy and JAX on an NVIDIA GPU.

The tests queue slow work first, so that a missing synchronization gives a wrong result.
"""

import contextlib
import gc
import os
from types import SimpleNamespace

import numpy as np
import pytest

import polytape as pt
from polytape_cuda import Shader
from polytape_media import Frame, SharedFrame
from tests.support import open_engine, python

SIZE = 1 << 16
SLOW_FILL = """
__global__ void fill(float* x, float value) {
    for (long long start = clock64(); clock64() - start < 100000000;) {}
    x[blockIdx.x * blockDim.x + threadIdx.x] = value;
}"""


@pytest.fixture
def cuda():
    with open_engine("cuda") as engine:
        yield engine


@pytest.fixture
def torch(cuda):
    torch = pytest.importorskip("torch")
    if not torch.cuda.is_available():
        pytest.skip("this PyTorch has no CUDA")
    torch.ones(SIZE, device="cuda").fill_(1).clone().min().item()  # Loading a kernel synchronizes.
    return torch


@pytest.fixture(params=["default", "own"])
def on_stream(request, torch):
    own = request.param == "own"
    with torch.cuda.stream(torch.cuda.Stream()) if own else contextlib.nullcontext():
        yield


def fill_slowly(x, value):
    Shader(SLOW_FILL, threads=1024).bind(x, value).dispatch(SIZE // 1024)
    return x


def address(x):
    return x.__cuda_array_interface__["data"][0]


def test_pytorch_sees_our_pointer_and_waits_for_our_work(torch, on_stream):
    x = fill_slowly(pt.zeros(SIZE), 3)
    theirs = torch.from_dlpack(x)
    assert theirs.min().item() == 3 and theirs.data_ptr() == address(x)
    assert torch.as_tensor(x, device="cuda").data_ptr() == address(x)


@pytest.mark.parametrize(
    "how", [pt.from_dlpack, pt.asarray, lambda x: pt.from_dlpack(x.flip(0)[::1])]
)
def test_we_wait_for_pytorchs_work(torch, on_stream, how):
    pt.min(pt.zeros(SIZE)).item()
    theirs = torch.zeros(SIZE, device="cuda")
    theirs.flip(0)
    torch.cuda._sleep(10**8)
    x = how(theirs.fill_(3))
    assert pt.min(x).item() == 3 and (address(x) == theirs.data_ptr()) == (how is pt.from_dlpack)


def test_the_default_stream_stays_in_order_after_the_hand_off(torch):
    x = pt.zeros(SIZE)
    theirs = torch.from_dlpack(x)
    for value in (1, 2, 3):
        fill_slowly(x, value)
        assert theirs.min().item() == value
        torch.cuda._sleep(10**8)
        theirs.fill_(-value)
        assert pt.max(x).item() == -value


def test_exported_memory_is_not_reused_while_their_work_is_queued(torch, on_stream):
    theirs = torch.from_dlpack(pt.full(SIZE, 3.0))
    torch.cuda._sleep(2 * 10**8)
    copy = theirs.clone()
    del theirs
    other_allocations = [pt.full(SIZE, 5.0) for _ in range(4)]
    assert copy.min().item() == copy.max().item() == 3 and other_allocations


def test_imported_memory_is_held_only_while_our_work_is_queued(cuda, torch, on_stream):
    before, slow = torch.cuda.memory_allocated(), pt.zeros(SIZE) + 1
    x = pt.from_dlpack(torch.full((SIZE,), 3.0, device="cuda"))
    fill_slowly(slow, 1)
    y = x + 1
    del x
    other_allocations = [torch.full((SIZE,), 5.0, device="cuda") for _ in range(4)]
    assert set(y.tolist()) == {4}
    del other_allocations
    cuda.synchronize()
    assert torch.cuda.memory_allocated() == before


def test_an_export_outlives_its_engine_and_is_freed_after_it(cuda, torch):
    with open_engine("cuda"):
        theirs = torch.from_dlpack(pt.full(1 << 20, 3.0))
    held = theirs.data_ptr()
    assert theirs.min().item() == 3 and cuda.context.borrows.exchange.holds(held)
    del theirs
    gc.collect()
    assert not cuda.context.borrows.exchange.holds(held)


def test_imports_of_strided_views_slices_and_other_dtypes(torch):
    whole = torch.arange(24.0, device="cuda")
    for view in (whole.view(4, 6).T, whole[1:], whole[::3], whole[2].expand(5), whole[:0]):
        assert pt.from_dlpack(view).tolist() == view.tolist()
    with pytest.raises(BufferError, match="multiple of 256"):
        pt.from_dlpack(whole[1:], copy=False)
    part = pt.from_dlpack(whole[:3], copy=False)
    part += 10
    assert whole[:5].tolist() == [10, 11, 12, 3, 4]
    for dtype in (torch.bfloat16, torch.bool, torch.complex64, torch.int8):
        assert torch.equal(torch.from_dlpack(pt.from_dlpack(whole.to(dtype))), whole.to(dtype))
    assert pt.from_dlpack(torch.ones(2).pin_memory()).tolist() == [1, 1]
    for other in ("reference", "webgpu"):
        with open_engine(other):
            assert pt.from_dlpack(whole).tolist() == whole.tolist()


def test_a_jit_step_sees_changes_to_imported_weights(cuda, torch):
    weight = torch.ones(64, 64, device="cuda")
    ours = pt.from_dlpack(weight)
    step = pt.jit(lambda x: x @ ours.sum(axis=0) + (x @ ours).sum(axis=1))
    for i in range(30):
        weight.fill_(i)
        result = torch.from_dlpack(step(pt.from_dlpack(torch.ones(4, 64, device="cuda"))))
        assert result.tolist() == [2 * 64 * 64 * i] * 4
    assert cuda.memory().allocations < 20


def test_cupy_shares_by_both_protocols(cuda):
    import cupy

    with cupy.cuda.Stream(non_blocking=True):
        for take in (cupy.from_dlpack, cupy.asarray):
            cupy.zeros(SIZE, "f").min()
            theirs = take(x := fill_slowly(pt.zeros(SIZE), 3))
            assert theirs.min().item() == 3 and theirs.data.ptr == address(x)
        fill, theirs = cupy.RawKernel(f'extern "C" {SLOW_FILL}', "fill"), cupy.zeros(SIZE, "f")
        assert pt.asarray(cupy.arange(3), device=pt.Engine("cpu")).tolist() == [0, 1, 2]
        for value in (1, 2):
            fill((SIZE // 1024,), (1024,), (theirs, np.float32(value)))
            plain = SimpleNamespace(__cuda_array_interface__=theirs.__cuda_array_interface__)
            x = pt.from_dlpack(theirs if value == 1 else plain)
            assert pt.min(x).item() == value and address(x) == theirs.data.ptr
        assert pt.from_dlpack(cupy.arange(6).reshape(2, 3)[:, ::-1]).tolist() == [
            [2, 1, 0],
            [5, 4, 3],
        ]


def test_jax_shares_and_its_arrays_are_never_written(cuda):
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    jnp = pytest.importorskip("jax.numpy")
    jnp.zeros(SIZE).min().item()
    theirs = jnp.from_dlpack(x := fill_slowly(pt.zeros(SIZE), 3))
    assert theirs.min().item() == 3 and theirs.unsafe_buffer_pointer() == address(x)
    theirs = jnp.arange(8.0)
    x = pt.from_dlpack(theirs, copy=False)
    assert x.impl.block.buffer == theirs.unsafe_buffer_pointer()
    for other in (theirs, theirs.astype(jnp.bfloat16)):
        assert pt.asarray(other, device=pt.Engine("cpu")).tolist() == pt.asarray(other).tolist()
    x += 1
    assert x.tolist() == list(range(1, 9)) and theirs.tolist() == list(range(8))


def test_pytorch_in_a_second_process_reads_a_shared_frame(torch):
    image = torch.tensor([10, 20, 30, 40], dtype=torch.uint8, device="cuda").repeat(1080, 1920, 1)
    code = """import sys, torch; from polytape_media import SharedFrame
surface = SharedFrame.open(sys.argv[1]); seen = torch.from_dlpack(surface.tensor)
print(seen.is_cuda, seen.reshape(-1, 4).unique(dim=0).tolist())"""
    with SharedFrame.create(1920, 1080) as surface:
        surface.fill(Frame.from_array(image))
        done = python("-c", code, surface.handle)
    assert (done.stdout, done.stderr) == ("True [[30, 20, 10, 40]]\n", "")
