"""Every one of ONNX's node tests passes or is refused by name, on each device."""

import re

import pytest

from tests.onnx.support import node_tests, refusal_of

WIDE_DTYPES = r"\b(float64|complex128|u?int64)\b"


@pytest.fixture(scope="module")
def refusals(engines):
    """Why the reference refuses each case that it does."""
    found = {name: refusal_of(case, engines("reference")) for name, case in node_tests().items()}
    return {name: reason for name, reason in found.items() if reason}


def test_the_reference_passes_enough(refusals):
    assert len(node_tests()) - len(refusals) >= 1200


@pytest.mark.parametrize("name", node_tests())
def test_a_node_test_passes_or_is_refused(name, engine, refusals, record_property):
    reason = refusal_of(node_tests()[name], engine)
    record_property("refused", reason or "")
    if name in refusals:
        assert reason == refusals[name] and "not supported" in reason
    elif reason:
        assert re.search(WIDE_DTYPES, reason), reason
