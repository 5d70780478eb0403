"""A sample of the suite on each backend. `tox -e exhaustive` runs every case."""

import os

import pytest

import polytape as pt
from polytape_conformance import _suite as suite
from polytape_conformance._cases.ops import Trial
from polytape_conformance._cases.samples import samples_of
from polytape_conformance._harness import Subject
from tests.support import KERNEL_BACKENDS, open_engine, slow_if

# Each op in its main dtype, and each other dtype in ops that treat it in a way of their own.
QUICK = [
    "edge/",
    "engine/",
    "program/",
    "float32/fused",
    "float32/gradient",
    "/int32/fused",
    "/bool/fused and not _",
    "complex64/fused and not log",
    "/astype/ and replayed",
    "/floor_divide/ and replayed",
    "/argsort/ and 64/fused",
    "/gather/ and fused and not 64",
    "/nextafter/ and replayed",
    "/matmul/float16 and not eager and not candidates",  # llvmpipe takes minutes over the tiles.
    "/matmul/float32 and not candidates",  # These have a test of their own.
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
def subject(request):
    open_engine(request.param).close()
    subject = Subject(request.param)
    yield subject
    subject.close()


@pytest.mark.parametrize(
    "case",
    [slow_if(case.id.endswith(SLOW), case) for case in suite.cases(CASES, PROGRAMS)],
    ids=lambda case: case.id,
)
def test_the_backend_conforms(subject, case):
    outcome = suite.run_case(case, subject)
    if outcome.status == "skipped":
        pytest.skip(outcome.message)
    assert outcome.status == "passed", outcome.message


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "sampled"),
    [
        ("matmul", ["odd", "special", "batched", "row", "deep"]),
        ("attention", ["causal-grouped", "masked-dropped", "decoding", "special"]),
    ],
    ids=["matmul", "attention"],
)
def test_every_candidate_conforms(subject, name, sampled):
    """WebGPU gets one sample at a time: llvmpipe takes minutes to build them side by side."""
    (op,) = (op for op in pt.op.registered() if op.name == name)
    samples = [sample for sample in samples_of(op, "float32") if sample.name in sampled]
    apart = subject.device == "webgpu"
    for together in [[sample] for sample in samples] if apart else [samples]:
        Trial(op, together).candidates(subject)


def test_the_reference_passes_every_case():
    outcomes = list(suite.run("", PROGRAMS, "reference"))
    assert [outcome for outcome in outcomes if outcome.status != "passed"] == []
