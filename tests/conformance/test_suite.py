"""Tests of the suite itself: it must catch injected faults, and report them clearly."""

import json
import shlex
from pathlib import Path

import numpy as np
import pytest

import polytape as pt
from polytape._base.registry import registry
from polytape_conformance import _suite as suite
from polytape_conformance import matrix
from polytape_conformance._compare import compare
from polytape_conformance._harness import Mismatch
from tests.support import install, python


@pytest.fixture
def conform(examples, tmp_path):
    install(tmp_path, "faulty", Path(__file__).with_name("faulty.py").read_text())

    def run(*arguments, **environment):
        return python("-m", "polytape", *arguments, cwd=tmp_path, path=examples, env=environment)

    return run


FAULTS = {
    "overrun": ("op/add/float32/eager", "wrote to a guard region"),
    "unwritten_tail": ("op/negative/float32/eager", "at (6, 42), is nan"),
    "wrong_tie": ("op/round/float32/fused", "the sample special"),
    "unstable_merge": ("op/argsort/float32/candidates", "by merge-"),
    "lost_precision": ("op/multiply/float32/replayed", "elements are wrong"),
    "narrowed_doubles": ("op/exp/float64/replayed", "elements are wrong"),
    "truncated_fp16": ("op/astype/float32/replayed", "to-float16"),
    "dropped_nan": ("op/max/float32/fused", "should be nan"),
    "no_barrier": ("op/sum/float32/limited", "elements are wrong"),
    "refuses_float32": ("op/exp/float32/eager", "no exp for float32"),
    "sloppy_copy": ("engine/transfers-keep-to-their-windows", "after a copy"),
    "leak": ("edge/freed-host-memory-is-given-back", "each freed before the next"),
    "crash": ("op/sqrt/float32/replayed", "it crashed its process"),
    "changed_input": ("op/isnan/float32/eager", "changed its operand"),
}


@pytest.mark.slow
@pytest.mark.parametrize("fault", FAULTS)
def test_an_injected_fault_fails_and_the_printed_command_repeats_it(conform, fault):
    case, message = FAULTS[fault]
    # The self-test refuses these two before the suite meets them.
    off = {"POLYTAPE_SELF_TEST": "off"} if fault in ("overrun", "no_barrier") else {}
    done = conform("conform", "--device", f"faulty:{fault}", "-k", case, **off)
    assert done.returncode == 1 and f"FAILED {case}: " in done.stdout, done.stdout + done.stderr
    assert message in done.stdout
    command = done.stdout.split("repeat it with: polytape ")[1].splitlines()[0]
    assert f"FAILED {case}: " in conform(*shlex.split(command), **off).stdout


def test_a_device_that_fails_its_self_test_says_how_to_run_the_suite_anyway(conform):
    done = conform("conform", "--device", "faulty:no_barrier", "-k", FAULTS["no_barrier"][0])
    assert done.returncode == 1 and "exchanges wrong values" in done.stderr
    assert "set POLYTAPE_SELF_TEST=off" in done.stderr


def test_the_same_cases_pass_without_the_faults(conform):
    cases = " or ".join(case for case, _ in FAULTS.values())
    done = conform("conform", "--device", "faulty:correct", "-k", cases)
    assert f"{len(FAULTS)} passed, 0 failed, 0 skipped" in done.stdout


def test_the_cases_around_a_crash_still_run(conform):
    cases = "op/sqrt/float32/fused or op/negative/ and fused or op/subtract/float32/fused"
    done = conform("conform", "--device", "faulty:crash", "-k", cases, "--jobs", "2")
    assert "FAILED op/sqrt/float32/fused: it crashed" in done.stdout
    assert "15 passed, 1 failed" in done.stdout


def test_an_unsupported_dtype_is_skipped_and_shown_in_the_matrix(conform, tmp_path):
    cases = "op/exp/ and replayed or op/abs/ and replayed"
    conform("conform", "--device", "faulty:lacks", "-k", cases, "--jobs", "2", "--json", "r.json")
    report = json.loads((tmp_path / "r.json").read_text())
    assert (report["passed"], report["failed"], report["skipped"]) == (18, 0, 2)
    page = matrix.render([report])
    assert "| lacks float64, complex128 | `exp` |" in page and "`abs`" not in page
    page = matrix.render([report], all_ops=True)
    assert "| floats, complex | `exp` |" in page
    assert "| floats, signed, unsigned, complex | `abs` |" in page


