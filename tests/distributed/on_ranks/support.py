"""The registry of checks, and the models and batches that they share."""

import contextlib
import logging
from unittest import mock

import numpy as np

import polytape as pt
from polytape import nn, optim
from polytape_distributed import mpi
from tests.support import batch, close, normal, trainer

CHECKS = {"all": [], "devices": []}


FORMS = {
    "eager": lambda parallel, step: parallel(step),
    "above jit": lambda parallel, step: parallel(pt.jit(step)),
    "below jit": lambda parallel, step: pt.jit(parallel(step)),
}


def check(function):
    CHECKS["all"].append(function)


def also_on_devices(function):
    """Run a check on backends that compile kernels too. Running all checks there is too slow."""
    CHECKS["devices"].append(function)
    return function


def check_matches_one_process(make, batches, form="above jit", tolerance=1e-5, **options):
    """Check that training on the ranks matches training alone on the reference backend.

    `make` returns a model, an optimizer and a step. Only rank 0 starts from the right weights.
    """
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


def mlp_with_loss(loss_of, finish=None, dtype=pt.float32):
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


def batch_norm_net(loss_of, **options):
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


def skewed_batches(*labels):
    """Return batches whose statistics differ by rank. The first ranks get the ignored labels."""
    rows = [normal(len(y), 6, seed=len(y)) + np.arange(len(y), dtype="f")[:, None] for y in labels]
    return list(zip(rows, map(np.int32, labels), strict=True))


IGNORED = [-100] * 4 + [0, 1, 2, 2], [0, -100, 1, 1, 2], [-100, 2, 0]


WEIGHTS = np.float32([0.2, 1, 3])
