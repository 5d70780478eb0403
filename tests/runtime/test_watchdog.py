"""Where a watchdog ends long submissions, work is divided by its estimated time."""

from dataclasses import replace

import numpy as np
import pytest

import polytape as pt
from polytape import nn
from polytape._compiler.launch.serialize import decode_plan, encode_plan
from polytape.plugin import Costs, plan
from polytape_webgpu import Shader, _batching, _native
from tests.compiler.support import planned
from tests.support import close, normal, open_engine, saved_spec

INTEGRATED = {
    "submission_seconds": 0.05,
    "cores": 16,
    "costs": Costs(bytes_per_second=50e9, ops_per_second=0.5e12),
}
# A million ops in each submission, so that small tensors are enough.
TINY = {"submission_seconds": 1.0, "cores": 2, "costs": Costs(ops_per_second=1e6)}


def shaped(*shape):
    return np.broadcast_to(np.float32(0), shape)


def seconds(function, *inputs):
    return 0.05 * sum(
        d.share for d in planned(function, *inputs, spec="webgpu-default", **INTEGRATED).dispatches
    )


def test_estimates_follow_the_flops_the_bytes_and_the_statements():
    def expensive(x):
        for _ in range(20):
            x = pt.sin(x)
        return x

    matrix, vector = shaped(2048, 2048), shaped(1 << 24)
    assert 1 <= seconds(pt.matmul, matrix, matrix) / (2048**3 / 0.5e12) < 2
    assert 1 <= seconds(pt.add, vector, vector) / (3 * vector.nbytes / 50e9) < 1.1
    assert seconds(expensive, vector) > 5 * seconds(pt.sin, vector)
    # This reads only two vectors, and its work is all in the loop of a reduction.
    pairs = seconds(lambda x, y: pt.abs(x[:, None] - y).sum(1), shaped(1 << 15), shaped(1 << 15))
    assert 3 <= pairs / (2**30 / 0.5e12) < 30


def test_a_loop_with_a_run_time_bound_counts_up_to_that_bound():
    def attend(causal):
        return lambda x: nn.functional.scaled_dot_product_attention(x, x, x, is_causal=causal)

    x = shaped(1, 8, 2048, 64)
    assert 0.9 < seconds(attend(True), x) / seconds(attend(False), x) < 1.5


def test_a_large_gemm_is_one_kernel_in_ranges_that_fit():
    x = shaped(8192, 8192)
    tape = pt.jit(pt.matmul).tape(x, x)
    whole = plan(tape, replace(saved_spec("webgpu-default"), **INTEGRATED, binding_bytes=1 << 30))
    (dispatch,) = whole.dispatches
    workgroups, step = dispatch.split
    assert dispatch.share > 20 and 0.5 < dispatch.share * step / workgroups <= 1
    (cached,) = decode_plan(encode_plan(whole, tape.graph), tape.graph).dispatches
    assert (cached.share, cached.split.step) == (dispatch.share, step)


def test_a_limit_that_is_not_reached_changes_no_kernel():
    x = shaped(4096, 4096)
    free, limited = (
        planned(pt.matmul, x, x, spec="h100-webgpu", submission_seconds=limit).dispatches[0]
        for limit in (0, 0.05)
    )
    assert free.code == limited.code and free.share == 0 < limited.share


@pytest.mark.parametrize("dependent", [False, True], ids=["batched", "persistent"])
def test_steps_share_a_launch_only_within_the_limit(dependent):
    def function(*xs):
        if not dependent:
            return [pt.exp(x) for x in xs]
        x = xs[0]
        for _ in xs:
            x = pt.exp(x) + pt.flip(pt.exp(x), axis=0) + x.sum(0)
        return x

    xs = [shaped(8 + i, 64) for i in range(6)]
    free = planned(function, *xs, spec="h100-webgpu", submission_seconds=1.0).dispatches
    limit = 0.5 * max(d.share for d in free)
    limited = planned(function, *xs, spec="h100-webgpu", submission_seconds=limit).dispatches
    assert len(limited) > len(free)
    assert all(d.share <= 1 for d in limited if len(d.summary.parts) > 1)


class Recording:
    """A device that records the launches of each submission."""

    def __init__(self, device):
        self.device, self.submissions = device, [[]]

    def __getattr__(self, name):
        return getattr(self.device, name)

    def flush(self):
        self.submissions.append([])

    def synchronize(self):
        self.flush()
        self.device.synchronize()

    def prepare(self, launches):
        replay = self.device.prepare(launches)
        return lambda: (self.submissions[-1].extend(launches), replay())


