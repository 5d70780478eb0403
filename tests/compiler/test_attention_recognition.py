"""Written-out attention becomes the fused op, and keeps its meaning for masked rows and NaN.

The rewritten graphs run on the reference, which is quick, and a few of them on each device.
"""

import math
from dataclasses import replace

import numpy as np
import pytest

import polytape as pt
from polytape._compiler.graph.attention import recognize_attention
from polytape._compiler.target import Target
from polytape._tape.verify import verify_graph
from polytape.nn import functional as F
from tests.compiler.support import checked, groups, planned
from tests.support import close, normal, saved_spec, slow_if

B, H, L, S, D = 2, 4, 6, 10, 8
INF = math.inf


def operands(dtype=np.float32, queries=L):
    """The second sequence is all padding."""
    q, k, v = (normal(B, H, n, D, seed=i).astype(dtype) for i, n in enumerate((queries, S, S)))
    return q, k, v, (np.arange(S) < np.array([7, 0])[:, None]).reshape(B, 1, 1, S)


def lowest(x):
    return float(pt.finfo(x.dtype).min)


def additive(keep, masked, like):
    return pt.where(keep, 0.0, masked).astype(like.dtype)


def causal(scores, k=-1):
    return pt.tril(pt.ones(scores.shape[-2:], dtype=pt.bool), k=k)  # With -1, a row has no key.


def without_nan(weights):
    return pt.where(pt.isnan(weights), 0, weights)


def plain(scores_to_weights):
    return lambda q, k, v, keep: scores_to_weights(q @ k.mT, keep) @ v


def exported(q, k, v, keep):
    keys = k.reshape(B * H, S, D).mT.reshape(B, H, D, S)
    mask = additive(pt.broadcast_to(keep, (B, 1, q.shape[2], S)), lowest(q), q)
    return without_nan(F.softmax((q * 0.5) @ (keys * 0.75) + mask)) @ v


def spelled_softmax(x):
    exponentials = pt.exp(x - x.max(-1, keepdims=True))
    return exponentials / exponentials.sum(-1, keepdims=True)


def three_axes(q, k, v, keep):
    q, k, v = (x.reshape(B * H, -1, D) for x in (q / math.sqrt(D), k, v))
    scores = (q @ k.mT).reshape(B, H, -1, S) + additive(keep, lowest(q), q)
    return F.softmax(scores.reshape(B * H, -1, S)) @ v


def windows(q, k, v, keep):
    scores = (q @ k.mT + q[0, :, :, :1] * k[0, :, None, :, 0]).reshape(B, 2, 2, -1, S)
    return F.softmax(scores + k[0, :2, None, None, :, 1]).reshape(B, H, -1, S) @ v


def repeated_heads(q, k, v, keep):
    k, v = (pt.repeat(x[:, :2], 2, axis=1) for x in (k, v))
    return F.softmax(pt.where(keep, q @ (k.mT * 0.25), -1e4)) @ v


def by_einsum(q, k, v, keep):
    q, k, v = (pt.moveaxis(x, 1, 2) for x in (q, k, v))
    scores = pt.where(~keep, -INF, pt.einsum("bqhd,bkhd->bhqk", q, k))
    return pt.einsum("bhqk,bkhd->bqhd", F.softmax(scores), v)


def upcast_scores(q, k, v, keep):
    scores = q.astype(pt.float32) @ k.astype(pt.float32).mT / 3 + pt.where(keep, 0.0, -1e9)
    return F.softmax(scores).astype(v.dtype) @ v


