"""How a step's arguments are sharded and its results are combined."""

import itertools

import numpy as np

import polytape as pt
from polytape.nn import functional as F
from polytape_distributed import mpi
from tests.distributed.on_ranks.support import (
    FORMS,
    IGNORED,
    also_on_devices,
    batch_norm_net,
    check,
    mlp,
    skewed_batches,
)
from tests.support import batch, close, normal


@check
def unsharded_batches_of_any_size_form_one_global_batch():
    ((x, y),) = skewed_batches(IGNORED[0])
    own = slice(None) if mpi.rank == 1 else slice(0)
    *_, alone = batch_norm_net(F.cross_entropy)()
    model, optimizer, step = batch_norm_net(F.cross_entropy)()
    step = mpi.data_parallel(model, optimizer, shard=False)(pt.jit(step))
    close([step(x[own], y[own]).item() for _ in range(3)], [alone(x, y).item() for _ in range(3)])


@check
@also_on_devices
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
def scalar_results_are_averaged_and_detached():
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