@pytest.mark.parametrize("grid", [65535, 24])
@pytest.mark.parametrize(
    ("function", "shape"),
    [
        (lambda x: x @ x.T, (200, 72)),
        (lambda x: pt.exp(x).sum(1), (500, 300)),
        (lambda x: pt.sin(x) + 1, (40_003,)),
    ],
    ids=["gemm", "reduction", "elementwise"],
)
def test_a_split_launch_computes_the_same(backend, function, shape, grid):
    x = normal(*shape)
    with pt.Engine("reference"):
        expected = function(pt.asarray(x)).numpy()
    with open_engine(
        backend, wrap=Recording, limits={**TINY, "grid": grid, "cpu": False}
    ) as engine:
        close(pt.jit(function)(x), expected, 1e-4)
        launches = [x for submission in engine.context.memory.submissions for x in submission]
        assert len(engine.context.memory.submissions) > 2
        assert len({id(launch.kernel) for launch in launches}) < len(launches)
        close(function(pt.asarray(x)), expected, 1e-4)


def test_a_split_update_in_place_touches_each_element_once(backend):
    with open_engine(backend, limits=TINY):
        total = pt.zeros(300_001)
        step = pt.jit(lambda: total.assign(total + 1))
        step(), step()
        assert step.program()._runner.plan.dispatches[0].split and (total.numpy() == 2).all()


class WithoutFlush(Recording):
    flush = None

    def synchronize(self):
        self.device.synchronize()


def test_a_backend_need_not_define_flush():
    x = normal(40_003)
    with open_engine("webgpu", wrap=WithoutFlush, limits=TINY) as engine:
        close(pt.sin(pt.asarray(x)), np.sin(x), 1e-4)
        assert len(engine.context.memory.submissions[0]) > 1


@pytest.mark.parametrize("how", ["one replay", "replays", "eager ops"])
def test_webgpu_merges_launches_only_up_to_the_limit(monkeypatch, how):
    def rotate(x):
        return x @ x

    def all_eight(step, y):
        for _ in range(8):
            y = step(y)
        return y

    data = np.eye(32, dtype=np.float32)
    with open_engine("webgpu", limits=TINY) as engine:
        share = planned(rotate, data, **vars(engine.limits)).dispatches[0].share
    limits = {**TINY, "submission_seconds": 2.5 * share, "chain": 0}
    with open_engine("webgpu", limits=limits) as engine:
        x, compiled = pt.asarray(data), pt.jit(rotate)
        run = {
            "one replay": pt.jit(lambda x: all_eight(rotate, x)),
            "replays": lambda x: all_eight(compiled, x),
            "eager ops": lambda x: all_eight(rotate, x),
        }[how]
        run(x).numpy()
        counts, submit, encode = [0], _native.submit, _native.encode_dispatches

        def counting(dispatches, compute):
            counts[-1] += len(dispatches)
            encode(dispatches, compute)

        monkeypatch.setattr(_batching, "_SECONDS", 0.05)
        monkeypatch.setattr(_native, "encode_dispatches", counting)
        monkeypatch.setattr(_native, "submit", lambda *a: (counts.append(0), submit(*a))[1])
        monkeypatch.setattr(engine.context.memory._batcher, "_counter", None)
        monkeypatch.setattr(engine.context.memory._reader, "_counter", None)
        close(run(x), data)
        assert sum(counts) == 8 and max(counts) <= 2


@pytest.mark.parametrize("how", ["autotuning", "profile"])
def test_timing_loops_keep_to_the_limit(monkeypatch, how):
    monkeypatch.setattr("polytape._profiling.profile.measure_ceilings", lambda *_: None)
    monkeypatch.setattr("polytape._profiling.profile.roofline_time", lambda *_: (None, None))
    x = normal(2000, 64)
    with open_engine("webgpu", wrap=Recording, limits={**TINY, "cpu": False}) as engine:
        function = pt.jit(lambda x: pt.exp(x).sum(1), tune="full" if how == "autotuning" else "off")
        program = function.program(x)
        if how == "profile":
            program.profile(x)
        submissions = engine.context.memory.submissions
    assert len(submissions) > 10
    assert all(sum(getattr(launch, "share", 0) for launch in part) <= 1 for part in submissions)


@pytest.mark.parametrize(("workgroups", "submissions"), [(1, 1), (64, 3)])
def test_a_large_dispatch_of_a_users_shader_is_submitted_alone(workgroups, submissions):
    with open_engine("webgpu", wrap=Recording, limits=TINY) as engine:
        shader = Shader("@compute @workgroup_size(4) fn main() {}")
        for _ in range(3):
            shader.dispatch(workgroups)
        assert sum(map(bool, engine.context.memory.submissions)) == submissions