FORMS = {
    "no mask": plain(lambda s, keep: F.softmax(s / math.sqrt(D))),
    "exported": exported,
    "three axes": three_axes,
    "windows": windows,
    "repeated heads": repeated_heads,
    "einsum": by_einsum,
    "upcast scores": upcast_scores,
    "shared keys": lambda q, k, v, keep: F.softmax(q @ k[0, 0].T) @ v[0, 0],
    "one matrix": lambda q, k, v, keep: F.softmax(q[0, 0] @ k[0, 0].T) @ v[0, 0],
    "spelled softmax": plain(lambda s, keep: spelled_softmax(s + additive(keep, -INF, s))),
    "shifted": plain(lambda s, keep: F.softmax(s - s.max(-1, keepdims=True))),
    "guarded -inf": plain(lambda s, keep: without_nan(F.softmax(additive(keep, -INF, s) + s))),
    "guarded fill": plain(lambda s, keep: without_nan(F.softmax(pt.where(keep, s, -INF)))),
    "fill, then scale": plain(lambda s, keep: F.softmax(pt.where(keep, s, -6e4) / 3)),
    "two fills": plain(
        lambda s, keep: F.softmax(pt.where(causal(s), pt.where(keep, s, -2e4), -INF))
    ),
    "fill and padding": plain(
        lambda s, keep: F.softmax(
            pt.where(causal(s, 3), s / 4, lowest(s)) + additive(keep, lowest(s), s)
        )
    ),
    "two masks, clamped": plain(
        lambda s, keep: F.softmax(
            pt.maximum(
                s / 4 + additive(causal(s), lowest(s), s) + additive(keep, lowest(s), s), lowest(s)
            )
        )
    ),
    "a fill with weight": plain(lambda s, keep: F.softmax(pt.where(keep, s, -5.0))),
    "a fill like the bias": plain(
        lambda s, keep: F.softmax(pt.where(causal(s), s, -1e4) + additive(keep, -1e4, s))
    ),
    "clamped": plain(lambda s, keep: F.softmax(pt.maximum(s, 0.5) * 2)),
    "float32 softmax": plain(
        lambda s, keep: F.softmax(
            (s / 4 - additive(keep, -lowest(s), s)).astype(pt.float32)
        ).astype(s.dtype)
    ),
}


def rewritten(function, *inputs):
    tape = pt.jit(function).tape(*inputs)
    graph = recognize_attention(tape.graph, Target(saved_spec("h100-cuda"), None, None))
    verify_graph(graph)
    return replace(tape, graph=graph)


def names(tape):
    return [command.op.name for command in tape.graph.commands]


def agree(function, *inputs, tolerance=1e-5):
    tape = rewritten(function, *inputs)
    assert "flex_attention" in names(tape) and "matmul" not in names(tape)
    found, expected = pt.current_engine().compile(tape)(*inputs), function(*map(pt.asarray, inputs))
    assert found.dtype == expected.dtype
    close(found.astype(pt.float32), expected.astype(pt.float32), tolerance)


@pytest.mark.parametrize("name", FORMS)
@pytest.mark.parametrize("queries", [1, L])
def test_a_form_is_recognized_and_keeps_its_wholly_masked_rows(reference, name, queries):
    agree(FORMS[name], *operands(queries=queries))
    agree(FORMS[name], *operands(pt.float16, queries), tolerance=8e-3)
    agree(FORMS[name], *operands(pt.bfloat16, queries), tolerance=6e-2)


@pytest.mark.parametrize("name", FORMS)
@pytest.mark.parametrize("special", [np.nan, INF, -INF])
def test_what_is_not_finite_spreads_as_far_as_it_did(reference, name, special):
    """Row 2 of the first sequence's keys and values is visible, and row 9 is masked."""
    inputs = operands()
    for head, (operand, row) in enumerate([(0, 2), (1, 2), (1, 9), (2, 2)]):
        inputs[operand][:, head, row, 3] = special
    inputs[2][:, :, 9, 5] = special
    agree(FORMS[name], *inputs)


@pytest.mark.parametrize("name", ["einsum", "guarded fill", "no mask"])
def test_a_row_whose_products_are_all_minus_infinity_is_not_taken_as_masked(reference, name):
    q, k, v, keep = operands()
    q[0, 0, 2, 0], k[..., 0] = -INF, 1
    agree(FORMS[name], q, k, v, keep)


@pytest.mark.parametrize("name", ["three axes", "fill and padding", "repeated heads"])
def test_a_finite_mask_does_not_absorb_scores_that_are_large_enough(reference, name):
    """Each query's product with one key is thousands, which a float16 mask leaves visible."""
    q, k, v, keep = operands(np.float16)
    q[:], k[:] = 0, 0
    q[..., 0], k[:, :, 1, 0], k[:, :, 2:, 0] = 128, 64, -400
    k[0, :, :2, 0] = -400
    agree(FORMS[name], q, k, v, keep, tolerance=8e-3)


