"""Checks that every rank of a job runs. Usage: -m tests.distributed.on_ranks GROUP FOLDER DEVICE...

Each rank also trains alone on the whole batch, on the reference, for the right values.
"""

import contextlib
import itertools
import logging
import multiprocessing
import os
import signal
import sys
import threading
import time
from pathlib import Path
from unittest import mock

import numpy as np
import pytest

import polytape as pt
from polytape import nn, optim
from polytape.nn import functional as F
from polytape_distributed import mpi
from polytape_distributed._mpi.job import Job
from tests.support import batch, close, normal, trainer

CHECKS = {"all": [], "devices": []}
FORMS = {
    "eager": lambda parallel, step: parallel(step),
    "above jit": lambda parallel, step: parallel(pt.jit(step)),
    "below jit": lambda parallel, step: pt.jit(parallel(step)),
}


def check(function):
    CHECKS["all"].append(function)


def on_devices(function):
    """Also where the ranks compile kernels, which takes too long for all the checks."""
    CHECKS["devices"].append(function)
    return function


def trains_as_one(make, batches, form="above jit", tolerance=1e-5, **options):
    """`make` gives a model, an optimizer and a step. Only rank 0 starts from the right weights."""
    with pt.Engine("reference"):
        model, _, step = make()
        expected = [float(step(*map(pt.asarray, rows))) for rows in batches]
        weights = [x.numpy().astype(np.float32) for x in model.state_dict().values()]
    model, optimizer, step = make()
    for parameter in model.parameters():
        parameter.assign(parameter.numpy() + mpi.rank)
    optimizer.param_groups[0]["lr"] *= 1 + mpi.rank
    step = FORMS[form](mpi.data_parallel(model, optimizer, **options), step)
    close([float(step(*rows)) for rows in batches], expected, tolerance)
    for parameter, right in zip(model.state_dict().values(), weights, strict=True):
        close(parameter.numpy().astype(np.float32), right, tolerance)
    return step


def mlp():
    return trainer(6, 9, 3, optimizer=optim.SGD, lr=0.3, momentum=0.9)


def stepping(loss_of, finish=None, dtype=pt.float32):
    def make():
        model, _, _ = mlp()
        optimizer = optim.SGD(model.to(dtype).parameters(), lr=0.05)

        def step(x, y):
            optimizer.zero_grad()
            loss = loss_of(model, x, y)
            loss.backward()
            if finish:
                finish(model)
            optimizer.step()
            return loss

        return model, optimizer, step

    return make


@contextlib.contextmanager
def warns(text, ranks):
    with mock.patch.object(logging.getLogger("polytape"), "warning") as warning:
        yield
    found = [call.args[0] % call.args[1:] for call in warning.call_args_list]
    assert [text in message for message in found] == [True] * (mpi.rank in ranks), found


def batches_of(*sizes):
    return [batch(rows, 6, 3, seed) for seed, rows in enumerate(sizes)]


@check
@on_devices
def losses_are_those_of_one_process():
    step = trains_as_one(lambda: trainer(6, 9, 3, lr=0.01), batches_of(*[16] * 20, 7))
    assert step.tape(*batch(16, 6, 3)).graph.values[0].shape == (16, 6)


@check
@on_devices
def the_sum_runs_between_compiled_segments():
    step = trains_as_one(mlp, batches_of(8, 8, 8), "below jit", bucket_bytes=250)
    if pt.current_engine().device.kind != "host":
        program = step.program(*batch(8, 6, 3))
        on_host = [not isinstance(x, tuple) for x in program._runner.schedule.segments]
        # The loss and its gradient, two buckets, and the result.
        assert program.host_steps == ["mpi_all_reduce"] * 5
        assert on_host[:7] == [False, True, False, True, False, True, True]


@check
@on_devices
def large_sums_go_in_pieces():
    x = np.arange(1_100_003, dtype=np.float32)
    found = pt.jit(lambda x: mpi.all_reduce(x * 2) + 1)(x * (mpi.rank + 1)).numpy()
    expected = x.astype(float) * mpi.size * (mpi.size + 1) + 1
    np.testing.assert_allclose(found, expected, 2e-7)


@check
def any_batch_size_works_in_each_form():
    for form in FORMS:
        trains_as_one(mlp, batches_of(8, 7, 5, 3, 1, 8), form)


