import numpy as np
import pytest

import polytape as pt
from polytape.nn import functional as F

X = np.ones((2, 3, 4, 5), np.float32)
M = X[0, 0]


def trainable():
    return pt.asarray(0.5, requires_grad=True)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: pt.concat([M, M.T]), r"concat: \(4, 5\) and \(5, 4\) differ"),
        (lambda: pt.ones(2).assign([trainable(), 1]), "polytape.stack"),
        (lambda: pt.jit(lambda x: pt.asarray([x, x]))(M), "polytape.stack"),
        (lambda: pt.linspace(trainable(), 1, 3), "no gradient"),
        (lambda: F.leaky_relu(M, trainable()), "no gradient"),
        (lambda: F.scaled_dot_product_attention(M, M, M, scale=trainable()), "no gradient"),
        (lambda: pt.jit(F.dropout)(M, pt.asarray(0.5)), "give a Python number"),
        (lambda: pt.pad(M, 1, constant_values=(1, 2)), "one number"),
        (lambda: pt.concat([]), "at least one"),
        (lambda: pt.stack([M, M[0, 0]]), "stack: the shapes"),
        (lambda: pt.take(M, [4], axis=0), "4 is out of range"),
        (lambda: pt.take(M, [0]), "needs an axis"),
        (lambda: pt.take_along_axis(M, [0]), "do not fit"),
        (lambda: pt.scatter_add(M, [[0]], 1), "scatter_add: indices must be"),
        (lambda: pt.topk(M, 6), "does not have 6"),
        (lambda: pt.sort(M * 1j), "not complex64"),
        (lambda: pt.searchsorted(M, 1), "a vector"),
        (lambda: pt.searchsorted(M[0], 1, side="up"), "'left', 'right'"),
        (lambda: pt.squeeze(M, 0), "one element"),
        (lambda: pt.repeat(M, -1), "negative"),
        (lambda: pt.pad(M, [1, 2, 3]), "pair"),
        (lambda: pt.pad(M, 1, "mirror"), "'reflect'"),
        (lambda: pt.roll(M, (1, 2, 3), axis=(0, 1)), "differ in number"),
        (lambda: pt.arange(300, dtype=pt.int8), "int8 cannot hold"),
        (lambda: pt.arange(np.inf), "finite"),
        (lambda: pt.einsum("ij,jk", M, M), "'j' is both 5 and 4"),
        (lambda: pt.einsum("ij->k", M), "new one"),
        (lambda: pt.einsum("i", M), "does not name the axes"),
        (lambda: pt.tensordot(M, M, axes=1), "differ"),
        (lambda: pt.fft.rfft(M * 1j), "real numbers"),
        (lambda: pt.fft.fft(M, n=0), "at least 1"),
        (lambda: pt.fft.fft(M, norm="unit"), "'ortho'"),
        (lambda: pt.finfo(pt.int8), "floating-point"),
        (lambda: pt.ones(1, dtype=pt.uint64) + pt.arange(1), "no integer dtype"),
        (lambda: pt.random.integers(3, 5, 5), "not a range"),
        (lambda: pt.random.normal(3, std=-1), "negative"),
        (lambda: F.conv2d(X, np.ones((2, 2, 1, 1), np.float32)), "takes 2 channels"),
        (lambda: F.conv2d(X, np.ones((2, 3, 5, 1), np.float32)), "larger than the padded input"),
        (lambda: F.conv2d(X, X, stride=0), "conv2d: the stride"),
        (lambda: F.conv2d(X, X, M[0]), "the bias"),
        (lambda: F.conv2d(X, X, stride=2, padding="same"), "stride of 1"),
        (lambda: F.conv_transpose2d(X, X, output_padding=1), "output_padding"),
        (lambda: F.max_pool2d(X, 2, padding=2), "more than half"),
        (lambda: F.avg_pool2d(M, 2), "3 or 4 axes"),
        (lambda: F.fold(M, 4, 2), r"needs \(N, C \* 4, 9\)"),
        (lambda: F.interpolate(X), "either size or scale_factor"),
        (lambda: F.interpolate(X, 3, mode="bicubic"), "'bilinear'"),
        (lambda: F.group_norm(X, 2), "equal groups"),
        (lambda: F.batch_norm(X, None, None), "needed unless training"),
        (lambda: F.embedding([-1], M), "negative"),
        (lambda: F.dropout(M, 1.5), "probability"),
        (lambda: F.rope(M), "even last axis"),
        (lambda: F.mse_loss(M[:, :1], M[:, 0]), "differ in shape"),
        (lambda: F.l1_loss(M, M, reduction="max"), "'mean'"),
        (lambda: F.binary_cross_entropy(M * 2, M), "with_logits"),
        (lambda: F.scaled_dot_product_attention(M, M.T, M), r"\(\.\.\., S, D\)"),
        (lambda: F.scaled_dot_product_attention(X[0, [0] * 6], X[0], X[0]), "enable_gqa"),
        (
            lambda: F.scaled_dot_product_attention(M, M, M, M > 0),
            "does not broadcast|do not broadcast",
        ),
    ],
)
def test_the_error_describes_the_bad_input(reference, call, message):
    with pytest.raises(pt.PolytapeError, match=message):
        call()