@pytest.mark.parametrize(
    "name", ["exported", slow_if(True, "einsum"), slow_if(True, "fill and padding")]
)
def test_on_a_device(gpu, name):
    inputs = operands()
    inputs[2][0, 0, 9, 3] = inputs[0][0, 1, 2, 3] = inputs[1][1, 2, 4, 3] = np.nan
    checked(FORMS[name], *inputs)


def weights_too(q, k, v, keep):
    weights = F.softmax(q @ k.mT)
    return weights @ v, weights


OTHERS = {
    "weights too": weights_too,
    "another axis": plain(lambda s, keep: F.softmax(s, -2)),
    "dropout": plain(lambda s, keep: F.dropout(F.softmax(s), 0.4)),
    "five masks": plain(lambda s, keep: F.softmax(sum((keep * (i + 0.5) for i in range(5)), s))),
    "scores subtracted": plain(lambda s, keep: F.softmax(keep.astype(s.dtype) - s)),
    "soft cap": plain(lambda s, keep: F.softmax(pt.tanh(s))),
    "regrouped rows": plain(lambda s, keep: F.softmax(s.reshape(-1, 2 * S)).reshape(s.shape)),
    "other guard": plain(lambda s, keep: pt.where(pt.isnan(s), 0, F.softmax(s))),
}


@pytest.mark.parametrize("name", OTHERS)
def test_what_only_resembles_attention_is_left_alone(reference, name):
    assert "flex_attention" not in names(rewritten(OTHERS[name], *operands()))


def test_factors_and_repeats_leave_the_operands(reference):
    graph = rewritten(repeated_heads, *operands()).graph
    (attention,) = (command for command in graph.commands if command.op.name == "flex_attention")
    assert attention.attrs["scale"] == 0.25
    assert [graph.values[value].shape[1] for value in attention.operands] == [4, 2, 2, 1]


def test_a_padding_mask_that_was_expanded_is_not_stored(reference):
    def layers(x, keep):
        mask = additive(pt.broadcast_to(keep, (2, 1, 512, 512)), lowest(x), x)
        for _ in range(3):
            x = F.softmax(x @ x.mT / 8 + mask) @ x
        return x

    plan = planned(layers, np.zeros((2, 2, 512, 64), np.float16), np.ones((2, 1, 1, 512), bool))
    assert set(groups(plan)) == {"flex_attention"}
    assert max(s.spec.size for d in plan.dispatches for s in d.summary.stores) < 2 * 512 * 512


def by_distance(q, k, v, keep):
    """Weigh the keys by their squared distance from the query, so the bias offsets the scores."""
    q, k = q.astype(pt.float32), k.astype(pt.float32)
    return F.softmax(2 * q @ k.mT - (k * k).sum(-1)[..., None, :]).astype(v.dtype) @ v


def test_a_huge_bias_that_is_no_mask_does_not_absorb_the_scores(reference):
    q, k, v, keep = operands()
    agree(by_distance, q * 1e3 + 1e4, k * 1e3 + 1e4, v, keep)


def test_a_float32_bias_of_float32_scores_is_not_rounded(reference):
    q, k, v, keep = operands(pt.bfloat16)
    agree(by_distance, *((x + 20).astype(pt.bfloat16) for x in (q, k)), v, keep, tolerance=2e-2)


def test_one_query_with_a_mask_and_dropout_fits_eight_bindings(reference):
    def function(q, k, v, bias):
        return F.scaled_dot_product_attention(q, k, v, bias, 0.3)

    inputs = normal(4, 1, D), normal(4, 200, D), normal(4, 200, D), normal(4, 1, 200)
    assert "attention" in groups(planned(function, *inputs, spec="webgpu-default"))


@pytest.mark.parametrize("norms", [(1e4, 2e4), (1e4, -1e4)], ids=["far apart", "equal"])
def test_a_huge_bias_keeps_the_scores_whatever_its_levels_are(reference, norms):
    _, _, v, keep = operands()
    keys = np.outer(norms, np.eye(D)[0]).astype(np.float32)
    agree(by_distance, keys[::-1].copy(), keys, v[0, 0, :2], keep)
