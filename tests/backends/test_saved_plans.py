"""Real workloads get kernels that suit GPUs which are known only from a saved spec."""

import functools
import re
from dataclasses import replace

import numpy as np
import pytest

import polytape as pt
from polytape._compiler.tuning.disk_cache import DiskCache
from polytape.nn import functional as F
from polytape.plugin import Source, plan
from tests.backends.properties import PUBLISHED, cuda_spec
from tests.backends.workloads import WORKLOADS, decoder_layer, tape_of
from tests.compiler.support import checked
from tests.support import normal, open_engine, require, saved_spec, slow_if

SPECS = [*PUBLISHED, "webgpu-default", "chromium-swiftshader"]
MOBILE, TURING = "published-raspberry-pi-vulkan", "published-nvidia-turing-cuda"
TEMPLATES = {
    "mlp": {"tiled", "rows", "columns", "map", "error"},
    "cnn": {"tiled", "rows", "columns", "blocked", "map", "error"},
    "transformer": {"tiled", "flash", "rows", "columns", "blocked", "map", "error"},
    "decoding": {"matvec", "decoding"},
    "sort": {"merge", "map"},
    "scan": {"scan"},
    "fft": {"stockham"},
    "gemm": {"tiled"},
}
# A declaration of workgroup memory in each language, and the bytes of each type in those.
LOCAL = {
    "webgpu": r"var<workgroup> \w+: array<(.+), (\d+)>;",
    "opencl": r"__local (\w+) \w+\[(\d+)\] __attribute__",
    "cuda": r"__shared__ __align__\(\d+\) (\S+) \w+\[(\d+)\];",
}
BYTES = {
    **dict.fromkeys(["bool", "uchar"], 1),
    **dict.fromkeys(["f32", "i32", "u32", "float", "int", "uint", "unsigned"], 4),
    **dict.fromkeys(["vec4<f32>", "float4", "Vec4<float>"], 16),
}


@functools.cache
def plan_of(workload, name):
    return plan(tape_of(workload), saved_spec(name), strict=True)


def candidates(found):
    return {part.partition(": ")[2] for d in found.dispatches for part in d.summary.parts}


def check_limits(found, spec):
    """Check the printed kernels, without relying on the planner's own accounts."""
    for dispatch in found.dispatches:
        source = dispatch.code
        arrays = re.findall(LOCAL[spec.backend], source.text)
        assert sum(BYTES[type] * int(length) for type, length in arrays) <= spec.local_bytes
        assert bool(arrays) == bool(re.search("var<workgroup>|__local |__shared__", source.text))
        assert source.local_bytes <= spec.local_bytes
        assert source.threads <= spec.threads and max(dispatch.grid) <= spec.grid
        assert source.slots <= spec.bindings and source.scalars <= spec.scalars
        assert all((region.size or 0) <= spec.binding_bytes for region in dispatch.regions)
        masks = re.findall(r"subgroupShuffleXor\(.*, u32\(\D*(\d+)", source.text)
        assert all(int(mask) < min(spec.subgroup, source.threads) for mask in masks)
        assert "int64" in spec.dtypes or not re.search(r"\b[iu]64\b", source.text)


@pytest.mark.parametrize("workload", WORKLOADS)
@pytest.mark.parametrize("name", SPECS)
def test_a_workload_gets_its_templates_within_the_limits(name, workload):
    found = plan_of(workload, name)
    check_limits(found, saved_spec(name))
    templates = {candidate.partition("-")[0] for candidate in candidates(found)}
    assert templates | {"map"} == TEMPLATES[workload.partition("-")[0]] | {"map"}


@pytest.mark.parametrize("name", SPECS)
def test_register_tiles_are_as_large_as_a_threads_registers_allow(name):
    def accumulators(workload):
        blocks = re.findall(r"tiled-\w+-(\d+)x(\d+)", str(candidates(plan_of(workload, name))))
        return max(int(rows) * int(columns) for rows, columns in blocks)

    most = {64: 16, 128: 64, 255: 128}[saved_spec(name).costs.thread_registers]
    assert accumulators("transformer") <= most
    assert min(most, 64) <= accumulators("gemm") <= most
    flash = re.findall(r"flash-tiled-\w+-(\d+)", str(candidates(plan_of("transformer", name))))
    assert max(map(int, flash)) == (1 if saved_spec(name).local_bytes <= 16 << 10 else 4)


