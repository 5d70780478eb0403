"""The kernels that only some shapes or some devices get, each against NumPy."""

import numpy as np
import pytest

import polytape as pt
from polytape import nn
from polytape.nn import functional as F
from tests.compiler.support import checked
from tests.support import UNCHAINED, normal, open_engine


def on_reference(function, *inputs):
    with pt.Engine("reference"):
        return function(*map(pt.asarray, inputs)).numpy().astype(np.float64)


def check_candidates(engine, prefix, function, *inputs, tolerance=1e-5):
    """Check each candidate whose name has this prefix, and return their programs."""
    expected, tape = on_reference(function, *inputs), pt.jit(function).tape(*inputs)
    names = [name for name in engine.compile(tape).candidates if name.startswith(prefix)]
    assert names
    programs = [engine.compile(tape, candidate=name) for name in names]
    for name, program in zip(names, programs, strict=True):
        found, scale = program(*inputs).numpy().astype(np.float64), np.abs(expected).max()
        np.testing.assert_allclose(found, expected, rtol=0, atol=tolerance * scale, err_msg=name)
    return programs


def norm_then_linear(x, gain, weight, bias):
    normed = F.layer_norm(x, 200, gain)
    return F.linear(normed, weight, bias) + x[:, :37] + normed[:, 1:38]


@pytest.mark.parametrize("rows", [1, 2, 3, 8])
def test_a_norm_runs_in_the_prologue_of_the_gemv_that_reads_it(gpu, rows):
    inputs = normal(rows, 200) + np.arange(rows, dtype="f")[:, None], normal(200), normal(37, 200)
    programs = check_candidates(gpu, "matvec", norm_then_linear, *inputs, normal(37))
    assert {len(program.kernels) for program in programs} == {1}


@pytest.mark.parametrize("limits", [{"cores": 1}, {"local_bytes": 6144}], ids=["blocks", "chunks"])
def test_a_gemv_loops_over_blocks_of_rows_and_chunks_of_vectors(backend, limits):
    def layer(x, weight):
        return F.linear(F.rms_norm(x, 200), weight), weight @ pt.tanh(x).T

    with open_engine(backend, limits=UNCHAINED | {"threads": 64} | limits):
        program = checked(layer, normal(7, 200), normal(333, 200), tolerance=1e-4)
        parts = sorted(part for kernel in program.kernels for part in kernel.parts)
        assert [part.split("-")[0] for part in parts] == ["matmul: matvec", "sum_matmul: matvec"]


@pytest.mark.parametrize(
    "function",
    [
        lambda x, w: F.linear(F.softmax(x, 0), w),
        lambda x, w: F.linear(F.softmax(x, 1)[::-1], w),
        lambda x, w: F.linear(x - x.mean(), w),
        lambda x, w: F.linear(x, w) + x.sum(1)[::-1, None],
        lambda x, w: F.linear(x, w * x.sum(1)[0]),
        lambda x, w: F.linear(F.softmax(x, 1)[:1], w),
    ],
    ids=["columns", "reversed", "all rows", "epilogue", "matrix", "first row"],
)
def test_a_reduction_that_mixes_the_vectors_stays_out_of_the_gemv(unchained, function):
    program = checked(function, normal(4, 64), normal(20, 64), tolerance=1e-4)
    assert not any("_matmul" in part for kernel in program.kernels for part in kernel.parts)


@pytest.mark.parametrize("format", ["int8", "int4"])
def test_packed_weights_are_read_in_long_runs(backend, format):
    x, weight = normal(1, 384), normal(150, 384)

    def layer(x):
        return F.linear(x, nn.QuantizedWeight(weight, format))

    with open_engine(backend, limits={"cpu": False, "cores": 1}):
        packed, expected = nn.QuantizedWeight(weight, format), on_reference(layer, x)
        program = pt.jit(lambda x: F.linear(x, packed)).program(x)
        assert program.kernels[0].parts[0].endswith(("x16", "x32"))
        np.testing.assert_allclose(program(x).numpy(), expected, rtol=0, atol=1e-5 * 60)


@pytest.mark.parametrize(("keys", "depth"), [(70, 12), (4500, 16)])
def test_decoding_leaves_out_what_the_mask_hides(gpu, keys, depth):
    q, k, v = normal(4, 2, depth), normal(2, keys, depth), normal(2, keys, depth)
    mask = np.arange(keys) < np.array([[0], [keys * 2 // 3]])
    k[:, ~mask[1]] = v[:, ~mask[1]] = np.nan

    def attend(q, k, v, mask):
        return F.scaled_dot_product_attention(q, k, v, mask, enable_gqa=True)

    check_candidates(gpu, "decoding", attend, q, k, v, mask)


@pytest.mark.parametrize(("keys", "used"), [(1536, 700), (1500, 1499), (9000, 9000)])
def test_the_splits_of_a_kv_cache_are_merged_in_the_gemv_that_reads_them(keys, used):
    q, k, v, weight = normal(4, 1, 16), normal(2, keys, 16), normal(2, keys, 16), normal(20, 64)
    mask = np.arange(keys) < used
    k[:, ~mask] = v[:, ~mask] = np.nan

    def layer(q, k, v, mask, weight):
        heads = F.scaled_dot_product_attention(q, k, v, mask, enable_gqa=True)
        return F.linear(heads.reshape(1, 64), weight)

    limits = UNCHAINED | {"dependent_launch": True, "threads": 256}
    with open_engine("webgpu", limits=limits) as engine:
        (program,) = check_candidates(engine, "decoding-256", layer, q, k, v, mask, weight)
    assert [kernel.parts[0].split(":")[0] for kernel in program.kernels] == [
        "attention_sums",
        "matmul",
    ]


@pytest.mark.parametrize(
    ("tiling", "m", "n"), [("128x128x16-16x8", 150, 132), ("128x96x16-8x12", 131, 99)]
)
def test_a_large_block_loops_over_its_step_and_its_epilogue(backend, tiling, m, n):
    def layer(a, b, bias, residual):
        return F.relu(a @ b + bias) + residual

    inputs = normal(2, m, 30), normal(30, n), normal(n), normal(2, m, n)
    with open_engine(backend, limits={"cpu": False, "cores": 1}) as engine:
        check_candidates(engine, f"tiled-{tiling}", layer, *inputs)
