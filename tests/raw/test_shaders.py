import asyncio

import numpy as np
import pytest

import polytape as pt
import polytape_webgpu
from tests.raw.sources import AXPY, GELU, gelu, shader
from tests.support import close, normal, open_engine

X = np.linspace(-5, 5, 100, dtype=np.float32)


def test_a_shader_computes_gelu(device):
    x, y = pt.asarray(X), pt.zeros(100)
    kernel = shader(device, GELU)
    kernel.bind(inp=x, out=y)
    kernel.dispatch(2, 1, 1)
    close(y, gelu(X))
    assert kernel.names == ("inp", "out")


def test_buffers_tensors_and_values_bind_by_slot_and_in_order(device):
    y, kernel = pt.Buffer(100), shader(device, AXPY, threads=64)
    kernel.bind(X, y, n=100).bind_slot(2, 0.5).dispatch(2)
    kernel.bind_slot(0, pt.asarray(X) + 1).bind(gain=2, n=np.int64(10)).dispatch(2)
    close(y.read(), 0.5 * X + 2 * (X + 1) * (np.arange(100) < 10))


def test_a_dispatch_is_ordered_with_tensor_ops_and_leaves_copies_unchanged(device):
    x, y = pt.asarray(X), pt.ones(100)
    kernel, earlier = shader(device, AXPY).bind(x, y, 1.0, 100), [y.detach()]
    for _ in range(3):
        kernel.dispatch(2)
        earlier.append(y.detach())
        x *= 2
    close(pt.stack(earlier), 1 + np.outer([0, 1, 3, 7], X))


def test_one_tensor_can_be_read_and_written(device):
    x = pt.asarray(X)
    shader(device, AXPY).bind(x, x, 1.0, 100).dispatch(2)
    close(x, 2 * X)


def test_a_program_sees_state_that_a_shader_wrote(backend):
    with open_engine(backend, limits={"bindings": 8}) as engine:
        state = [pt.asarray(normal(1000, seed=i)) for i in range(12)]
        hoisted = pt.jit(lambda x: x * state[5].sum())
        step = pt.jit(lambda: [x.assign(x * 2) for x in state[:5] + state[6:]] and None)
        step(), hoisted(1.0)  # The state now shares one buffer.
        shader(engine, AXPY).bind(state[3], state[5], 1.0, 1000).dispatch(16)
        close(hoisted(1.0), (normal(1000, seed=5) + 2 * normal(1000, seed=3)).sum(), 1e-4)
        shader(engine, AXPY).bind(state[3], state[4], 1.0, 1000).dispatch(16)
        step()
        close(state[4], 4 * (normal(1000, seed=3) + normal(1000, seed=4)))


def test_dispatches_can_be_awaited(device):
    async def main():
        y = pt.Buffer(100)
        kernel = shader(device, AXPY).bind(X, y, 1.0, 100)
        await asyncio.gather(*(kernel.dispatch_async(2) for _ in range(3)))
        return await y.read_async()

    close(asyncio.run(main()), 3 * X)


GRID = {
    "webgpu": """
override BASE: i32;
@group(0) @binding(0) var<storage, read_write> out: array<i32>;
@compute @workgroup_size(1) fn other() { out[0] = BASE; }
@compute @workgroup_size(2, 3) fn fill(@builtin(global_invocation_id) id: vec3u) {
    let i = (id.z * 6 + id.y) * 8 + id.x;
    out[i] = BASE + i32(i);
}""",
    "cuda": """
__global__ void other(int* out) { out[0] = BASE; }
__global__ void __launch_bounds__(6) fill(int* out) {
    int i = (blockIdx.z * 6 + blockIdx.y * 3 + threadIdx.y) * 8 + blockIdx.x * 2 + threadIdx.x;
    out[i] = BASE + i;
}""",
    "opencl": """
kernel void other(global int* out) { out[0] = BASE; }
kernel void fill(global int* out) {
    int i = (get_global_id(2) * 6 + get_global_id(1)) * 8 + get_global_id(0);
    out[i] = BASE + i;
}""",
}


def test_a_shader_takes_a_3d_grid_an_entry_point_and_constants(device):
    out = pt.zeros(240, dtype=pt.int32)
    kernel = shader(device, GRID, "fill", threads=(2, 3), constants={"BASE": -7}).bind(out)
    kernel.dispatch(4, 0, 5)
    assert not pt.any(out) and kernel.threads == (2, 3, 1)
    kernel.dispatch(4, 2, 5)
    assert out.tolist() == list(range(-7, 233))
    with pytest.raises(pt.ArgumentError, match="entry= one of"):
        shader(device, GRID, constants={"BASE": 0})