@check
def clipping_sees_the_whole_gradient():
    def clip(model):
        nn.utils.clip_grad_norm_(model.parameters(), 0.1)

    trains_as_one(stepping(lambda m, x, y: F.cross_entropy(m(x), y), clip), batches_of(9, 9))


def normed(loss_of, **options):
    def make():
        pt.manual_seed(0)
        norms = nn.BatchNorm2d(2, **options), nn.BatchNorm1d(4, **options)
        layers = nn.Unflatten(1, (1, 2, 3)), nn.Conv2d(1, 2, 1), norms[0], nn.Tanh(), nn.Flatten()
        model = nn.Sequential(*layers, nn.Linear(12, 4), norms[1], nn.Linear(4, 3))
        optimizer = optim.SGD(model.parameters(), lr=0.05)

        def step(x, y):
            optimizer.zero_grad()
            (loss := loss_of(model(x), y)).backward()
            optimizer.step()
            return loss

        return model, optimizer, step

    return make


def skewed(*labels):
    """Batches whose rows differ from rank to rank. The first ranks get the ignored labels."""
    rows = [normal(len(y), 6, seed=len(y)) + np.arange(len(y), dtype="f")[:, None] for y in labels]
    return list(zip(rows, map(np.int32, labels), strict=True))


IGNORED = [-100] * 4 + [0, 1, 2, 2], [0, -100, 1, 1, 2], [-100, 2, 0]
WEIGHTS = np.float32([0.2, 1, 3])


@check
@on_devices
def batch_norm_and_weighted_losses_are_those_of_the_whole_batch():
    def loss_of(scores, y):
        return F.cross_entropy(scores, y, WEIGHTS, label_smoothing=0.1)

    trains_as_one(normed(loss_of), skewed(*[IGNORED[0]] * 3), tolerance=1e-4)
    if pt.current_engine().device.kind == "host":
        for form, momentum in zip(FORMS, (0.1, None, 0.5), strict=True):
            trains_as_one(normed(loss_of, momentum=momentum), skewed(*IGNORED), form, 1e-4)


@check
def backward_passes_through_a_jit_call_that_adds_up_over_the_ranks():
    def make():
        model, _, _ = normed(None)()
        optimizer = optim.SGD(model.parameters(), lr=0.05)
        forward, loss_of = pt.jit(model), pt.jit(F.cross_entropy)

        def step(x, y):
            optimizer.zero_grad()
            (loss := loss_of(forward(x), y)).backward()
            optimizer.step()
            return loss

        return model, optimizer, step

    trains_as_one(make, skewed(*IGNORED), "eager", 1e-4)


@check
def batch_norm_needs_two_values_in_the_whole_batch():
    norm, x = nn.BatchNorm1d(2, momentum=1.0), normal(2, 2)
    step = mpi.data_parallel(norm)(norm)
    step(x)
    close(norm.running_var, x.var(0, ddof=1))
    with pytest.raises(pt.ShapeError, match="more than one value"):
        step(x[:1])


@check
def losses_can_be_combined_in_any_way():
    def loss_of(model, x, y):
        scores = model(x)
        likelihood = F.nll_loss(F.log_softmax(scores, 1), y, WEIGHTS)
        penalty = (model[0].weight ** 2).sum() * 0.01 + (scores**2).mean()
        spread = pt.sqrt(F.mse_loss(scores, x[:, :3]))
        return likelihood * F.cross_entropy(scores, y) + spread + penalty

    for form in FORMS:
        trains_as_one(stepping(loss_of), skewed(*IGNORED, [1]), form, 1e-4)


@check
def a_summed_loss_takes_sums_and_refuses_means():
    def loss_of(scores, y):
        total = F.cross_entropy(scores, y, WEIGHTS, reduction="sum")
        return total * 0.1 + F.l1_loss(scores, 0.0, reduction="sum") * 0.01

    for form in FORMS:
        trains_as_one(normed(loss_of), skewed(*IGNORED), form, 1e-4, reduction="sum")
    make = stepping(lambda m, x, y: F.cross_entropy(m(x), y) * len(x))
    with pytest.raises(pt.ArgumentError, match="cross_entropy gives a mean"):
        trains_as_one(make, batches_of(8), reduction="sum")


