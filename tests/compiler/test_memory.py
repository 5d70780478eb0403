"""Buffer reuse, arenas, slabs and hoisting, on plans that are made without a driver."""

import numpy as np
import pytest

import polytape as pt
from polytape.plugin import Costs
from tests.compiler.programs import PROGRAMS
from tests.compiler.support import arena_bytes, groups, planned
from tests.support import batch, normal, trainer

pytestmark = pytest.mark.usefixtures("reference")


def test_a_chain_of_matmuls_reuses_its_arena_and_its_kernel():
    def chain(x, w):
        for _ in range(50):
            x = x @ w
        return x

    x = normal(64, 64)
    plan = planned(chain, x, x, spec="webgpu-default")
    assert len(plan.dispatches) == 50 and len({d.code.name for d in plan.dispatches}) == 1
    assert arena_bytes(plan) <= 2 * x.nbytes


def test_the_gradient_of_cross_entropy_overwrites_the_logits():
    assert arena_bytes(planned(*PROGRAMS["logits gradient"])) < 2 * 32 * 200 * 4


def test_state_is_updated_in_place_after_its_readers():
    state = pt.asarray(normal(32, 32))
    plan = planned(lambda x: ((x @ state).sum(), state.assign(state * 0.5))[0], normal(32, 32))
    assert "copy" not in groups(plan)


def test_a_scatter_of_a_few_rows_writes_only_those():
    state = pt.zeros((2, 600, 4))

    def write(rows, new):
        state[:, rows] = new
        return state.sum()

    found = groups(planned(write, np.array([3, 9, 3]), normal(2, 3, 4)))
    assert "write_rows" in found and "copy" not in found


def test_advancing_the_position_before_a_cache_is_read_does_not_copy_the_cache():
    cache, position = pt.zeros((50, 4)), pt.asarray(0)

    def step(row):
        cache[position] = row
        position.assign(position + 1)
        return pt.where(pt.arange(50)[:, None] < position, cache, 0).sum(0)

    copies = [d for d in planned(step, normal(4)).dispatches if "copy" in d.summary.ops]
    assert all(store.spec.size == 1 for d in copies for store in d.summary.stores)


def test_work_on_read_only_state_is_hoisted():
    a, b = pt.asarray(normal(24, 24)), pt.asarray(normal(24, 24, seed=1))
    plan = planned(lambda x: x @ (a @ b), normal(3, 24))
    assert plan.hoisted == 1 and len(plan.hoisted_inputs) == 2
    assert "hoisted" in plan.dispatches[0].summary.stores[0].reason


def test_small_tensors_share_a_binding_where_bindings_cost_time():
    def bindings(seconds):
        step, costs = trainer(6, 5, 3)[2], Costs(binding_seconds=seconds)
        return sum(len(d.regions) for d in planned(step, *batch(4, 6, 3), costs=costs).dispatches)

    assert bindings(1e-6) < bindings(0)
