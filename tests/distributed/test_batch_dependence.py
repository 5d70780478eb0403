"""The analysis that finds losses whose gradient is not the mean of the ranks' gradients."""

import numpy as np
import pytest

import polytape as pt
from polytape import nn
from polytape.nn import functional as F
from polytape.plugin import gradient_hook, recorded_so_far
from polytape_distributed._mpi.batch_dependence import per_rank_statistic, unscaled_sum

# All axes have the same size, so the batch axis cannot be recognized by its size.
X, Y = np.ones((4, 4, 4), np.float32), np.ones((4, 4), np.int32)


def blamed_op(loss_of):
    """Return the name of the op that is reported. `loss_of` gets scores, labels and a parameter."""
    model = nn.Sequential(nn.Conv1d(4, 4, 1), nn.LayerNorm(4), nn.Dropout(), nn.Linear(4, 4))
    scale, found = nn.Parameter(pt.ones(())), []

    def hook(tensors, gradients, added):
        graph = recorded_so_far(gradients)
        found.append(per_rank_statistic(graph, graph.inputs))
        return gradients

    with gradient_hook(hook):
        pt.jit(lambda x, y: loss_of(model(x), y, scale).backward()).tape(X, Y)
    return found[0] and found[0].op.name


def token_losses(z, y):
    return F.cross_entropy(z.reshape(-1, 4), y.reshape(-1), reduction="none")


@pytest.mark.parametrize(
    ("op", "loss_of"),
    [
        ("sum", lambda z, y, s: token_losses(z, y).sum() / (y > 0).sum()),
        ("sum", lambda z, y, s: (z[:, 1:] ** 2).sum() / pt.clip((y[:, 1:] > 0).sum(), 1, None)),
        ("mean", lambda z, y, s: pt.sqrt((z * z).mean())),
        ("mean", lambda z, y, s: ((z - z.mean(0)) ** 2).mean()),
        ("mean", lambda z, y, s: (pt.moveaxis(z, 0, 2).mean(2) ** 2).mean()),
        ("var", lambda z, y, s: (z / z.var()).mean()),
        ("mean", lambda z, y, s: (z / z.std()).mean()),
        ("max", lambda z, y, s: z.max()),
        (
            "batch_normalize",
            lambda z, y, s: F.batch_norm(z, None, None, training=True).var(1).mean(),
        ),
        ("softmax", lambda z, y, s: (F.softmax(z, 0) ** 2).mean()),
        ("matmul", lambda z, y, s: F.cross_entropy(z[:, 0] @ z[:, 1].T, pt.arange(4))),
        ("matmul", lambda z, y, s: ((z[:, 0].T @ z[:, 1]) ** 2).mean()),
        ("subtract", lambda z, y, s: ((z[:, None] - z[None]) ** 2).mean()),
    ],
)
def test_a_per_rank_statistic_is_found(reference, op, loss_of):
    assert blamed_op(loss_of) == op


@pytest.mark.parametrize(
    "loss_of",
    [
        lambda z, y, s: (token_losses(z, y) * (y.reshape(-1) > 0)).mean(),
        lambda z, y, s: ((z.sum(2) * y).sum(1) / y.sum(1)).mean(),
        lambda z, y, s: pt.exp(-s) * (z * z).mean() + s + (z * s).sum() / len(z),
        lambda z, y, s: (z * z).mean() / pt.sqrt(s * s + 1),
        lambda z, y, s: (F.softmax(z @ z.mT, -1) ** 2).mean(),
        lambda z, y, s: (pt.moveaxis(z, 0, 1).mean(0) ** 2).mean(),
        lambda z, y, s: pt.stack([pt.sqrt((row * row).sum()) for row in z]).mean(),
        lambda z, y, s: pt.sqrt((pt.stack([z, z * 2, z, z]) ** 2).sum(0)).mean(),
        lambda z, y, s: (nn.functional.scaled_dot_product_attention(z, z, z) ** 2).mean(),
        lambda z, y, s: z.mean() + (z / z.max()).sum().detach(),
    ],
)
def test_a_loss_that_is_linear_in_sums_over_the_rows_passes(reference, loss_of):
    assert blamed_op(loss_of) is None


@pytest.mark.parametrize(
    ("is_sum", "loss_of"),
    [
        (True, lambda z, y: ((z - 1) ** 2).sum()),
        (True, lambda z, y: -(token_losses(z, y) * (y.reshape(-1) > 0)).sum()),
        (True, lambda z, y: z.mean() + abs(z).sum(0).mean()),
        (True, lambda z, y: (z * z).mean(2).sum()),
        (False, lambda z, y: (z * z).sum() / len(z)),
        (False, lambda z, y: (z * z).sum() * (1 / len(z))),
        (False, lambda z, y: (z * z / len(z)).sum(2).sum()),
        (False, lambda z, y: (z * z).sum(2).mean()),
        (False, lambda z, y: z.mean() + pt.ones(4).sum()),
    ],
)
def test_a_sum_over_the_rows_is_distinguished_from_a_mean(reference, is_sum, loss_of):
    found = []

    def function(z, y):
        graph = recorded_so_far([loss_of(z, y)])
        found.append(unscaled_sum(graph, graph.inputs, graph.outputs[0]))

    pt.jit(function)(X, Y)
    assert (found[0] is not None) == is_sum
