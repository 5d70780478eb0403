"""Which ops share a kernel, and why others do not. The plans are made without a driver."""

import itertools
from dataclasses import replace

import numpy as np
import pytest

import polytape as pt
from polytape._compiler.fusion.reasons import Reason
from tests.compiler.programs import ONE_KERNEL, PROGRAMS, fused_norm
from tests.compiler.support import arena_bytes, groups, planned
from tests.support import batch, normal, saved_spec, trainer

SPECS = ["h100-cuda", "h100-opencl", "h100-webgpu", "webgpu-default"]


@pytest.mark.parametrize("spec", SPECS)
@pytest.mark.parametrize("name", ONE_KERNEL)
def test_it_is_one_launch(name, spec):
    plan = planned(*ONE_KERNEL[name], spec=spec)
    assert len(plan.dispatches) == 1 and arena_bytes(plan) == 0


def test_sums_over_one_tensor_share_a_kernel():
    assert groups(planned(*PROGRAMS["sibling sums"])) == ["sum"]


@pytest.mark.parametrize("spec", SPECS[:3])
def test_a_training_step_takes_few_launches(spec, reference):
    step = trainer(784, 256, 128, 10)[2]
    assert len(planned(step, *batch(128, 784, 10), spec=spec).dispatches) <= 8


@pytest.mark.parametrize("spec", SPECS)
def test_a_large_norm_takes_one_launch_for_each_binding(spec):
    x = np.broadcast_to(np.float32(0), (16384, 4096))
    launches = -(-x.nbytes // saved_spec(spec).binding_bytes)
    assert len(planned(fused_norm, x, x[0], x, spec=spec).dispatches) == launches


def test_a_backward_pass_rematerializes_an_activation():
    assert arena_bytes(planned(*PROGRAMS["activation gradient"])) < 3 * 64 * 256 * 4


def test_a_long_chain_of_additions_takes_few_kernels():
    assert len(planned(*PROGRAMS["many additions"]).dispatches) < 10


def test_the_steps_of_an_unrolled_loop_share_their_kernels(reference):
    cell, gradient = pt.nn.GRUCell(3, 4), normal(30, 2, 4)

    def unrolled(x):
        states = itertools.accumulate([None, *pt.unstack(x)], lambda h, x: cell(x, h))
        return pt.grad(pt.stack(list(states)[1:]), cell.weight_ih, gradient=gradient)

    plan = planned(unrolled, normal(30, 2, 3))
    assert len(plan.dispatches) > 60 and len({d.code.name for d in plan.dispatches}) < 30


def test_the_spec_s_costs_decide_whether_a_producer_is_inlined():
    def launches(launch_seconds):
        costs = replace(saved_spec("h100-cuda").costs, launch_seconds=launch_seconds)
        x = normal(512, 512)
        return len(planned(lambda x, w: pt.tanh(x) @ w, x, x, costs=costs).dispatches)

    assert (launches(1e-8), launches(1e-4)) == (2, 1)


def late_consumer(x):
    y = x @ x
    return y + y @ y


def wide(x):
    return sum((x @ x) * pt.asarray(normal(16, 16, seed=i)) for i in range(9))


@pytest.mark.parametrize(
    ("function", "shape", "reason"),
    [
        (lambda x: x + 1, (8,), Reason.RESULT),
        (lambda x: x @ x @ x, (16, 16), Reason.GEMM_OPERAND),
        (late_consumer, (16, 16), Reason.GEMM_OPERAND),
        (lambda x: pt.tanh(x) @ x, (1024, 1024), Reason.COST),
        (lambda x: (x @ x).sum(1), (16, 16), Reason.GEMM_AND_REDUCTION),
        (lambda x: x.sum(0).sum(), (512, 512), Reason.OTHER_AXES),
        (lambda x: x.sum(), (1 << 20,), Reason.SPLIT_REDUCTION),
        (lambda x: pt.cumulative_sum(x) + 1, (8,), Reason.NO_EPILOGUE),
        (lambda x: pt.cumulative_sum(x @ x, axis=0), (16, 16), Reason.NO_PROLOGUE),
        (lambda x: (y := pt.exp(x @ x)) * y.T * pt.sin(y).T, (16, 16), Reason.OTHER_THREADS),
        (lambda x: (y := x @ x).mT + y, (16, 16), Reason.OTHER_THREADS),
        (lambda x: pt.tanh(x @ x) * (x.T @ x), (16, 16), Reason.PARALLEL_GEMMS),
        (wide, (16, 16), Reason.BINDINGS),
    ],
)
def test_each_store_has_the_reason_that_a_pass_recorded(function, shape, reason, reference):
    plan = planned(function, normal(*shape), spec="webgpu-default")
    assert plan.dispatches[0].summary.stores[0].reason == reason
