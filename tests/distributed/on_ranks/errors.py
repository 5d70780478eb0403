"""Mistakes raise errors instead of hanging or giving wrong results."""

import multiprocessing

import pytest

import polytape as pt
from polytape import nn
from polytape_distributed import mpi
from tests.distributed.on_ranks.support import (
    batches_of,
    check,
    mlp,
    warns,
)
from tests.support import batch, normal


@check
def mismatched_collectives_raise_on_every_rank():
    with pytest.raises(mpi.JobError, match=r"rank 0 is at a barrier; rank.* 1.* a sum \(float32"):
        mpi.all_reduce(1.0) if mpi.rank else mpi.barrier()
    a, b = (pt.asarray(1.0, requires_grad=True) for _ in range(2))
    step = mpi.data_parallel(a, b, shard=False)(lambda: (a if mpi.rank else b).backward())
    with pytest.raises(mpi.JobError, match="1 gradients"):
        step()
    step = mpi.data_parallel(a)(lambda x: (a * x).mean())
    for _ in range(3):  # The batches are compared in the first three steps, but not in the fourth.
        step(normal(8))
    with pytest.raises(mpi.JobError, match=r"for 8 rows.*for 9 rows"):
        step(normal(8 + mpi.rank))
    with pytest.raises(mpi.JobError, match=r"rank 1 .*float32\[2\].*float32\[1\]"):
        mpi.data_parallel(pt.ones(1 + mpi.rank))


@check
def silent_training_mistakes_are_detected():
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
    with warns("diverged from rank 0's: a tensor (float32[])", range(1, mpi.size, 2)):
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
def invalid_arguments_raise_clear_errors():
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
        (pt.ArgumentError, "the objects to train", mpi.data_parallel),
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
def a_spawned_process_is_not_a_rank():
    if mpi.rank == 1:
        with multiprocessing.get_context("spawn").Pool(1) as pool:
            assert pool.apply(_in_child) == (1, mpi.size)
