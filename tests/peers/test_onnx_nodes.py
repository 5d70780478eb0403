"""On each device, every ONNX node test passes or raises an UnsupportedError with its reason."""

import re

import pytest

from tests.onnx.support import node_tests, run_node_test, unsupported_node_tests

WIDE_DTYPES = r"\b(float64|complex128|u?int64)\b"


@pytest.fixture(scope="module")
def refusals(engines):
    """Map each node test that the reference does not support to the reason."""
    found = {name: run_node_test(case, engines("reference")) for name, case in node_tests().items()}
    return {name: reason for name, reason in found.items() if reason}


def test_exactly_the_pinned_node_tests_are_unsupported(refusals):
    assert refusals.keys() == unsupported_node_tests()


@pytest.mark.parametrize("name", node_tests())
def test_a_node_test_passes_or_is_refused(name, engine, refusals, record_property):
    reason = run_node_test(node_tests()[name], engine)
    record_property("refused", reason or "")
    if name in refusals:
        assert reason == refusals[name] and "not supported" in reason
    elif reason:
        assert re.search(WIDE_DTYPES, reason), reason
