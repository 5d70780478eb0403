"""Every kind of kernel that we generate goes through NVRTC, which needs no GPU."""

import numpy as np
import pytest

import polytape as pt
from polytape._base.lru import Lru
from polytape._compiler import compile_graph
from polytape._compiler.cache import DiskCache
from polytape._compiler.target import Options, Target
from polytape.plugin import Limits, Source
from polytape_conformance.cases.samples import dtypes_of, samples_of
from polytape_cuda.dialect import CudaDialect
from tests.support import batch, require, trainer


@pytest.fixture(scope="module")
def nvrtc():
    try:
        from polytape_cuda import nvrtc

        nvrtc.version()
    except (ImportError, RuntimeError) as error:
        require("nvrtc", f"NVRTC is missing: {error}")
    return nvrtc


@pytest.fixture(scope="module")
def build(nvrtc):
    class CompileOnly:
        dialect = CudaDialect

        def compile(self, sources, cache):
            return nvrtc.compile_all(sources, "sm_90", cache)

    limits = Limits(threads=1024, local_bytes=48 << 10, bindings=256, subgroup=32, cores=132)
    target = Target(CompileOnly(), limits, "nvrtc", DiskCache(), Lru(1000), lambda body: [])

    def build(tape, **options):
        schedule = compile_graph(
            tape.graph, len(tape.state), target, Options(strict=True, **options)
        )
        assert all(cubin.startswith(b"\x7fELF") for cubin in schedule.kernels.values())
        return schedule

    return build


@pytest.mark.parametrize("op", pt.op.registered(), ids=lambda op: op.name)
def test_each_op_compiles(build, op):
    """Every sample of the first dtype, and the first sample of every other."""
    first, *others = filter(None, (samples_of(op, dtype) for dtype in dtypes_of(op)))
    samples = [*first, *(samples[0] for samples in others)]

    def function(operands):
        return [op.apply(*row, **s.attrs) for s, row in zip(samples, operands, strict=True)]

    assert build(pt.jit(function).tape([s.operands for s in samples])).kernels


def test_every_matmul_candidate_compiles(build):
    a, b = np.ones((130, 600), np.float32), np.ones((600, 132), np.float32)
    tape = pt.jit(lambda a, b: pt.tanh(a @ b)).tape(a, b)
    offered = build(tape).offered
    assert {name.split("-")[0] for name in offered} == {"tiled", "matvec", "naive"}
    assert any("split" in name for name in offered)
    for name in offered:
        assert build(tape, candidate=name).segments[0][0].steps[0].candidate == name


def test_a_training_step_and_an_eager_map_compile(build):
    x, y = batch(128, 784, 10)
    assert build(pt.jit(trainer(784, 256, 10)[2]).tape(x, y)).kernels
    assert build(pt.jit(pt.add).tape(x, x[0]), any_size=True).kernels


def test_a_compile_error_carries_the_log(nvrtc):
    with pytest.raises(pt.CompileError, match="undefined_thing"):
        nvrtc.compile_all(
            [Source("k", "__global__ void k() { undefined_thing(); }", 1, 0, 0)],
            "sm_90",
            DiskCache(),
        )