LOCAL = {
    "cuda": """
#include <cuda_fp16.h>
typedef float2 Shift;
struct Pair { int a; float b; };
__global__ void turn(__half* x, Shift shift, Pair pair) {
    extern __shared__ float tile[];
    tile[threadIdx.x] = __half2float(x[threadIdx.x]);
    __syncthreads();
    x[threadIdx.x] = __float2half(tile[7 - threadIdx.x] + shift.y + pair.a * pair.b);
}""",
    "opencl": """
typedef float2 Shift;
typedef struct { int a; float b; } Pair;
kernel void turn(global half* x, Shift shift, Pair pair, local float* tile) {
    int i = get_local_id(0);
    tile[i] = vload_half(i, x);
    barrier(CLK_LOCAL_MEM_FENCE);
    vstore_half(tile[7 - i] + shift.y + pair.a * pair.b, i, x);
}""",
}


@pytest.mark.parametrize("backend", LOCAL)
def test_c_takes_vectors_structs_and_workgroup_memory(device):
    x, pair = pt.arange(8, dtype=pt.float16), np.array((4, 0.5), "i4,f4")
    kernel = shader(device, LOCAL, threads=8).bind(x, shift=(0, 10), pair=pair, tile=32)
    kernel.dispatch()
    assert x.tolist() == list(range(19, 11, -1))
    with pytest.raises(pt.DTypeError, match="layout is not known"):
        kernel.bind(pair=3)
    with pytest.raises(pt.ArgumentError, match=r"bytes of (shared|workgroup) memory"):
        kernel.bind(tile=2**31).dispatch()
    with pytest.raises(pt.ArgumentError, match="beyond this kernel's limits"):
        shader(device, LOCAL, threads=2**20)


def test_a_compile_error_shows_the_users_line(device):
    source = GELU[device.device.backend].replace("0.044715", "oops + 0.044715")
    (number,) = (i for i, line in enumerate(source.split("\n"), 1) if "oops" in line)
    with pytest.raises(pt.CompileError, match=rf"at line {number}: out\[.*oops \+ 0.044715"):
        shader(device, {device.device.backend: source})


def freed(resource):
    resource.free()
    return resource


def free_once_bound(kernel):
    kernel.bind(y=(buffer := pt.Buffer(100))).dispatch()
    buffer.free()
    kernel.dispatch()


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda k: k.dispatch(), "nothing is bound to 'y'"),
        (lambda k: k.bind(z=1), "no 'z'; it has x"),
        (lambda k: k.bind_slot(9, 1), "no slot 9"),
        (lambda k: k.bind(*range(5)), "got 5 values"),
        (lambda k: k.bind(y=pt.zeros(100)).dispatch(2**31), "beyond the device's limit"),
        (lambda k: k.bind(y=pt.zeros(100)).dispatch(-1), "from 0 on"),
        (lambda k: k.bind(y=pt.zeros(100)).dispatch(100 / 64), "integers"),
        (lambda k: k.bind(y=freed(pt.Buffer(100))), "has been freed"),
        (free_once_bound, "buffer of 'y' has been freed"),
        (lambda k: freed(k).dispatch(), "shader has been freed"),
        (lambda k: k.bind(y=pt.zeros(0)), "at least . bytes"),
        (lambda k: k.bind(x=np.zeros(100)), "declared with float32, and got float64"),
        (lambda k: k.bind(y=X), "may be written"),
        (lambda k: k.bind(y=pt.zeros(9, device=pt.Engine("cpu"))), "another engine"),
        (lambda k: k.bind(n=-1), "cannot hold"),
        (lambda k: k.bind(gain=1e40), "cannot hold"),
        (lambda k: pt.Buffer(1, pt.float16).write([1e6]), "cannot hold"),
        (lambda k: k.bind(n=1.5), "takes uint32"),
        (lambda k: k.bind(y=pt.asarray(X, requires_grad=True) * 2).dispatch(), "gradient"),
        (lambda k: pt.jit(k.dispatch)(), "as_op"),
    ],
)
def test_invalid_calls_raise_python_errors_and_lose_no_work(device, call, message):
    kernel, queued = shader(device, AXPY).bind(x=X, gain=1.0, n=100), pt.asarray(X) + 1
    with pytest.raises(pt.PolytapeError, match=message):
        call(kernel)
    close(queued, X + 1)


def test_live_shaders_are_counted_and_one_call_frees_them_all(backend):
    with open_engine(backend) as engine:
        y, start = pt.zeros(100), engine.memory()
        kept = [shader(engine, AXPY).bind(X, y, 1.0, 100) for _ in range(3)]
        shader(engine, GELU)
        assert engine.memory().live_shaders == 3
        kept[0].dispatch(2)
        assert engine.free_shaders() == 3 and all(kernel.freed for kernel in kept)
        end = engine.memory()
        assert (end.live_shaders, end.live_buffers) == (0, start.live_buffers)
        assert (end.device_bytes is None) == (backend != "cuda")
        close(y, X)


def test_a_shader_needs_an_engine_of_its_backend(reference):
    with pytest.raises(pt.DeviceError, match=r'Engine\("webgpu"\)'):
        polytape_webgpu.Shader(GELU["webgpu"])
