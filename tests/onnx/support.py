"""Helpers for the ONNX tests: small models, and ONNX's own node tests.

To update the list of unsupported node tests: python -m tests.onnx.support
"""

import functools
import warnings
from pathlib import Path

import numpy as np
import onnx
from onnx import helper, numpy_helper
from onnx.backend.test.case.node import collect_testcases
from onnx.backend.test.runner import Runner

import polytape as pt
from polytape_onnx import backend

# The node tests of onnx 1.24 that raise UnsupportedError on the reference. All others must pass.
UNSUPPORTED_FILE = Path(__file__).with_name("unsupported_node_tests.txt")
NODE_TEST_COUNT = 2228


def parse(text, opset=18, **weights):
    """Parse a model in ONNX's text syntax. `local` is the domain of its own functions."""
    model = onnx.parser.parse_model(
        f'<ir_version: 10, opset_import: ["": {opset}, "local": 1]>\n{text}'
    )
    model.graph.initializer.extend(numpy_helper.from_array(x, name) for name, x in weights.items())
    return model


def one_node(op, opset, inputs, outputs=1, **attributes):
    """Return a model of one node, and its inputs by name. An input of None is omitted."""
    names = ["" if x is None else f"x{i}" for i, x in enumerate(inputs)]
    feeds = {name: np.asarray(x) for name, x in zip(names, inputs, strict=True) if name}
    while not names[-1]:
        names.pop()
    results = [f"y{i}" for i in range(outputs)]
    graph = helper.make_graph(
        [helper.make_node(op, names, results, **attributes)],
        op,
        [
            helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(x.dtype), x.shape)
            for name, x in feeds.items()
        ],
        [helper.make_empty_tensor_value_info(name) for name in results],
    )
    imports = [helper.make_opsetid("", opset)]
    return helper.make_model(graph, opset_imports=imports, ir_version=10), feeds


@functools.cache
def node_tests():
    with warnings.catch_warnings():  # Some cases overflow on purpose as they are made.
        warnings.simplefilter("ignore")
        return {case.name: case for case in collect_testcases(None)}


def run_node_test(case, engine):
    """Return None if a node test passes ONNX's own comparison, or why it is unsupported.

    A wrong result raises AssertionError.
    """
    try:
        prepared = backend.prepare(case.model, engine)
        for inputs, expected in case.data_sets:
            found = prepared.run(_arrays(inputs))
            Runner.assert_similar_outputs(_arrays(expected), found, case.rtol, case.atol)
    except pt.UnsupportedError as error:
        return str(error)
    return None


def unsupported_node_tests():
    return set(UNSUPPORTED_FILE.read_text().split())


def _arrays(items):
    return [numpy_helper.to_array(x) if isinstance(x, onnx.TensorProto) else x for x in items]


if __name__ == "__main__":
    with pt.Engine("reference") as engine:
        names = [name for name, case in node_tests().items() if run_node_test(case, engine)]
    UNSUPPORTED_FILE.write_text("".join(f"{name}\n" for name in sorted(names)))
