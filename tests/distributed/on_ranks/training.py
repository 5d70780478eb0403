"""Data-parallel training matches training in a single process."""

from unittest import mock

import numpy as np

import polytape as pt
from polytape import nn, optim
from polytape.nn import functional as F
from polytape_distributed import mpi
from polytape_distributed._mpi.job import Job
from tests.distributed.on_ranks.support import (
    FORMS,
    also_on_devices,
    batches_of,
    check,
    check_matches_one_process,
    mlp,
    mlp_with_loss,
)
from tests.support import batch, close, normal, trainer


@check
@also_on_devices
def losses_match_a_single_process():
    step = check_matches_one_process(lambda: trainer(6, 9, 3, lr=0.01), batches_of(*[16] * 20, 7))
    assert step.tape(*batch(16, 6, 3)).graph.values[0].shape == (16, 6)


@check
@also_on_devices
def the_all_reduce_runs_between_compiled_segments():
    step = check_matches_one_process(mlp, batches_of(8, 8, 8), "below jit", bucket_bytes=250)
    if pt.current_engine().device.kind != "host":
        program = step.program(*batch(8, 6, 3))
        on_host = [not isinstance(x, tuple) for x in program._runner.plan.segments]
        # One each for the loss and its gradient, two for the buckets, and one for the result.
        assert program.host_steps == ["mpi_all_reduce"] * 5
        assert on_host[:7] == [False, True, False, True, False, True, True]


@check
def any_batch_size_works_with_any_decorator_order():
    for form in FORMS:
        check_matches_one_process(mlp, batches_of(8, 7, 5, 3, 1, 8), form)


@check
def clipping_sees_the_whole_gradient():
    def clip(model):
        nn.utils.clip_grad_norm_(model.parameters(), 0.1)

    check_matches_one_process(
        mlp_with_loss(lambda m, x, y: F.cross_entropy(m(x), y), clip), batches_of(9, 9)
    )


@check
def bfloat16_gradients_are_reduced_in_float32():
    make = mlp_with_loss(
        lambda m, x, y: F.cross_entropy(m(pt.astype(x, pt.bfloat16)), y), None, "bfloat16"
    )
    check_matches_one_process(make, batches_of(8, 5), tolerance=2e-2)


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
    check_matches_one_process(make, pairs)


@check
def no_sync_accumulates_gradients_without_sending_them():
    def train(form, distributed):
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

        parallel = mpi.data_parallel(optimizer) if distributed else lambda step: step
        part, both = form(parallel, gather), form(parallel, whole)
        for _ in range(2):
            *firsts, final = batches_of(8, 5, 1, 7)
            part(*firsts[0], last=False)
            with (
                mpi.no_sync(),
                mock.patch.object(
                    Job, "all_reduce", autospec=True, side_effect=Job.all_reduce
                ) as sums,
            ):
                for x, y in firsts:
                    part(x, y, last=False)
            assert all(call.args[1].size == 3 for call in sums.call_args_list)  # Sums and a count.
            part(*final, last=True)
            both(*batches_of(9, 9))
        return np.concatenate([x.numpy() for x in optimizer.state], None)

    expected = train(FORMS["eager"], distributed=False)
    for form in FORMS.values():
        close(train(form, distributed=True), expected)


@check
def grad_is_averaged_for_parameters_but_not_for_data():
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
def each_rank_has_its_own_dropout_and_the_same_state():
    pt.manual_seed(mpi.rank)
    shuffling = np.random.default_rng(mpi.rank)
    step = mpi.data_parallel(pt.ones(1), shuffling)(pt.jit(F.dropout))
    mask = step(np.ones((mpi.size, 64), np.float32)).tolist()
    assert (mpi.broadcast(mask) == mask) == (mpi.rank == 0)
    outside = pt.random.uniform().item(), shuffling.random()
    assert mpi.broadcast(outside) == outside


@check
def methods_can_be_decorated_and_parts_are_shared_between_steps():
    def make():
        model, optimizer, _ = mlp()
        distributed = pt.current_engine() is engine

        class Trainer:
            @mpi.data_parallel(model[0]) if distributed else lambda step: step
            @pt.jit
            def step(self, x, y):
                optimizer.zero_grad()
                (loss := F.cross_entropy(model(x), y)).backward()
                optimizer.step()
                return loss

        if distributed:
            mpi.data_parallel(model[2])
        return [Trainer().step(*rows).item() for rows in batches_of(8, 8, 8)]

    engine = pt.current_engine()
    with pt.Engine("reference"):
        expected = make()
    close(make(), expected)
