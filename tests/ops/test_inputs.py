"""Results do not depend on the layout, byte order or Python type of the arguments."""

import numpy as np
import pytest

import polytape as pt
from polytape.nn import functional as F
from tests.ops.forms import FORMS
from tests.support import close, normal

X, W, LABELS = normal(2, 4, 6, 6), normal(4, 4, 3, 3), np.array([[3, 0], [1, 2]], np.int32)
M = X[0, 0]


def written(x, key, value):
    x = pt.asarray(x)
    x[key] = value
    return x


# `a` converts an array to the form under test, and `n` converts a number.
CALLS = {
    "asarray": lambda a, n: pt.asarray(a(X)),
    "creation": lambda a, n: pt.full((n(2), n(3)), n(1.5), dtype=pt.float32) * pt.eye(n(2), n(3)),
    "ranges": lambda a, n: pt.arange(n(1), n(4)) + pt.linspace(n(0.0), n(1.0), n(3)),
    "operators": lambda a, n: pt.asarray(M) @ a(M) - a(M),
    "reductions": lambda a, n: pt.var(a(X), (n(0), n(-1)), correction=n(1), keepdims=n(True)),
    "argmax": lambda a, n: pt.argmax(a(X), keepdims=n(False)) + pt.argmin(a(M), keepdims=n(True)),
    "shapes": lambda a, n: pt.moveaxis(pt.reshape(a(X), a(np.int32([8, -1]))), n(0), n(1)),
    "joining": lambda a, n: pt.concat([a(M), pt.roll(a(M), n(2), axis=n(0))], axis=n(1)),
    "pad": lambda a, n: pt.pad(a(M), a(LABELS), "reflect") + pt.pad(a(M), a(LABELS)),
    "repeat": lambda a, n: pt.repeat(pt.tile(a(M), (n(2),)), a(np.int32([1, 2] * 3)), axis=n(0)),
    "take": lambda a, n: pt.take(a(X), a(LABELS), axis=n(1)),
    "scatter_add": lambda a, n: pt.scatter_add(a(M), a(LABELS[0]), a(M[:2]), axis=n(0)),
    "reading": lambda a, n: pt.asarray(X)[n(1), a(LABELS), n(1) : n(5) : n(2)],
    "masks": lambda a, n: pt.asarray(M)[a(M > 0)],
    "writing": lambda a, n: written(M, (a(LABELS[0]), slice(n(6))), a(M[:2])),
    "sorting": lambda a, n: pt.topk(a(M), n(2), axis=n(0), largest=n(False)).values,
    "diff": lambda a, n: pt.tril(pt.diff(a(M), n=n(2)), k=n(1)),
    "products": lambda a, n: pt.tensordot(a(M), pt.einsum("ij,jk", a(M), a(M)), axes=n(1)),
    "paired-axes": lambda a, n: pt.tensordot(a(M), a(M), axes=a(np.int32([[0, 1], [1, 0]]))),
    "fft": lambda a, n: pt.fft.rfft(a(M), n=n(8), axis=n(0)),
    "uniform": lambda a, n: pt.random.uniform((n(6),), a(M[0]), n(9.0), seed=n(1)),
    "normal": lambda a, n: pt.random.normal(n(6), n(0.5), a(abs(M[0])), seed=n(1)),
    "conv": lambda a, n: F.conv2d(a(X), a(W), a(M[0, :4]), n(2), a(LABELS[1]), n(1), n(1)),
    "transposed": lambda a, n: F.conv_transpose2d(a(X), a(W), None, n(2), n(1), n(1)),
    "max_pool": lambda a, n: F.max_pool2d(a(X), n(3), n(2), n(1), ceil_mode=n(True)),
    "avg_pool": lambda a, n: F.avg_pool2d(a(X), n(2), a(LABELS[1]), divisor_override=n(3)),
    "adaptive": lambda a, n: F.adaptive_avg_pool2d(a(X), (n(4), None)),
    "interpolate": lambda a, n: F.interpolate(a(X), scale_factor=n(1.5), mode="bilinear"),
    "activations": lambda a, n: F.hardtanh(F.softplus(a(M), n(2.0), n(9.0)), n(0.25), n(0.5)),
    "norms": lambda a, n: F.layer_norm(F.group_norm(a(X), n(2)), n(6), a(M[0]), eps=n(0.5)),
    "batch_norm": lambda a, n: F.batch_norm(a(M), a(M[0]), a(M[1] ** 2), eps=n(0.5)),
    "embedding": lambda a, n: F.rope(F.embedding(a(LABELS), a(M), n(0)), n(3), base=n(100.0)),
    "attention": lambda a, n: F.scaled_dot_product_attention(*[a(M)] * 3, a(M > 0), scale=n(0.5)),
    "cross_entropy": lambda a, n: F.cross_entropy(
        a(M[:2]), a(LABELS[0]), a(M[1] ** 2), ignore_index=n(0), label_smoothing=n(0.25)
    ),
}


@pytest.mark.parametrize("name", CALLS)
def test_the_form_of_an_argument_changes_nothing(reference, name):
    expected = CALLS[name](lambda x: x, lambda x: x)
    for form, (array, number) in FORMS.items():
        found = CALLS[name](array, number)
        assert found.spec == expected.spec, form
        np.testing.assert_array_equal(found.numpy(), expected.numpy(), form)


def test_kernels_read_arrays_of_any_layout(engine):
    for array, _ in FORMS.values():
        close(pt.matmul(array(M), array(M.T)), M @ M.T)


def test_a_gemv_reads_one_matrix_of_a_stack(gpu):
    x, layers = normal(1, 64), normal(60, 16, 64)
    close(pt.jit(lambda x, layers: F.linear(x, layers[7]))(x, layers), x @ layers[7].T)


def test_narrow_labels_need_no_64_bit_integers(reference):
    tape = pt.jit(F.cross_entropy).tape(M[:2], LABELS[0].astype(np.uint8))
    assert "int64" not in str(tape)


def test_a_random_state_can_be_a_list(reference):
    state = pt.random.get_rng_state().tolist()
    first = pt.random.uniform(3).tolist()
    pt.random.set_rng_state(state)
    assert pt.random.uniform(3).tolist() == first


def test_ten_thousand_tensors_are_joined_and_split(reference):
    rows = np.arange(20_000, dtype=np.float32).reshape(-1, 2)
    parts = pt.unstack(rows)
    assert pt.stack(parts).tolist() == rows.tolist()
    assert pt.concat(parts).tolist() == rows.ravel().tolist()


def test_einsum_takes_64_operands(reference):
    x = np.array([1, -1, 2], np.float32)
    assert pt.einsum(",".join("i" * 64) + "->i", *[x] * 64).tolist() == [1, 1, 2.0**64]
    with pytest.raises(pt.ArgumentError, match="at most 64 operands"):
        pt.einsum(",".join("i" * 65), *[x] * 65)


def test_diff_stops_once_the_axis_is_empty(reference):
    assert pt.diff(M, n=10**15).shape == (6, 0)


@pytest.mark.parametrize("shape", [(2**62, 2**62), (0, 2**70), (1,) * 40, (-1,)])
def test_an_impossible_shape_is_refused(reference, shape):
    for make in (pt.zeros, pt.random.uniform, pt.broadcast_shapes):
        with pytest.raises(pt.ShapeError):
            make(shape)
