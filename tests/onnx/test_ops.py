"""ONNX's node tests, and the older opsets and edge cases that they do not cover."""

import re

import numpy as np
import pytest

import polytape as pt
import polytape_onnx
from polytape_onnx import _ops  # noqa: F401  Registers the converters.
from polytape_onnx._registry import CONVERTERS
from tests.onnx.support import (
    NODE_TEST_COUNT,
    node_tests,
    one_node,
    run_node_test,
    unsupported_node_tests,
)
from tests.support import close, normal

SAME = {"auto_pad": "SAME_UPPER"}
# One test for each way in which converters use the device.
ON_DEVICES = (
    "attention_4d_causal_fp16_expanded",
    "averagepool_2d_ceil",
    "conv_with_strides_and_asymmetric_padding",
    "gathernd_example_int32_batch_dim1",
    "logsoftmax_large_number",
    "mod_mixed_sign_int32",
    "resize_downsample_scales_cubic",
    "scatter_elements_with_reduction_max",
)


def run(op, opset, *inputs, **attributes):
    model, feeds = one_node(op, opset, inputs, **attributes)
    return polytape_onnx.load(model)(feeds)["y0"].numpy()


def ints(*values):
    return np.array(values, np.int64)


def test_exactly_the_pinned_node_tests_pass_on_the_reference(reference):
    reasons = {}
    for name, case in node_tests().items():
        try:
            reason = run_node_test(case, reference)
        except Exception as error:
            error.add_note(name)
            raise
        if reason is not None:
            assert "not supported" in reason, name
            reasons[name] = reason
    expected = unsupported_node_tests()
    regressions = {name: reason for name, reason in reasons.items() if name not in expected}
    assert not regressions, f"these node tests must pass: {regressions}"
    new_passes = sorted(expected - reasons.keys())
    assert not new_passes, f"run `python -m tests.onnx.support` to pin these passes: {new_passes}"
    assert len(node_tests()) == NODE_TEST_COUNT


@pytest.mark.parametrize("name", ON_DEVICES)
def test_a_sample_of_the_node_tests_passes_on_each_device(name, engine):
    assert run_node_test(node_tests()[f"test_{name}"], engine) is None


def test_the_package_docstring_lists_every_supported_op():
    section = polytape_onnx.__doc__.split("## Supported ops\n\n")[1].split("\n\n")[0]
    listed = re.findall(r"\w+", re.sub(r"\*\*.*?\*\*", "", section))
    assert sorted(listed) == sorted([*CONVERTERS, "Constant", "If", "Loop", "Scan"])


def test_softmax_covers_all_trailing_axes_before_opset_13(reference):
    x = normal(2, 3, 4)
    close(run("Softmax", 12, x).sum((1, 2)), [1, 1])
    close(run("Softmax", 13, x, axis=1).sum(1), np.ones((2, 4)))


def test_axes_are_attributes_in_older_opsets(reference):
    x = normal(2, 1, 3)
    close(run("ReduceSum", 11, x, axes=[-1], keepdims=0), x.sum(-1))
    close(run("Squeeze", 11, x, axes=[-2]), x[:, 0])
    assert run("Unsqueeze", 11, x, axes=[-1, 0]).shape == (1, 2, 1, 3, 1)
    close(run("Split", 11, x, axis=-1, split=[2, 1], outputs=2), x[..., :2])


def test_integers_are_divided_as_in_c(engine):
    a, b = np.array([-7, 7, -7, 6], np.int32), np.array([2, -2, -2, -3], np.int32)
    assert run("Div", 14, a, b).tolist() == [-3, -3, 3, -2]
    assert run("Mod", 13, a, b, fmod=1).tolist() == [-1, 1, -1, 0]
    assert run("ReduceMean", 13, a[:3]).tolist() == [-2]


def test_a_backward_slice_from_before_the_start_takes_the_first(reference):
    assert run("Slice", 13, ints(4, 5), ints(-9), ints(-(2**63)), ints(0), ints(-1)).tolist() == [4]


def test_negative_pads_crop_before_the_rest_is_padded(reference):
    assert run("Pad", 13, ints(1, 2, 3), ints(-1, 2), mode="edge").tolist() == [2, 3, 3, 3]


def test_ceil_mode_does_not_count_elements_beyond_the_padding(reference):
    options = {"kernel_shape": [2], "strides": [2], "ceil_mode": 1, "count_include_pad": 1}
    close(
        run("AveragePool", 11, np.ones((1, 1, 4), np.float32), pads=[1, 0], **options),
        [[[0.5, 1, 1]]],
    )


