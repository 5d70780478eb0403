"""Flash attention and its gradient on the tile operations."""

import numpy as np
import pytest

import polytape as pt
from polytape._ops.nn.flex_attention import flex_attention
from polytape.nn import functional as F
from tests.stand_ins import simulator
from tests.support import normal, slow_if
from tests.tiles.support import check_candidates, halves


def attention(q, k, v, mask=None, **options):
    return F.scaled_dot_product_attention(q, k, v, mask, enable_gqa=True, **options)


def gradients(function):
    def differentiated(grad, *inputs):
        def loss(*operands):
            result = function(*operands)
            return (result * grad.reshape(result.shape)).sum()

        return pt.grad(loss, (0, 1, 2))(*inputs)

    return differentiated


def padding(keys, *lengths):
    return (np.arange(keys) < np.array(lengths)[:, None])[:, None, None]


def window(q, k, v, position):
    """Each query sees the 100 keys up to its place in a KV cache."""
    distance = position + pt.arange(q.shape[-2])[:, None] - pt.arange(k.shape[-2])
    return attention(q, k, v, (distance >= 0) & (distance < 100))


def by_position(q, k, v):
    return pt.permute_dims(attention(q, k, v), (0, 2, 1, 3))


def sparse():
    mask = np.random.default_rng(0).random((70, 400)) < 0.5
    mask[3], mask[:, 128:256], mask[:, :16] = False, False, True
    return mask


def bias(dtype):
    return np.where(padding(90, 60, 90), normal(2, 1, 40, 90), -np.inf).astype(dtype)


# The function, the batch, the query heads, the key heads, L, S, D, E, and any further input.
CASES = {
    "plain": (attention, (1, 1, 1, 70, 150, 64, 64), None),
    "causal": (lambda *x: attention(*x, is_causal=True), (1, 2, 1, 150, 150, 32, 32), None),
    "padding": (attention, (3, 1, 1, 20, 400, 16, 16), padding(400, 0, 130, 400)),
    "cache": (window, (1, 2, 1, 70, 420, 16, 16), np.array(250, np.int32)),
    "sparse": (attention, (1, 1, 1, 70, 400, 8, 8), sparse()),
    "bias": (attention, (2, 1, 1, 40, 90, 24, 40), bias(np.float16)),
    "odd": (lambda *x: attention(*x, scale=-0.3), (1, 2, 2, 37, 33, 5, 11), None),
    "heads-last": (by_position, (2, 2, 2, 33, 20, 16, 16), None),
    "dropout": (lambda *x: attention(*x, dropout_p=0.3), (1, 1, 1, 33, 40, 8, 8), None),
    "80": (attention, (1, 1, 1, 33, 70, 80, 80), None),
    "256": (attention, (1, 1, 1, 33, 70, 256, 256), None),
}


def inputs_of(case, dtype="float16"):
    function, (batch, heads, shared, queries, keys, depth, width), extra = CASES[case]
    sizes = (heads, queries, width), (heads, queries, depth), (shared, keys, depth)
    arrays = halves(*((batch, *x) for x in (*sizes, (shared, keys, width))), dtype=dtype)
    return function, arrays if extra is None else [*arrays, extra]


@pytest.mark.parametrize("case", CASES)
def test_the_forward_pass_on_matrix_units(tensor_cores, case):
    function, (_, *inputs) = inputs_of(case, "bfloat16" if case == "cache" else "float16")
    check_candidates(tensor_cores, function, inputs, "flash-tensor")


@pytest.mark.parametrize("case", [slow_if(case != "bias", case) for case in CASES])
def test_the_backward_pass_on_matrix_units(tensor_cores, case):
    function, inputs = inputs_of(case)
    check_candidates(tensor_cores, gradients(function), inputs, "flash-tensor", ulps=4)


def test_masked_garbage_reaches_no_result(tensor_cores):
    grad, q, k, v = halves(*[(1, 1, 20, 8)] * 4)
    k[..., 12:, :], v[..., 12:16, :], v[..., 16:, :] = np.nan, np.inf, np.nan
    inputs = [q, k, v, padding(20, 12)]
    check_candidates(tensor_cores, attention, inputs, "flash-tensor")
    check_candidates(tensor_cores, gradients(attention), [grad, *inputs], "flash-tensor", ulps=4)


@pytest.mark.parametrize("case", [slow_if(True, "padded"), "guarded", slow_if(True, "two-masks")])
def test_modified_scores_on_matrix_units(tensor_cores, case):
    samples = flex_attention.samples(np.random.default_rng(0), pt.float16)
    (sample,) = (x for x in samples if x.name == case)

    def function(*operands):
        return flex_attention.apply(*operands, **sample.attrs)

    check_candidates(tensor_cores, function, sample.operands, "flash-tensor")


def test_huge_scores_keep_their_weights(tensor_cores):
    q, k, v = halves(*[(1, 1, 20, 8)] * 3)
    inputs = [np.round(q) * 4096, np.round(k) * 4096, v]
    check_candidates(tensor_cores, attention, inputs, "flash-tensor")


@pytest.mark.parametrize(
    "case", [slow_if(case != "odd", case) for case in ("odd", "cache", "bias")]
)
def test_both_passes_with_register_tiles(case):
    function, inputs = inputs_of(case)
    with simulator.open_engine("Ampere", limits={"matrix_units": ()}) as engine:
        check_candidates(engine, function, inputs[1:], "flash-tiled")
        check_candidates(engine, gradients(function), inputs, "flash-tiled", ulps=4)
