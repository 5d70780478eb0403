"""Losses, batch norm and other statistics are computed over the global batch."""

import numpy as np
import pytest

import polytape as pt
from polytape import nn, optim
from polytape.nn import functional as F
from polytape_distributed import mpi
from tests.distributed.on_ranks.support import (
    FORMS,
    IGNORED,
    WEIGHTS,
    also_on_devices,
    batch_norm_net,
    batches_of,
    check,
    check_matches_one_process,
    mlp_with_loss,
    skewed_batches,
)
from tests.support import batch, close, normal


@check
@also_on_devices
def batch_norm_and_weighted_losses_use_the_global_batch():
    def loss_of(scores, y):
        return F.cross_entropy(scores, y, WEIGHTS, label_smoothing=0.1)

    check_matches_one_process(
        batch_norm_net(loss_of), skewed_batches(*[IGNORED[0]] * 3), tolerance=1e-4
    )
    if pt.current_engine().device.kind == "host":
        for form, momentum in zip(FORMS, (0.1, None, 0.5), strict=True):
            check_matches_one_process(
                batch_norm_net(loss_of, momentum=momentum), skewed_batches(*IGNORED), form, 1e-4
            )


@check
def backward_passes_through_a_jit_call_with_an_all_reduce():
    def make():
        model, _, _ = batch_norm_net(None)()
        optimizer = optim.SGD(model.parameters(), lr=0.05)
        forward, loss_of = pt.jit(model), pt.jit(F.cross_entropy)

        def step(x, y):
            optimizer.zero_grad()
            (loss := loss_of(forward(x), y)).backward()
            optimizer.step()
            return loss

        return model, optimizer, step

    check_matches_one_process(make, skewed_batches(*IGNORED), "eager", 1e-4)


@check
def batch_norm_needs_two_values_in_the_whole_batch():
    norm, x = nn.BatchNorm1d(2, momentum=1.0), normal(2, 2)
    step = mpi.data_parallel(norm)(norm)
    step(x)
    close(norm.running_var, x.var(0, ddof=1))
    close(abs(step(x * 1e30)).mean(), 1)  # The squares overflow.
    with pytest.raises(pt.ShapeError, match="more than one value"):
        step(x[:1])


@check
def statistics_and_means_are_right_where_their_sums_overflow():
    norm, weights = nn.BatchNorm1d(4, eps=1e-30), normal(8, 4, seed=1)
    column = np.array([3, 3, 2, 3, -3, 3, 3, 2], np.float32)[:, None]
    sizes = np.array([1, 1e-10, 1e19, 1e38], np.float32)

    def gradient(x, weights):
        return pt.grad(lambda x: (norm(x) * weights).sum())(x)

    everyone = mpi.data_parallel(norm, reduction="sum")
    standardized = np.tile((column - column.mean()) / column.std(), 4)
    rows = everyone(lambda x: x)(np.arange(8))
    close(everyone(norm)(column * sizes), standardized[rows])
    close(everyone(norm)(np.ones((8, 4), np.float32) * sizes), np.zeros((len(rows), 4)))
    sizes[-1] = 1e35  # The gradient of a larger value is subnormal.
    expected = gradient(pt.asarray(np.tile(column, 4)), weights).numpy()[rows]
    close(everyone(gradient)(column * sizes, weights) * sizes, expected)
    close(mpi.data_parallel(norm)(lambda x: F.l1_loss(x, 0.0))(column * 1e38) / 1e38, 2.75)


@check
def losses_can_be_combined_in_any_way():
    def loss_of(model, x, y):
        scores = model(x)
        likelihood = F.nll_loss(F.log_softmax(scores, 1), y, WEIGHTS)
        penalty = (model[0].weight ** 2).sum() * 0.01 + (scores**2).mean()
        spread = pt.sqrt(F.mse_loss(scores, x[:, :3]))
        return likelihood * F.cross_entropy(scores, y) + spread + penalty

    for form in FORMS:
        check_matches_one_process(mlp_with_loss(loss_of), skewed_batches(*IGNORED, [1]), form, 1e-4)


