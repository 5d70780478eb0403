"""Every kind of generated kernel compiles with NVRTC, which needs no GPU."""

import re
from dataclasses import replace

import numpy as np
import pytest

import polytape as pt
from polytape._compiler.target import Options, Target
from polytape._compiler.tuning.disk_cache import DiskCache
from polytape._plugins.compiling import _plan
from polytape.nn import functional as F
from polytape.plugin import Source
from polytape.raw import Code
from polytape_conformance._cases.samples import dtypes_of, samples_of
from polytape_cuda._dialect import LIMIT_REGISTERS, DependentLaunchDialect
from polytape_cuda._signatures import is_writable, kernels
from tests.raw.sources import AXPY, GELU
from tests.support import batch, require, saved_spec, trainer


@pytest.fixture(scope="module")
def nvrtc():
    try:
        from polytape_cuda import _nvrtc as nvrtc

        nvrtc.version()
    except (ImportError, RuntimeError) as error:
        require("nvrtc", f"NVRTC is missing: {error}")
    return nvrtc


def all_dispatches(plan):
    regions = (region for step in plan.host_steps for region in step.regions)
    return [*plan.dispatches, *(x for region in regions for x in all_dispatches(region))]


@pytest.fixture(scope="module")
def build(nvrtc):
    spec = saved_spec("h100-cuda")

    target = Target(spec, DependentLaunchDialect, lambda body: [])

    def build(tape, **options):
        commands = tuple(x for x in tape.graph.commands if x.op.name != "size_guard")
        graph, options = replace(tape.graph, commands=commands), Options(strict=True, **options)
        examples = {x.name: x.example for x in graph.variables}
        plan = _plan(graph, len(tape.state), target, options, examples)
        sources = list({dispatch.code: None for dispatch in all_dispatches(plan)})
        cubins = nvrtc.compile_all(sources, spec.architecture, DiskCache()) if sources else []
        assert all(cubin.startswith(b"\x7fELF") for cubin in cubins)
        return plan

    return build


ON_DEVICES = [op for op in pt.op.registered() if op.lowering is not None or not op.effects]


@pytest.mark.parametrize("op", ON_DEVICES, ids=lambda op: op.name)
def test_each_op_compiles(build, op):
    """Compile every sample of the first dtype, and the first sample of each other dtype."""
    first, *others = filter(None, (samples_of(op, dtype) for dtype in dtypes_of(op)))
    samples = [*first, *(samples[0] for samples in others)]

    def function(operands):
        return [op.apply(*row, **s.attrs) for s, row in zip(samples, operands, strict=True)]

    assert all_dispatches(build(pt.jit(function).tape([s.operands for s in samples])))


def test_every_matmul_candidate_compiles(build):
    a, b = np.ones((130, 600), np.float32), np.ones((600, 132), np.float32)
    tape = pt.jit(lambda a, b: pt.tanh(a @ b)).tape(a, b)
    offered = build(tape).candidates
    assert {name.split("-")[0] for name in offered} == {"tiled", "matvec", "naive"}
    assert any("split" in name for name in offered)
    for name in offered:
        assert build(tape, candidate=name).dispatches[0].summary.parts == (f"matmul: {name}",)


def test_a_training_step_and_an_eager_elementwise_op_compile(build):
    x, y = batch(128, 784, 10)
    assert build(pt.jit(trainer(784, 256, 10)[2]).tape(x, y)).dispatches
    assert build(pt.jit(pt.add).tape(x, x[0]), any_size=True).dispatches


def test_a_dynamic_plan_compiles_and_covers_small_and_large_sizes(build):
    weight = np.ones((256, 256), np.float16)

    def layer(x):
        heads = pt.permute_dims(F.linear(x, weight).reshape(*x.shape[:2], 4, 64), (0, 2, 1, 3))
        return F.layer_norm(F.scaled_dot_product_attention(heads, heads, heads), 64).sum(2)

    tape = pt.jit(layer, dynamic={"x": ["batch", "length"]}).tape(np.ones((3, 70, 256), np.float16))
    plan = build(tape)
    assert any(launch.code.tensor_maps for launch in plan.dispatches)
    for sizes in ((1, 1), (1, 512), (32, 5), (7, 77), (32, 512)):
        assert plan.versions(dict(zip(tape.dimensions, sizes, strict=True)), {}) is not None


def test_every_run_time_check_compiles(build):
    def function(i, x):
        half = pt.zeros(x.shape, dtype=pt.float16).assign(x)
        return half[i], i.sum(), i.prod(), pt.cumulative_sum(i), i @ i

    i, x = np.arange(300), np.ones(9, np.float32)
    for tape, any_size in (
        (pt.jit(function).tape(i, x), False),
        (pt.jit(pt.take).tape(x, i), True),
    ):
        assert "set_error_word" in str(build(tape, any_size=any_size))


@pytest.mark.parametrize(("values", "is_limited"), [(4, True), (96, False)])
def test_a_register_limit_is_dropped_where_it_would_spill(nvrtc, values, is_limited):
    loads = "".join(f"float v{i} = x[{i}];" for i in range(values))
    stores = "".join(f"x[{i}] = v{i};" for i in range(values))

    def cubin(qualifier):
        text = f"__global__ void\n{qualifier}\nk(volatile float* x) {{ {loads} {stores} }}"
        return nvrtc.compile_all([Source("k", text, 1, 0, 0)], "sm_90", DiskCache())[0]

    limited = cubin(f"#ifdef {LIMIT_REGISTERS}\n__maxnreg__(32)\n#endif")
    assert (limited != cubin("")) == is_limited


