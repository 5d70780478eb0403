"""The kernels that only some shapes or some devices get, each against NumPy."""

import numpy as np
import pytest

import polytape as pt
from polytape import nn
from polytape._kernel import control, narrow
from polytape._kernel.builder import current
from polytape._kernel.memory import local
from polytape._kernel.scalar import Scalar
from polytape.nn import functional as F
from tests.support import UNCHAINED, normal, open_engine


def on_reference(function, *inputs):
    with pt.Engine("reference"):
        return function(*map(pt.asarray, inputs)).numpy().astype(np.float64)


def check_candidates(engine, prefix, function, *inputs, tolerance=1e-5):
    """Gives the programs of all candidates whose names start so."""
    expected, tape = on_reference(function, *inputs), pt.jit(function).tape(*inputs)
    names = [name for name in engine.compile(tape).candidates if name.startswith(prefix)]
    assert names
    programs = [engine.compile(tape, candidate=name) for name in names]
    for name, program in zip(names, programs, strict=True):
        found, scale = program(*inputs).numpy().astype(np.float64), np.abs(expected).max()
        np.testing.assert_allclose(found, expected, rtol=0, atol=tolerance * scale, err_msg=name)
    return programs


def by_local_memory(dtype, a, b, totals):
    """`mma.sync.m16n8k16`, from the layouts in NVIDIA's PTX manual."""
    words = current().remember("words", lambda: local(pt.uint32, 6 * current().routine.threads))
    control.barrier()
    for i, word in enumerate((*a, *b)):
        words.store(control.thread() * 6 + i, word)
    control.barrier()
    first, (g, t) = control.thread() // 32 * 32, divmod(control.thread() % 32, 4)

    def half(group, other, register, shift):
        bits = words.load((first + group * 4 + other) * 6 + register) >> shift & 0xFFFF
        return Scalar(narrow.unpack(bits.term, dtype))

    sums = [control.Variable(total) for total in totals]
    with control.loop(8) as term:
        later, other = divmod(term, 4)
        for i, total in enumerate(sums):
            for shift in (0, 16):
                left = half(g, other, later * 2 + i // 2, shift)
                total.set(total.get() + left * half(2 * t + i % 2, other, later + 4, shift))
    return [total.get() for total in sums]


@pytest.mark.parametrize("name", ["tensor-16x16", "tensor-32x32"])
def test_tensor_core_tiles_take_windows_and_an_epilogue(monkeypatch, name):
    monkeypatch.setattr(control, "multiply_fragments", by_local_memory)
    x, weight, bias = (normal(*s).astype(np.float16) for s in [(2, 40, 5, 7), (20, 40, 3, 3), [20]])
    limits = {"cpu": False, "cores": 4, "tensor_cores": True}
    with open_engine("opencl", limits=limits) as engine:
        layer = lambda x, weight, bias: F.relu(F.conv2d(x, weight, bias, padding=1))  # noqa: E731
        check_candidates(engine, name, layer, x, weight, bias, tolerance=2**-9)


def test_a_norm_of_one_row_is_made_inside_the_product_that_reads_it(gpu):
    def layer(x, gain, weight, bias):
        return F.linear(F.layer_norm(x, 200, gain), weight, bias) + x[:, :37]

    inputs = normal(1, 200) + 3, normal(200), normal(37, 200), normal(37)
    assert {len(p.kernels) for p in check_candidates(gpu, "matvec", layer, *inputs)} == {1}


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


def test_the_pieces_of_a_cache_are_joined_inside_the_product_that_reads_them():
    q, k, v, weight = normal(4, 1, 16), normal(2, 1536, 16), normal(2, 1536, 16), normal(20, 64)
    mask = np.arange(1536) < 700
    k[:, ~mask] = v[:, ~mask] = np.nan

    def layer(q, k, v, mask, weight):
        heads = F.scaled_dot_product_attention(q, k, v, mask, enable_gqa=True)
        return F.linear(heads.reshape(1, 64), weight)

    limits = UNCHAINED | {"overlaps": True, "threads": 256}
    with open_engine("webgpu", limits=limits) as engine:
        (program,) = check_candidates(engine, "decoding-256", layer, q, k, v, mask, weight)
    assert [kernel.parts[0].split(":")[0] for kernel in program.kernels] == [
        "attention_sums",
        "matmul",
    ]