def test_an_index_out_of_range_does_not_reach_another_row(reference):
    x, updates = np.zeros((2, 2), np.float32), np.ones(2, np.float32)
    for reduction in ("none", "add", "max"):
        found = run("ScatterND", 18, x, ints([0, -2], [1, -1]), updates, reduction=reduction)
        assert found.tolist() == [[1, 0], [0, 1]]
        with pytest.raises(pt.IndexingError, match="ScatterND 'y0'"):
            run("ScatterND", 18, x, ints([0, 2], [1, -1]), updates, reduction=reduction)


@pytest.mark.parametrize(("op", "gates"), [("RNN", 1), ("GRU", 3), ("LSTM", 4)])
def test_a_sequence_length_out_of_range_raises(reference, op, gates):
    inputs = normal(3, 2, 4), normal(1, 2 * gates, 4), normal(1, 2 * gates, 2), None
    found = run(op, 14, *inputs, np.int32([3, 0]), hidden_size=2)
    assert found[:, 0, 0].all() and not found[:, 0, 1].any()
    for length in (4, -1):
        with pytest.raises(pt.IndexingError, match=f"{op} 'y0'"):
            run(op, 14, *inputs, np.int32([3, length]), hidden_size=2)


def test_an_update_past_the_end_of_a_cache_raises(reference):
    cache, update = np.zeros((1, 3, 1), np.float32), np.ones((1, 2, 1), np.float32)
    assert run("TensorScatter", 24, cache, update, ints(1)).ravel().tolist() == [0, 1, 1]
    for start in (2, -1):
        with pytest.raises(pt.IndexingError, match="TensorScatter 'y0'"):
            run("TensorScatter", 24, cache, update, ints(start))


@pytest.mark.parametrize(
    ("op", "inputs", "attributes"),
    [
        ("MaxPool", [normal(1, 1, 8)], {"kernel_shape": [1], "strides": [4], **SAME}),
        ("ConvTranspose", [normal(1, 1, 3), normal(1, 1, 1)], {"strides": [2], **SAME}),
        ("Squeeze", [normal(1, 2), ints()], {}),
        ("Slice", [normal(3), ints(1), ints(2**63 - 1), ints(0), ints(-1)], {}),
    ],
)
def test_a_case_on_which_runtimes_differ_is_refused(reference, op, inputs, attributes):
    with pytest.raises(pt.UnsupportedError, match=f"{op} 'y0': .* not supported"):
        run(op, 18, *inputs, **attributes)


@pytest.mark.parametrize("size", [2.0**100, 2.0**-100])
def test_squares_may_be_out_of_range(engine, size):
    x = np.array([[3, -4], [0, 0]], np.float32) * np.float32(size)
    close(run("ReduceL2", 13, x, axes=[1], keepdims=0) / size, [5, 0])
    close(run("LpNormalization", 13, x), [[0.6, -0.8], [0, 0]])


@pytest.mark.parametrize("size", [1e-30, 1, 1e30, 5e37])
def test_pools_keep_their_sums_and_powers_in_range(engine, size):
    x = np.array([[[3, -4, 0, 0, 6, 6]]], np.float32) * np.float32(size)
    close(run("LpPool", 18, x[..., :4], kernel_shape=[2]) / size, [[[5, 4, 0]]])
    close(run("GlobalLpPool", 2, x[..., 3:5], p=40) / size, [[[6]]])
    means = run("AveragePool", 19, x, kernel_shape=[2], pads=[0, 1])
    close(means / size, [[[-0.5, -2, 0, 3, 6, 6]]])


@pytest.mark.parametrize("size", [1e-30, 1, 1e30, 5e37])
def test_lrn_keeps_its_squares_in_range(engine, size):
    x = np.array([3, -4, 0], np.float32).reshape(1, 3, 1, 1) * np.float32(size)
    expected = x / (1 + 0.1 / 3 * np.reshape([25, 25, 16], x.shape) * float(size) ** 2) ** 0.75
    unit = abs(expected).max()
    close(run("LRN", 13, x, size=3, alpha=0.1) / unit, expected / unit)


def test_large_values_are_standardized(engine):
    x, one, zero = np.array([[3e30], [-1e30]], np.float32), *np.eye(2, 1, dtype=np.float32)
    close(run("MeanVarianceNormalization", 13, x, axes=[0]), [[1], [-1]])
    close(run("BatchNormalization", 15, x, one, zero, zero, one, training_mode=1), [[1], [-1]])