@check
def a_summed_loss_needs_to_be_declared():
    make = stepping(lambda m, x, y: F.cross_entropy(m(x), y, reduction="none").sum() / len(y))
    trains_as_one(make, batches_of(8, 5))
    make = stepping(lambda m, x, y: F.cross_entropy(m(x), y, reduction="sum"))
    with pytest.raises(pt.ArgumentError, match='cross_entropy has reduction="sum"'):
        trains_as_one(make, batches_of(8))


@check
def a_sum_of_ones_own_needs_to_be_declared():
    make = stepping(lambda m, x, y: (m(x) ** 2).sum())
    for form in ("above jit", "below jit"):
        trains_as_one(make, batches_of(8, 5), form, 1e-4, reduction="sum")
        with pytest.raises(pt.GradientError, match=r'sum over the rows at on_ranks.py.*"sum"'):
            trains_as_one(make, batches_of(8), form)


@check
def own_batches_of_any_size_make_one_batch():
    ((x, y),) = skewed(IGNORED[0])
    own = slice(None) if mpi.rank == 1 else slice(0)
    *_, alone = normed(F.cross_entropy)()
    model, optimizer, step = normed(F.cross_entropy)()
    step = mpi.data_parallel(model, optimizer, shard=False)(pt.jit(step))
    close([step(x[own], y[own]).item() for _ in range(3)], [alone(x, y).item() for _ in range(3)])


@check
def a_statistic_of_a_ranks_rows_is_refused_unless_it_is_all_reduced():
    def masked(model, x, y, over_ranks=lambda x: x):
        losses = F.cross_entropy(model(x), y, reduction="none")
        return over_ranks(losses.sum()) / over_ranks((y >= 0).sum())

    def reduced(model, x, y):
        together = pt.current_engine() is engine
        return masked(model, x, y, mpi.all_reduce) if together else masked(model, x, y)

    engine = pt.current_engine()
    for form in FORMS:
        trains_as_one(stepping(reduced), skewed(*IGNORED, [1]), form)
    for form in ("above jit", "below jit"):
        model, optimizer, step = stepping(masked)()
        with pytest.raises(pt.GradientError, match=r"the sum at on_ranks.py:\d+ .*all_reduce"):
            FORMS[form](mpi.data_parallel(model, optimizer), step)(*batch(8, 6, 3))
        parallel = mpi.data_parallel(model, optimizer, per_rank_statistics=True)
        assert FORMS[form](parallel, step)(*batch(8, 6, 3)).item() > 0


@check
@on_devices
def a_write_to_an_argument_reaches_all_its_rows():
    def step(state, seen, x):
        state += x
        seen.assign(x > 0)

    for form, rows in itertools.product(FORMS.values(), (5, 1)):
        x, state, seen = normal(rows), pt.ones(rows), pt.zeros(rows, dtype=pt.bool)
        form(mpi.data_parallel(pt.ones(1)), step)(state, seen, pt.asarray(x))
        close(state, x + 1)
        assert seen.tolist() == (x > 0).tolist()


@check
def a_summed_loss_is_summed():
    make = stepping(lambda m, x, y: F.cross_entropy(m(x), y, reduction="sum"))
    trains_as_one(make, batches_of(8, 5, 1), reduction="sum")


@check
def halves_are_added_in_float32():
    make = stepping(
        lambda m, x, y: F.cross_entropy(m(pt.astype(x, pt.bfloat16)), y), None, "bfloat16"
    )
    trains_as_one(make, batches_of(8, 5), tolerance=2e-2)


@check
def gradients_accumulate_and_a_scaler_skips_on_every_rank():
    def make():
        model, optimizer, _ = mlp()
        scaler = optim.GradScaler()

        def step(x, y, x2, y2):
            optimizer.zero_grad()
            losses = [F.cross_entropy(model(a), b) for a, b in ((x, y), (x2, y2))]
            for loss in losses:
                scaler.scale(loss).backward()
            scaler.step(optimizer)
            scaler.update()
            return losses[0]

        return model, optimizer, step

    pairs = [(*batch(8, 6, 3, seed), *batch(8, 6, 3, seed + 9)) for seed in range(3)]
    pairs[1][2][-1] = np.inf
    trains_as_one(make, pairs)