@pytest.mark.parametrize(("heads", "is_late"), [(8, True), (200, False)])
def test_a_small_launch_of_decode_attention_triggers_the_next_after_its_wait(build, heads, is_late):
    q, kv = (np.ones((1, heads, length, 64), np.float16) for length in (1, 256))
    text = build(pt.jit(F.scaled_dot_product_attention).tape(q, kv, kv)).dispatches[0].code.text
    dialect = DependentLaunchDialect
    assert text.count(dialect.TRIGGER) == 1
    assert (text.index(dialect.TRIGGER) > text.index(dialect.WAIT)) == is_late


def test_a_gemv_streams_its_weights_and_unpacks_them_after_its_wait(build):
    x, w = np.ones((1, 2048), pt.bfloat16), np.ones((512, 2048), pt.bfloat16)
    (dispatch,) = build(pt.jit(F.linear).tape(x, w)).dispatches
    early = dispatch.code.text.partition("thread_id")[2].split(DependentLaunchDialect.WAIT)[0]
    assert "ld.global.cs" in early and "float" not in early


def test_a_compile_error_carries_the_log(nvrtc):
    with pytest.raises(pt.CompileError, match="undefined_thing"):
        nvrtc.compile_all(
            [Source("k", "__global__ void k() { undefined_thing(); }", 1, 0, 0)],
            "sm_90",
            DiskCache(),
        )


def test_the_attention_kernels_compile(build):
    def gradient(q, k, mask):
        attend = lambda q: F.scaled_dot_product_attention(q, k, k, mask, is_causal=True)  # noqa: E731
        return pt.grad(lambda q: attend(q).astype(pt.float32).sum())(q)

    tape = pt.jit(gradient).tape(*[np.ones((2, 70, 72), pt.bfloat16)] * 2, np.ones((70, 70), bool))
    kernels = build(tape, candidate="flash-tensor-64x64").dispatches
    assert sum("wgmma.mma_async" in kernel.code.text for kernel in kernels) == 3


@pytest.mark.parametrize("name", ["pingpong-64x32", "pipelined-64x64x64-1x1", "skinny-16x8"])
def test_the_tensor_core_gemms_compile(build, monkeypatch, name):
    monkeypatch.setattr("polytape._templates.gemm.select._PIPELINED", 100)
    a, b = np.ones((40, 256), np.float16), np.ones((72, 256), np.float16)
    tape = pt.jit(lambda a, b: F.gelu(a @ b.T)).tape(a, b)
    assert build(tape, candidate=name).dispatches[0].summary.parts == (f"matmul: {name}",)


def test_only_read_only_slots_are_loaded_before_the_wait(build):
    x, weight = np.ones(128, np.float32), np.ones((128, 128), np.float32)
    tape = pt.jit(lambda x, a, b: b @ (a @ x)).tape(x, weight, weight)
    first, second = (launch.code.text for launch in build(tape).segments[0])
    for text, early_slots, late_slots in ((first, 2, 1), (second, 1, 2)):
        sides = text.partition("thread_id")[2].split(DependentLaunchDialect.WAIT)
        early, late = (set(re.findall(r"slot\d", side)) for side in sides)
        assert (len(early), len(late), early & late) == (early_slots, late_slots, set())


@pytest.mark.parametrize(
    ("sources", "symbol", "arguments"),
    [
        (GELU, "_Z4geluPKfPf", [("inp", False), ("out", True)]),
        (AXPY, "axpy", [("x", False), ("y", True), ("gain", False), ("n", False)]),
    ],
)
def test_a_users_kernel_compiles_and_its_signature_is_parsed(nvrtc, sources, symbol, arguments):
    code, cache = Code.checked(sources["cuda"], None, None, None), DiskCache()
    for _ in range(2):  # The second time from the cache.
        cubin, found, signature = nvrtc.compile_shader(code, "sm_90", cache)
        assert cubin.startswith(b"\x7fELF") and found == symbol
        assert [(name, is_writable(type)) for name, type in signature.arguments] == arguments


def test_signatures_are_parsed_despite_comments_attributes_and_defaults():
    found = kernels("""
        // __global__ void commented(int a) {}
        extern "C" __global__ void __launch_bounds__((256), 2) first(
            float const *__restrict__ a, float* const b, unsigned long long n /* , m */,
            Box<int, 2> box, float4 v = {}) { extern __shared__ __align__(16) char tile[]; }
        __global__ void declared(int a);
        static __global__ void second(void) { printf("}"); }""")
    assert list(found) == ["first", "second"] and found["second"] == ([], None)
    names, types = zip(*found["first"].arguments, strict=True)
    assert names == ("a", "b", "n", "box", "v") and found["first"].shared == "tile"
    assert list(map(is_writable, types)) == [False, True, False, False, False]


@pytest.mark.parametrize("broken", ["oops + 0.044715f", ") 0.044715f"])
def test_a_users_compile_error_shows_the_line(nvrtc, broken):
    code = Code.checked(GELU["cuda"].replace("0.044715f", broken), None, None, None)
    with pytest.raises(pt.CompileError, match=r"at line 6: out\[i\]"):
        nvrtc.compile_shader(code, "sm_90", DiskCache())


def test_a_damaged_or_misplaced_cubin_never_reaches_the_driver(nvrtc, tmp_path):
    sources = [Source(name, f"__global__ void {name}() {{}}", 1, 0, 0) for name in "abc"]
    cubins = nvrtc.compile_all(sources, "sm_90", cache := DiskCache(tmp_path))
    first, second, third = (path for _, _, path in cache.entries())
    third.write_bytes(first.read_bytes())
    first.write_bytes(first.read_bytes()[:-100])
    second.write_bytes(second.read_bytes().replace(b"ELF", b"ELK"))
    assert nvrtc.compile_all(sources, "sm_90", cache) == cubins