def test_every_op_has_cases_and_every_float_op_has_a_gradient_case():
    ids = {case.id for case in suite.cases("op/")}
    # The all-reduce needs other processes, and is checked by tests/distributed. Run-time checks
    # have no results to compare, and are in the edge cases.
    checks = {f"check_{name}" for name in ("range", "cast", "sum", "prod", "estimate")}
    names = {op.name for op in pt.op.registered()} - {"mpi_all_reduce", *checks}
    names -= {"read_size", "size_guard"}  # The runtime does their work, and they have no results.
    assert {id.split("/")[1] for id in ids if id.endswith("/dynamic")} == names
    assert {id.split("/")[1] for id in ids if id.endswith("/eager")} == names
    floating = {
        name for name in names for d in ("float32", "complex64") if f"op/{name}/{d}/eager" in ids
    }
    without = floating - {id.split("/")[1] for id in ids if id.endswith("/gradient")}
    assert without == {
        *("equal", "not_equal", "less", "less_equal", "greater", "greater_equal", "signbit"),
        *("isnan", "isinf", "isfinite", "argmax", "argmin", "argsort", "searchsorted"),
        *("positions", "uniform", "uniform_at", "normal", "rescale"),
        "segment_sums",  # Only scatter_add uses it, and that has its own VJP.
        # Only the compiler uses these, after autograd.
        *("attention_sums", "flex_attention", "write_rows"),
        *("size_value", "linspace", "pooling_divisors", "resize_weights"),  # They have no operands.
        *("onnx_resize_weights", "while_loop", "stop_gradient"),
        "max_pool_gradient",  # Finite differences would move its input away from its maxima.
    }


@pytest.mark.parametrize(
    ("found", "expected", "dtype"),
    [
        (1.00001, 1, "float32"),
        (np.nan, 1, "float32"),
        (1, np.nan, "float32"),
        (np.inf, -np.inf, "float32"),
        (1e-20, 0, "float32"),
        (1.002, 1, "float16"),
        (0, 1e-6, "float16"),
        (1.016, 1, "bfloat16"),
        (1 + 1e-5j, 1, "complex64"),
        (1, np.nan, "complex64"),
    ],
)
def test_the_comparison_rejects_an_error_above_the_tolerance(found, expected, dtype):
    with pytest.raises(Mismatch, match=r"at \(0,\)"):
        compare("case", np.array([found], getattr(pt, dtype)), np.array([expected], np.float64))


def failures(monkeypatch, op):
    monkeypatch.setitem(registry._ops, op.name, op)
    outcomes = suite.run(f"op/{op.name}/ and not 16/ and not float64", 0, "reference")
    return {o.id.split("/", 2)[2]: o.message for o in outcomes if o.status != "passed"}


@pytest.mark.parametrize(
    ("rule", "message"),
    [
        (lambda grad, x: grad * 1.001 / (1 + pt.exp(-x)), "gives a slope of"),
        (lambda grad, x: pt.where(x < 6, grad / (1 + pt.exp(-x)), 0), "is 0.0 at"),
        (lambda grad, x: grad * pt.exp(x) / (1 + pt.exp(x)), "is nan at"),
    ],
    ids=["slightly", "far-out", "by-overflow"],
)
def test_a_wrong_gradient_fails(monkeypatch, rule, message):
    @pt.op.elementwise(reference=lambda x: np.logaddexp(0, x))
    def soft(x):
        return pt.kernel.maximum(x, 0) + pt.kernel.log1p(pt.kernel.exp(-abs(x)))

    soft.gradient(rule)
    assert message in failures(monkeypatch, soft).pop("float32/gradient")


@pytest.mark.parametrize(
    ("samples", "case", "message"),
    [
        (None, "samples", "no samples"),
        (lambda rng, dtype: [pt.op.Sample("a", np.ones(3, dtype))], "float32/samples", "a tuple"),
        (pt.op.elementwise_samples(2), "float32/samples", "positional argument"),
        (lambda rng, d: [pt.op.Sample("a", (np.ones(3, d),))], "float32/gradient", "smooth=True"),
    ],
)
def test_an_op_with_missing_or_invalid_samples_fails(monkeypatch, samples, case, message):
    @pt.op.composite(rule=lambda x: x, reference=lambda x: x, samples=samples)
    def same(x):
        return x

    same.gradient(lambda grad, x: grad)
    found = failures(monkeypatch, same)
    assert found.keys() == {case} and message in found[case]


@pytest.mark.parametrize("scale", [None, lambda x: 30 * x])
def test_an_ill_conditioned_op_passes_only_if_it_declares_its_scale(monkeypatch, scale):
    @pt.op.elementwise(reference=lambda x: np.sin(30 * x), scale=scale)
    def ripple(x):
        return pt.kernel.sin(30 * x)

    assert bool(failures(monkeypatch, ripple)) == (scale is None)
