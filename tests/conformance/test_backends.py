"""A sample of the suite on each backend. `tox -e exhaustive` runs every case."""

import os

import pytest

import polytape as pt
from polytape_conformance import _suite as suite
from polytape_conformance._cases.ops import OpRunner
from polytape_conformance._cases.samples import samples_of
from polytape_conformance._harness import DeviceUnderTest
from tests.support import KERNEL_BACKENDS, open_engine, slow_if

# Every op in its main dtype, and the other dtypes in the ops that handle them specially.
QUICK = [
    "edge/",
    "engine/",
    "program/",
    "float32/fused",
    "float32/gradient",
    "/slice/float32/dynamic",
    "/convolution/float32/dynamic",
    "/scan/float32",
    "/int32/fused",
    "/bool/fused and not _",
    "complex64/fused and not log",
    "/astype/ and replayed",
    "/floor_divide/ and replayed",
    "/argsort/ and 64/fused",
    "/gather/ and fused and not 64",
    "/nextafter/ and replayed",
    "/matmul/float16 and not eager and not candidates",  # These take minutes on llvmpipe.
    "/matmul/float32 and not candidates",  # A separate test below covers the candidates.
    "/sum/float32",
    "/attention/float32 and not candidates and not eager",
    "/stockham/complex64",
    "/cumulative_sum/float32",
    "/any/",
]
CASES = os.environ.get("POLYTAPE_TEST_CASES", " or ".join(QUICK))
PROGRAMS = int(os.environ.get("POLYTAPE_TEST_PROGRAMS", "12"))
SLOW = ("/candidates", "/gradient", "/complex64/fused")


@pytest.fixture(scope="module", params=KERNEL_BACKENDS)
def dut(request):
    open_engine(request.param).close()
    dut = DeviceUnderTest(request.param)
    yield dut
    dut.close()


@pytest.mark.parametrize(
    "case",
    [
        slow_if(case.id.endswith(SLOW) or "matrix-unit" in case.id, case)
        for case in suite.cases(CASES, PROGRAMS)
    ],
    ids=lambda case: case.id,
)
def test_the_backend_conforms(dut, case):
    outcome = suite.run_case(case, dut)
    if outcome.status == "skipped":
        pytest.skip(outcome.message)
    assert outcome.status == "passed", outcome.message


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "sample_names"),
    [
        ("matmul", ["odd", "special", "batched", "row", "deep"]),
        ("attention", ["causal-grouped", "masked-dropped", "decoding", "special"]),
    ],
    ids=["matmul", "attention"],
)
def test_every_candidate_conforms(dut, name, sample_names):
    """WebGPU gets one sample at a time, because llvmpipe takes minutes to compile them batch."""
    (op,) = (op for op in pt.op.registered() if op.name == name)
    samples = [sample for sample in samples_of(op, "float32") if sample.name in sample_names]
    separately = dut.device == "webgpu"
    for batch in [[sample] for sample in samples] if separately else [samples]:
        OpRunner(op, batch).candidates(dut)


@pytest.mark.slow
def test_the_reference_passes_every_case():
    outcomes = list(suite.run("", PROGRAMS, "reference"))
    assert [outcome for outcome in outcomes if outcome.status != "passed"] == []
