"""The same kernels in each backend's language."""

import importlib

import numpy as np

GELU = {
    "webgpu": """
const SCALE: f32 = 0.7978845608028654; // sqrt(2 / pi)
@group(0) @binding(0) var<storage, read_write> inp: array<f32>;
@group(0) @binding(1) var<storage, read_write> out: array<f32>;

@compute @workgroup_size(64)
fn main(@builtin(global_invocation_id) id: vec3<u32>) {
    if (id.x < arrayLength(&inp)) {
        let x = inp[id.x];
        out[id.x] = 0.5 * x * (1.0 + tanh(SCALE * (x + 0.044715 * x * x * x)));
    }
}""",
    "cuda": """
__global__ void gelu(const float* __restrict__ inp, float* out) {
    int i = blockIdx.x * blockDim.x + threadIdx.x;
    if (i < 100) {
        float x = inp[i];
        out[i] = 0.5f * x * (1 + tanhf(0.7978845608f * (x + 0.044715f * x * x * x)));
    }
}""",
    "opencl": """
kernel void gelu(global const float* restrict inp, global float* out) {
    int i = get_global_id(0);
    if (i < 100) {
        float x = inp[i];
        out[i] = 0.5f * x * (1 + tanh(0.7978845608f * (x + 0.044715f * x * x * x)));
    }
}""",
}

# y += gain * x, for n elements.
AXPY = {
    "webgpu": """
@group(0) @binding(0) var<storage> x: array<f32>;
@group(0) @binding(1) var<storage, read_write> y: array<f32>;
@group(0) @binding(2) var<uniform> gain: f32;
@group(0) @binding(3) var<uniform> n: u32;
@compute @workgroup_size(64) fn main(@builtin(global_invocation_id) id: vec3u) {
    if id.x < n { y[id.x] += gain * x[id.x]; }
}""",
    "cuda": """
extern "C" __global__ void axpy(const float x[], float *y, float gain, unsigned int n) {
    unsigned i = blockIdx.x * blockDim.x + threadIdx.x;
    if (i < n) y[i] += gain * x[i];
}""",
    "opencl": """
__kernel void axpy(__global const float *x, __global float *y, float gain, unsigned int n) {
    uint i = get_global_id(0);
    if (i < n) y[i] += gain * x[i];
}""",
}

# Counts the elements of x in each half of the range, and doubles x in place.
COUNT = {
    "webgpu": """
@group(0) @binding(0) var<storage, read_write> counts: array<atomic<i32>>;
@group(0) @binding(1) var<storage, read_write> x: array<f32>;
@compute @workgroup_size(1) fn main(@builtin(workgroup_id) id: vec3u) {
    atomicAdd(&counts[i32(x[id.x] > 0)], 1);
    x[id.x] *= 2;
}""",
    "cuda": """
__global__ void count(int* counts, float* x) {
    atomicAdd(&counts[x[blockIdx.x] > 0], 1);
    x[blockIdx.x] *= 2;
}""",
    "opencl": """
kernel void count(global int* counts, global float* x) {
    atomic_add(&counts[x[get_group_id(0)] > 0], 1);
    x[get_group_id(0)] *= 2;
}""",
}

TINT = """
struct Params { tint: vec3f, size: vec2u }
@group(0) @binding(0) var image: texture_2d<f32>;
@group(0) @binding(1) var result: texture_storage_2d<rgba8unorm, write>;
@group(0) @binding(2) var<uniform> params: Params;
@compute @workgroup_size(8, 8) fn main(@builtin(global_invocation_id) id: vec3u) {
    if all(id.xy < params.size) {
        textureStore(result, id.xy, textureLoad(image, id.xy, 0) * vec4f(params.tint, 1));
    }
}"""


def shader(engine, sources, *arguments, **options):
    backend = engine.device.backend
    return importlib.import_module(f"polytape_{backend}").Shader(
        sources[backend], *arguments, **options
    )


def gelu(x):
    return 0.5 * x * (1 + np.tanh(np.sqrt(2 / np.pi) * (x + 0.044715 * x**3)))