@check
def gradients_can_be_added_up_before_they_are_sent():
    def train(form, together):
        model, _, _ = mlp()
        extra = pt.asarray(2.0, requires_grad=True)
        optimizer = optim.SGD([*model.parameters(), extra], lr=0.3)

        def gather(x, y, last):
            F.cross_entropy(model(x) * (1 if last else extra), y).backward()
            if last:
                optimizer.step()
                optimizer.zero_grad()

        def whole(*batches):
            with mpi.no_sync():
                gather(*batches[0], last=False)
            gather(*batches[1], last=True)

        parallel = mpi.data_parallel(optimizer) if together else lambda step: step
        part, both = form(parallel, gather), form(parallel, whole)
        for _ in range(2):
            *firsts, final = batches_of(8, 5, 1, 7)
            part(*firsts[0], last=False)
            with (
                mpi.no_sync(),
                mock.patch.object(Job, "sum", autospec=True, side_effect=Job.sum) as sums,
            ):
                for x, y in firsts:
                    part(x, y, last=False)
            assert all(call.args[1].size == 2 for call in sums.call_args_list)  # Losses and counts.
            part(*final, last=True)
            both(*batches_of(9, 9))
        return np.concatenate([x.numpy() for x in optimizer.state], None)

    expected = train(FORMS["eager"], together=False)
    for form in FORMS.values():
        close(train(form, together=True), expected)


@check
def gradients_as_values_are_averaged_and_those_of_data_are_not():
    x, start = normal(8, 4), normal(4)

    def step(w, batch, rate):
        rows = pt.asarray(batch["x"], requires_grad=True)
        own = pt.grad((rows * rows).sum(), rows)
        w.assign(w - rate * pt.grad(lambda w: ((rows @ w) ** 2).mean())(w))
        return own

    for form in FORMS.values():
        w = pt.asarray(start)
        own = form(mpi.data_parallel([w]), step)(w, batch={"x": pt.asarray(x)}, rate=0.1)
        close(own, 2 * np.array_split(x, mpi.size)[mpi.rank])
        close(w, start - 0.1 * 2 * x.T @ (x @ start) / 8)


@check
def results_without_axes_are_averaged_and_lose_their_history():
    x, w = normal(7, 2), pt.asarray(1.0, requires_grad=True)

    @mpi.data_parallel(w)
    def step(x):
        loss = (w * x).mean()
        return {"loss": loss, "read": (loss.item(), loss.numpy()), "rows": w * x, "count": len(x)}

    found, own = step(x), np.array_split(x, mpi.size)[mpi.rank]
    close([found["loss"].item(), *found["read"]], [x.mean()] * 3)
    assert [type(x) for x in found["read"]] == [float, np.ndarray] and found["count"] == len(own)
    close(found["rows"], own)
    assert not found["loss"].requires_grad and not found["rows"].requires_grad


@check
def ranks_can_bring_their_own_data():
    (x, y), (model, optimizer, step) = batch(4 * mpi.size, 6, 3), mlp()
    step = mpi.data_parallel(model, optimizer, shard=False)(pt.jit(step))
    found = [step(x[mpi.rank :: mpi.size], y[mpi.rank :: mpi.size]).item() for _ in range(3)]
    *_, alone = mlp()
    close(found, [alone(x, y).item() for _ in range(3)])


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
def each_rank_has_its_own_dropout_and_the_same_state():
    pt.manual_seed(mpi.rank)
    shuffling = np.random.default_rng(mpi.rank)
    step = mpi.data_parallel(pt.ones(1), shuffling)(pt.jit(F.dropout))
    mask = step(np.ones((mpi.size, 64), np.float32)).tolist()
    assert (mpi.broadcast(mask) == mask) == (mpi.rank == 0)
    outside = pt.random.uniform().item(), shuffling.random()
    assert mpi.broadcast(outside) == outside


@check
def all_reduce_takes_any_dtype():
    total = mpi.size * (mpi.size - 1) // 2
    for dtype in (pt.uint8, pt.int64, pt.float16, pt.bfloat16, pt.float64, pt.complex64):
        found = mpi.all_reduce(pt.full((2, 1), mpi.rank, dtype=dtype))
        assert found.dtype == dtype and found.tolist() == [[total]] * 2
    assert mpi.all_reduce(True).item() == mpi.size and mpi.all_reduce(pt.ones(0)).shape == (0,)
    close(mpi.all_reduce(mpi.rank, "mean"), total / mpi.size)


