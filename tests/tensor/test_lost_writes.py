"""A write that can have no effect is an error that names its line."""

import inspect
import re

import numpy as np
import pytest

import polytape as pt
from polytape import nn
from polytape.nn import functional as F
from tests.support import python


def chained_index(x):
    x[0][1] = 5  # lost


def chained_in_place(x):
    x[0][1] += 5  # lost


def transpose(x):
    x.T[0] = 5  # lost


def reshape_and_slice(x):
    x.reshape(-1)[1:][0] = 5  # lost


def picked_rows(x):
    x[[0, 1]][0] = 5  # lost


def function_that_gives_a_view(x):
    pt.moveaxis(x, 0, 1)[0] = 5  # lost


def detached(x):
    x.detach().assign(5)  # lost


def initializer(x):
    nn.init.ones_(x[1])  # lost


def activation_in_place(x):
    F.relu(x[0], inplace=True)  # lost


def rows_in_a_loop(x):
    for row in x:
        row += 1  # lost


def rows_that_are_read_between_writes(x):
    for row in pt.unstack(x):
        row -= row.mean()
        row /= row.std() + 1  # lost


def named_copy(x):
    row = x[0]
    for i in range(2):
        row[i] = row[i] + 5  # lost


def copy_that_only_its_writes_read(x):
    total = x.detach()
    for _ in range(3):
        total += 1  # lost


def copy_of_a_named_copy(x):
    flat = (x + 1).reshape(-1)
    flat[:2][0] = 5  # lost
    flat.sum()


LOST = (
    *(chained_index, chained_in_place, transpose, reshape_and_slice, picked_rows, detached),
    *(function_that_gives_a_view, initializer, activation_in_place, rows_in_a_loop, named_copy),
    *(rows_that_are_read_between_writes, copy_that_only_its_writes_read, copy_of_a_named_copy),
)


def line_of(function):
    lines, first = inspect.getsourcelines(function)
    number = first + next(i for i, line in enumerate(lines) if line.endswith("# lost\n"))
    return re.escape(f"test_lost_writes.py:{number} ")


@pytest.mark.parametrize("write", LOST)
def test_a_lost_write_raises_once_at_the_next_read(reference, write):
    x = pt.zeros((2, 2))
    with pytest.raises(pt.LostWriteError, match=line_of(write)):
        write(x)
        x.numpy()
    assert x.sum().item() == 0


@pytest.mark.parametrize("write", LOST)
@pytest.mark.parametrize("passed", [True, False])
def test_a_lost_write_under_jit_raises_at_the_call(reference, write, passed):
    x = pt.zeros((2, 2))
    with pytest.raises(pt.LostWriteError, match=line_of(write)):
        pt.jit(write)(x) if passed else pt.jit(lambda: write(x))()
    assert x.sum().item() == 0


def test_a_write_through_a_state_dict(engine):
    model = nn.Linear(2, 2)
    model.state_dict()["weight"][0] = 5
    with pytest.raises(pt.LostWriteError, match="load_state_dict"):
        model.weight.numpy()


@pytest.mark.parametrize("compiled", [False, True])
def test_a_write_by_a_replay_to_a_temporary_argument(reference, compiled):
    x, bump = pt.zeros((2, 2)), pt.jit(lambda row: row.assign(row + 1) is None)
    bump = bump.program(x[0]) if compiled else bump
    for _ in range(3):
        bump(x[0])
        with pytest.raises(pt.LostWriteError):
            x.numpy()


@pytest.mark.parametrize(
    "write", [lambda x: np.copyto(x, 1), lambda x: np.clip(np.ones(2), 0, 1, out=x)]
)
def test_a_write_by_numpy(reference, write):
    with pytest.raises(pt.LostWriteError, match="numpy"):
        write(pt.zeros(2))


def test_a_lost_write_that_no_read_follows_is_logged_at_exit():
    done = python("-c", "import polytape as pt; x = pt.zeros((2, 2)); x[0][1] = 5")
    assert "<string>:1" in done.stderr and "no effect" in done.stderr


@pytest.mark.parametrize(
    "read",
    [
        lambda row: row.numpy(),
        lambda row: row + 1,
        lambda row: pt.zeros(2).assign(row),
        lambda row: pt.jit(pt.negative)(row),
        lambda row: pt.jit(lambda: -row)(),
        lambda row: pt.jit(pt.negative).program(pt.zeros(2))(row),
        lambda row: nn.Parameter(row),
        lambda row: np.from_dlpack(row, device="cpu"),
    ],
)
def test_a_copy_that_is_written_and_then_read_is_a_value(engine, read):
    x = pt.zeros((2, 2))
    row = x[0]
    row[1] = 5
    assert x.sum().item() == 0 and abs(np.asarray(pt.asarray(read(row)).numpy())).max() >= 5
    del row
    assert x.sum().item() == 0


def test_intentional_writes_to_copies_do_not_raise(reference):
    x = pt.zeros((2, 2))

    def work():
        x[0] += 1
        pt.jit(lambda row: row.assign(row + 1).sum())(x[1])
        own = pt.zeros(4).reshape(2, 2)
        own[0] = 1
        pt.asarray(x, copy=True).assign(1)
        average = x.detach()
        for _ in range(3):
            average.assign(0.9 * average + 0.1 * x)
        module = nn.Identity()
        module.register_buffer("row", x[0])
        module.row += 1
        leaf = x.detach()
        leaf.requires_grad = True
        leaf.assign(1)

    work()
    assert x.tolist() == [[1, 1], [0, 0]]
