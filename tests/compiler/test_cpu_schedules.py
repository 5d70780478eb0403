"""The schedules for a CPU, which only groups that are larger than conformance's samples get."""

import numpy as np
import pytest

import polytape as pt
from polytape.nn import functional as F
from tests.support import close, normal, open_engine


@pytest.fixture(scope="module")
def cpu():
    with open_engine("opencl", limits={"cpu": True, "cores": 4}) as engine:
        yield engine


def check(function, arrays, schedules, part=slice(None)):
    """As one program, which is built at once."""
    tape = pt.jit(function).tape(*arrays)
    program = pt.current_engine().compile(tape)
    used = [name.split(": ")[1] for kernel in program.kernels for name in kernel.parts]
    for schedule, count in schedules.items():
        assert sum(name.startswith(schedule) for name in used) == count, used
    with pt.Engine("reference") as reference:
        expected = [x.numpy() for x in reference.run(tape, *arrays)]
    for found, wanted in zip(program(*arrays), expected, strict=True):
        close(found.numpy()[part], wanted[part])


def test_products_of_odd_sizes_with_fused_loads_and_epilogues(cpu):
    def products(a, b, bias, c, d):
        return F.relu(a @ b.T + bias), (c.mT * 2) @ d, a[:1] @ b.T

    a, b = normal(137, 301) / 8, normal(443, 301) / 8
    a[-1, -1], b[-1, 0], a[3, 5] = np.inf, np.inf, np.nan  # None of which padding may spread.
    arrays = a, b, normal(443), normal(3, 150, 35) / 8, normal(150, 10) / 8
    check(products, arrays, {"packed": 2, "vector-rows": 1})


def test_folds_along_and_across_rows(cpu):
    def folds(x, bias, y, z):
        norm = F.layer_norm(F.gelu(x + bias, approximate="tanh"), x.shape[1:])
        return norm, F.softmax(y, dim=0), pt.max(z, axis=1)

    z = normal(2, 20_003)
    z[0, -1], z[1, 77] = 9, np.nan
    arrays = normal(67, 251), normal(251), normal(130, 133), z
    check(folds, arrays, {"vector-rows": 3, "vector-columns": 1})


def test_maps_with_masks_narrow_types_and_gathers(cpu):
    def maps(x, mask, small, rows):
        mixed = pt.where(mask & (x > 0), pt.exp(x), small.astype(pt.float32))
        return mixed, (small * 3 >> 1) + 100, (x < 1) ^ mask, pt.take(x, rows, axis=1, mode="fill")

    rng, shape = np.random.default_rng(0), (129, 131)
    small, rows = rng.integers(-128, 128, shape, np.int8), rng.integers(-3, 140, 131, np.int32)
    tape = pt.jit(maps).tape(*(arrays := (normal(*shape), normal(*shape, seed=1) > 0, small, rows)))
    assert "float16" in "".join(kernel.source for kernel in cpu.compile(tape).kernels)
    check(maps, arrays, {})


def test_a_huge_angle_does_not_disturb_its_neighbours(cpu):
    angles = np.tile(np.float32([1e-30, 1e30, 1e-10, np.inf]), 5000)
    check(lambda x: [pt.sin(x) + pt.cos(x)], [angles], {"vector-map": 1}, slice(None, None, 2))


def test_small_groups_keep_the_kernels_that_are_quick_to_build(cpu):
    step = pt.jit(lambda x: F.softmax(x @ x, dim=1))
    offered = step.program(normal(16, 16)).candidates
    assert not [name for name in offered if name.startswith(("packed", "vector"))]


def test_joins_and_splits_along_the_first_axis_go_in_vectors(cpu):
    def joins(*xs):
        narrow = pt.concat([(x * 9).astype(pt.int8) for x in xs])
        pieces = pt.grad(lambda *xs: (pt.concat(xs) ** 2).sum(), range(len(xs)))(*xs)
        return pt.concat([x[::-1] * 2 for x in xs]), narrow, *pieces

    arrays = [normal(rows, 3) for rows in (1, 4099, 0, 5, 1366, 16, 2, 6, 11, 3)]
    assert "vstore16" in pt.jit(pt.concat).program(arrays).kernels[0].source
    check(joins, arrays, {"join": 3, "split": 1})
