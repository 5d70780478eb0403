import unittest

import numpy as np
import onnx.backend.test
import pytest

import polytape as pt
from polytape_onnx import backend
from tests.onnx.support import node_tests, parse
from tests.support import close, normal

TEXT = """g (float[2] a, float[2] b) => (float[2] "a-b", float[2] sum) {
    "a-b" = Sub(a, b)
    sum = Add(a, b)
}"""
A, B = normal(2), normal(2, seed=1)


def test_inputs_and_outputs_work_by_position_or_name(engine):
    prepared = backend.prepare(parse(TEXT))
    assert prepared.model.engine is engine
    for inputs in ([A, B], {"b": B, "a": A}):
        found = prepared.run(inputs)
        assert all(isinstance(x, np.ndarray) for x in found)
        close([found[0], found["a-b"], found.sum], [A - B, A - B, A + B])
    with pytest.raises(pt.ArgumentError, match=r"\(a, b\), but 1 were given"):
        prepared.run(A)


def test_run_model_and_run_node():
    close(backend.run_model(parse(TEXT), [A, B], "CPU")[1], A + B)
    node = onnx.helper.make_node("Clip", ["x", "", "high"], ["y"])
    close(backend.run_node(node, [A, np.float32(0)], "CPU")[0], np.minimum(A, 0))
    node = onnx.helper.make_node("Unsqueeze", ["x"], ["y"], axes=[0])
    assert backend.run_node(node, [A], "CPU", opset_version=11)[0].shape == (1, 2)


def test_supports_device_and_is_compatible():
    assert backend.supports_device("CPU") and not backend.supports_device("abacus")
    assert backend.supports_device("CUDA") == any(d.backend == "cuda" for d in pt.devices())
    assert backend.is_compatible(parse(TEXT), "CPU")
    assert not backend.is_compatible(parse(TEXT.replace("Sub", "Compress")), "CPU")


def test_the_backend_works_with_onnxs_test_runner():
    node_tests()
    cases = onnx.backend.test.BackendTest(backend, __name__).test_cases
    result = unittest.TestResult()
    cases["OnnxBackendNodeModelTest"]("test_gemm_all_attributes_cpu").run(result)
    assert result.wasSuccessful() and not result.skipped