@check
def sum_reduction_accepts_sums_and_rejects_means():
    def loss_of(scores, y):
        total = F.cross_entropy(scores, y, WEIGHTS, reduction="sum")
        return total * 0.1 + F.l1_loss(scores, 0.0, reduction="sum") * 0.01

    for form in FORMS:
        check_matches_one_process(
            batch_norm_net(loss_of), skewed_batches(*IGNORED), form, 1e-4, reduction="sum"
        )
    make = mlp_with_loss(lambda m, x, y: F.cross_entropy(m(x), y) * len(x))
    with pytest.raises(pt.ArgumentError, match="cross_entropy returns a mean"):
        check_matches_one_process(make, batches_of(8), reduction="sum")


@check
def a_summed_loss_needs_to_be_declared():
    make = mlp_with_loss(lambda m, x, y: F.cross_entropy(m(x), y, reduction="none").sum() / len(y))
    check_matches_one_process(make, batches_of(8, 5))
    make = mlp_with_loss(lambda m, x, y: F.cross_entropy(m(x), y, reduction="sum"))
    with pytest.raises(pt.ArgumentError, match='cross_entropy has reduction="sum"'):
        check_matches_one_process(make, batches_of(8))


@check
def a_hand_written_sum_needs_to_be_declared():
    make = mlp_with_loss(lambda m, x, y: (m(x) ** 2).sum())
    for form in ("above jit", "below jit"):
        check_matches_one_process(make, batches_of(8, 5), form, 1e-4, reduction="sum")
        with pytest.raises(pt.GradientError, match=r'sum over the rows at losses.py.*"sum"'):
            check_matches_one_process(make, batches_of(8), form)


@check
def a_per_rank_statistic_is_rejected_unless_it_is_all_reduced():
    def masked(model, x, y, over_ranks=lambda x: x):
        losses = F.cross_entropy(model(x), y, reduction="none")
        return over_ranks(losses.sum()) / over_ranks((y >= 0).sum())

    def reduced(model, x, y):
        distributed = pt.current_engine() is engine
        return masked(model, x, y, mpi.all_reduce) if distributed else masked(model, x, y)

    engine = pt.current_engine()
    for form in FORMS:
        check_matches_one_process(mlp_with_loss(reduced), skewed_batches(*IGNORED, [1]), form)
    for form in ("above jit", "below jit"):
        model, optimizer, step = mlp_with_loss(masked)()
        with pytest.raises(pt.GradientError, match=r"the sum at losses.py:\d+ .*all_reduce"):
            FORMS[form](mpi.data_parallel(model, optimizer), step)(*batch(8, 6, 3))
        parallel = mpi.data_parallel(model, optimizer, per_rank_statistics=True)
        assert FORMS[form](parallel, step)(*batch(8, 6, 3)).item() > 0


@check
def a_summed_loss_is_summed():
    make = mlp_with_loss(lambda m, x, y: F.cross_entropy(m(x), y, reduction="sum"))
    check_matches_one_process(make, batches_of(8, 5, 1), reduction="sum")


@check
def per_rank_statistics_are_averaged():
    x = normal(3 * mpi.size + 1, 2)
    for form in FORMS.values():
        norm = nn.BatchNorm1d(2, momentum=1.0)
        step = form(mpi.data_parallel(norm, per_rank_statistics=True), lambda x, norm=norm: norm(x))
        close(step(x).mean(0), [0, 0])
        norm.eval()
        step(x + 1)
        close(norm.running_mean, x.mean(0))
        assert mpi.broadcast(variance := norm.running_var.tolist()) == variance


@check
def all_reduce_in_a_step_is_weighted_by_rows():
    def loss_of(model, x, y):
        total = F.cross_entropy(model(x), y, ignore_index=0, reduction="sum")
        count = (y != 0).sum()
        return total / (count if pt.current_engine() is not engine else mpi.all_reduce(count))

    labels = [0, 0, 0, 0, 1, 2, 0, 1], [2], [1, 0, 2]
    engine, x = pt.current_engine(), normal(7)
    batches = [(normal(len(y), 6), np.array(y)) for y in labels]
    check_matches_one_process(mlp_with_loss(loss_of), batches, reduction="sum")
    step = mpi.data_parallel(pt.ones(1))(lambda x: mpi.all_reduce(x.mean(keepdims=True), "mean"))
    close(step(x), [x.mean()])