@check
def rank_0_alone_touches_checkpoints():
    (folder := Path(sys.argv[2], str(mpi.rank))).mkdir()
    w = pt.asarray(float(mpi.rank))
    with pytest.raises(FileNotFoundError, match="0/run"):
        pt.load_checkpoint(folder / "run", w=w)
    pt.save_checkpoint(folder / "run", w=w, rank=mpi.rank)
    assert pt.load_checkpoint(folder / "run", w=w) == {"rank": 0} and w.item() == 0
    assert (folder / "run").exists() == (mpi.rank == 0)
    if mpi.rank == 0:
        pt.save_checkpoint(folder / "best", w=w)
    mpi.barrier()
    pt.save_checkpoint(folder / "best", w=w) if mpi.rank else None  # Later than rank 0.
    mpi.barrier()
    pt.save_checkpoint(folder / f"run-{mpi.rank}", w=w)
    with pytest.raises(mpi.JobError, match="rank 1 saved the checkpoint 'run-1'"):
        mpi.barrier()


@check
def ranks_that_are_out_of_step_are_told():
    with pytest.raises(mpi.JobError, match=r"rank 0 is at a barrier; rank.* 1.* a sum \(float32"):
        mpi.all_reduce(1.0) if mpi.rank else mpi.barrier()
    a, b = (pt.asarray(1.0, requires_grad=True) for _ in range(2))
    step = mpi.data_parallel(a, b, shard=False)(lambda: (a if mpi.rank else b).backward())
    with pytest.raises(mpi.JobError, match="1 gradients"):
        step()
    step = mpi.data_parallel(a)(lambda x: (a * x).mean())
    for _ in range(3):  # The batches are compared at each of these.
        step(normal(8))
    with pytest.raises(mpi.JobError, match=r"for 8 rows.*for 9 rows"):
        step(normal(8 + mpi.rank))
    with pytest.raises(mpi.JobError, match=r"rank 1 .*float32\[2\].*float32\[1\]"):
        mpi.data_parallel(pt.ones(1 + mpi.rank))


@check
def mistakes_that_would_train_on_are_refused():
    model, optimizer, step = mlp()
    parallel = mpi.data_parallel(model, optimizer)
    step = parallel(step)
    with pytest.raises(mpi.JobError, match="ranks 0 and 1 were given different batches"):
        step(*batch(8, 6, 3, mpi.rank))
    optimizer.param_groups[0]["lr"] = 0.01 if mpi.rank == 1 else 0.3
    with pytest.raises(mpi.JobError, match=r"rank 1's .* 0.weight \(float32\[9, 6\]\) and 3 more"):
        for rows in batches_of(*[8] * 9):
            step(*rows)
    mpi.data_parallel(model)
    total = pt.zeros(())
    step = mpi.data_parallel(total)(lambda x: total.assign(mpi.rank % 2).shape)
    with warns("parted from rank 0's: a tensor (float32[])", range(1, mpi.size, 2)):
        step(normal(8)), step(normal(8)), step(normal(8))
    lstm = nn.LSTM(2, 2)
    with warns("LSTM without batch_first=True", [0]):
        mpi.data_parallel(lstm)(lambda x, labels: None)(normal(8, 5, 2), normal(8))
        mpi.data_parallel(lstm)(lambda x, labels: None)(normal(8, 5, 2), normal(8, 5))
    attention = nn.MultiheadAttention(2, 1)
    for layer in (lstm, lambda x: attention(x, x, x)):
        step = mpi.data_parallel(pt.ones(1))
        with pytest.raises(pt.ShapeError, match="batch_first=True"):
            step(layer)(normal(8, 5, 2))
        step(lambda x, layer=layer: layer(pt.moveaxis(x, 0, 1)))(normal(8, 5, 2))


@check
def a_sum_in_a_step_is_over_the_batchs_rows():
    def loss_of(model, x, y):
        total = F.cross_entropy(model(x), y, ignore_index=0, reduction="sum")
        count = (y != 0).sum()
        return total / (count if pt.current_engine() is not engine else mpi.all_reduce(count))

    labels = [0, 0, 0, 0, 1, 2, 0, 1], [2], [1, 0, 2]
    engine, x = pt.current_engine(), normal(7)
    batches = [(normal(len(y), 6), np.array(y)) for y in labels]
    trains_as_one(stepping(loss_of), batches, reduction="sum")
    step = mpi.data_parallel(pt.ones(1))(lambda x: mpi.all_reduce(x.mean(keepdims=True), "mean"))
    close(step(x), [x.mean()])