@pytest.mark.parametrize("threads", [64, 128])
@pytest.mark.parametrize("workload", ["transformer", "decoding-128", "gemm"])
def test_few_threads_and_little_memory_keep_the_fast_templates(workload, threads):
    spec = replace(saved_spec(MOBILE), threads=threads)
    found = plan(tape_of(workload), spec, strict=True)
    check_limits(found, spec)
    templates = {candidate.partition("-")[0] for candidate in candidates(found)}
    assert templates | {"map"} == TEMPLATES[workload.partition("-")[0]] | {"map"}


@pytest.mark.parametrize("threads", [1, 6])
@pytest.mark.parametrize("workload", WORKLOADS)
def test_every_template_has_a_kernel_for_very_few_threads(workload, threads):
    spec = replace(saved_spec("published-amd-rdna2-opencl"), threads=threads)
    check_limits(plan(tape_of(workload), spec, strict=True), spec)


@pytest.mark.parametrize("capability", [(6, 1), (7, 0), (7, 5)])
def test_an_older_nvidia_gpu_is_offered_no_newer_instruction(capability):
    def attend(q):
        return F.scaled_dot_product_attention(q @ q, q, q)

    tapes = [pt.jit(attend).tape(np.ones((2, 64, 64), x)) for x in (np.float16, pt.bfloat16)]
    for tape in (*tapes, tape_of("decoding-128")):
        found = plan(tape, cuda_spec(*capability), strict=True)
        assert not re.search("tensor|mma", str(found.candidates))
        for dispatch in found.dispatches:
            assert not re.search(r"nanosleep|mma\.|griddepcontrol|cp\.async", dispatch.code.text)


@pytest.mark.parametrize(
    "workload", [slow_if(x in ("mlp", "cnn", "transformer"), x) for x in (*WORKLOADS, "bfloat16")]
)
def test_turings_kernels_compile(workload):
    try:
        from polytape_cuda import _nvrtc

        _nvrtc.version()
    except (ImportError, RuntimeError) as error:
        require("nvrtc", f"NVRTC is missing: {error}")
    if workload == "bfloat16":
        function = pt.jit(lambda q: F.scaled_dot_product_attention(q @ q, q, q).astype(pt.float16))
        found = plan(function.tape(np.ones((64, 64), pt.bfloat16)), saved_spec(TURING), strict=True)
    else:
        found = plan_of(workload, TURING)
    sources = list({d.code: None for d in found.dispatches if isinstance(d.code, Source)})
    cubins = _nvrtc.compile_all(sources, "sm_75", DiskCache())
    assert cubins and all(cubin.startswith(b"\x7fELF") for cubin in cubins)


def small_cases(a, b, q, x, weight, cache, mask):
    product = pt.tanh(a @ b / 8)
    return (
        F.softmax(product, 1),
        product.sum(0),
        F.scaled_dot_product_attention(q, q, q, is_causal=True),
        decoder_layer(x, weight, cache, cache, mask),
        pt.cumulative_sum(pt.sort(a.reshape(-1)[:300])),
        pt.abs(pt.fft.fft(x[:, :32].astype(pt.complex64))),
    )


@pytest.mark.slow
@pytest.mark.parametrize("name", PUBLISHED)
def test_small_cases_are_right_under_a_specs_limits_and_costs(name, engines):
    spec = saved_spec(name)
    backend = "opencl" if spec.backend == "opencl" else "webgpu"
    real = engines(backend).limits
    bounded = ("threads", "local_bytes", "bindings", "subgroup", "chain")
    limits = {field: min(getattr(spec, field), getattr(real, field)) for field in bounded}
    limits |= {"cpu": False, "cores": spec.cores, "costs": spec.costs}
    inputs = normal(130, 72), normal(72, 132), normal(2, 70, 16), normal(1, 256)
    decoding = normal(256, 256) / 16, normal(2, 300, 128), np.arange(300) < 170
    with open_engine(backend, limits=limits | {"dtypes": spec.dtypes & real.dtypes}):
        checked(small_cases, *inputs, *decoding, tolerance=1e-4)