@check
def methods_work_and_one_steps_parts_serve_another():
    def make():
        model, optimizer, _ = mlp()
        together = pt.current_engine() is engine

        class Trainer:
            @mpi.data_parallel(model[0]) if together else lambda step: step
            @pt.jit
            def step(self, x, y):
                optimizer.zero_grad()
                (loss := F.cross_entropy(model(x), y)).backward()
                optimizer.step()
                return loss

        if together:
            mpi.data_parallel(model[2])
        return [Trainer().step(*rows).item() for rows in batches_of(8, 8, 8)]

    engine = pt.current_engine()
    with pt.Engine("reference"):
        expected = make()
    close(make(), expected)


@check
def a_broadcast_takes_tensors_and_fails_on_all_ranks_or_none():
    found = mpi.broadcast({"weights": [pt.full(2, mpi.rank)], "epoch": mpi.rank})
    assert found["weights"][0].device is pt.current_engine()
    assert found["weights"][0].tolist() == [0, 0] and found["epoch"] == 0
    with pytest.raises(mpi.JobError if mpi.rank else TypeError, match="cannot pickle"):
        mpi.broadcast(threading.Lock())


@check
def ctrl_c_waits_for_the_end_of_a_common_call():
    processes = mpi.all_reduce(np.eye(mpi.size, dtype=np.int32)[mpi.rank] * os.getpid()).tolist()
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    mpi.barrier()
    if mpi.rank == 1:
        with pytest.raises(KeyboardInterrupt):
            Path(sys.argv[2], "waiting").touch()
            mpi.barrier()
    else:
        while not Path(sys.argv[2], "waiting").exists():
            time.sleep(0.01)
        if mpi.rank == 0:
            time.sleep(0.2)
            os.kill(processes[1], signal.SIGINT)
            time.sleep(0.1)
        mpi.barrier()
    assert signal.signal(signal.SIGINT, before) is signal.default_int_handler
    assert mpi.broadcast(mpi.rank) == 0


@check
def mistakes_are_named():
    model, optimizer, step = mlp()
    parallel, (x, y) = mpi.data_parallel(model, optimizer), batch(8, 6, 3)
    tape = pt.jit(parallel(step)).tape(x, y)
    for error, message, call in [
        (pt.ShapeError, r"\(8, 6\) and \(7,\)", lambda: parallel(step)(x, y[:7])),
        (pt.ShapeError, "above 0", lambda: parallel(step)(x[:0], y[:0])),
        (pt.ArgumentError, "no array to split", lambda: parallel(lambda: step(x, y))()),
        (pt.ArgumentError, "calls another", lambda: parallel(parallel(step))(x, y)),
        (pt.GradientError, "was not given", lambda: parallel(mlp()[2])(x, y)),
        (pt.DTypeError, "not a function", lambda: mpi.data_parallel(step)),
        (pt.ArgumentError, "what is trained", mpi.data_parallel),
        (pt.ArgumentError, "'max'", lambda: mpi.all_reduce(x, "max")),
        (pt.DTypeError, "not a Program", lambda: parallel(pt.current_engine().compile(tape))),
        (pt.RecordingError, "outside the jit", pt.jit(mpi.barrier)),
    ]:
        with pytest.raises(error, match=message):
            call()
    first = mpi.broadcast(tape)
    if mpi.rank:
        with pytest.raises(mpi.JobError, match="recorded for rank 0"):
            pt.current_engine().run(first, x, y)


def _in_child():
    with pytest.raises(mpi.JobError, match="was started by rank"):
        mpi.barrier()
    return mpi.rank, mpi.size


@check
def a_spawned_process_is_no_rank():
    if mpi.rank == 1:
        with multiprocessing.get_context("spawn").Pool(1) as pool:
            assert pool.apply(_in_child) == (1, mpi.size)


if __name__ == "__main__":
    group, _, *devices = sys.argv[1:]
    assert mpi.local_rank == mpi.rank
    with pt.Engine(devices[mpi.rank % len(devices)], strict=True, tune="off") as engine:
        for function in CHECKS[group]:
            function()
        sys.stdout.write(f"{mpi.rank} passed on {engine.device.backend}\n")
